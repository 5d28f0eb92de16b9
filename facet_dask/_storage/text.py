"""Delimited text as people save it: any delimiter, empty rows, a title above the header."""

from __future__ import annotations

import bz2
import csv
import gzip
import io
import lzma
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from facet_dask._storage.location import Location
from facet_dask.errors import FacetError

# In this order: a file with semicolons may have commas inside its fields, and seldom the reverse.
_DELIMITERS = "\t;,|"
_SAMPLE_LINES = 50
_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
COMMENT_STARTS = ("# ", "##")


class Row(NamedTuple):
    line: int
    fields: list[str]
    delimiter: str


def unpacked(file: IO[bytes]) -> IO[bytes]:
    """A file's content. Its first bytes show how it is compressed, as a URL may have no suffix."""
    start = file.read(10)
    file.seek(0)
    for signature, opener in _COMPRESSIONS.items():
        if re.match(signature, start):
            return unpacked(opener(file))  # GEO compresses R's compressed files again.
    return file


@contextmanager
def open_text(location: Location) -> Iterator[Iterable[str]]:
    try:
        with location.open_file() as file, io.TextIOWrapper(unpacked(file), "utf-8-sig") as text:
            yield text
    except UnicodeDecodeError:
        raise FacetError(f"{location} is not UTF-8 text. Save it as CSV UTF-8.") from None


@contextmanager
def open_rows(location: Location, *, or_spaces: bool = False) -> Iterator[Iterator[Row]]:
    """The rows that hold anything, with their line numbers."""
    with open_text(location) as file:
        lines = iter(file)
        # Comments become empty lines, so that the others keep their numbers.
        sample = [
            "" if line.startswith(COMMENT_STARTS) else line for line in islice(lines, _SAMPLE_LINES)
        ]
        delimiter = _delimiter(sample, _DELIMITERS + " " * or_spaces)
        yield _rows(chain(sample, lines), delimiter)


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    for fields in reader:
        if any(map(str.strip, fields)):
            yield Row(start, fields, delimiter)
        start = reader.line_num + 1  # A quoted field may span lines.


def _delimiter(sample: list[str], candidates: str) -> str:
    """The first candidate that splits most lines, which a title or a note does not change."""
    shares = [sum(candidate in line for line in sample) for candidate in candidates]
    # A comma that is in every line beats a semicolon in a few names.
    return next(
        (c for c, n in zip(candidates, shares, strict=True) if n and n >= 0.8 * max(shares)), ","
    )
