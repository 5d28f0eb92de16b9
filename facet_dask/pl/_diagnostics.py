"""Plots of how much to trust a fit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.results import Result
from facet_dask._core.components import STABLE
from facet_dask._options.docstrings import documented
from facet_dask.errors import FacetError
from facet_dask.pl._style import (
    BLUE,
    CONVERGENCE_SIZE,
    GREY,
    ORANGE,
    Save,
    bars_size,
    finish,
    name_rows,
    note_flags,
    panels,
    programme_labels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@documented
def variance(
    adata: AnnData,
    *,
    key: str = "facet",
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """The share of the selected genes' variance that each programme adds to those before it.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> ax = fd.pl.variance(adata, show=False)
    """
    result = Result.of(adata, key)
    ax = _bars(result, 100 * np.asarray(result.variance_ratio), BLUE, ax)
    ax.set_xlabel("Variance (%)" if result.method == "imported" else "Variance added (%)")
    return finish(ax, show, save)


@documented
def stability(
    adata: AnnData,
    *,
    key: str = "facet",
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """Each programme's stability, from :func:`facet_dask.tl.stability`. Unstable ones are grey.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.tl.stability(adata, n_refits=4)
    >>> ax = fd.pl.stability(adata, show=False)
    """
    result = Result.of(adata, key)
    if result.stability is None:
        raise FacetError("The result has no stability yet. Run `fd.tl.stability`.")
    values = np.asarray(result.stability)
    ax = _bars(result, values, np.where(values >= STABLE, BLUE, GREY), ax)
    ax.axvline(STABLE, color="black", linestyle=":", linewidth=1)
    ax.set(xlim=(0, 1), xlabel="Stability (cosine between halves)")
    ax.locator_params(axis="x", steps=[2.5, 5])
    return finish(ax, show, save)


def _bars(result: Result, values: Any, colours: Any, ax: Axes | None) -> Axes:
    (ax,) = panels(1, 1, bars_size(len(values)), ax)
    ax.barh(range(len(values)), values, color=colours)
    name_rows(ax, labels := programme_labels(result.adata, result.key))
    note_flags(ax, labels)
    return ax


@documented
def convergence(
    adata: AnnData,
    *,
    key: str = "facet",
    axes: Any = None,
    show: bool | None = None,
    save: Save = None,
) -> list[Axes] | None:
    """The objective and the residual by iteration, and the genes in each pass, on three `axes`.

    Parameters
    ----------
    axes
        Three axes to draw on. The default is a new figure.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> axes = fd.pl.convergence(adata, show=False)
    """
    from matplotlib.ticker import MaxNLocator

    result = Result.of(adata, key)
    if result.trace is None or result.identified_at is None:
        raise FacetError(f"The result {key!r} is not from an iterative method, so it has no trace.")
    objective, residual, genes = drawn = panels(1, 3, CONVERGENCE_SIZE, axes)
    objective.plot(result.trace["objective"], color=BLUE)
    objective.set(xlabel="Iteration", ylabel="Objective")
    residual.semilogy(np.maximum(result.trace["residual"], 1e-16), color=BLUE)
    residual.axvline(result.identified_at, color=ORANGE, linestyle=":")
    residual.set(xlabel="Iteration", ylabel="Relative residual")
    residual.set_title(f"Genes settled at {result.identified_at}", color=ORANGE, fontsize=9)
    genes.bar(np.arange(result.n_passes) + 1, result.genes_per_pass, color=BLUE)
    genes.set(xlabel="Pass over the cells", ylabel="Genes")
    for ax in drawn:
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return finish(drawn, show, save)


@documented
def tuning(
    table: pd.DataFrame, *, show: bool | None = None, save: Save = None
) -> list[Axes] | None:
    """The table of :func:`facet_dask.tl.tune`, with the recommended setting ringed.

    Parameters
    ----------
    table
        What :func:`facet_dask.tl.tune` returned.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> axes = fd.pl.tuning(fd.tl.tune(adata, [2, 4]), show=False)
    """
    measures = {
        "heldout_variance": ("Held-out variance (%)", 100),
        "stability": ("Mean stability", 1),
        "n_stable": ("Stable programmes", 1),
    }
    axes, best = panels(1, 3, (9.5, 2.8)), table[table["recommended"]]
    for ax, (measure, (label, factor)) in zip(axes, measures.items(), strict=True):
        for n_genes, rows in table.groupby("genes_per_comp", sort=False):
            ax.plot(
                rows["n_comps"],
                factor * rows[measure],
                "o-",
                markersize=4,
                label="Sizes from the data" if n_genes == "auto" else f"{n_genes} genes",
            )
        ring = {"s": 140, "facecolors": "none", "edgecolors": "black", "zorder": 3}
        ax.scatter(best["n_comps"], factor * best[measure], label="Recommended", **ring)  # type: ignore[arg-type]
        ax.set(xlabel="Programmes", ylabel=label)
        ax.locator_params(axis="x", integer=True)
        ax.margins(0.08)
    axes[-1].locator_params(axis="y", integer=True)
    axes[0].legend(frameon=False, fontsize=8)
    return finish(axes, show, save)
