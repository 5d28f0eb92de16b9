"""Many inputs: paths, globs, and manifests with each file's options and annotations."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._options.table import OPTIONS, ReadOptions, Resources
from facet_dask._storage.location import Location
from facet_dask._storage.text import Row, open_rows
from facet_dask.errors import FacetError, format_list, warn
from facet_dask.io._formats import TABLE_SUFFIX

_PATH_COLUMNS = ("input", "path", "file")
_OWN_COLUMNS = ("input", "name")
_FILE_OPTIONS = OPTIONS.keys() - Resources.table()
_SYNONYMS = dict.fromkeys(_PATH_COLUMNS, "input") | {
    option.flag.replace("-", "_"): name for name, option in OPTIONS.items() if option.flag
}
# A misspelt option must not pass silently as an annotation.
_OF_THE_JOB = {*Resources.table(), "key_added", "output", "stability", "workers"}
_OTHER_SPELLINGS = dict.fromkeys(("n_components", "n_programmes", "n_pcs"), "n_comps") | {
    "random_state": "rng",
    "seed": "rng",
}
_NEAR_MISS, _PLAIN_WORDS = 0.8, {"gene", "screen"}
_TRUE = {"1", "on", "t", "true", "y", "yes"}
# Labels such as 007 stay text.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")
_TITLE_ROWS, _MOST_COLUMNS = 20, 100


class Entry(NamedTuple):
    """One input. `options` are text as the manifest has them, at the line that `where` names."""

    source: Location
    name: str | None
    options: dict[str, Any]
    annotations: dict[str, Any]
    where: str = ""


def entries(location: Location) -> list[Entry]:
    """A manifest's rows, or else the file itself."""
    header = _header(location)
    return _manifest(location, header) if header else [Entry(location, None, {}, {})]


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


def _manifest(location: Location, header: Row) -> list[Entry]:
    columns = _columns(f"Line {header.line} of {location}", header.fields)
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
    lines = {f"Line {row.line} of {location}": row.fields for row in body}
    filled = [_cells(where, columns, fields) for where, fields in lines.items()]
    notes = {
        column: _typed([cells.get(column) for cells in filled])
        for column in columns
        if column not in {"", *_OWN_COLUMNS, *_FILE_OPTIONS}
    }
    found = []
    for number, (where, cells) in enumerate(zip(lines, filled, strict=True)):
        path = os.path.expanduser(cells["input"])
        if "://" not in path:
            path = os.path.join(os.path.dirname(location.url), path)
        options = {column: text for column, text in cells.items() if column in _FILE_OPTIONS}
        annotations = {column: values[number] for column, values in notes.items()}
        source = Location.of(path, location.storage_options)
        found.append(Entry(source, cells.get("name"), options, annotations, where))
    return found


def _columns(where: str, headings: Sequence[str]) -> list[str]:
    """Our own columns by their keywords, and the others as the user wrote them."""
    columns = []
    for heading in headings:
        keyword = _SYNONYMS.get(_keyword(heading), _keyword(heading))
        if not keyword or keyword in {*_OWN_COLUMNS, *_FILE_OPTIONS}:
            columns.append(keyword)
            continue
        near = get_close_matches(keyword, [*_FILE_OPTIONS, *_OTHER_SPELLINGS], 1, _NEAR_MISS)
        if (near and keyword not in _PLAIN_WORDS) or keyword in _OF_THE_JOB:
            meant = near and _OTHER_SPELLINGS.get(near[0], near[0])
            problem = f"is nearly the option {meant}" if near else "is an option of the whole job"
            raise FacetError(
                f"{where} has the unknown column {heading.strip()!r}, which {problem}. Correct or "
                "remove it; or, if it describes the samples, give it another heading."
            )
        columns.append(heading.strip().replace("/", "_"))  # h5ad forbids a slash in a name.
    if repeated := {column for column in columns if column and columns.count(column) > 1}:
        raise FacetError(
            f"{where} has repeated columns: {format_list(repeated)}. Keep one of each."
        )
    return columns


def _cells(where: str, columns: Sequence[str], fields: Sequence[str]) -> dict[str, str]:
    """The fields that are filled in, by column."""
    if any(field.strip() for field in fields[len(columns) :]):
        raise FacetError(f"{where} has more fields than the header. Quote values with commas.")
    cells = {
        column: field.strip() for column, field in zip(columns, fields, strict=False) if column
    }
    cells = {column: text for column, text in cells.items() if text not in {"", "NA"}}
    if "input" not in cells:
        raise FacetError(f"{where} has no input. Fill it in, or remove the line.")
    return cells


def _typed(texts: list[str | None]) -> list[Any]:
    """A column as numbers if all of it is, and no two labels, as 1.1 and 1.10, would become one."""
    given = set(filter(None, texts))
    if not all(map(_NUMBER.fullmatch, given)) or len(set(map(float, given))) < len(given):
        return texts
    kind = float if any("." in text for text in given) else int
    return [text and kind(text) for text in texts]


def reading_of(found: Sequence[Entry], layer: str | None, use_raw: bool) -> dict[str, Any]:
    """The one `layer` and `use_raw` of a joint read: a manifest's, or else those given."""
    named = {option for entry in found for option in entry.options}
    if unused := sorted(named - {"layer", "use_raw", *ReadOptions.table()}):
        warn(
            f"The manifest's columns {format_list(unused)} are options of a fit, and are not used."
        )
    layers = {entry.options.get("layer", layer) for entry in found} or {layer}
    raws = {str(entry.options.get("use_raw", use_raw)).lower() in _TRUE for entry in found}
    if len(layers) > 1 or len(raws) > 1:
        raise FacetError("A joint read takes one `layer` and `use_raw` for all files.")
    return {"layer": layers.pop(), "use_raw": any(raws)}


def annotate(adata: AnnData, annotations: Mapping[str, Any]) -> AnnData:
    """Give every cell its file's annotations. A column that has the name gets `own_` before it."""
    for name, value in annotations.items():
        if name in adata.obs:
            free = f"own_{name}"
            while free in adata.obs or free in annotations:
                free = f"own_{free}"
            adata.obs = adata.obs.rename(columns={name: free})
        if isinstance(value, str):
            adata.obs[name] = pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), [value])
        elif value is not None:
            adata.obs[name] = value
    return adata
