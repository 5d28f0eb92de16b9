"""Giving programmes the user's own names."""

from __future__ import annotations

from collections.abc import Mapping

from anndata import AnnData

from facet_dask._annotated.columns import text
from facet_dask._annotated.results import Result
from facet_dask._annotated.storing import amend
from facet_dask._options.docstrings import documented
from facet_dask.errors import FacetError, format_list


@documented
def rename(adata: AnnData, names: Mapping[int | str, str], *, key: str = "facet") -> None:
    """Replace programme names, which tables, plots, reports and projections then use.

    Parameters
    ----------
    names
        New names, by component number or by present name.

    Returns
    -------
    Nothing. It changes `uns[key]["names"]`.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.tl.rename(adata, {0: "B cell"})
    >>> fd.get.scores(adata).columns[0]
    'B cell'
    """
    result = Result.of(adata, key)
    updated = list(result.names)
    for old, name in names.items():
        (component,) = result.components(old)
        updated[component] = str(name)
    if repeated := {name for name in updated if updated.count(name) > 1}:
        raise FacetError(f"Programme names must differ, but {format_list(repeated)} would repeat.")
    amend(result, names=text(updated))
