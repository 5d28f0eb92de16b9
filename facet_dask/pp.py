"""Preprocessing."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from facet_dask._annotated.request import Request
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._options.docstrings import documented
from facet_dask._options.table import (
    DEFAULT_TOP_GENES,
    Normalize,
    Selection,
)
from facet_dask._pipeline.prepare import prepare
from facet_dask.errors import FacetError

if TYPE_CHECKING:
    from distributed import Client

__all__ = ["select_genes"]


@documented
def select_genes(
    adata: AnnData,
    n_top_genes: int = DEFAULT_TOP_GENES,
    *,
    inplace: bool = True,
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: str | ArrayLike | None = None,
    min_counts: float | None = None,
    mask_var: str | ArrayLike | None = None,
    exclude_genes: str | Iterable[str] | None = None,
    include_genes: str | Iterable[str] | None = None,
    normalize: Normalize = "auto",
    target_sum: float = 1e4,
    selection: Selection = "variance",
    scale: bool = True,
    max_value: float | None = 30,
    batch_key: str | None = None,
    covariates: str | Iterable[str] | None = None,
    client: Client | None = None,
    memory_limit: str | float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> pd.DataFrame | None:
    """Select genes as :func:`facet_dask.tl.facet` does, in one pass.

    Parameters
    ----------
    adata
        Cells by genes: in memory, backed, or lazy as from :func:`facet_dask.read`.
    n_top_genes
        How many genes to select.
    inplace
        Whether to write the columns to `var`, or to return them.

    Returns
    -------
    A row per gene, in `var` or as a table: `highly_variable`, which scanpy and `mask_var` take,
    and the `means`, `variances` and `n_cells_detected` of the logged values.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.pp.select_genes(adata, 300)
    >>> int(adata.var["highly_variable"].sum())
    300
    """
    request = Request.of(adata, locals())
    if inplace and use_raw:
        raise FacetError("`raw.var` cannot be written to. Pass inplace=False with `use_raw`.")
    data, one_pass = request.data, MemoryEstimate(once=True)
    with prepare(data, request.preprocessing, lambda _: one_pass, request.resources) as ready:
        moments, chosen = ready.statistics.moments, ready.select_genes()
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
