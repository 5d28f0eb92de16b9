"""Ascents on some of the genes: the working set, and the restricted refit."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from facet_dask._core.ascent import Ascent, Iteration, ascend, polar_step
from facet_dask._core.covariance import Covariance
from facet_dask._core.geometry import Vectors, polar
from facet_dask._core.method import Method
from facet_dask._core.penalties import FixedSupport, Objective, Point
from facet_dask._core.screening import is_worth_screening
from facet_dask._core.types import Floats, Indices
from facet_dask._options.table import MAX_DENSE_GENES


def working_set_size(n_active: int) -> int:
    """Room for the supports and as many genes again, as far as a dense matrix allows."""
    return max(min(max(3_000, 2 * n_active), MAX_DENSE_GENES), n_active)


def stream_ascent(
    covariance: Covariance, objective: Objective, point: Point, method: Method
) -> Ascent:
    """One polar step, which makes W sparse, then the ascent on all genes."""
    frame = polar_step(covariance, point, method)
    screening = method.screening and method.route != "gram" and is_worth_screening(covariance)
    return ascend(covariance, objective, frame, method, screening=screening)


def working_set_ascent(
    covariance: Covariance, objective: Objective, point: Point, method: Method
) -> tuple[Ascent, Floats | None]:
    """Solve on the likeliest genes, check all genes, and repeat until none outside is active.

    Also returns Σ times the thresholded correlations, if the last check has provided it.
    """
    trace: list[Iteration] = []
    while True:
        rest = replace(method, max_iter=max(method.max_iter - len(trace), 1))
        genes = _likeliest_genes(covariance, objective, point)
        if len(genes) > MAX_DENSE_GENES:
            ascent = stream_ascent(covariance, objective, point, rest)
            return replace(ascent, trace=trace + ascent.trace), None
        part = covariance.restrict(genes).materialise()
        ascent = ascend(part, objective, _enter(part, genes, point, method), rest)
        del part
        trace += ascent.trace
        inner = np.hstack([ascent.point.frame.coef, ascent.point.shrunk])
        checked = Vectors.from_coef(covariance, _widen(inner, genes, covariance.n_genes))
        count = len(point.frame)
        point = objective.at(checked[:count])
        complete = not np.delete(point.support, genes, axis=0).any()
        if complete or not ascent.converged or len(trace) > method.max_iter:
            ascent = Ascent(point, complete and ascent.converged, trace, ascent.reach)
            return ascent, checked.image[:, count:] if complete else None


def refit(covariance: Covariance, objective: Objective, point: Point, method: Method) -> Ascent:
    """Maximise Σ μ xᵀAz over the frame and over unit loadings on the supports found."""
    genes = np.flatnonzero(point.support.any(axis=1))
    part = covariance.restrict(genes)
    if method.route != "stream" and len(genes) <= MAX_DENSE_GENES:
        part = part.materialise()

    def masked(rows: Indices | slice) -> Objective:
        mask = FixedSupport(point.support[rows], objective.penalty.positive)
        return Objective(mask, objective.weights)

    frame = _enter(part, genes, masked(slice(None)).at(point.frame), method)
    ascent = ascend(part, masked(genes), frame, method)
    coef, image = (
        _widen(rows, genes, covariance.n_genes)
        for rows in (ascent.point.frame.coef, ascent.point.frame.image)
    )
    return replace(ascent, point=masked(slice(None)).at(Vectors(coef, image)))


def _likeliest_genes(covariance: Covariance, objective: Objective, point: Point) -> Indices:
    """The supports, and the genes that the smallest turn of the frame would make active."""
    active = point.support.any(axis=1)
    deviations = np.sqrt(covariance.diagonal())
    turn = objective.slack(point.frame).min(axis=1) / np.where(deviations > 0, deviations, 1)
    turn[deviations == 0], turn[active] = np.inf, -np.inf
    return np.sort(np.argsort(turn, kind="stable")[: working_set_size(int(active.sum()))])


def _enter(part: Covariance, genes: Indices, point: Point, method: Method) -> Vectors:
    """A polar step lands in the span of the supports, from wherever the frame was."""
    count = len(point.frame)
    both = Vectors.from_coef(part, np.hstack([point.gradient_coef[genes], point.frame.coef[genes]]))
    return polar(both[:count], both[count:], complete=method.completes)


def _widen(rows: Floats, genes: Indices, n_genes: int) -> Floats:
    wide = np.zeros((n_genes, rows.shape[1]))
    wide[genes] = rows
    return wide
