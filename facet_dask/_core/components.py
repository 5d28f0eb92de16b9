"""Overlapping components: their order, signs and variance, and how two sets of them match."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from facet_dask._core.geometry import Vectors
from facet_dask._core.types import Floats, Indices

# The cosine from which two components count as the same programme. Unrelated ones stay below 0.3.
STABLE = 0.5
# A component with a smaller share of its score variance left adds nothing.
_EXHAUSTED = 1e-7


@dataclass(frozen=True, kw_only=True)
class Components:
    """Unit loadings Z, by falling added variance, with ΣZ.

    Component j is column `order[j]` of what the solver found, times `flips[order[j]]`.
    """

    loadings: Floats
    image: Floats
    variance: Floats
    total_variance: float
    order: Indices
    flips: Floats

    @classmethod
    def arrange(cls, found: Vectors, total_variance: float) -> Components:
        norms, flips = np.linalg.norm(found.coef, axis=0), signs(found.coef)
        unit = found * (flips / np.where(norms > 0, norms, 1))
        order, variance = added_variance(unit)
        return cls(
            loadings=unit.coef[:, order] + 0.0,  # Adding zero turns -0 into 0.
            image=unit.image[:, order],
            variance=variance,
            total_variance=total_variance,
            order=order,
            flips=flips,
        )

    @property
    def variance_ratio(self) -> Floats:
        return self.variance / self.total_variance

    @property
    def score_covariance(self) -> Floats:
        return self.loadings.T @ self.image


def added_variance(loadings: Vectors) -> tuple[Indices, Floats]:
    """Order the components greedily by the variance that each adds to those before it.

    This is a pivoted Cholesky factorisation ZᵀΣZ = LLᵀ. The variances are the squared column
    norms of ΣZL⁻ᵀ.
    """
    scores, explained = loadings.cross(loadings), loadings.image.T @ loadings.image
    floor = _EXHAUSTED * scores.diagonal()
    left, order, variances = list(range(len(loadings))), [], []
    while left:
        spread = scores.diagonal()[left]
        gains = explained.diagonal()[left] / np.where(spread > floor[left], spread, np.inf)
        # Rounding must not decide between equal components.
        position = int(np.argmax(gains >= gains.max() - 1e-12 * abs(gains.max())))
        best = left.pop(position)
        order.append(best)
        variances.append(max(gains[position], 0.0))
        if gains[position] > 0:
            remove = np.eye(len(loadings))
            remove[best] -= scores[best] / scores[best, best]
            scores, explained = remove.T @ scores @ remove, remove.T @ explained @ remove
    return np.array(order), np.array(variances)


def signs(loadings: Floats) -> Floats:
    """Factors that make each column's largest entry positive. The lower index wins a tie."""
    magnitudes = np.abs(loadings)
    largest = np.argmax(magnitudes >= magnitudes.max(axis=0) * (1 - 1e-9), axis=0)
    return np.where(loadings[largest, np.arange(loadings.shape[1])] < 0, -1.0, 1.0)


def effective_genes(loadings: Floats) -> Floats:
    """1 / Σz⁴ for unit loadings: the number of equal loadings that would be as concentrated."""
    fourth = (loadings**4).sum(axis=0)
    return 1 / np.where(fourth > 0, fourth, np.inf)


def pair_up(first: Floats, second: Floats) -> tuple[Indices, Indices, Floats]:
    """Match unit loadings one to one, for the largest total |cosine|. Returns signed cosines."""
    from scipy.optimize import linear_sum_assignment  # Slow to import, and seldom needed.

    cosines = first.T @ second
    rows, columns = linear_sum_assignment(np.abs(cosines), maximize=True)
    return rows, columns, cosines[rows, columns]
