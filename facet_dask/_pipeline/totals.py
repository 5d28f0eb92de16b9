"""The cells' totals: how they are spread, and the pass that gives each one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from facet_dask._core.types import Floats, Mask
from facet_dask._engine.job import BlockView
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels.scales import BIN_WIDTH, N_BINS, SMALLEST_TOTAL, cell_totals

_CENTRES = SMALLEST_TOTAL * np.exp((np.arange(N_BINS) + 0.5) * BIN_WIDTH)
_FEWEST_IN_A_PEAK, _FEWEST_IN_A_GROUP = 3, 10
# In bins. A shared total may lie on an edge, and dropping rare genes widens it to a few percent.
_EXACT, _NEARLY = 2, 8


@dataclass(frozen=True, eq=False)
class Totals:
    """A histogram: the number of cells in each bin, and the sum of their totals."""

    cells: Floats
    sums: Floats | None = None

    def quantile(self, share: float) -> float:
        """It is 0 if there are no cells."""
        return float(_CENTRES[_quantile(self.cells, share)]) if self.cells.any() else 0.0

    def holding(self, share: float) -> float:
        """The total above which the cells hold this share of all counts."""
        return Totals(self.cells * _CENTRES).quantile(1 - share)

    def below(self, total: float) -> float:
        return float(self.cells[: np.searchsorted(_CENTRES, total)].sum())

    @property
    def spread(self) -> float:
        """The logarithm of the ratio between the ninth decile and the first."""
        return BIN_WIDTH * (_quantile(self.cells, 0.9) - _quantile(self.cells, 0.1))

    @cached_property
    def peaks(self) -> list[tuple[float, float]]:
        """Totals that cells share, each after the number of those cells. The largest is first."""
        return [(count, self._mean(bins)) for count, bins in self._windows(_EXACT, 10)]

    @property
    def has_peak(self) -> bool:
        needed = max(0.1 * self.cells.sum(), _FEWEST_IN_A_GROUP)
        return bool(self.peaks and self.peaks[0][0] >= needed)

    @property
    def shared_by_most(self) -> float:
        """The total that more than half of the cells have, or 0."""
        return self.peaks[0][1] if self.peaks and 2 * self.peaks[0][0] > self.cells.sum() else 0.0

    @cached_property
    def has_groups(self) -> bool:
        """Whether the cells fall into groups that are tighter than kinds of cell would be."""
        tight = [found for found in self._windows(_NEARLY, 4) if found[0] >= _FEWEST_IN_A_GROUP]
        starts = [bins.start for _, bins in tight]
        if sum(count for count, _ in tight) > 0.8 * self.cells.sum() and np.ptp(starts) > 20:
            return True
        below = np.cumsum(self.cells)[:-1]
        above = self.cells.sum() - below
        if not (allowed := np.minimum(below, above) >= _FEWEST_IN_A_GROUP).any():
            return False
        # Otsu's split, which puts the most variance between two groups.
        moments = np.cumsum(self.cells * np.arange(N_BINS))
        means = moments[:-1] / np.maximum(below, 1), (moments[-1] - moments[:-1]) / (above + 1e-9)
        cut = 1 + int((allowed * below * above * (means[1] - means[0]) ** 2).argmax())
        low, high = (_quantile(part, [0.25, 0.5, 0.75]) for part in np.split(self.cells, [cut]))
        gap, widths = (cut + high[1] - low[1]) * BIN_WIDTH, (np.ptp(low) + np.ptp(high)) * BIN_WIDTH
        return bool(gap > max(8 * widths, 0.3) or gap > max(2 * widths, 3))

    def _windows(self, width: int, contrast: float) -> list[tuple[float, slice]]:
        """Runs of bins that hold `contrast` times as many cells as their surroundings."""
        left, found = self.cells.copy(), []
        left[[0, -1]] = 0
        sums = np.convolve(left, np.ones(width), "valid")
        for start in np.argsort(-sums, kind="stable")[: int((sums >= _FEWEST_IN_A_PEAK).sum())]:
            bins = slice(start, start + width)
            count, around = left[bins].sum(), left[max(start - width, 0) : start + 2 * width].sum()
            if count >= max(contrast * (around - count), _FEWEST_IN_A_PEAK):
                found.append((float(count), bins))
                left[bins] = 0
        return found

    def _mean(self, bins: slice) -> float:
        """Just under a power of ten, it is that power less a few dropped genes."""
        sums = self.cells * _CENTRES if self.sums is None else self.sums
        mean = sums[bins].sum() / self.cells[bins].sum()
        power = 10.0 ** round(np.log10(mean))
        return float(power if 0.99 < mean / power < 1.001 else f"{mean:.6g}")


def _quantile(cells: Floats, share: Any) -> Any:
    cumulative = np.cumsum(cells)
    return np.searchsorted(cumulative, np.multiply(share, cumulative[-1]))


@dataclass(frozen=True, eq=False)
class TotalsSweep(Sweep):
    """Which cells have at least `min_counts`."""

    name = "totals"
    per_cell = True
    n_columns: int
    min_counts: float

    @property
    def n_genes(self) -> int:
        return self.n_columns

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def add(self, partial: Partial, view: BlockView) -> None:
        partial[str(view.start)] = cell_totals(view.counts()) >= self.min_counts

    @staticmethod
    def finish(partial: Partial) -> Mask:
        return np.concatenate([partial[start] for start in sorted(partial, key=int)])
