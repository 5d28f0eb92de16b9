"""From a prepared data set to components, a frozen model and scores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.components import Components
from facet_dask._core.method import Method
from facet_dask._core.types import Indices
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._options.option import check_count
from facet_dask._options.table import DEFAULT_COMPONENTS
from facet_dask._pipeline.covariance import StreamedCovariance
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.model import Model
from facet_dask._pipeline.prepare import Needs, Prepared
from facet_dask._pipeline.statistics import Statistics
from facet_dask.errors import FacetError


@dataclass(frozen=True, kw_only=True)
class Fit:
    """Components on the selected `genes`, and the scores of every cell."""

    components: Components
    model: Model
    genes: Indices
    statistics: Statistics
    scores: NDArray[Any]
    genes_per_pass: list[int]

    @classmethod
    def score(cls, ready: Prepared, covariance: StreamedCovariance, components: Components) -> Fit:
        model = Model.freeze(covariance, components.loadings)
        scored = model.score(ready.engine, np.float32)
        scored.warn_about_empty_cells()
        return cls(
            components=components,
            model=model,
            genes=covariance.transform.genes,
            statistics=ready.statistics,
            scores=scored.scores,
            genes_per_pass=ready.engine.genes_per_pass,
        )


def needs_of(data: Dataset, method: Method) -> Needs:
    """The memory of the solver, and then of the scores."""
    scores = MemoryEstimate.of_scores(data.shape[0], method.n_comps)
    return lambda n_genes: MemoryEstimate.of_solver(n_genes, method) | scores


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
