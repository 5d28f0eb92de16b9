"""Plots of what the programmes are, and where they are active."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.columns import column
from facet_dask._annotated.results import Result, ranked_rows
from facet_dask._core.types import Floats
from facet_dask._options.docstrings import documented
from facet_dask._options.option import as_names, check_count
from facet_dask.errors import FacetError
from facet_dask.pl._layout import (
    Sections,
    activity_limits,
    alike_together,
    along_diagonal,
    correlations_of,
    embedding_slot,
    has_own_order,
    heat_limit,
    is_spatial,
    of_scored_cells,
    positions_in,
    section_column,
    some_cells,
)
from facet_dask.pl._style import (
    BLUE,
    MAX_GROUPS,
    ORANGE,
    Save,
    adopt,
    colour_bar,
    finish,
    heatmap_size,
    name_columns,
    name_rows,
    note_flags,
    panels,
    plain,
    programme_labels,
    title,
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
    check_count("n_genes", n_genes)
    check_count("ncols", ncols)
    result, labels = Result.of(adata, key), programme_labels(adata, key)
    chosen, symbols = result.components(components), result.model.symbols
    titles = {number: title(f"{number}: {labels[number]}", 26) for number in chosen}
    ncols = min(ncols, len(chosen))
    nrows = -(-len(chosen) // ncols)
    n_rows = min(n_genes, np.count_nonzero(result.model.loadings[:, chosen], axis=0).max())
    n_lines = max(text.count("\n") + 1 for text in titles.values())
    axes = panels(nrows, ncols, (1.7 * ncols, (0.16 * (n_rows + n_lines) + 0.45) * nrows + 0.3))
    for ax, component in zip(axes, chosen, strict=False):
        rows = ranked_rows(result.model.loadings[:, component])[:n_genes]
        values = result.model.loadings[rows, component]
        ax.barh(range(len(rows)), values, color=np.where(values > 0, BLUE, ORANGE))
        name_rows(ax, symbols[rows] if len(rows) else ["(empty)"])
        ax.set_ylim(max(n_rows, 1) - 0.5, -0.5)
        for label in ax.get_yticklabels():
            label.set_fontstyle("italic")
        ax.set_title(titles[component], fontsize=8, loc="right")
    for ax in axes[len(chosen) - ncols : len(chosen)]:
        ax.set_xlabel("Loading", fontsize=9)
    for ax in axes[len(chosen) :]:
        ax.remove()
    note_flags(axes[0], [labels[number] for number in chosen])
    return finish(axes[: len(chosen)], show, save)


@documented
def heatmap(
    adata: AnnData,
    groupby: str | Iterable[str],
    *,
    key: str = "facet",
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """Each programme's mean activity in groups of cells, in standard deviations from the average.

    Alike groups stand together, unless they are numbers or ordered categories. Programmes follow
    the group in which they are highest. A dagger marks those with flags.

    Parameters
    ----------
    groupby
        An `obs` column of labels, or several.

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
    result = of_scored_cells(Result.of(adata, key))
    if not (columns := list(dict.fromkeys(as_names(groupby)))):
        raise FacetError("`groupby` must name at least one column.")
    blocks = [_group_means(result, name) for name in columns]
    means = np.hstack([block.to_numpy() for block in blocks])
    order, limit, labels = along_diagonal(means), heat_limit(means), programme_labels(adata, key)
    ax = _draw_grid(means[order], limit, "Mean activity (s.d.)", [labels[n] for n in order], ax)
    if len(columns) == 1:
        name_columns(ax, blocks[0].columns)
        ax.set_xlabel(title(columns[0], 20 + 3 * means.shape[1]))
    else:
        pairs = zip(columns, blocks, strict=True)
        name_columns(ax, [f"{name}: {group}" for name, block in pairs for group in block])
    for edge in np.cumsum([block.shape[1] for block in blocks[:-1]]):
        ax.axvline(edge - 0.5, color="black", linewidth=0.8)
    return finish(ax, show, save)


def _group_means(result: Result, name: str) -> pd.DataFrame:
    """Programmes × groups, with the groups in the order in which they are drawn."""
    values = column(result.adata.obs, name, "groupby")
    groups = pd.Categorical(values).remove_unused_categories()
    if not 0 < len(groups.categories) <= MAX_GROUPS:
        raise FacetError(
            f"`groupby` must have 1 to {MAX_GROUPS} groups, not {len(groups.categories):,}."
        )
    scores = pd.DataFrame(result.scores)
    means = (scores.groupby(groups, observed=True).mean() - scores.mean()) / scores.std()
    means = means.fillna(0)
    return (means if has_own_order(values) else means.iloc[alike_together(means.to_numpy())]).T


def _draw_grid(
    values: Floats, limit: float, unit: str, labels: list[str], given: Axes | None
) -> Axes:
    n_rows, n_columns = values.shape
    (ax,) = panels(1, 1, heatmap_size(n_columns, n_rows), given)
    edges = np.arange(n_columns + 1) - 0.5, np.arange(n_rows + 1) - 0.5
    image = ax.pcolormesh(*edges, values, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    name_rows(ax, labels)
    note_flags(ax, labels)
    colour_bar(ax, image, unit, "both" if np.abs(values).max() > 1.001 * limit else "neither")
    return ax


@documented
def correlations(
    adata: AnnData,
    *,
    key: str = "facet",
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """The correlations between programmes' activities, with alike programmes side by side.

    They come from a sample of at most 100,000 cells.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> ax = fd.pl.correlations(adata, show=False)
    """
    values = correlations_of(of_scored_cells(Result.of(adata, key)).scores)
    order, labels = alike_together(values), programme_labels(adata, key)
    labels = [labels[number] for number in order]
    ax = _draw_grid(values[np.ix_(order, order)], 1, "Correlation", labels, ax)
    name_columns(ax, labels)
    return finish(ax, show, save)


@documented
def embedding(
    adata: AnnData,
    components: int | str | Iterable[int | str] | None = None,
    *,
    basis: str = "umap",
    sections: str | None = None,
    max_cells: int = 100_000,
    key: str = "facet",
    show: bool | None = None,
    save: Save = None,
    **scatter_options: Any,
) -> Any:
    """Colour a UMAP, a tissue or another `basis` by each programme's activity.

    Grey is the average cell, red is above it and blue below.

    Parameters
    ----------
    basis
        The embedding in `obsm`, with or without its `X_`.
    sections
        An `obs` column whose groups are drawn side by side, on one scale. For a spatial `basis` the
        default is the column that holds the keys of `uns["spatial"]`, or one with a name such as
        `library_id`, `section`, `sample` or `batch`. `""` draws all cells together.
    max_cells
        Of more cells than this, a random sample is drawn.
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

    check_count("max_cells", max_cells)
    result, labels = of_scored_cells(Result.of(adata, key)), programme_labels(adata, key)
    adata = result.adata
    if (slot := embedding_slot(adata, basis)) is None:
        raise FacetError(f"The data have no embedding {basis!r}. Run `sc.tl.umap`, or set `basis`.")
    chosen, rows = result.components(components), some_cells(adata.n_obs, max_cells)
    sections = section_column(adata) if sections is None and is_spatial(slot) else sections
    placed = None
    if sections:
        groups = column(adata.obs, sections, "sections").iloc[rows]
        placed = Sections.side_by_side(positions_in(adata, slot)[rows], groups)
    positions = placed.positions if placed else np.asarray(adata.obsm[slot])[rows]
    scores = result.scores[np.ix_(rows, chosen)]
    names = [f"programme {place}" for place in range(len(chosen))]
    view = AnnData(obs=pd.DataFrame(scores, rows.astype(str), names), obsm={slot: positions})
    options: dict[str, Any] = {
        "title": [title(labels[number], 50) for number in chosen],
        "frameon": False,
    }
    if not scatter_options.keys() & {"cmap", "color_map", "norm", "vmin", "vmax", "vcenter"}:
        limits = activity_limits(scores)
        options |= {"cmap": "coolwarm", "vmin": list(-limits), "vmax": list(limits)}
    drawn = scanpy.pl.embedding(view, basis, color=names, show=False, **options | scatter_options)
    is_figure = scatter_options.get("return_fig")
    axes = [ax for ax in drawn.axes if ax.get_label() != "<colorbar>"] if is_figure else drawn
    for ax in np.ravel(axes):
        _label_map(ax)
        if placed or is_spatial(slot):
            _as_tissue(ax, placed)
    if scatter_options.get("ax") is None:
        adopt(np.ravel(axes)[0].figure)
        note_flags(np.ravel(axes)[0], [labels[number] for number in chosen])
    return finish(axes, False if is_figure else show, save) and drawn


def _label_map(ax: Axes) -> None:
    ax.title.set_fontsize(9)
    for bar in filter(None, (cells.colorbar for cells in ax.collections)):
        bar.set_label("Activity", fontsize=8)
        bar.ax.tick_params(labelsize=8)


def _as_tissue(ax: Axes, placed: Sections | None) -> None:
    """Keep distances true and, as in an image, let y run downwards."""
    ax.set_aspect("equal")
    ax.yaxis.set_inverted(True)
    if placed:
        ax.margins(y=0.1)
        width = 48 // len(np.unique(placed.corners[:, 0]))
        for name, (x, y) in zip(placed.names, placed.corners, strict=True):
            short = name if len(name) <= width else f"…{name[-width:]}"
            ax.annotate(plain([short])[0], (x, y), (0, 4), textcoords="offset points", fontsize=7)
