"""Whether a programme is stronger than what the solver finds in noise of the same shape."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.decompose import Decomposition
from facet_dask._core.types import Floats, Mask

# With k of G independent genes in N cells, the solver reaches a strength whose root exceeds 1 by
# up to 0.8 √(k log(eG/k) / N). A programme must beat that with room to spare.
_REACH = 0.95
# On very many cells, the faintest departure from independence would beat it.
_WEAKEST = 1.25
# In sparse counts the solver also finds "programmes" that are one or two shallow cells.
_CELLS_LEFT_OUT = 2


def eigenvalue_of_noise(n_cells: int, n_genes: int) -> float:
    """The largest eigenvalue of the correlation matrix of independent genes."""
    return float((1 + np.sqrt(n_genes / n_cells)) ** 2)


@dataclass(frozen=True)
class Evidence:
    """For each component: its strength, that of noise, and the share of it that depth explains.

    The strength is the variance of a component's scores that is its own, and not that of another
    component or of depth. It is in units of a gene's variance, so one gene alone has 1.
    """

    strength: Floats
    noise_strength: Floats
    depth_share: Floats

    @property
    def above_noise(self) -> Mask:
        return self.strength > self.noise_strength

    @classmethod
    def of(
        cls, solution: Decomposition, n_cells: int, scores: Iterable[NDArray[Any]] = ()
    ) -> Evidence:
        """Given the fitted cells' `scores`, by block, the two most extreme cells do not count."""
        covariance, found = solution.covariance, solution.components
        loadings, depth = found.loadings, covariance.depth_factor().T @ found.loadings
        # The orthonormal frame is a combination of the scores.
        to_frame = np.linalg.pinv(found.score_covariance, covariance.noise, hermitian=True)
        to_frame = to_frame @ found.image.T @ solution.frame_coef
        products = (found.score_covariance - depth.T @ depth) @ to_frame
        frame, score = _extreme_cells(scores, to_frame) / np.sqrt(max(n_cells - 1, 1))
        shared = np.maximum(products.diagonal() - (frame * score).sum(axis=0), 0)
        left = (to_frame * products).sum(axis=0) - (frame**2).sum(axis=0)
        unit = left * (covariance.diagonal() @ loadings**2)
        strength = shared**2 / np.where(left > np.sqrt(covariance.noise), unit, np.inf)
        sizes, signed = np.count_nonzero(loadings, axis=0), not solution.method.penalty.positive
        noise = _strength_of_noise(n_cells, covariance.n_genes, np.maximum(sizes, 1), signed=signed)
        return cls(strength, noise, np.minimum(((depth @ to_frame) ** 2).sum(axis=0), 1))


def _strength_of_noise(n_cells: int, n_genes: int, sizes: NDArray[Any], *, signed: bool) -> Floats:
    choices = sizes * np.log(np.e * n_genes * (1 + signed) / sizes)
    sparse = (1 + _REACH * np.sqrt(choices / n_cells)) ** 2
    # No choice of genes beats all of them. Gene selection lifts that limit by up to a tenth.
    return np.maximum(np.minimum(sparse, 1.1 * eigenvalue_of_noise(n_cells, n_genes)), _WEAKEST)


def _extreme_cells(blocks: Iterable[NDArray[Any]], to_frame: Floats) -> Floats:
    """The frame's largest entries in each column, and the scores of those cells."""
    count = len(to_frame)
    kept, components = np.zeros((2, _CELLS_LEFT_OUT, count)), np.arange(count)
    for scores in filter(len, blocks):
        frame = to_frame.T.astype(scores.dtype) @ scores.T
        sizes, found = np.abs(frame), [kept]
        for _ in range(min(_CELLS_LEFT_OUT, len(scores))):
            cells = sizes.argmax(axis=1)
            found.append(np.stack([frame[components, cells], scores[cells, components]])[:, None])
            sizes[components, cells] = -1
        both = np.concatenate(found, axis=1)
        largest = np.argsort(-np.abs(both[:1]), axis=1, kind="stable")[:, :_CELLS_LEFT_OUT]
        kept = np.take_along_axis(both, largest, axis=1)
    return kept
