"""Safe screening: leave genes out of the products while they are provably inactive.

Let X₀ = AW₀ be an orthonormal basis whose products C₀ = ΣW₀ are known for every gene. For a
unit vector x = Aw, p = C₀ᵀw needs no pass, and

    |aᵢᵀx - C₀[i]·p| ≤ sqrt(Σᵢᵢ - ‖C₀[i]‖²) · sqrt(1 - ‖p‖²).

The solver's arrays keep their shape. The rows of dropped genes hold zeros.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from facet_dask._core.covariance import Covariance
from facet_dask._core.geometry import Vectors, orthonormal_basis
from facet_dask._core.penalties import Objective
from facet_dask._core.types import Floats, Mask

# Added under both square roots of the bound, for rounding in the basis.
_ROUNDING = 1e-8
# Directions shorter or less independent than this would bring rounding errors into the basis.
_RELIABLE = 1e-3
# The bound is computed for every gene. Beyond the first few thousand, each must hold this many
# values on average, or the bound costs more than pruning can save.
_FREE_GENES, _VALUES_PER_GENE = 5_000, 1_000


def is_worth_screening(covariance: Covariance) -> bool:
    paid_for = covariance.n_genes - _FREE_GENES
    return bool(covariance.workload().sum() >= _VALUES_PER_GENE * paid_for)


class Screen:
    """Stands between the ascent loop and the covariance, and prunes its workload."""

    def __init__(self, covariance: Covariance, objective: Objective) -> None:
        self._covariance = self._pruned = covariance
        self._objective = objective
        self._kept = np.ones(covariance.n_genes, dtype=bool)
        # Pruning costs a rewrite of the blocks, and a failure a pass: leave room to move.
        self._room = 2.0
        self._levels: Floats | float = np.inf
        self._workload = covariance.workload()

    @cached_property
    def _deviations(self) -> Floats:
        return np.sqrt(self._covariance.diagonal())

    def product(self, coef: Floats) -> Floats:
        """Σ times vectors that are supported on the kept genes."""
        if self._kept.all():
            return self._covariance.product(coef)
        image = np.zeros_like(coef)
        image[self._kept] = self._pruned.product(coef[self._kept])
        return image

    def guard(self, trial: Vectors, current: Vectors, in_use: list[Vectors]) -> None:
        """Make F at `trial` equal its unscreened value.

        If the kept genes change, the images of all the vectors given are updated in place.
        """
        everything, was_whole = [trial, current, *in_use], self._kept.all()
        overlap = np.einsum("gj,gj->j", trial.coef, current.image)
        steps = np.sqrt(np.maximum(2 - 2 * overlap, 0))
        if was_whole:
            # Even at zero correlation these genes would be too near: no need to look closer.
            too_near = self._deviations * self._room * (steps / self._levels).max() >= 1
            if not self._halves_workload(too_near):
                return
        slack = self._slack(trial)
        failed = bool((slack[~self._kept] <= 0).any())
        if failed:
            self._extend_basis(Vectors.from_coef(self._covariance, trial.coef))
            slack = self._slack(trial)
            self._room *= 2
        wanted = (slack <= np.outer(self._deviations, self._room * steps)).any(axis=1)
        if failed and (wanted & ~self._kept).any():
            self._keep(self._kept | wanted)
            self._recompute(everything)
        elif self._halves_workload(wanted):
            for vectors in everything:
                wanted |= vectors.coef.any(axis=1)
            if self._halves_workload(wanted):
                if was_whole:
                    self._start_basis(trial, current)
                self._keep(wanted & self._kept)
                for vectors in everything:
                    vectors.image[~self._kept] = 0

    def _halves_workload(self, wanted: Mask) -> bool:
        return bool(2 * self._workload[wanted].sum() <= self._workload[self._kept].sum())

    def _keep(self, genes: Mask) -> None:
        self._kept = genes
        self._pruned = self._covariance.restrict(np.flatnonzero(genes))

    def _recompute(self, everything: list[Vectors]) -> None:
        """Give readmitted genes their rows, in one pass."""
        images = self.product(np.hstack([vectors.coef for vectors in everything]))
        for vectors, image in zip(everything, np.hsplit(images, len(everything)), strict=True):
            vectors.image[:] = image

    def _start_basis(self, trial: Vectors, current: Vectors) -> None:
        """Span the frame and the latest move, whose all-gene products are at hand."""
        self._basis = trial[:]
        self._extend_basis(trial - current)

    def _extend_basis(self, vectors: Vectors) -> None:
        long = np.flatnonzero(vectors.column_norms() > _RELIABLE)
        new = orthonormal_basis(vectors[long], outside=self._basis, dependent=_RELIABLE**2)
        self._basis = Vectors.join([self._basis, new])
        variances = self._deviations**2
        unexplained = np.maximum(variances - (self._basis.image**2).sum(axis=1), 0)
        self._unexplained = np.sqrt(unexplained + _ROUNDING * variances)

    def _slack(self, trial: Vectors) -> Floats:
        """A lower bound on how far each entry of AᵀX is below its threshold."""
        penalty = self._objective.penalty
        strength = penalty.strength(trial.image)
        if not self._kept.all():
            inside = self._basis.image.T @ trial.coef
            outside = np.sqrt(np.maximum(1 - (inside**2).sum(axis=0), 0) + _ROUNDING)
            bound = penalty.strength(self._basis.image @ inside)
            bound += np.outer(self._unexplained, outside)
            np.copyto(bound, strength, where=self._kept[:, None])
            strength = bound
        levels = penalty.thresholds(self._objective.correlations(trial)) / self._objective.weights
        self._levels = np.where(levels > 0, levels, np.inf)
        return levels - strength
