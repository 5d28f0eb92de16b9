"""The models: how each turns the correlations c = μ AᵀX into loadings and an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from facet_dask._core.geometry import Vectors, unit_columns
from facet_dask._core.types import Floats, Indices, Mask
from facet_dask.errors import FacetError


class Penalty(ABC):
    """A model: a rule that keeps some entries of each column, and what it then maximises."""

    #: The option that sets how sparse it is.
    option: ClassVar[str]
    #: Whether the objective sums the squared norms of the kept entries, or their norms.
    squared: ClassVar[bool] = True
    #: Whether only positive entries can be kept.
    positive: bool = False

    @classmethod
    def of(cls, levels: Floats) -> Penalty:
        """The penalty for one value of its option per component."""
        return cls(levels)  # type: ignore[call-arg]

    def most_active(self, n_genes: int) -> int:
        """How many genes the components can use between them."""
        return n_genes

    def strength(self, correlations: Floats) -> Floats:
        """What is compared with the threshold."""
        return correlations if self.positive else np.abs(correlations)

    @abstractmethod
    def thresholds(self, correlations: Floats) -> Floats:
        """For each component, the strength below which a gene is certainly inactive."""

    @abstractmethod
    def shrink(self, correlations: Floats) -> Floats:
        """The entries that are kept, and zero elsewhere."""

    def margins(self, correlations: Floats) -> Floats:
        """How far each column's entries may move before its support can change."""
        return np.abs(self.strength(correlations) - self.thresholds(correlations)).min(axis=0)


@dataclass(frozen=True)
class SoftThreshold(Penalty):
    """S: shrink by γ. An entry exactly at γ is inactive."""

    option = "gamma"
    gamma: Floats

    def thresholds(self, correlations: Floats) -> Floats:
        return self.gamma

    def shrink(self, correlations: Floats) -> Floats:
        return correlations - np.clip(correlations, -self.gamma, self.gamma)


class SummedSoftThreshold(SoftThreshold):
    squared = False


@dataclass(frozen=True)
class TopK(Penalty):
    """H: keep the k strongest entries. The lower index wins a tie."""

    option = "genes_per_comp"
    k: Indices

    @classmethod
    def of(cls, levels: Floats) -> TopK:
        if ((levels < 1) | (levels % 1 != 0)).any():
            raise FacetError("`genes_per_comp` must be whole numbers of at least 1.")
        return cls(levels.astype(np.intp))

    def most_active(self, n_genes: int) -> int:
        return int(self.k.sum())

    def thresholds(self, correlations: Floats) -> Floats:
        return self._largest(correlations, self.k)

    def shrink(self, correlations: Floats) -> Floats:
        strength, thresholds = self.strength(correlations), self.thresholds(correlations)
        keep = strength >= thresholds
        surplus = keep.sum(axis=0) - self.k
        for column in np.flatnonzero(surplus > 0):
            tied = np.flatnonzero(strength[:, column] == thresholds[column])
            keep[tied[-surplus[column] :], column] = False
        return correlations * keep

    def margins(self, correlations: Floats) -> Floats:
        last_in, first_out = self.thresholds(correlations), self._largest(correlations, self.k + 1)
        return np.where(last_in > 0, (last_in - first_out) / 2, super().margins(correlations))

    def _largest(self, correlations: Floats, ranks: Indices) -> Floats:
        """Each column's strength at a rank, and zero if it has fewer positive entries."""
        columns, found = self.strength(correlations).T, np.zeros(len(ranks))
        for rank in set(ranks[ranks <= len(correlations)].tolist()):
            alike = columns[ranks == rank]
            alike.partition(-rank)
            found[ranks == rank] = alike[:, -rank]
        return np.maximum(found, 0.0)


class PositiveTopK(TopK):
    positive = True


PENALTIES: dict[str, type[Penalty]] = {
    "nonneg": PositiveTopK,
    "ht": TopK,
    "sq": SoftThreshold,
    "sum": SummedSoftThreshold,
}


@dataclass(frozen=True)
class FixedSupport(Penalty):
    """The mask of the restricted refit."""

    squared = False
    support: Mask
    positive: bool = False

    def thresholds(self, correlations: Floats) -> Floats:
        return np.zeros(correlations.shape[1])

    def shrink(self, correlations: Floats) -> Floats:
        return np.where(self.support & (self.strength(correlations) > 0), correlations, 0)


@dataclass(frozen=True, eq=False)
class Point:
    """A frame X with F(X), the thresholded correlations, and u: the gradient is Au."""

    frame: Vectors
    value: float
    shrunk: Floats
    gradient_coef: Floats

    @cached_property
    def support(self) -> Mask:
        return self.shrunk != 0


@dataclass(frozen=True)
class Objective:
    """F(X): the sum over components of the thresholded correlations' norms, squared or not."""

    penalty: Penalty
    weights: Floats

    def correlations(self, frame: Vectors) -> Floats:
        return frame.image * self.weights

    def at(self, frame: Vectors) -> Point:
        shrunk = self.penalty.shrink(self.correlations(frame))
        if self.penalty.squared:
            return Point(
                frame, float(np.vdot(shrunk.T, shrunk.T)), shrunk, 2 * self.weights * shrunk
            )
        value = float(np.linalg.norm(shrunk, axis=0).sum())
        return Point(frame, value, shrunk, self.weights * unit_columns(shrunk))

    def slack(self, frame: Vectors) -> Floats:
        """How far each entry of AᵀX is below its component's threshold."""
        correlations = self.correlations(frame)
        below = self.penalty.thresholds(correlations) - self.penalty.strength(correlations)
        return below / self.weights

    def curvature(self, point: Point) -> Floats:
        """E: entry i, j is half the second derivative of component i's term along x_j."""
        image = point.frame.image
        energy = (point.support.T @ image**2) * self.weights[:, None] ** 2
        if self.penalty.squared:
            return energy
        norms = np.linalg.norm(point.shrunk, axis=0)[:, None]
        return (energy - (point.gradient_coef.T @ image) ** 2) / np.where(norms > 0, 2 * norms, 1)

    def gradient_change(self, point: Point, image_change: Floats) -> Floats:
        """The derivative of u along a change of AᵀX, with the supports fixed."""
        change = point.support * image_change * self.weights**2
        if self.penalty.squared:
            return 2 * change
        unit, norms = unit_columns(point.shrunk), np.linalg.norm(point.shrunk, axis=0)
        return (change - unit * (unit * change).sum(axis=0)) / np.where(norms > 0, norms, 1)
