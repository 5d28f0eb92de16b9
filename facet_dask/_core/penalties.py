"""The models: how each turns the correlations c = μ AᵀX into loadings and an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from facet_dask._core.geometry import Vectors, unit_columns
from facet_dask._core.types import Floats, Indices, Mask


class Sparsifier(ABC):
    """A rule that keeps some entries of each column."""

    positive: bool = False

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
class SoftThreshold(Sparsifier):
    """S: shrink by γ. An entry exactly at γ is inactive."""

    gamma: Floats

    def thresholds(self, correlations: Floats) -> Floats:
        return self.gamma

    def shrink(self, correlations: Floats) -> Floats:
        return correlations - np.clip(correlations, -self.gamma, self.gamma)


@dataclass(frozen=True)
class TopK(Sparsifier):
    """H: keep the k strongest entries. The lower index wins a tie."""

    k: Indices
    positive: bool = False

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


@dataclass(frozen=True)
class FixedSupport(Sparsifier):
    """The mask of the restricted refit."""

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

    sparsifier: Sparsifier
    weights: Floats
    squared: bool = True

    def correlations(self, frame: Vectors) -> Floats:
        return frame.image * self.weights

    def at(self, frame: Vectors) -> Point:
        shrunk = self.sparsifier.shrink(self.correlations(frame))
        if self.squared:
            return Point(
                frame, float(np.vdot(shrunk.T, shrunk.T)), shrunk, 2 * self.weights * shrunk
            )
        value = float(np.linalg.norm(shrunk, axis=0).sum())
        return Point(frame, value, shrunk, self.weights * unit_columns(shrunk))

    def slack(self, frame: Vectors) -> Floats:
        """How far each entry of AᵀX is below its component's threshold."""
        correlations = self.correlations(frame)
        below = self.sparsifier.thresholds(correlations) - self.sparsifier.strength(correlations)
        return below / self.weights

    def curvature(self, point: Point) -> Floats:
        """E: entry i, j is half the second derivative of component i's term along x_j."""
        image = point.frame.image
        energy = (point.support.T @ image**2) * self.weights[:, None] ** 2
        if self.squared:
            return energy
        norms = np.linalg.norm(point.shrunk, axis=0)[:, None]
        return (energy - (point.gradient_coef.T @ image) ** 2) / np.where(norms > 0, 2 * norms, 1)

    def gradient_change(self, point: Point, image_change: Floats) -> Floats:
        """The derivative of u along a change of AᵀX, with the supports fixed."""
        change = point.support * image_change * self.weights**2
        if self.squared:
            return 2 * change
        unit, norms = unit_columns(point.shrunk), np.linalg.norm(point.shrunk, axis=0)
        return (change - unit * (unit * change).sum(axis=0)) / np.where(norms > 0, norms, 1)
