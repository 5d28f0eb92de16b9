"""Giving programmes the user's own names."""

from __future__ import annotations

from collections.abc import Mapping

from anndata import AnnData

from facet_dask._annotated.columns import text
from facet_dask._annotated.results import Result
from facet_dask._annotated.storing import amend
from facet_dask.errors import FacetError, format_list


def rename(adata: AnnData, names: Mapping[int | str, str], *, key: str = "facet") -> None:
    """Replace programme names, which tables, plots, reports and projections then use.

    Parameters
    ----------
    adata
        Data with a result.
    names
        New names, by component number or by present name.
    key
        The result's key in `uns`.
    """
    result = Result.of(adata, key)
    updated = list(result.names)
    for old, name in names.items():
        (component,) = result.components(old)
        updated[component] = str(name)
    if repeated := {name for name in updated if updated.count(name) > 1}:
        raise FacetError(f"Programme names must differ, but {format_list(repeated)} would repeat.")
    amend(adata, key, names=text(updated))
