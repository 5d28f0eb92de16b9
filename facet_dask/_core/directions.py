"""Where each solver steps next."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from facet_dask._core.geometry import Vectors, tangent
from facet_dask._core.penalties import Objective, Point
from facet_dask._core.types import Floats

HISTORY = 8


def stiffness(point: Point) -> Floats:
    """d: the curvature that the constraint gives each component. Empty ones take the mean."""
    values = np.einsum("gj,gj->j", point.gradient_coef, point.frame.image)
    return np.where(values > 0, values, values[values > 0].mean())


class Move(NamedTuple):
    """The last step, and the tangent gradient where it began."""

    step: Vectors
    gradient: Vectors


class Gradient:
    """The paper's safeguarded direction: the tangent gradient, at a length free of units."""

    def __init__(self) -> None:
        self.reach = 2.0

    def propose(self, point: Point, gradient: Vectors, last: Move | None) -> Vectors:
        # At 2/max d the stiffest direction flips sign without decaying. At 1/max d none can.
        if last and last.gradient.inner(gradient) < -0.5 * last.gradient.norm() * gradient.norm():
            self.reach = 1.0
        return gradient * (self.reach / stiffness(point).max())

    def forget(self) -> bool:
        """Drop what was learnt, and say whether that changes the next proposal."""
        return False

    def vectors(self) -> list[Vectors]:
        """The vectors held between iterations."""
        return []


class QuasiNewton(Gradient):
    """Preconditioned L-BFGS. Pairs reach the current tangent space through one projection."""

    def __init__(self, objective: Objective, frame: Vectors) -> None:
        super().__init__()
        self._objective, self._width = objective, len(frame)
        # Each pair is one long column, so that one product covers the whole history.
        self._steps, self._changes = (
            Vectors(*(np.zeros((frame.coef.size, HISTORY), order="F") for _ in range(2)))
            for _ in range(2)
        )
        self._slots: list[int] = []  # The columns in use, oldest first.
        self._overlaps = np.zeros((HISTORY, HISTORY))  # Steps times changes that are no older.

    def propose(self, point: Point, gradient: Vectors, last: Move | None) -> Vectors:
        if last:
            step, old = (tangent(point.frame, vectors) for vectors in last)
            self._learn(step.reshape(1), (old - gradient).reshape(1))
        precondition = self._preconditioner(point)
        direction = tangent(point.frame, self._two_loops(gradient, precondition))
        if direction.inner(gradient) <= 0 and self.forget():
            return precondition(gradient)
        return direction

    def forget(self) -> bool:
        had_pairs = bool(self._slots)
        self._slots.clear()
        return had_pairs

    def vectors(self) -> list[Vectors]:
        return [
            held.column(slot).reshape(self._width)
            for slot in self._slots
            for held in (self._steps, self._changes)
        ]

    def _learn(self, step: Vectors, change: Vectors) -> None:
        if step.inner(change) <= 1e-10 * step.norm() * change.norm():
            return
        slot = self._slots.pop(0) if len(self._slots) == HISTORY else len(self._slots)
        self._slots.append(slot)
        for held, new in ((self._steps, step), (self._changes, change)):
            held.coef[:, slot], held.image[:, slot] = new.coef[:, 0], new.image[:, 0]
        self._overlaps[:, slot] = self._steps.cross(change)[:, 0]

    def _two_loops(self, gradient: Vectors, precondition: Callable[[Vectors], Vectors]) -> Vectors:
        """The usual recursion, with each loop as one triangular solve."""
        slots, flat, shares = self._slots, gradient.reshape(1), np.zeros((HISTORY, 1))
        overlaps = self._overlaps[np.ix_(slots, slots)]
        shares[slots] = solve_triangular(overlaps, self._steps.cross(flat)[slots])
        rest = self._changes.combine(-shares, plus=flat).reshape(self._width)
        flat = precondition(rest).reshape(1)
        missing = overlaps.diagonal()[:, None] * shares[slots] - self._changes.cross(flat)[slots]
        shares[slots] = solve_triangular(overlaps, missing, trans="T")
        return self._steps.combine(shares, plus=flat).reshape(self._width)

    def _preconditioner(self, point: Point) -> Callable[[Vectors], Vectors]:
        """Divide by the curvature: d out of the frame's span, h for rotations within it."""
        frame, outward, energy = point.frame, stiffness(point), self._objective.curvature(point)
        both = outward[:, None] + outward
        rotational = np.maximum(both - 2 * (energy + energy.T), 0.02 * both)

        def apply(vectors: Vectors) -> Vectors:
            within = frame.cross(vectors)
            mixing = (within - within.T) / rotational - within / outward
            return frame.combine(mixing, plus=vectors * (1 / outward))

        return apply
