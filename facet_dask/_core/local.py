"""The paper's local analysis: the linear rate at a solution, predicted and observed."""

from __future__ import annotations

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigs

from facet_dask._core.decompose import Decomposition
from facet_dask._core.directions import stiffness
from facet_dask._core.geometry import symmetric
from facet_dask._core.types import Floats

# Shorter steps are mostly rounding error.
_SHORTEST_STEP = 1e-7


def predicted_rate(result: Decomposition) -> float:
    """The spectral radius of one step's Jacobian, with the supports fixed.

    The step is the safeguarded one for that solver, and otherwise the polar step.
    """
    point, covariance, method = result.ascent.point, result.covariance, result.method
    objective = method.objective(len(point.frame))
    genes, alive = (
        np.flatnonzero(point.support.any(axis=1)),
        np.flatnonzero(point.support.any(axis=0)),
    )
    # Any factor of the supports' covariance stands in for the cells.
    values, axes = np.linalg.eigh(covariance.restrict(genes).materialise().matrix)
    real = values > covariance.noise * values[-1]
    factor = (axes[:, real] * np.sqrt(values[real])).T
    gradient = factor @ point.gradient_coef[genes][:, alive]
    left, strengths, right = np.linalg.svd(gradient, full_matrices=False)
    frame, multiplier = left @ right, (right.T * strengths) @ right
    length = result.ascent.reach / stiffness(point).max()

    def project(vectors: Floats) -> Floats:
        return vectors - frame @ symmetric(frame.T @ vectors)

    def step(flat: Floats) -> Floats:
        move = project(flat.reshape(frame.shape))
        image = np.zeros_like(point.shrunk)
        image[np.ix_(genes, alive)] = factor.T @ move
        change = factor @ objective.gradient_change(point, image)[np.ix_(genes, alive)]
        if method.solver == "safeguarded":
            return (move + length * project(change - move @ multiplier)).ravel()
        within = frame.T @ change
        turn = right @ (within - within.T) @ right.T / (strengths[:, None] + strengths)
        outward = (change - frame @ within) @ (right.T / strengths) @ right
        return (outward + frame @ right.T @ turn @ right).ravel()

    if frame.size <= 200:
        spectrum = np.linalg.eigvals([step(unit) for unit in np.eye(frame.size)])
    else:
        jacobian = LinearOperator((frame.size, frame.size), step, dtype=np.float64)
        start = np.cos(np.arange(frame.size))
        spectrum = eigs(jacobian, 1, v0=start, ncv=40, tol=1e-6, return_eigenvectors=False)
    return float(np.abs(spectrum).max())


def observed_rate(result: Decomposition) -> float:
    """The geometric decay of the steps once the supports have settled; NaN with too few."""
    steps = result.trace["step"][result.identified_at + 1 :]
    steps = steps[steps > _SHORTEST_STEP]
    # Faster modes still show in the first half.
    steps = steps[len(steps) // 2 :] if len(steps) > 3 else steps
    if len(steps) < 2:
        return float("nan")
    return float(np.exp(np.polyfit(np.arange(len(steps)), np.log(steps), 1)[0]))
