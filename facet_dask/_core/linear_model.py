"""Weighted least squares with one factor of very many levels, which never becomes a matrix."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from facet_dask._core.types import Floats, Indices, Mask

_RANK_TOLERANCE = 1e-9
# Below this many entries, dense arithmetic is quicker than sparse bookkeeping.
_SMALL_DESIGN = 2**18


def indicators(codes: Indices, n_levels: int) -> sparse.csr_array:
    """A row for each code, with a one in that column."""
    entries = np.ones(len(codes)), codes, np.arange(len(codes) + 1)
    return sparse.csr_array(entries, shape=(len(codes), n_levels))


class Solution(NamedTuple):
    """Each contrast's estimate, its variance if errors have variance 1 / weight, and residuals."""

    estimates: Floats
    variances: Floats
    residuals: Floats


class LinearModel:
    """y = mean[factor] + columns @ coefficients + error.

    The factor is removed by centring within its levels, so the work is linear in their number.
    Each contrast is a row of `of_means`, applied to the means, plus the same row of
    `of_coefficients`. Columns may be dependent: `estimable` says which contrasts that spoils.
    """

    def __init__(self, factor: Indices, columns: Any, of_means: Any, of_coefficients: Any) -> None:
        self._factor, self._of_means, self._squares = factor, of_means, of_means * of_means
        self._sum = indicators(factor, of_means.shape[1]).T.tocsr()
        self._columns = _dense(columns) if np.prod(columns.shape) < _SMALL_DESIGN else columns
        self._of_coefficients = _dense(of_coefficients)
        _, means, normal = self._centre(np.ones(len(factor)))
        spread, axes = np.linalg.eigh(normal)
        kept = spread > _RANK_TOLERANCE * len(factor)
        self._basis = axes[:, kept]
        self.df = len(factor) - len(means) - int(kept.sum())
        beyond = self._contrasts(means) @ axes[:, ~kept]
        self.estimable: Mask = np.linalg.norm(beyond, axis=1) < np.sqrt(_RANK_TOLERANCE)

    def solve(self, values: Floats, weights: Floats) -> Solution:
        """Fit each column of `values`, all with the same weights."""
        totals, means, normal = self._centre(weights)
        inverse = self._basis @ np.linalg.solve(self._basis.T @ normal @ self._basis, self._basis.T)
        level_means = self._sum @ (values * weights[:, None]) / totals[:, None]
        centred = values - level_means[self._factor]
        coefficients = inverse @ (self._columns.T @ (centred * weights[:, None]))
        contrasts = self._contrasts(means)
        return Solution(
            self._of_means @ level_means + contrasts @ coefficients,
            self._squares @ (1 / totals) + ((contrasts @ inverse) * contrasts).sum(axis=1),
            centred - self._columns @ coefficients + (means @ coefficients)[self._factor],
        )

    def _centre(self, weights: Floats) -> tuple[Floats, Floats, Floats]:
        """Each level's weight, the columns' means in it, and the centred columns' products."""
        weighted, totals = self._columns * weights[:, None], self._sum @ weights
        sums = _dense(self._sum @ weighted)
        means = sums / totals[:, None]
        return totals, means, _dense(self._columns.T @ weighted) - sums.T @ means

    def _contrasts(self, means: Floats) -> Floats:
        """The contrasts in terms of the coefficients alone."""
        return self._of_coefficients - self._of_means @ means


def _dense(matrix: Any) -> Floats:
    return matrix.toarray() if sparse.issparse(matrix) else matrix
