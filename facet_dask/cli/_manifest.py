"""A manifest's options, read as the flags of the same meaning are."""

from __future__ import annotations

import re
from typing import Any

import click

from facet_dask._options.table import OPTIONS
from facet_dask._storage.location import Location
from facet_dask.cli._options import from_table
from facet_dask.errors import FacetError
from facet_dask.io import _manifest

_TYPES = {name: flag.type for name, flag in zip(OPTIONS, from_table(*OPTIONS), strict=True)}


def entries(location: Location) -> list[_manifest.Entry]:
    """A manifest's rows with their options parsed, or else the file itself."""
    return [
        entry._replace(options={n: _parse(entry.where, n, v) for n, v in entry.options.items()})
        for entry in _manifest.entries(location)
    ]


def _parse(where: str, column: str, text: str) -> Any:
    # pandas writes the whole numbers of a column with gaps as 10.0.
    is_name = _TYPES[column] is click.STRING
    try:
        return _TYPES[column](text if is_name else re.sub(r"^(\d+)\.0+$", r"\1", text))
    except click.BadParameter as error:
        raise FacetError(
            f"{where} has a bad {column}: {error.message} That column is an option; if it "
            "describes the samples, give it another heading."
        ) from None
