"""From a covariance and a method to ordered, signed sparse components."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from facet_dask._core.ascent import Ascent, Iteration
from facet_dask._core.components import Components, effective_genes
from facet_dask._core.covariance import Covariance
from facet_dask._core.geometry import Vectors, orthonormal_basis, polar
from facet_dask._core.method import Method
from facet_dask._core.penalties import Objective
from facet_dask._core.start import principal_frame, starts
from facet_dask._core.subsets import refit, stream_ascent, working_set_ascent
from facet_dask._core.types import Floats, Indices
from facet_dask.errors import FacetError, format_list, warn


@dataclass(frozen=True, kw_only=True)
class Decomposition:
    """The components of a fit, and how the solver reached them: `method` has its route settled."""

    method: Method
    covariance: Covariance
    components: Components
    frame_coef: Floats
    margins: Floats
    converged: bool
    ascent: Ascent
    refit_objective: float | None

    @property
    def objective(self) -> float:
        """F at the solution, before any refit."""
        return self.ascent.point.value

    @property
    def n_iter(self) -> int:
        """Steps taken, counting the polar step of the start."""
        return len(self.ascent.trace)

    @property
    def trace(self) -> dict[str, Floats]:
        return dict(
            zip(Iteration._fields, map(np.array, zip(*self.ascent.trace, strict=True)), strict=True)
        )

    @property
    def identified_at(self) -> int:
        """The row of the trace from which the supports no longer changed."""
        return int(np.flatnonzero(self.trace["support_changes"]).max(initial=0))

    def only(self, chosen: Indices) -> tuple[Decomposition, Indices]:
        """Some of the components, in the order of what they add, and where each of them was."""
        found = self.components
        fewer = Components.arrange(
            Vectors(found.loadings, found.image)[chosen], found.total_variance
        )
        places = chosen[fewer.order]
        components = replace(fewer, order=found.order[places], flips=found.flips)
        kept: dict[str, Any] = {
            "frame_coef": self.frame_coef[:, places],
            "margins": self.margins[places],
        }
        return replace(self, components=components, **kept), places

    def warn_about_defects(self) -> None:
        """Say what a user must hear about this result, each with its remedy."""
        method, count = self.method, len(self.components.order)
        sizes = effective_genes(self.components.loadings)
        if count < method.n_comps and not method.chooses_number:
            warn(
                f"The data have rank {count}, so there are {count} components and not "
                f"{method.n_comps}. Lower `n_comps`."
            )
        if (empty := np.flatnonzero(sizes == 0)).size:
            warn(f"Components {format_list(empty)} are empty. Lower `gamma` or `n_comps`.")
        by_size = method.gamma is None
        allowed_one = by_size and np.min(method.genes_per_comp) == 1
        single = np.flatnonzero((sizes > 0) & (sizes < 1.1))
        if single.size and not allowed_one and len(self.components.loadings) > 2 * count:
            remedy = "Scale the data, raise `genes_per_comp`" if by_size else "Lower `gamma`"
            warn(
                f"Components {format_list(single)} each rest on one gene. "
                f"{remedy}, or lower `n_comps`."
            )
        if not self.converged:
            other = "" if method.solver == "lbfgs" else ", or use solver='lbfgs'"
            warn(
                f"The solver did not converge in {min(self.n_iter, method.max_iter)} iterations. "
                f"Raise `max_iter` or `tol`{other}."
            )


def decompose(covariance: Covariance, method: Method, start: Floats | None = None) -> Decomposition:
    """Fit the model, from the frame nearest to A times `start` if that is given."""
    method = replace(method, route=method.route_for(covariance.n_genes))
    if method.route == "gram":
        covariance = covariance.materialise()
    frames = _cold_starts(covariance, method) if start is None else [_warm_start(covariance, start)]
    best: tuple[Ascent, Floats | None] | None = None
    for frame in frames:
        objective = method.objective(len(frame))
        point = objective.at(frame)
        if point.value == 0:
            if best is not None:
                continue
            raise _nothing_active(objective, frame)
        if method.route == "working_set":
            found = working_set_ascent(covariance, objective, point, method)
        else:
            found = stream_ascent(covariance, objective, point, method), None
        # A later start must win by more than rounding.
        if best is None or found[0].point.value > best[0].point.value * (1 + 1e-9):
            best = found
    assert best is not None
    return _summarise(covariance, objective, method, *best)


def path(covariance: Covariance, methods: Sequence[Method]) -> Iterator[Decomposition]:
    """Fit each method in turn, starting from the solution before it."""
    start = None
    for method in methods:
        result = decompose(covariance, method, start)
        covariance, start = result.covariance, result.ascent.point.frame.coef
        yield result


def _cold_starts(covariance: Covariance, method: Method) -> Iterator[Vectors]:
    rng = np.random.default_rng(method.rng)
    principal = principal_frame(covariance, method.n_comps, spare=method.n_init > 1, rng=rng)
    if len(principal) == 0:
        raise FacetError("The data have no variance left. Check the matrix and any covariates.")
    return starts(principal, min(method.n_comps, len(principal)), method.n_init, rng)


def _warm_start(covariance: Covariance, coef: Floats) -> Vectors:
    given = Vectors.from_coef(covariance, coef)
    if len(orthonormal_basis(given)) < len(given):
        raise FacetError("The directions of `init` must be independent, and each have variance.")
    return polar(given, given)


def _nothing_active(objective: Objective, frame: Vectors) -> FacetError:
    largest = np.abs(objective.correlations(frame)).max()
    return FacetError(
        f"This `gamma` leaves every gene inactive. The largest useful `gamma` is {largest:.4g}, "
        "and useful programmes need a far smaller one."
    )


def _summarise(
    covariance: Covariance,
    objective: Objective,
    method: Method,
    ascent: Ascent,
    shrunk_image: Floats | None,
) -> Decomposition:
    final = refit(covariance, objective, ascent.point, method) if method.refit else ascent
    shrunk = final.point.shrunk
    if method.route == "gram":
        shrunk_image = covariance.product(shrunk)
    elif shrunk_image is None or method.refit:
        # Screening leaves out the rows of dropped genes, so the frame's image is renewed too.
        coef = ascent.point.frame.coef
        shrunk_image, image = np.hsplit(covariance.product(np.hstack([shrunk, coef])), 2)
        ascent = replace(ascent, point=replace(ascent.point, frame=Vectors(coef, image.copy())))
    found = Components.arrange(Vectors(shrunk, shrunk_image), float(covariance.diagonal().sum()))
    margins = objective.penalty.margins(objective.correlations(ascent.point.frame))
    return Decomposition(
        method=method,
        covariance=covariance,
        components=found,
        frame_coef=(final.point.frame.coef * found.flips)[:, found.order],
        margins=margins[found.order],
        converged=ascent.converged and final.converged,
        ascent=ascent,
        refit_objective=final.point.value if method.refit else None,
    )
