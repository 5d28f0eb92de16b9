"""What the first lines of a count table show: its header, and which columns hold text."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from facet_dask._storage.location import Location
from facet_dask._storage.text import Row
from facet_dask.errors import FacetError
from facet_dask.io._table_names import describes_cells, describes_genes, is_name_heading

_MISSING = {"", "NA", "N/A", "#N/A", "n/a", "NULL", "null", "None", "-", "."}
_MAX_LEADING_COLUMNS = 30


@dataclass(frozen=True)
class Header:
    """A table's columns, and its first row of counts."""

    names: list[str]
    is_text: list[bool]
    first_row: Row

    @classmethod
    def of(cls, location: Location, sample: list[Row]) -> Header:
        at, width = _skip_titles(location, sample)
        top, below = sample[at], sample[at + 1 :]
        names = [field.strip() for field in top.fields[: filled_width(top)]]
        is_short = len(names) == width - 1  # R leaves out the heading of the row names.
        names = [""] * is_short + names
        full = (row.fields[: len(names)] for row in below if len(row.fields) >= len(names))
        columns = [[field.strip() for field in column] for column in zip(*full, strict=True)]
        if not columns:
            return cls(names, [n == 0 for n in range(len(names))], below[0])
        if not _is_row_of_counts(location, top, names, columns):
            return cls(names, _text_columns(location, names, columns), below[0])
        is_text = _text_columns(location, ["?"] * len(names), columns)
        numbers = iter(range(len(names)))
        labels = iter(["name", "symbol"] + [""] * len(names))
        return cls([next(labels) if t else str(next(numbers)) for t in is_text], is_text, top)


def is_number(field: str) -> bool:
    try:
        float(field.replace(",", "."))
    except ValueError:
        return False
    return "_" not in field  # Python reads the cell 1_23 as a number.


def filled_width(row: Row) -> int:
    """The number of fields, without the empty ones that spreadsheets leave at the end."""
    return next(n for n in range(len(row.fields), 0, -1) if row.fields[n - 1].strip())


def _skip_titles(location: Location, sample: list[Row]) -> tuple[int, int]:
    """The first row of the table proper, and the table's width."""
    widths = Counter(map(filled_width, reversed(sample)))
    width = widths.most_common(1)[0][0] if sample else 0
    wide = [n for n, row in enumerate(sample[:-1]) if filled_width(row) >= max(width - 1, 2)]
    if not wide:
        raise FacetError(f"{location} holds no table of counts.")
    at = wide[0]
    # Text that is followed by more text is a title.
    while at + 2 < len(sample) and not any(map(is_number, sample[at + 1].fields[1:])):
        if filled_width(sample[at]) >= width:
            raise FacetError(
                f"{location} has two header lines, from line {sample[at].line}. Keep one."
            )
        at += 1
    return at, width


def _is_row_of_counts(
    location: Location, top: Row, names: list[str], columns: list[list[str]]
) -> bool:
    """Whether the first row is like those below it, so that the table has no header."""
    above_numbers = [n for n, c in zip(names[1:], columns[1:], strict=True) if is_number(c[0])]
    if not any(map(is_number, above_numbers)):
        return False
    if not all(is_number(name) or name in _MISSING for name in above_numbers):
        return False
    # Cells may be numbered, but counts repeat.
    repeats = len(set(above_numbers)) < len(above_numbers)
    corner = next((name for name, column in zip(names, columns, strict=True) if any(column)), "")
    if is_name_heading(corner) and not repeats:
        return False
    # Any line above may be the header, behind a comment sign.
    if repeats and top.line == 1 and not (is_name_heading(corner) or describes_cells(corner)):
        return True
    raise FacetError(
        f"Line {top.line} of {location} holds numbers, which may be counts or names. Add a header "
        "line with a name for each column, or head the first column with 'gene' or 'cell'."
    )


def _text_columns(location: Location, names: list[str], columns: list[list[str]]) -> list[bool]:
    """The columns that name or describe the rows. An empty one may be a cell without counts."""
    is_text = [
        not any(map(is_number, column))
        and (not name or describes_cells(name) or not set(column) <= _MISSING)
        for name, column in zip(names, columns, strict=True)
    ]
    # A table that was not pasted into a sheet's first column has an empty margin.
    first = next((n for n, column in enumerate(columns) if any(column)), 0)
    # Whatever stands before a column of words near the front is no count.
    front = range(first, min(_MAX_LEADING_COLUMNS, len(names) // 2 + 1, len(names) - 1))
    end = max((n + 1 for n in front if is_text[n] and any(columns[n])), default=first)
    if end == first and _holds_names(location, names[first:], columns[first]):
        end += 1
    while first < end < len(names) - 1 and (is_text[end] or describes_genes(names[end])):
        end += 1
    return [True] * end + is_text[end:]


def _holds_names(location: Location, headings: list[str], column: list[str]) -> bool:
    """Whether a first column with numbers in it names the rows."""
    if [heading.lower() for heading in headings[:2]] == ["x", "y"]:
        return False
    if is_name_heading(headings[0]) or not all(map(is_number, column)):
        return True
    if describes_cells(headings[0]) or len(set(column)) < len(column):
        return False
    raise FacetError(
        f"The first column of {location}, {headings[0]!r}, could hold names or counts. If it "
        "holds names, leave its heading empty; if counts, add a column of names before it."
    )
