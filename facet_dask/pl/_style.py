"""What the plots share."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Save: TypeAlias = "str | os.PathLike[str] | None"

# Okabe and Ito's colours, which colour-blind readers tell apart.
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#999999"
MAX_GROUPS = 200
CONVERGENCE_SIZE = 9, 2.6
_ROW_INCHES = 0.21


def bars_size(n_programmes: int) -> tuple[float, float]:
    return 5, 0.8 + _ROW_INCHES * n_programmes


def heatmap_size(n_groups: int, n_programmes: int) -> tuple[float, float]:
    return 3.4 + 0.27 * n_groups, 1.6 + _ROW_INCHES * n_programmes


def panels(n_rows: int, n_columns: int, size: tuple[float, float], given: Any = None) -> list[Axes]:
    """Axes in a new figure, or the caller's."""
    if given is None:
        from matplotlib import pyplot

        given = pyplot.subplots(
            n_rows, n_columns, figsize=size, layout="constrained", squeeze=False
        )[1]
    axes = list(np.ravel(given))
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(False)
    return axes


def plain(labels: Iterable[Any]) -> list[str]:
    """Names as they are: matplotlib would read text between dollar signs as a formula."""
    return [str(label).replace("$", r"\$") for label in labels]


def name_rows(ax: Axes, names: Iterable[Any]) -> None:
    """Label one row for each name, from the top down."""
    labels = plain(names)
    ax.set_yticks(range(len(labels)), labels, fontsize=8)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def finish(axes: Any, show: bool | None, save: Save) -> Any:
    figure = (axes[0] if isinstance(axes, list) else axes).figure
    if save is not None:
        figure.savefig(save, dpi=300, bbox_inches="tight")
    scanpy = sys.modules.get("scanpy")
    if not (show if show is not None else scanpy is None or scanpy.settings.autoshow):
        return axes
    from matplotlib import pyplot

    pyplot.show()
    return None
