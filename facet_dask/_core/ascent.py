"""The one ascent loop behind every model, solver and route."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from facet_dask._core.covariance import Covariance
from facet_dask._core.directions import Gradient, Move, QuasiNewton
from facet_dask._core.geometry import Vectors, polar, retract, tangent
from facet_dask._core.method import Method
from facet_dask._core.penalties import Objective, Point
from facet_dask._core.screening import Screen

_ARMIJO = 1e-4
_MAX_HALVINGS = 30
# Gains below this share of F are rounding errors, which the Armijo test cannot judge.
_RESOLUTION = 1e-15
# A line search that stalls below this residual has met rounding, and no obstacle.
_STALL_RESIDUAL = 1e-5
# Where Σ is singular, W can grow unseen in its null space until rounding swamps F. Once it has
# grown by this factor, a polar step builds it afresh.
_DRIFT = 10


class Iteration(NamedTuple):
    """One row of the trace."""

    objective: float
    residual: float
    step: float
    support_changes: int


@dataclass(frozen=True)
class Ascent:
    """Where an ascent ended, and how it got there."""

    point: Point
    converged: bool
    trace: list[Iteration]
    reach: float = 2.0


def polar_step(covariance: Covariance, point: Point, method: Method) -> Vectors:
    """Maximise the linearised objective. F is convex, so it cannot fall."""
    direction = Vectors.from_coef(covariance, point.gradient_coef)
    return polar(direction, point.frame, complete=method.completes)


def ascend(
    covariance: Covariance,
    objective: Objective,
    frame: Vectors,
    method: Method,
    *,
    screening: bool = False,
) -> Ascent:
    """Climb from an orthonormal frame until the residual, the step and the supports settle."""
    screen = Screen(covariance, objective)
    rule = QuasiNewton(objective, frame) if method.solver == "lbfgs" else Gradient()

    def evaluate(trial: Vectors, *in_use: Vectors) -> Point:
        if screening:
            screen.guard(trial, point.frame, [*in_use, *rule.vectors()])
        return objective.at(trial)

    def search(gradient: Vectors, last: Move | None) -> Point | None:
        direction = rule.propose(point, gradient, last)
        slope = direction.inner(gradient)
        for _ in range(_MAX_HALVINGS):
            if slope <= _RESOLUTION * point.value:
                break
            trial = evaluate(retract(point.frame + direction), direction, gradient)
            if trial.value >= point.value + _ARMIJO * slope:
                return trial
            direction, slope = direction * 0.5, slope / 2
        return search(gradient, None) if rule.forget() else None

    point = objective.at(frame)
    trace: list[Iteration] = []
    step, changes = 0.0, 0
    last: Move | None = None
    largest_coef = _DRIFT * np.linalg.norm(frame.coef)
    while True:
        full_gradient = Vectors(point.gradient_coef, screen.product(point.gradient_coef))
        gradient = tangent(point.frame, full_gradient)
        residual = gradient.norm() / full_gradient.norm()
        trace.append(Iteration(point.value, residual, step, changes))
        converged = residual < method.tol and step < np.sqrt(method.tol) and changes == 0
        if converged or len(trace) > method.max_iter:
            break
        polar_turn = method.solver == "polar" or np.linalg.norm(point.frame.coef) > largest_coef
        if polar_turn:
            rule.forget()
            reached = evaluate(polar(full_gradient, point.frame, complete=method.completes))
            largest_coef = _DRIFT * np.linalg.norm(reached.frame.coef)
        elif found := search(gradient, last):
            reached = found
        else:
            converged = residual < max(method.tol, _STALL_RESIDUAL)
            break
        move = Move(reached.frame - point.frame, gradient)
        step, changes = move.step.norm(), int(np.count_nonzero(reached.support != point.support))
        last = None if polar_turn else move
        point = reached
    return Ascent(point, bool(converged), trace, rule.reach)
