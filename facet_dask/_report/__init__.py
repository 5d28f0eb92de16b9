"""A result as one self-contained web page."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from anndata import AnnData

from facet_dask._annotated.results import Result
from facet_dask._options.docstrings import documented
from facet_dask._options.option import as_names
from facet_dask._report.methods import is_projected
from facet_dask._report.page import render
from facet_dask._storage.atomic import check_writable, refuse_foreign
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, logger
from facet_dask.io._export import write_text

# Every release's pages have this near their top.
_MARK = '<link rel="icon" href="data:,">\n<title>Gene programmes'


@documented
def write_report(
    adata: AnnData,
    path: str | os.PathLike[str],
    *,
    groupby: str | Iterable[str] | None = None,
    title: str | None = None,
    key: str = "facet",
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write one page that works offline: the programmes, which to trust, their genes, and methods.

    It shows what the result holds, and reads no counts. Run :func:`facet_dask.tl.stability`,
    :func:`facet_dask.tl.members` and :func:`facet_dask.tl.compare` first to have them in it.

    Parameters
    ----------
    path
        A path or an fsspec URL that ends in `.html`.
    groupby
        `obs` columns to compare the programmes with. The default is those that explain most: up to
        six of labels, and three of numbers.
    title
        The name of the data. The default is `uns["title"]`, or the name of the input or the page.

    Returns
    -------
    Nothing. It writes the page.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.write_report(adata, "report.html", title="Simulated cells")
    """
    target, result = Location.of(path, storage_options), Result.of(adata, key)
    check_page(target)
    if not adata.n_obs:
        raise FacetError("The data have no cells to report on. Score some with `fd.tl.project`.")
    write_text(target, render(result, title or _name_of(result, target), as_names(groupby)))
    logger.info("Wrote %s.", target)


def _name_of(result: Result, page: Location) -> str:
    """Never a whole path: the page is for sending to others."""
    if isinstance(title := result.adata.uns.get("title"), str) and title:
        return title
    fitted = None if is_projected(result) else result.input
    if source := fitted or getattr(result.adata, "filename", None):
        return re.split(r"[/\\]", str(source).rstrip("/"))[-1]
    return page.name.rpartition(".")[0]


def check_page(target: Location) -> None:
    """Refuse a path that is not for a page, and so might be data."""
    if not target.name.lower().endswith((".html", ".htm")):
        raise FacetError(f"The report {target} must end in .html.")
    check_writable(target)


def page_beside(result: Location, *, overwrite: bool) -> str:
    """The default path of a result's report. A page of the user's own may be there."""
    page = replace(result, url=f"{result.url.rpartition('.')[0]}.html")
    if not overwrite:
        refuse_foreign(page, _MARK)
    return page.url
