"""Plots of what the programmes are, and where they are active."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.columns import column
from facet_dask._annotated.results import Result, ranked_rows
from facet_dask._options.docstrings import documented
from facet_dask.errors import FacetError
from facet_dask.pl._style import (
    BLUE,
    MAX_GROUPS,
    ORANGE,
    Save,
    finish,
    heatmap_size,
    name_rows,
    panels,
    plain,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@documented
def loadings(
    adata: AnnData,
    components: int | str | Iterable[int | str] | None = None,
    *,
    n_genes: int = 10,
    ncols: int = 5,
    key: str = "facet",
    show: bool | None = None,
    save: Save = None,
) -> list[Axes] | None:
    """The strongest genes of each programme, or of those given by number or name.

    Parameters
    ----------
    n_genes
        How many genes to show for each programme.
    ncols
        How many panels stand side by side.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> axes = fd.pl.loadings(adata, [0, 1], show=False)
    """
    result = Result.of(adata, key)
    chosen, symbols = result.components(components), result.model.symbols
    ncols = min(ncols, len(chosen))
    nrows = -(-len(chosen) // ncols)
    axes = panels(nrows, ncols, (2.5 * ncols, (0.17 * n_genes + 0.7) * nrows))
    for ax, component in zip(axes, chosen, strict=False):
        rows = ranked_rows(result.model.loadings[:, component])[:n_genes]
        values = result.model.loadings[rows, component]
        ax.barh(range(len(rows)), values, color=np.where(values > 0, BLUE, ORANGE))
        name_rows(ax, symbols[rows] if len(rows) else ["(empty)"])
        ax.tick_params(axis="x", labelsize=8)
        for label in ax.get_yticklabels():
            label.set_fontstyle("italic")
        ax.set_title(plain([f"{component}: {result.names[component]}"])[0], fontsize=8, loc="right")
    for ax in axes[len(chosen) - ncols : len(chosen)]:
        ax.set_xlabel("Loading", fontsize=9)
    for ax in axes[len(chosen) :]:
        ax.remove()
    return finish(axes[: len(chosen)], show, save)


@documented
def heatmap(
    adata: AnnData,
    groupby: str,
    *,
    key: str = "facet",
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """Each programme's mean score in each group of an `obs` column, in standard deviations.

    Parameters
    ----------
    groupby
        An `obs` column of labels.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> ax = fd.pl.heatmap(adata, "cell_type", show=False)
    """
    result = Result.of(adata, key)
    groups = pd.Categorical(column(adata.obs, groupby, "groupby")).remove_unused_categories()
    if not 0 < len(groups.categories) <= MAX_GROUPS:
        raise FacetError(
            f"`groupby` must have 1 to {MAX_GROUPS} groups, not {len(groups.categories):,}."
        )
    scores = pd.DataFrame(result.scores)
    means = (scores.groupby(groups, observed=True).mean() - scores.mean()) / scores.std()
    (ax,) = panels(1, 1, heatmap_size(*means.shape), ax)
    # A rare group can be ten deviations out, and would wash out all the others.
    image = ax.pcolormesh(
        np.arange(len(means)),
        np.arange(means.shape[1]),
        means.fillna(0).T,
        cmap="RdBu_r",
        vmin=-3,
        vmax=3,
    )
    name_rows(ax, result.names)
    ax.set_xticks(
        range(len(means)),
        plain(means.index),
        rotation=45,
        ha="right",
        rotation_mode="anchor",
        fontsize=8,
    )
    ax.set_xlabel(plain([groupby])[0])
    ax.spines[:].set_visible(False)
    bar = ax.figure.colorbar(image, ax=ax, shrink=0.6, extend="both", label="Mean score (s.d.)")
    bar.solids.set_rasterized(False)  # type: ignore[union-attr]
    return finish(ax, show, save)


@documented
def embedding(
    adata: AnnData,
    components: int | str | Iterable[int | str] | None = None,
    *,
    basis: str = "umap",
    key: str = "facet",
    show: bool | None = None,
    **scatter_options: Any,
) -> Any:
    """Colour a UMAP, or another `basis`, by programme.

    Parameters
    ----------
    basis
        The embedding in `obsm`, with or without its `X_`.
    **scatter_options
        Any further keywords of :func:`scanpy.pl.embedding`, which draws it.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> axes = fd.pl.embedding(adata, [0, 1], basis="facet", show=False)
    """
    import scanpy

    result = Result.of(adata, key)
    slot = next((name for name in (f"X_{basis}", basis) if name in adata.obsm), None)
    if slot is None:
        raise FacetError(f"The data have no embedding {basis!r}. Run `sc.tl.umap`, or set `basis`.")
    chosen = result.components(components)
    names = plain(result.names[chosen])
    scores = pd.DataFrame(result.scores[:, chosen], np.arange(adata.n_obs).astype(str), names)
    view = AnnData(obs=scores, obsm={slot: np.asarray(adata.obsm[slot])})
    return scanpy.pl.embedding(view, basis, color=names, show=show, **scatter_options)
