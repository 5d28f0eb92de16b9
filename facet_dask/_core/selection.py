"""Choosing genes from their means and variances."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from facet_dask._core.types import Floats, Indices, Mask

MIN_CELLS = 3
# A deviation below this share of the mean is rounding error.
_CONSTANT = 1e-12


@dataclass(frozen=True)
class Moments:
    """Statistics of each gene (columns) in each group of cells (rows)."""

    n_cells: Floats
    detected: Floats
    mean: Floats
    squares: Floats  # The sum of squared deviations from the mean.

    def __getitem__(self, index: tuple[slice | Indices | Mask, slice | Indices]) -> Moments:
        groups, genes = index
        tables = (table[groups][:, genes] for table in (self.detected, self.mean, self.squares))
        return Moments(self.n_cells[groups], *tables)

    def pooled(self) -> Moments:
        """All groups as one."""
        total = self.n_cells.sum(keepdims=True)
        # Offsets from the largest group keep a constant gene's mean exact.
        anchor = self.mean[np.argmax(self.n_cells)]
        mean = anchor + self.n_cells @ (self.mean - anchor) / max(total[0], 1)
        squares = self.squares.sum(axis=0) + self.n_cells @ (self.mean - mean) ** 2
        return Moments(total, self.detected.sum(axis=0)[None], mean[None], squares[None])

    def by_batch(self, folds: Sequence[int], n_batches: int) -> Moments:
        """Merge some folds, where the groups run through the batches of each fold in turn."""
        merged = [self[np.multiply(folds, n_batches) + b, :].pooled() for b in range(n_batches)]
        tables = (vars(batch).values() for batch in merged)
        return Moments(*map(np.concatenate, zip(*tables, strict=True)))

    def variance(self) -> Floats:
        """Each gene's pooled variance within the groups, and exactly zero if it is constant."""
        freedom = max(self.n_cells.sum() - np.count_nonzero(self.n_cells), 1)
        variance = self.squares.sum(axis=0) / freedom
        return np.where(variance > (_CONSTANT * np.abs(self.mean).max(axis=0)) ** 2, variance, 0)


@dataclass(frozen=True)
class PooledBatches(Moments):
    """The moments of many batches as one group, and each gene's variance within the batches."""

    within: Floats

    def __getitem__(self, index: tuple[slice | Indices | Mask, slice | Indices]) -> Moments:
        return PooledBatches(**vars(super().__getitem__(index)), within=self.within[index[1]])

    def variance(self) -> Floats:
        return self.within


def top(count: int, eligible: Mask, *scores: Floats) -> Indices:
    """The eligible genes with the highest scores. Later scores break ties, then the index."""
    candidates = np.flatnonzero(eligible)
    ranking = np.lexsort([-score[candidates] for score in reversed(scores)])
    return np.sort(candidates[ranking[:count]])


def excess_variance(moments: Moments) -> Floats:
    """Johnstone and Lu's screen with a noise level that follows the mean.

    Genes seen in too few cells get minus infinity, and so are taken last.
    """
    pooled, variance = moments.pooled(), moments.variance()
    mean = pooled.mean[0]
    usable = (pooled.detected[0] >= MIN_CELLS) & (variance > 0)
    excess = np.full(len(mean), -np.inf)
    if (mean[usable] <= 0).any():  # Signed data: the noise has no trend to follow.
        excess[usable] = variance[usable] - np.median(variance[usable])
    elif usable.any():
        trend = _running_median(np.log(mean[usable]), np.log(variance[usable]))
        excess[usable] = variance[usable] - np.exp(trend)
    return excess


def _running_median(x: Floats, y: Floats) -> Floats:
    # Variance falls again among the few most expressed genes, so their bins are finer.
    order = np.lexsort((y, x))
    n_rest = max(len(x) - 400, 0)
    fine = len(x) - np.array([400, 250, 150, 80, 40, 0])
    coarse = np.linspace(0, n_rest, min(25, n_rest // 40) + 1).astype(int)
    edges = np.unique(np.concatenate([[0, len(x)], coarse, fine[fine >= 20]]))
    bins = np.split(order, edges[1:-1])
    return np.interp(x, [np.median(x[b]) for b in bins], [np.median(y[b]) for b in bins])


def dispersion_ranks(moments: Moments, count: int) -> tuple[Floats, ...]:
    """Scores for `top` that follow scanpy's seurat flavour, from moments of unlogged values.

    With batches, genes rank by the number of batches that choose them, then by mean dispersion.
    """
    batches = np.flatnonzero(moments.n_cells > 1)
    if len(moments.n_cells) == 1:
        dispersion = _normalised_dispersion(moments.mean[0], moments.variance())
        return (np.nan_to_num(dispersion, nan=-np.inf),)
    dispersions = np.zeros((len(batches), moments.mean.shape[1]))
    votes = np.zeros(moments.mean.shape[1])
    for row, batch in zip(dispersions, batches, strict=True):
        seen = np.flatnonzero(moments.detected[batch] > 0)
        if seen.size:
            part = moments[batch : batch + 1, seen]
            row[seen] = _normalised_dispersion(part.mean[0], part.variance())
            defined = np.sort(row[seen][~np.isnan(row[seen])])
            votes[seen] += row[seen] >= defined[-count:].min(initial=np.inf)
    n_defined = np.count_nonzero(~np.isnan(dispersions), axis=0)
    return votes, np.where(
        n_defined, np.nansum(dispersions, axis=0) / np.maximum(n_defined, 1), -np.inf
    )


def _normalised_dispersion(mean: Floats, variance: Floats, n_bins: int = 20) -> Floats:
    """Log dispersion as a z-score among genes of similar mean. NaN for constant genes."""
    varies = (variance > 0) & (mean > 0)
    level = np.log1p(np.maximum(mean, 0))
    bins = np.searchsorted(np.linspace(level.min(), level.max(), n_bins + 1)[1:-1], level)
    scores = np.full(len(mean), np.nan)
    for members in (varies & (bins == index) for index in np.unique(bins[varies])):
        dispersion = np.log(variance[members] / mean[members])
        if len(dispersion) == 1:
            scores[members] = 1
        elif (spread := dispersion.std(ddof=1)) > 0:
            scores[members] = (dispersion - dispersion.mean()) / spread
    return scores
