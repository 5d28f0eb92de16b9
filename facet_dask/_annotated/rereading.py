"""Going back to the matrix of cells that have been scored, as it is now."""

from __future__ import annotations

import numpy as np

from facet_dask._annotated.matrix import Matrix
from facet_dask._annotated.results import Result
from facet_dask._engine.engine import Engine
from facet_dask._kernels.expression import Expression, Transform
from facet_dask._pipeline.normalisers import Normaliser
from facet_dask._pipeline.statistics import peek
from facet_dask._pipeline.value_kinds import Kind


def scored_matrix(result: Result) -> Matrix:
    return Matrix.choose(result.adata, result.reading.get("layer"), bool(result.reading["use_raw"]))


def present_scale(result: Result, engine: Engine) -> tuple[Normaliser, Kind]:
    """What the values need now, and their kind. scanpy works in place, so both may have changed."""
    scored_with, fitted = result.reading["normalize"], result.model.normaliser
    found = peek(engine, for_counts=bool(scored_with))
    applied = fitted.for_same_cells(found.kind, scored_with)
    if applied.takes_counts:
        fitted.warn_about(found, engine.job.source.shape[1], applied)
    return applied, found.kind


def every_gene(expression: Expression, n_genes: int) -> Transform:
    """All genes, expressed and no more."""
    return Transform(expression, n_genes, np.arange(n_genes), np.zeros(n_genes), np.ones(n_genes))
