"""What the plots share."""

from __future__ import annotations

import os
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from anndata import AnnData

from facet_dask import get
from facet_dask._storage.atomic import staged
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, format_list

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Save: TypeAlias = "str | os.PathLike[str] | None"

# Okabe and Ito's colours, which colour-blind readers tell apart.
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#999999"
MAX_GROUPS = 200
CONVERGENCE_SIZE = 9, 2.6
_ROW_INCHES = 0.19
_FLAG = " †"
_LONGEST_NAME = 80
_OURS = "facet-dask"


def bars_size(n_programmes: int) -> tuple[float, float]:
    """As all sizes here, it is without the names, for which `finish` makes room."""
    return 3.2, 0.8 + _ROW_INCHES * n_programmes


def heatmap_size(n_groups: int, n_programmes: int) -> tuple[float, float]:
    return 1.4 + 0.22 * n_groups, 0.7 + _ROW_INCHES * max(n_programmes, 6)


def adopt(figure: Figure) -> None:
    """Mark a figure as made by us, so that it may be resized and given a footnote."""
    figure.set_gid(_OURS)


def panels(n_rows: int, n_columns: int, size: tuple[float, float], given: Any = None) -> list[Axes]:
    """Axes in a new figure, or the caller's."""
    if given is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=size, layout="constrained")
        adopt(figure)
        given = figure.subplots(n_rows, n_columns, squeeze=False)
    axes = list(np.ravel(given))
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(False)
        ax.tick_params(labelsize=8)
        ax.xaxis.label.set_fontsize(9)
        ax.yaxis.label.set_fontsize(9)
    return axes


def plain(labels: Iterable[Any]) -> list[str]:
    """Names as they are: matplotlib would read text between dollar signs as a formula."""
    return [str(label).replace("$", r"\$") for label in labels]


def title(text: str, width: int = 32) -> str:
    """Plain text in short lines. A name breaks after its plus signs."""
    lines = textwrap.wrap(
        text.replace("+", "+\t"),
        width,
        expand_tabs=False,
        replace_whitespace=False,
        break_on_hyphens=False,
    )
    return plain(["\n".join(lines).replace("\t", "")])[0]


def _tick_names(names: Iterable[Any]) -> list[str]:
    half = _LONGEST_NAME // 2
    return plain(
        f"{n[:half]}…{n[-half:]}" if len(n) > _LONGEST_NAME else n for n in map(str, names)
    )


def name_rows(ax: Axes, names: Iterable[Any]) -> None:
    """Label one row for each name, from the top down."""
    labels = _tick_names(names)
    ax.set_yticks(range(len(labels)), labels, fontsize=8)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def name_columns(ax: Axes, names: Iterable[Any]) -> None:
    """Label one column for each name. Upright names need no room at the sides, however long."""
    labels = _tick_names(names)
    ax.set_xticks(range(len(labels)), labels, fontsize=8, rotation=90)


def programme_labels(adata: AnnData, key: str) -> list[str]:
    """The programmes' names, with a dagger after those that have flags."""
    table = get.programmes(adata, key=key)
    return [name + _FLAG * bool(flags) for name, flags in table[["name", "flags"]].to_numpy()]


def note_flags(ax: Axes, labels: Iterable[str]) -> None:
    """Explain the dagger, if a label has one. A figure of the caller's keeps its own margins."""
    if ax.figure.get_gid() == _OURS and any(label.endswith(_FLAG) for label in labels):
        ax.figure.supxlabel("† Flagged as doubtful", x=0.01, ha="left", fontsize=7, color="0.3")


def colour_bar(ax: Axes, image: Any, label: str, extend: str = "neither") -> None:
    """Its size is the same beside any heat map."""
    height = ax.get_position().height * ax.figure.bbox.height / ax.figure.dpi
    shape: dict[str, Any] = {
        "shrink": min(1.5 / height, 1),
        "aspect": 12,
        "fraction": 0.3,
        "anchor": (0, 0.5),
    }
    bar = ax.figure.colorbar(image, ax=ax, extend=extend, pad=0.02, **shape)
    bar.set_label(label, fontsize=8)
    bar.ax.tick_params(labelsize=8)
    bar.solids.set_rasterized(False)  # type: ignore[union-attr]


def finish(axes: Any, show: bool | None, save: Save) -> Any:
    drawn = axes if isinstance(axes, list) else [axes]
    figure = drawn[0].figure.figure  # The axes may be in a subfigure.
    if figure.get_gid() == _OURS:
        _make_room_for_names(figure, drawn)
    if save is not None:
        _save(figure, Location.of(save))
    scanpy = sys.modules.get("scanpy")
    if not (show if show is not None else scanpy is None or scanpy.settings.autoshow):
        return axes
    from matplotlib import pyplot

    pyplot.show()
    return None


def _make_room_for_names(figure: Figure, axes: list[Axes]) -> None:
    """Enlarge a figure by the longest names in each column and row of its panels."""
    from matplotlib.ticker import FixedLocator

    widths, heights = defaultdict[int, float](float), defaultdict[int, float](float)

    def extents(axis: Any) -> list[Any]:
        is_named = isinstance(axis.get_major_locator(), FixedLocator)
        return [label.get_window_extent() for label in axis.get_ticklabels() if is_named]

    for ax in axes:
        if place := ax.get_subplotspec():
            row, column = place.rowspan.start, place.colspan.start
            widths[column] = max([widths[column], *(box.width for box in extents(ax.yaxis))])
            heights[row] = max([heights[row], *(box.height for box in extents(ax.xaxis))])
    room = np.array([sum(widths.values()), sum(heights.values())]) / figure.dpi
    figure.set_size_inches(figure.get_size_inches() + room)


def _save(figure: Figure, target: Location) -> None:
    if not PurePosixPath(target.name).suffix:  # As matplotlib does.
        target = target.parent / f"{target.name}.{figure.canvas.get_default_filetype()}"
    formats = figure.canvas.get_supported_filetypes()
    if (suffix := PurePosixPath(target.name).suffix[1:].lower()) not in formats:
        raise FacetError(f"`save` must end in a format: {format_list(sorted(formats), 20)}.")
    with staged(target) as draft:
        figure.savefig(draft.url, format=suffix, dpi=300, bbox_inches="tight")
