"""A result as one self-contained web page."""

from __future__ import annotations

import base64
import io
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import pandas as pd
from anndata import AnnData

from facet_dask import get, pl
from facet_dask._annotated.columns import column
from facet_dask._annotated.results import Result
from facet_dask._core.components import STABLE
from facet_dask._options.docstrings import documented
from facet_dask._options.option import as_names
from facet_dask._storage.atomic import check_writable, refuse_foreign
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, logger
from facet_dask.io._export import write_text
from facet_dask.pl._style import CONVERGENCE_SIZE, MAX_GROUPS, bars_size, heatmap_size

_DEFAULT_GROUPS, _DEFAULT_COLUMNS = 40, 3
_GENES_SHOWN, _GENES_LISTED = 12, 500
# matplotlib is not thread-safe, and a batch writes reports from several threads.
_DRAWING = threading.Lock()


@documented
def write_report(
    adata: AnnData,
    path: str | os.PathLike[str],
    *,
    groupby: str | Iterable[str] | None = None,
    key: str = "facet",
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write a page that works offline: a card per programme, gene search, plots and methods.

    Parameters
    ----------
    path
        A path or an fsspec URL that ends in `.html`.
    groupby
        `obs` columns to compare the programmes with. The default is the first three categorical
        ones with at most 40 groups. Each with at most 200 values gets a heatmap.

    Returns
    -------
    Nothing. It writes the page.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.write_report(adata, "report.html", groupby="cell_type")
    """
    from jinja2 import Environment, PackageLoader, StrictUndefined

    target, result = Location.of(path, storage_options), Result.of(adata, key)
    check_page(target)
    columns = as_names(groupby) or _label_columns(adata)
    n_groups = {name: column(adata.obs, name, "groupby").nunique() for name in columns}
    programmes = get.programmes(adata, columns, key=key).reset_index()
    genes = dict(list(get.genes(adata, key=key).groupby("component")))
    cards = [
        {
            **row,
            "genes": genes[row["component"]][:_GENES_LISTED].to_dict("records")
            if row["n_genes"]
            else [],
        }
        for row in programmes.to_dict("records")
    ]
    with _DRAWING:
        figures = list(_figures(adata, key, n_groups))
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    page = environment.get_template("page.html").render(
        result=result,
        params=result.params,
        confounders=[confounder.name for confounder in result.model.confounders],
        n_cells=adata.n_obs,
        warnings=result.warnings,
        cards=cards,
        figures=figures,
        genes_shown=_GENES_SHOWN,
        stable=STABLE,
        versions={name: version(name) for name in ("anndata", "dask", "numpy", "numba")},
    )
    write_text(target, page)
    logger.info("Wrote %s.", target)


def check_page(target: Location) -> None:
    """Refuse a path that is not for a page, and so might be data."""
    if not target.name.lower().endswith((".html", ".htm")):
        raise FacetError(f"The report {target} must end in .html.")
    check_writable(target)


def page_beside(result: Location, *, overwrite: bool) -> str:
    """The default path of a result's report. A page of the user's own may be there."""
    page = replace(result, url=f"{result.url.rpartition('.')[0]}.html")
    if not overwrite:
        refuse_foreign(page, "<title>Gene programmes</title>")
    return page.url


def _label_columns(adata: AnnData) -> list[str]:
    names = [
        n for n, kind in dict(adata.obs.dtypes).items() if isinstance(kind, pd.CategoricalDtype)
    ]
    usable = [n for n in names if 1 < column(adata.obs, n, "groupby").nunique() <= _DEFAULT_GROUPS]
    return usable[:_DEFAULT_COLUMNS]


def _figures(adata: AnnData, key: str, n_groups: Mapping[str, int]) -> Iterator[dict[str, Any]]:
    """Each plot as an SVG image. The figures never touch pyplot or its windows."""
    from matplotlib.figure import Figure

    result = Result.of(adata, key)
    n_programmes = len(result.names)

    def drawn(
        caption: str, size: tuple[float, float], draw: Any, n_panels: int = 1
    ) -> dict[str, Any]:
        figure, svg = Figure(size, layout="constrained"), io.BytesIO()
        draw(figure.subplots(1, n_panels))
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
        return {"caption": caption, "svg": base64.b64encode(svg.getvalue()).decode()}

    shared: dict[str, Any] = {"key": key, "show": False}
    for name, count in n_groups.items():
        if count > MAX_GROUPS:  # Such as a depth or an age, whose R² the cards give.
            continue
        yield drawn(
            f"Mean score of each programme by {name}.",
            heatmap_size(count, n_programmes),
            lambda ax, name=name: pl.heatmap(adata, name, ax=ax, **shared),
        )
    yield drawn(
        "The variance that each programme adds to those before it.",
        bars_size(n_programmes),
        lambda ax: pl.variance(adata, ax=ax, **shared),
    )
    if result.stability is not None:
        yield drawn(
            "How alike each programme's matches are in disjoint halves of the cells.",
            bars_size(n_programmes),
            lambda ax: pl.stability(adata, ax=ax, **shared),
        )
    if result.trace is not None:
        yield drawn(
            "The course of the fit.",
            CONVERGENCE_SIZE,
            lambda axes: pl.convergence(adata, axes=axes, **shared),
            3,
        )
