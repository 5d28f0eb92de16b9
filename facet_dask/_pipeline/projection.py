"""Scoring new cells, once their values have been judged and brought to the model's scale."""

from __future__ import annotations

import numpy as np

from facet_dask._core.types import Indices
from facet_dask._engine.engine import Engine
from facet_dask._options.table import Normalize
from facet_dask._pipeline.model import Model
from facet_dask._pipeline.normalisers import Normaliser
from facet_dask._pipeline.scoring import Scored
from facet_dask._pipeline.statistics import foresee
from facet_dask._pipeline.value_kinds import ValueKinds
from facet_dask.errors import warn


def score_new_cells(
    model: Model,
    fitted: Normaliser,
    engine: Engine,
    columns: Indices,
    *,
    n_counted: int,
    normalize: Normalize,
    log_base: float | None,
) -> tuple[Model, Scored]:
    """One pass, unless the first block misleads. The model is returned as aligned to `columns`.

    `n_counted` is the number of genes in the cells' totals, and `log_base` the stated one.
    """

    def normaliser_for(found: ValueKinds) -> tuple[Normaliser, str | None]:
        return fitted.for_new_values(found.given(log_base), n_counted, normalize)

    applied, _ = foresee(engine, normaliser_for)
    while True:
        expressions = applied.expression, applied.linear
        aligned = model.aligned(columns, engine.job.source.shape[1], *expressions)
        scored = aligned.multiply(engine, np.float32, judge_values=True)
        applied, doubt = normaliser_for(scored.kinds)
        if (applied.expression, applied.linear) == expressions:
            break
        del scored
    if doubt:
        warn(doubt)
    scored.warn_about_empty_cells()
    return aligned, scored
