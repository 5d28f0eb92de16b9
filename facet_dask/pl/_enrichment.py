"""A plot of the gene sets that each programme is enriched for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask import get
from facet_dask._annotated.gene_sets import GeneSets
from facet_dask._annotated.results import Result
from facet_dask._options.docstrings import documented
from facet_dask._options.option import check_count, check_positive
from facet_dask.errors import FacetError
from facet_dask.pl._style import (
    Save,
    finish,
    heatmap_size,
    name_columns,
    name_rows,
    note_flags,
    panels,
    programme_labels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import PathCollection

# Colours end here, or one overwhelming overlap would make all others look alike.
_SMALLEST_FDR = 1e-30
_LARGEST_DOT = 130


@documented
def enrichment(
    adata: AnnData,
    gene_sets: GeneSets | None = None,
    *,
    components: int | str | Iterable[int | str] | None = None,
    n_sets: int = 2,
    max_fdr: float = 0.01,
    key: str = "facet",
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """The best gene sets of each programme, from :func:`facet_dask.get.enrichment`, as dots.

    A dot's size shows the number of shared genes, and its colour the false discovery rate.

    Parameters
    ----------
    gene_sets
        As in :func:`facet_dask.get.enrichment`. The default is those that ship with the package.
    n_sets
        How many of its best sets each programme adds to the plot.
    max_fdr
        The false discovery rate up to which a dot is drawn.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> planted = {"first": adata.var.query("programme == 0").index}
    >>> ax = fd.pl.enrichment(adata, planted, show=False)
    """
    check_count("n_sets", n_sets)
    check_positive("max_fdr", max_fdr)
    chosen = pd.Index(Result.of(adata, key).components(components)).unique()
    table = get.enrichment(adata, gene_sets, key=key)
    table = table.assign(x=chosen.get_indexer(table["component"])).query("x >= 0 and overlap > 0")
    table = table[table["fdr"] <= max_fdr].sort_values("x", kind="stable")
    if table.empty:
        raise FacetError(
            f"No gene set is enriched at an FDR of {max_fdr:g}, so there is nothing to draw. Raise "
            "`max_fdr`, or give other `gene_sets`."
        )
    sets = pd.Index(table.groupby("x").head(n_sets)["gene_set"].unique())
    table = table.assign(y=sets.get_indexer(table["gene_set"])).query("y >= 0")
    width, height = heatmap_size(len(chosen), max(len(sets), 12))
    (ax,) = panels(1, 1, (width + 0.1, height), ax)
    most_genes = table["overlap"].max()
    surprise = -np.log10(np.maximum(table["fdr"], _SMALLEST_FDR))
    style = {"cmap": "viridis_r", "vmin": 0, "linewidths": 0, "zorder": 2}
    sizes = _dot_size(table["overlap"], most_genes)
    dots = ax.scatter(table["x"], table["y"], sizes, surprise, **style)  # type: ignore[arg-type]
    labels = np.array(programme_labels(adata, key), object)[chosen]
    name_rows(ax, sets)
    name_columns(ax, labels)
    note_flags(ax, labels)
    ax.set_xlim(-0.7, len(chosen) - 0.3)
    ax.grid(color="0.92", linewidth=0.5)
    _add_keys(ax, dots, most_genes)
    return finish(ax, show, save)


def _dot_size(n_genes: Any, most_genes: int) -> Any:
    """An area in proportion to the genes would leave a few of them too small to see."""
    return _LARGEST_DOT * np.sqrt(n_genes / most_genes)


def _add_keys(ax: Axes, dots: PathCollection, most_genes: int) -> None:
    """Both hang from the top right corner at fixed distances, whatever the plot's size."""
    from matplotlib.transforms import ScaledTranslation

    inches = ax.figure.dpi_scale_trans + ScaledTranslation(1, 1, ax.transAxes)  # type: ignore[arg-type]
    is_clipped = dots.norm.vmax == -np.log10(_SMALLEST_FDR)
    place = ax.inset_axes((0.2, -1.1, 0.12, 1.1), transform=inches)
    bar = ax.figure.colorbar(dots, cax=place, extend="max" if is_clipped else "neither")
    bar.set_label("−log₁₀ FDR", fontsize=8)
    place.tick_params(labelsize=8)
    counts = sorted({max(most_genes // share, 1) for share in (1, 3, 10)})
    keys = [ax.scatter([], [], _dot_size(n, most_genes), "0.4", linewidths=0) for n in counts]
    corner = {"loc": "upper left", "bbox_to_anchor": (0.05, -1.2), "bbox_transform": inches}
    style = {"frameon": False, "fontsize": 8, "title_fontsize": 8, "labelspacing": 0.9}
    ax.legend(keys, list(map(str, counts)), title="Genes", **corner, **style)  # type: ignore[call-overload]
