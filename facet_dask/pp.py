"""Preprocessing."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.request import Request
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._pipeline.fit import demand_of, prepare
from facet_dask._pipeline.preprocess import DEFAULT_TOP_GENES
from facet_dask.errors import FacetError, warn

__all__ = ["select_genes"]


def select_genes(
    adata: AnnData, n_top_genes: int = DEFAULT_TOP_GENES, *, inplace: bool = True, **options: Any
) -> pd.DataFrame | None:
    """Select genes as :func:`facet_dask.tl.facet` does, in one pass.

    Parameters
    ----------
    adata
        Cells by genes.
    n_top_genes
        How many genes to select.
    inplace
        Whether to write the columns to `var`, or to return them.
    **options
        The keywords of :func:`facet_dask.tl.facet` that choose and preprocess the data, such as
        `selection`, `layer` and `batch_key`, and its `client` and `memory_limit`.

    Returns
    -------
    Unless `inplace`, a row per gene: `highly_variable`, which later fits and scanpy use, and the
    `means`, `variances` and `n_cells_detected` of the logged values.
    """
    request = Request.of(adata, {**Request.without_method(options), "n_top_genes": n_top_genes})
    if inplace and options.get("use_raw"):
        raise FacetError("`raw.var` cannot be written to. Pass inplace=False with `use_raw`.")
    demand = demand_of(request.data, MemoryEstimate(once=True), n_comps=0)
    with prepare(request.data, request.preprocessing, lambda _: demand, request.resources) as ready:
        moments, chosen = ready.statistics.moments, ready.covariance.transform.genes
    for concern in ready.statistics.ranking_concerns(len(chosen), request.data.n_candidates):
        warn(concern)
    pooled = moments.pooled()
    columns = {
        "highly_variable": np.isin(np.arange(len(request.data.eligible)), chosen),
        "means": pooled.mean[0],
        "variances": moments.variance(),
        "n_cells_detected": pooled.detected[0].astype(np.int64),
    }
    if not inplace:
        return pd.DataFrame(columns, index=request.matrix.var.index)
    for name, values in columns.items():
        adata.var[name] = values
    return None
