"""Heat maps as tables, whose names stay text of a legible size on any screen."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from facet_dask._core.types import Floats, Indices, Mask

# So many columns fit the width of a printed page.
_COLUMNS_ON_A_PAGE = 30
#: Shades on each side of zero.
SHADES = 12
_BLUE_TO_RED = [(5, 75, 145), (105, 170, 210), (240, 240, 240), (240, 140, 105), (160, 10, 35)]
#: Red, green and blue of each shade, from the lowest value to the highest.
PALETTE = np.column_stack(
    [
        np.interp(np.linspace(0, 4, 2 * SHADES + 1), range(5), part)
        for part in np.array(_BLUE_TO_RED).T
    ]
).astype(np.uint8)


def shades_of(values: Floats, limit: float) -> Indices:
    """Rows of the palette. A missing value gets the one beyond its end."""
    shades = np.rint(np.clip(values / limit, -1, 1) * SHADES) + SHADES
    return np.nan_to_num(shades, nan=len(PALETTE)).astype(np.intp)


class Square(NamedTuple):
    value: float
    shade: int
    is_marked: bool


@dataclass(frozen=True)
class Grid:
    """`values` is programmes × columns, and the programmes are drawn in `order`."""

    values: Floats
    columns: list[str]
    order: Indices
    limit: float
    marked: Mask | None = None

    @property
    def is_signed(self) -> bool:
        return bool((self.values < 0).any())

    @property
    def is_clipped(self) -> bool:
        return bool((np.abs(self.values) > 1.001 * self.limit).any())

    def parts(self) -> Iterator[tuple[list[str], list[tuple[int, list[Square]]]]]:
        """The names and rows of each table. A wide grid is cut into several."""
        marked = np.zeros(self.values.shape, bool) if self.marked is None else self.marked
        layers = self.values, shades_of(self.values, self.limit), marked
        count = len(self.columns)
        for part in np.array_split(np.arange(count), -(-count // _COLUMNS_ON_A_PAGE)):
            rows = [
                (row, list(map(Square, *(layer[row, part].tolist() for layer in layers))))
                for row in self.order.tolist()
            ]
            yield [self.columns[place] for place in part], rows
