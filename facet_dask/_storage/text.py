"""Delimited text as people save it: any delimiter, empty rows, a title above the header."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, takewhile
from operator import not_
from typing import NamedTuple

from facet_dask._storage.location import Location
from facet_dask.errors import FacetError

# In this order: a file with semicolons may have commas inside its fields, and seldom the reverse.
_DELIMITERS = "\t;,|"
_SAMPLE_LINES = 50


class Row(NamedTuple):
    line: int
    fields: list[str]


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
        # A table that was not pasted into a sheet's first column has an empty margin.
        margins = (len(list(takewhile(not_, row.fields))) for row in _rows(sample, delimiter, 0))
        yield _rows(chain(sample, lines), delimiter, min(margins, default=0))


def _rows(lines: Iterable[str], delimiter: str, margin: int) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for fields in reader:
        if any(field.strip() for field in fields[margin:]):
            yield Row(reader.line_num, fields[margin:])


def _delimiter(sample: list[str], candidates: str) -> str:
    """The first candidate that splits most lines, which a title or a note does not change."""
    shares = [sum(candidate in line for line in sample) for candidate in candidates]
    # A comma that is in every line beats a semicolon in a few names.
    return next(
        (c for c, n in zip(candidates, shares, strict=True) if n and n >= 0.8 * max(shares)), ","
    )
