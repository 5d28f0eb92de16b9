"""The one pipeline: source, statistics, covariance, solve, scores."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.aspca import sparse_axes
from facet_dask._core.components import Components
from facet_dask._core.decompose import Decomposition, decompose
from facet_dask._core.method import DEFAULT_COMPONENTS, Method, check_count
from facet_dask._core.types import Indices
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._engine.plan import Resources, check_memory
from facet_dask._pipeline.covariance import StreamedCovariance
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.model import Model
from facet_dask._pipeline.preprocess import Preprocessing, Statistics
from facet_dask._pipeline.value_kinds import ValueKinds
from facet_dask.errors import FacetError, format_list, logger, warn


@dataclass(frozen=True, kw_only=True)
class Fit:
    """Components on the selected `genes`, and the scores of every cell."""

    components: Components
    model: Model
    genes: Indices
    census: ValueKinds
    scores: NDArray[Any]
    genes_per_pass: list[int]
    concerns: list[str]


@dataclass(frozen=True)
class Prepared:
    """A data set after its statistics pass, while its engine is running."""

    statistics: Statistics
    covariance: StreamedCovariance
    concerns: list[str]

    def finish(self, components: Components, concerns: list[str]) -> Fit:
        """Freeze the model, score the cells, and say what the user must hear."""
        engine = self.covariance.engine
        model = Model.freeze(self.covariance, components.loadings)
        scores, n_empty, census = model.score(engine, np.float32)
        concerns = [*self.concerns, *concerns, *empty_cells(n_empty)]
        for concern in concerns:
            warn(concern)
        return Fit(
            components=components,
            model=model,
            genes=self.covariance.transform.genes,
            census=census,
            scores=scores,
            genes_per_pass=engine.genes_per_pass,
            concerns=concerns,
        )


def empty_cells(count: int) -> list[str]:
    message = (
        f"{count:,} cells have no counts in any programme's genes. They are kept, and all get the "
        "scores of an empty cell; consider filtering them."
    )
    return [message] if count else []


def count_components(
    requested: int | None, n_cells: int, n_genes: int, name: str = "n_comps"
) -> int:
    """The number of components. Only the default shrinks to what the shape allows."""
    if n_cells < 2 or n_genes < 1:
        raise FacetError(
            f"A fit needs two cells and a gene, but n_samples={n_cells} and n_features={n_genes}. "
            "Check the input and any masks."
        )
    most = min(n_cells - 1, n_genes)
    if requested is None:
        return min(DEFAULT_COMPONENTS, most)
    check_count(name, requested)
    if requested > most:
        raise FacetError(
            f"`{name}` is {requested}, but with n_samples={n_cells} and n_features={n_genes} the "
            f"rank is at most {most}. Lower it."
        )
    return int(requested)


def expected_genes(data: Dataset, preprocessing: Preprocessing) -> int:
    """How many genes will be selected, as far as is known before any pass."""
    return max(preprocessing.n_genes(data.n_candidates), int(data.forced.sum()))


def demand_of(data: Dataset, solver: MemoryEstimate, n_comps: int) -> MemoryEstimate:
    """The needs of a whole job, of which `solver` is the middle stage."""
    n_cells, n_columns = data.source.shape
    statistics = MemoryEstimate.of_statistics(n_columns, data.cells.n_groups)
    return (
        solver.with_design(data.cells.design.width)
        | statistics
        | MemoryEstimate.of_scores(n_cells, n_comps)
    )


def facet_demand(data: Dataset, method: Method, n_genes: int) -> MemoryEstimate:
    return demand_of(data, MemoryEstimate.of_solver(n_genes, method), method.n_comps)


@contextmanager
def prepare(
    data: Dataset,
    preprocessing: Preprocessing,
    demand: Callable[[int], MemoryEstimate],
    resources: Resources,
) -> Iterator[Prepared]:
    """Gather statistics and select the genes. `demand` gives the needs for a number of genes."""
    expected = expected_genes(data, preprocessing)
    with data.engine(demand(expected), resources) as engine:
        statistics = preprocessing.measure(engine)
        genes = statistics.select(data.eligible, data.forced)
        if len(genes) == 0:
            raise FacetError(
                "No gene varies among the chosen cells. Check the input and any masks."
            )
        if len(genes) > expected:  # Scaled data keep all their genes.
            check_memory(data.source, demand(len(genes)), resources)
        logger.info("Fitting %d genes in %d cells.", len(genes), data.n_cells)
        concerns = statistics.ranking_concerns(len(genes), data.n_candidates)
        everything = len(genes) < preprocessing.n_genes(data.n_candidates, statistics.kind)
        constant = np.setdiff1d(np.flatnonzero(data.forced | (data.eligible & everything)), genes)
        if constant.size:
            names = constant if data.gene_names is None else data.gene_names[constant]
            concerns.append(
                f"{len(constant):,} genes are constant in the chosen cells, so their loadings are "
                f"zero: {format_list(names)}."
            )
        yield Prepared(statistics, statistics.covariance(engine, genes), concerns)


def fit_facet(
    data: Dataset, preprocessing: Preprocessing, method: Method, resources: Resources
) -> tuple[Fit, Decomposition, Method]:
    """Also returns the method with its route settled."""
    with prepare(data, preprocessing, partial(facet_demand, data, method), resources) as ready:
        method = replace(method, route=method.route_for(ready.covariance.n_genes))
        result = decompose(ready.covariance, method)
        return ready.finish(result.components, list(result.concerns(method))), result, method


def fit_aspca(
    data: Dataset,
    preprocessing: Preprocessing,
    n_comps: int,
    resources: Resources,
    *,
    denoise: bool,
) -> tuple[Fit, float]:
    """Also returns the noise variance: the median over the selected genes."""

    def demand(n_genes: int) -> MemoryEstimate:
        return demand_of(data, MemoryEstimate.of_gram(n_genes), n_comps)

    with prepare(data, preprocessing, demand, resources) as ready:
        covariance = ready.covariance.materialise()
        noise = float(np.median(covariance.diagonal()))
        result, concerns = sparse_axes(covariance, n_comps, noise * denoise, data.n_cells)
        return ready.finish(result, concerns), noise
