"""Plots of a study: samples by condition, a condition's effects, and where programmes recur."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.results import Result
from facet_dask._annotated.samples import ALL_CELLS, Study
from facet_dask._options.docstrings import documented
from facet_dask._options.option import as_names, check_count
from facet_dask.errors import FacetError, format_list
from facet_dask.pl._style import (
    BLUE,
    GREY,
    MAX_GROUPS,
    ORANGE,
    Save,
    bars_size,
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

_LEVEL_COLOURS = GREY, ORANGE, BLUE, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_MAX_POSITIONS, _MOST_JOINED = 100, 3
_LETTERS_PER_INCH = 11
_SIGNIFICANT = 0.05


@documented
def samples(
    adata: AnnData,
    condition: str,
    components: int | str | Iterable[int | str] | None = None,
    *,
    sample: str,
    reference: str | float | None = None,
    within: str | None = None,
    levels: str | Iterable[str] | None = None,
    min_cells: int = 5,
    ncols: int | None = None,
    key: str = "facet",
    show: bool | None = None,
    save: Save = None,
) -> list[Axes] | None:
    """Each sample's mean activity by condition: the points that `tl.compare` tests.

    A bar marks the mean of the samples. With up to three levels, a line joins each sample's points.

    Parameters
    ----------
    condition, sample, reference, within, min_cells
        As in :func:`facet_dask.tl.compare`.
    levels
        The levels to show beside the reference, such as a screen's hits. The default is all.
    ncols
        How many panels stand side by side. By default, as many as fit a page.

    Returns
    -------
    The axes, one for each programme, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> study = fd.Simulation(1_200, 2_000, 3, n_activities=1, n_donors=8, condition_effect=3)
    >>> adata = study.to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> axes = fd.pl.samples(adata, "condition", sample="donor", show=False)
    """
    result = Result.of(adata, key)
    chosen, labels = result.components(components), programme_labels(adata, key)
    study = Study.of(
        result, condition, sample, reference=reference, within=within, min_cells=min_cells
    )
    points, ticks = _arrange(study, as_names(levels))
    width = max(2.2, 0.8 + 0.2 * points["place"].nunique() * (study.numbers is None))
    ncols = min(ncols or max(int(12 // width), 1), len(chosen))
    nrows = -(-len(chosen) // ncols)
    axes = panels(nrows, ncols, (width * ncols + 1, 1.9 * nrows + 0.2))
    for ax, component in zip(axes, chosen, strict=False):
        _draw_samples(ax, points.assign(y=study.activity[points.index, component]), study)
        ax.set_title(title(f"{component}: {labels[component]}"), fontsize=8)
        if study.numbers is None:
            ax.set_xticks(range(len(ticks)), [])
            ax.set_xlim(-0.6, len(ticks) - 0.4)
    for ax in axes[len(chosen) - ncols : len(chosen)]:
        if study.numbers is None:
            name_columns(ax, ticks)
            if len(ticks) * max(map(len, ticks)) <= _LETTERS_PER_INCH * width:
                ax.tick_params(axis="x", labelrotation=0)
        else:
            ax.set_xlabel(plain([condition])[0], fontsize=9)
    for ax in axes[::ncols]:
        ax.set_ylabel("Mean activity (s.d.)", fontsize=9)
    if points["label"].nunique() > 1:
        shown = axes[0].collections[: points["label"].nunique()]
        names = plain(points.sort_values("colour")["label"].unique())
        axes[0].figure.legend(shown, names, loc="outside right upper", frameon=False, fontsize=8)
    note_flags(axes[0], (labels[component] for component in chosen))
    for ax in axes[len(chosen) :]:
        ax.remove()
    return finish(axes[: len(chosen)], show, save)


def _arrange(study: Study, wanted: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Each point's place, colour and entry in the legend, and the labels of the axis."""
    names = list(study.level_names)
    if unknown := [repr(name) for name in wanted if name not in names]:
        raise FacetError(f"`levels` names {format_list(unknown)}, which the condition lacks.")
    points = pd.DataFrame({"group": study.groups, "sample": study.samples, "level": study.levels})
    if wanted:
        points = points[points["level"].isin([0, *map(names.index, wanted)])]
    (group, groups), (level, levels) = (
        pd.factorize(points[name], sort=True) for name in ("group", "level")
    )
    if study.numbers is not None:
        place = study.numbers[points["level"]]
        return points.assign(
            place=place, colour=group + 1, label=study.group_names[groups][group]
        ), []
    if len(groups) * len(levels) > _MAX_POSITIONS:
        raise FacetError(
            f"{len(levels):,} levels in {len(groups):,} groups are too many to draw. Choose some "
            "with `levels`, or see them all with `fd.pl.effects`."
        )
    if list(study.group_names) == [ALL_CELLS]:
        colour = np.minimum(points["level"], 1)
        return points.assign(place=level, colour=colour, label=""), [names[n] for n in levels]
    place = group + 0.8 * ((level + 0.5) / len(levels) - 0.5)
    points = points.assign(place=place, colour=level, label=study.level_names[levels][level])
    return points, list(study.group_names[groups])


def _draw_samples(ax: Axes, points: pd.DataFrame, study: Study) -> None:
    from matplotlib.collections import LineCollection

    if study.numbers is None:
        gap = np.diff(np.unique(points["place"])).min(initial=1)
        spread = np.random.default_rng(0).uniform(-0.2, 0.2, study.samples.max() + 1)
        points = points.assign(x=points["place"] + gap * spread[points["sample"]])
    else:
        points = points.assign(x=points["place"])
    for colour, own in points.groupby("colour"):
        tint = _LEVEL_COLOURS[colour % len(_LEVEL_COLOURS)]
        ax.scatter(own["x"], own["y"], s=14, color=tint, linewidths=0, zorder=2)
    ends = points[["x", "y"]].to_numpy()
    same = (points[["group", "sample"]].diff() == 0).all(axis=1).to_numpy()[1:]
    # Across many labels, which have no order, lines would read as a trend.
    same = same & (study.numbers is not None or points["level"].nunique() <= _MOST_JOINED)
    segments = np.stack([ends[:-1], ends[1:]], axis=1)[same]
    ax.add_collection(LineCollection(list(segments), colors=GREY, linewidths=0.4, zorder=1))
    if study.numbers is None:
        means = points.groupby("place")["y"].mean()
        ax.hlines(means, means.index - 0.35 * gap, means.index + 0.35 * gap, "black", linewidth=1)


@documented
def effects(
    table: pd.DataFrame,
    adata: AnnData | None = None,
    *,
    max_columns: int = 50,
    key: str = "facet",
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """The table of :func:`facet_dask.tl.compare`: programmes by groups or perturbations.

    White is the reference, red is above it and blue below. A dot marks an FDR below 0.05, and
    grey what could not be tested. A single comparison is drawn as effects with their intervals.

    Parameters
    ----------
    table
        What :func:`facet_dask.tl.compare` returned, or some of its rows.
    adata
        The data that were compared, to mark the programmes that have flags.
    max_columns
        Of more groups and levels than this, show those with the smallest p-values.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> study = fd.Simulation(1_200, 2_000, 3, n_activities=1, n_donors=8, condition_effect=3)
    >>> adata = study.to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> table = fd.tl.compare(adata, "condition", sample="donor", within="cell_type")
    >>> ax = fd.pl.effects(table, show=False)
    """
    check_count("max_columns", max_columns)
    if not isinstance(table, pd.DataFrame) or table.empty or "effect" not in table:
        raise FacetError("`table` must hold at least one row of what `fd.tl.compare` returns.")
    reference = table.attrs.get("reference")
    unit = {None: "Effect (s.d.)", "": "Change per unit (s.d.)"}.get(reference)
    unit = unit or f"Difference from {reference} (s.d.)"
    if adata is not None:
        labels = zip(Result.of(adata, key).names, programme_labels(adata, key), strict=True)
        table = table.assign(name=table["name"].replace(dict(labels)))
    smallest = table.groupby(["group", "level"], sort=False, observed=True)["p_value"].min()
    smallest = smallest.dropna() if smallest.count() > 1 else smallest
    if len(smallest) == 1:
        return finish(_draw_intervals(table.sort_values("effect"), unit, ax), show, save)
    columns = smallest.index[np.sort(np.argsort(smallest.to_numpy())[:max_columns])]
    wide = table.pivot(index=["component", "name"], columns=["group", "level"])
    fdr = wide["fdr"][columns].to_numpy(float)
    effect = np.where(np.isnan(fdr), np.nan, wide["effect"][columns].to_numpy(float))
    limit = np.abs(np.nan_to_num(effect)).max() or 1
    ax = _draw_grid(effect, wide.index.get_level_values("name"), unit, ax, "RdBu_r", -limit, limit)
    rows, places = np.nonzero(fdr < _SIGNIFICANT)
    ax.scatter(places, rows, s=12, color="black", edgecolors="white", lw=0.5)
    # What all columns share goes into the title, and the rest into their labels.
    parts = columns.to_frame(index=False).astype(str)
    varies = parts.nunique() > 1
    name_columns(ax, [", ".join(row) for row in parts.loc[:, varies].to_numpy()])
    notes = [name for name in parts.iloc[0][~varies] if name != ALL_CELLS]
    notes += [f"the top {len(columns)} of {len(smallest):,}"] * (len(columns) < len(smallest))
    ax.set_title(title("; ".join([*notes, f"Dots: FDR < {_SIGNIFICANT}"]), 40), fontsize=9)
    note_flags(ax, table["name"].unique())
    return finish(ax, show, save)


def _draw_intervals(table: pd.DataFrame, unit: str, given: Axes | None) -> Axes:
    (ax,) = panels(1, 1, bars_size(len(table) + 2), given)
    rows, colours = range(len(table)), np.where(table["fdr"] < _SIGNIFICANT, ORANGE, GREY)
    ax.axvline(0, color="black", linewidth=0.6)
    ax.hlines(rows, table["ci_low"], table["ci_high"], list(colours))
    ax.scatter(table["effect"], rows, s=16, color=colours, zorder=3)
    name_rows(ax, table["name"])
    ax.set_xlabel(plain([unit])[0])
    shown = [name for name in table.iloc[0][["level", "group"]].astype(str) if name != ALL_CELLS]
    ax.set_title(title(f"{', '.join(shown)}; orange: FDR < {_SIGNIFICANT}", 40), fontsize=9)
    note_flags(ax, table["name"])
    return ax


@documented
def recurrence(
    adata: AnnData,
    *,
    key: str = "recurrent",
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """Programmes by samples: how alike a sample's own version of each is. White means it has none.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(1_200, 2_000, 4, n_donors=4).to_anndata()
    >>> fd.tl.recurrent(adata, "donor")
    >>> ax = fd.pl.recurrence(adata, show=False)
    """
    result = Result.of(adata, key)
    if (found := result.recurrence) is None:
        raise FacetError(f"The result {key!r} is not from `fd.tl.recurrent`. Set `key`.")
    labels = programme_labels(adata, key)
    names = [f"{label} ({n})" for label, n in zip(labels, found.n_samples, strict=True)]
    rows = np.argsort(-found.n_samples, kind="stable")
    values, names = found.similarity.T[rows], [names[row] for row in rows]
    ax = _draw_grid(values, names, "Cosine with the programme", ax, "Blues", 0, 1)
    ax.set_ylabel("Programme (samples)")
    name_columns(ax, found.samples if len(found.samples) <= MAX_GROUPS else [])
    ax.set_xlabel(plain([found.sample])[0])
    note_flags(ax, labels)
    return finish(ax, show, save)


def _draw_grid(
    values: Any, names: Any, unit: str, given: Axes | None, colours: str, low: float, high: float
) -> Axes:
    n_rows, n_columns = values.shape
    (ax,) = panels(1, 1, heatmap_size(min(max(n_columns, 6), MAX_GROUPS), n_rows + 2), given)
    edges = np.arange(n_columns + 1) - 0.5, np.arange(n_rows + 1) - 0.5
    image = ax.pcolormesh(*edges, values, cmap=colours, vmin=low, vmax=high)
    ax.set_facecolor("0.85")
    ax.spines[:].set_visible(False)
    name_rows(ax, names)
    colour_bar(ax, image, title(unit, 24))
    return ax
