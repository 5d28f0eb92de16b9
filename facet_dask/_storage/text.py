"""Delimited text as people save it: any delimiter, empty rows, a title above the header."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import NamedTuple

from facet_dask._storage.location import Location
from facet_dask.errors import FacetError

# In this order: a file with semicolons may have commas inside its fields, and seldom the reverse.
_DELIMITERS = "\t;,|"
_SAMPLE_LINES = 50


class Row(NamedTuple):
    line: int
    fields: list[str]
    delimiter: str


@contextmanager
def open_text(location: Location) -> Iterator[Iterable[str]]:
    fs, path = location.filesystem()
    try:
        with fs.open(path, "rt", compression="infer", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise FacetError(f"{location} is not UTF-8 text. Save it as CSV UTF-8.") from None


@contextmanager
def open_rows(location: Location, *, or_spaces: bool = False) -> Iterator[Iterator[Row]]:
    """The rows that hold anything, with their line numbers."""
    with open_text(location) as file:
        lines = iter(file)
        # Comments become empty lines, so that the others keep their numbers.
        sample = ["" if line.startswith("# ") else line for line in islice(lines, _SAMPLE_LINES)]
        delimiter = _delimiter(sample, _DELIMITERS + " " * or_spaces)
        reader = csv.reader(chain(sample, lines), delimiter=delimiter, skipinitialspace=True)
        yield (Row(reader.line_num, row, delimiter) for row in reader if any(map(str.strip, row)))


def _delimiter(sample: list[str], candidates: str) -> str:
    """The first candidate that splits most lines, which a title or a note does not change."""
    shares = [sum(candidate in line for line in sample) for candidate in candidates]
    # A comma that is in every line beats a semicolon in a few names.
    return next(
        (c for c, n in zip(candidates, shares, strict=True) if n and n >= 0.8 * max(shares)), ","
    )
