"""From a prepared data set to programmes, a frozen model and scores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.choosing import MAX_COUNTED_GENES, count_candidates, find_programmes
from facet_dask._core.components import Components
from facet_dask._core.decompose import Decomposition
from facet_dask._core.method import Method
from facet_dask._core.noise import Evidence
from facet_dask._core.offsets import batch_offsets
from facet_dask._core.selection import excess_variance, top
from facet_dask._core.types import Floats, Indices
from facet_dask._engine.design import Design
from facet_dask._engine.job import Cells
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._options.option import check_count
from facet_dask._options.table import DEFAULT_COMPONENTS
from facet_dask._pipeline.covariance import StreamedCovariance
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.model import Model, unmixing_of
from facet_dask._pipeline.prepare import Needs, Prepared
from facet_dask._pipeline.scoring import Scored, Scores
from facet_dask._pipeline.statistics import Statistics
from facet_dask.errors import FacetError, format_list, logger, warn


@dataclass(frozen=True, kw_only=True)
class Fit:
    """Components on the selected `genes`, and the scores of every cell."""

    components: Components
    model: Model
    genes: Indices
    n_eligible_genes: int
    statistics: Statistics
    scores: Scores
    genes_per_pass: list[int]

    @classmethod
    def score(cls, ready: Prepared, covariance: StreamedCovariance, components: Components) -> Fit:
        model, scored = _multiply(ready, covariance, components)
        return cls._finish(ready, covariance, components, model, scored, slice(None))

    @classmethod
    def _finish(
        cls,
        ready: Prepared,
        covariance: StreamedCovariance,
        components: Components,
        model: Model,
        scored: Scored,
        kept: Indices | slice,
    ) -> Fit:
        scored.warn_about_empty_cells()
        products, cells = scored.take(kept), ready.data.cells
        model = _with_shifts(model.of_components(kept), Scores(*products), cells)
        return cls(
            components=components,
            model=model,
            genes=covariance.transform.genes,
            n_eligible_genes=ready.data.n_candidates,
            statistics=ready.statistics,
            scores=model.finish(products, cells.design),
            genes_per_pass=ready.engine.genes_per_pass,
        )


def solve_facet(
    ready: Prepared, genes: Indices, method: Method
) -> tuple[StreamedCovariance, Decomposition]:
    """Find programmes among some genes. If the data choose the number, spare ones are included."""
    data = ready.data
    streamed = ready.covariance(genes, tracks_depth=True)
    covariance = streamed.materialise() if method.route_for(len(genes)) == "gram" else streamed
    if method.chooses_number:
        variances = excess_variance(ready.statistics.moments[:, genes])
        counted = top(MAX_COUNTED_GENES, np.ones(len(genes), bool), variances)
        part = covariance if len(counted) == len(genes) else covariance.restrict(counted)
        method = replace(method, n_comps=count_candidates(part.materialise(), data.freedom))
        ready.engine.require(data.whole_job(needs_of(data, method)(len(genes))))
    return streamed, find_programmes(covariance, method, data.freedom)


def fit_facet(ready: Prepared, method: Method) -> tuple[Fit, Decomposition, Evidence]:
    """Find and score programmes. If the data choose the number, only those above noise are kept."""
    data, (streamed, solution) = ready.data, solve_facet(ready, ready.select_genes(), method)
    model, scored = _multiply(ready, streamed, solution.components)
    evidence = Evidence.of(solution, data.n_cells, scored.of_fitted_cells(data.cells.mask))
    kept = np.arange(len(evidence.strength))
    if method.chooses_number:
        solution, kept = solution.only(_above_noise(evidence))
        logger.info("%d programmes stand above noise.", len(kept))
    elif not evidence.above_noise.all():
        weak = format_list(np.flatnonzero(~evidence.above_noise), 20)
        advice = "Leave out `n_comps`."
        warn(f"These programmes do not stand above noise: {weak}. {advice}", routine=True)
    solution.warn_about_defects()
    fit = Fit._finish(ready, streamed, solution.components, model, scored, kept)
    return fit, solution, Evidence(*(values[kept] for values in vars(evidence).values()))


def _above_noise(evidence: Evidence) -> Indices:
    if not evidence.above_noise.any():
        raise FacetError(
            "No programme stands above noise: beyond their depth, the cells differ no more than "
            "chance would make them. Check the input, or give `n_comps` a number to fit anyway."
        )
    return np.flatnonzero(evidence.above_noise)


def _multiply(
    ready: Prepared, covariance: StreamedCovariance, components: Components
) -> tuple[Model, Scored]:
    linear = ready.linear_transform(covariance.transform.genes)
    model = Model.freeze(covariance, linear, components.loadings)
    return model, model.multiply(ready.engine, np.float32)


def _with_shifts(model: Model, unshifted: Scores, cells: Cells) -> Model:
    """Covariates leave both scores. Batches leave only the embedding, and only by their offsets."""
    design, fitted = cells.design, cells.chosen(0, len(unshifted.embedding))
    n_batch_terms = int(cells.batches is not None)
    covariates = Design(design.terms[n_batch_terms:])
    of_batches = np.arange(1, 1 + design.width - covariates.width)
    of_covariates = np.delete(np.arange(design.width), of_batches)
    activity_shift = np.zeros((design.width, model.loadings.shape[1]))
    regression = covariates.regress(unshifted.activity, fitted)
    activity_shift[of_covariates] = -regression @ unmixing_of(model.loadings)
    if cells.batches is None:
        return replace(model, activity_shift=activity_shift)

    def without_covariates(shift: Floats) -> tuple[Floats, NDArray[Any]]:
        """Complete a shift so that it leaves no trace of the covariates, and apply it."""
        shifted = design.transform(unshifted.embedding.copy(), None, shift)
        trace = covariates.regress(shifted, fitted)
        shift[of_covariates] -= trace
        return shift, covariates.transform(shifted, None, -trace)

    shift, uncorrected = without_covariates(model.regression @ model.loadings)
    chosen = slice(None) if cells.mask is None else fitted
    shift[of_batches] -= batch_offsets(uncorrected[chosen], cells.batches[chosen], cells.n_batches)
    del uncorrected
    shift, _ = without_covariates(shift)
    return replace(model, activity_shift=activity_shift, embedding_shift=shift)


def needs_of(data: Dataset, method: Method) -> Needs:
    """The memory of the solver, of counting the programmes, and of the scores."""
    scores = MemoryEstimate.of_scores(data.shape[0], 2 * method.n_comps)

    def needs(n_genes: int) -> MemoryEstimate:
        counting = MemoryEstimate.of_gram(min(n_genes, MAX_COUNTED_GENES) * method.chooses_number)
        return MemoryEstimate.of_solver(n_genes, method) | counting | scores

    return needs


def count_components(requested: int | None, n_cells: int, n_genes: int) -> int:
    """The number of components. Only the default shrinks to what the shape allows."""
    if n_cells < 2 or n_genes < 1:
        raise FacetError(
            f"A fit needs two cells and a gene, but n_samples={n_cells} and n_features={n_genes}. "
            "Check the input and any masks."
        )
    most = min(n_cells - 1, n_genes)
    if requested is None:
        return min(DEFAULT_COMPONENTS, most)
    check_count("n_comps", requested)
    if requested > most:
        raise FacetError(
            f"`n_comps` is {requested}, but with n_samples={n_cells} and n_features={n_genes} the "
            f"rank is at most {most}. Lower it."
        )
    return int(requested)
