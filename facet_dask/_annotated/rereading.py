"""Going back to the matrix of cells that have been scored, as it is now."""

from __future__ import annotations

import numpy as np

from facet_dask._annotated.matrix import Matrix
from facet_dask._annotated.request import stated_base
from facet_dask._annotated.results import Result
from facet_dask._core.types import Mask
from facet_dask._engine.engine import Engine
from facet_dask._kernels.expression import Expression, Transform
from facet_dask._pipeline.normalisers import Normaliser
from facet_dask._pipeline.statistics import judge_all, judge_first_block
from facet_dask._pipeline.value_kinds import Kind
from facet_dask.errors import FacetError


def scored_matrix(result: Result) -> Matrix:
    return Matrix.choose(result.adata, result.reading.get("layer"), bool(result.reading["use_raw"]))


def scored_cells(result: Result) -> Mask | None:
    """The cells that `min_counts` kept, if it left some out. Only the others' scores are zero."""
    if "min_counts" not in result.reading:
        return None
    kept = np.asarray(result.embedding.any(axis=1))
    return None if kept.all() else kept


def present_scale(result: Result, engine: Engine) -> tuple[Normaliser, Kind]:
    """What the values need now, and their kind. scanpy works in place, so both may have changed."""
    found, fitted = judge_first_block(engine), result.model.normaliser
    if found.kind != "scaled" and (found.n_fractional or found.is_empty):
        found = judge_all(engine)  # Later cells may be on another scale.
    found = found.given(stated_base(result.adata, result.reading.get("layer")))
    scored_with = result.reading["normalize"]
    applied = fitted.for_same_cells(found, scored_with)
    mismatch = applied.takes_counts and fitted.other_genes(engine.job.source.shape[1])
    if mismatch and not any(mismatch in accepted for accepted in result.warnings):
        raise FacetError(
            f"{mismatch}. Put all genes back, or normalise and log before dropping any."
        )
    return applied, found.kind


def every_gene(expression: Expression, n_genes: int) -> Transform:
    """All genes, expressed and no more."""
    return Transform(expression, n_genes, np.arange(n_genes), np.zeros(n_genes), np.ones(n_genes))
