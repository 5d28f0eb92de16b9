"""The inputs of a batch: paths, globs, and manifests with options for each file."""

from __future__ import annotations

import glob
import os
import re
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from facet_dask._storage.location import Location
from facet_dask._storage.text import open_rows
from facet_dask.cli._options import FIT, given
from facet_dask.errors import FacetError, format_list
from facet_dask.io._formats import TABLE_SUFFIX

if TYPE_CHECKING:
    from collections.abc import Iterator

    from facet_dask._storage.text import Row

_PATH_COLUMNS = ("input", "path", "file")
_OPTIONS = {option.name: option for option in FIT}
_TITLE_ROWS, _MOST_COLUMNS = 20, 100


class Entry(NamedTuple):
    source: Location
    name: str | None
    options: dict[str, Any]


def entries(location: Location) -> list[Entry]:
    """A manifest's rows, or else the file itself."""
    header = _header(location)
    return list(_manifest(location, header)) if header else [Entry(location, None, {})]


def expand(location: Location) -> list[Location]:
    """The matches of a glob. A name that exists, or matches nothing, stays as it is."""
    if not glob.has_magic(repr(location)) or os.path.exists(location.url):
        return [location]

    def search() -> list[str]:
        fs, pattern = location.filesystem()
        return [fs.unstrip_protocol(path) for path in sorted(fs.glob(pattern))]

    return [Location.of(p, location.storage_options) for p in location.attempt(search)] or [
        location
    ]


def _keyword(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().lower()).strip("_")


def _header(location: Location) -> Row | None:
    """A manifest's header, which has a column of paths. Any other table holds counts."""

    def search() -> Row | None:
        with open_rows(location) as rows:
            return next(filter(_is_header, islice(rows, _TITLE_ROWS)), None)

    with suppress(FacetError):  # It then fails as one input among the others.
        return location.attempt(search) if TABLE_SUFFIX.search(location.name) else None
    return None


def _is_header(row: Row) -> bool:
    """`path` is also a gene of the fly. Its row in a table has counts, or is far too long."""
    words = list(filter(None, map(_keyword, row.fields)))
    has_counts = any(word.replace(".", "").isdigit() for word in words)
    has_paths = any(word in _PATH_COLUMNS for word in words)
    return has_paths and not has_counts and len(words) <= _MOST_COLUMNS


def _manifest(location: Location, header: Row) -> Iterator[Entry]:
    columns = [_keyword(heading) for heading in header.fields]
    columns = ["input" if column in _PATH_COLUMNS else column for column in columns]
    named = [column for column in columns if column]
    unknown = [column for column in named if column not in {"input", "name", *_OPTIONS}]
    if unknown or len(set(named)) < len(named):
        raise FacetError(
            f"Line {header.line} of {location} has unknown or repeated columns: "
            f"{format_list(unknown or named, 20)}. Use input, name, and options such as n_comps."
        )
    with open_rows(location) as rows:
        body = [
            row
            for row in rows
            if row.line > header.line and not "".join(row.fields).startswith("#")
        ]
    # R writes row names, and no heading for them.
    if body and all(len(row.fields) == len(columns) + 1 for row in body):
        if not all(row.fields[0].strip().isdigit() for row in body):
            raise FacetError(f"The header of {location} is one field short. Name every column.")
        columns.insert(0, "")
    for row in body:
        where = f"Line {row.line} of {location}"
        if any(field.strip() for field in row.fields[len(columns) :]):
            raise FacetError(f"{where} has more fields than the header. Quote values with commas.")
        cells = {c: field.strip() for c, field in zip(columns, row.fields, strict=False) if c}
        cells = {column: text for column, text in cells.items() if text not in {"", "NA"}}
        if "input" not in cells:
            raise FacetError(f"{where} has no input. Fill it in, or remove the line.")
        path, name = os.path.expanduser(cells.pop("input")), cells.pop("name", None)
        if "://" not in path:
            path = os.path.join(os.path.dirname(location.url), path)
        options = {column: _parse(where, column, text) for column, text in cells.items()}
        yield Entry(Location.of(path, location.storage_options), name, given(options, FIT))


def _parse(where: str, column: str, text: str) -> Any:
    # pandas writes the whole numbers of a column with gaps as 10.0.
    is_name = _OPTIONS[column].type is click.STRING
    try:
        return _OPTIONS[column].type(text if is_name else re.sub(r"^(\d+)\.0+$", r"\1", text))
    except click.BadParameter as error:
        raise FacetError(f"{where} has a bad {column}: {error.message}") from None
