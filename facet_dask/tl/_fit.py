"""Fitting programmes to an AnnData."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from facet_dask._annotated.describing import describe_ascent, describe_fit
from facet_dask._annotated.request import Request
from facet_dask._annotated.storing import check_key, store
from facet_dask._core.method import Model, Route, Solver
from facet_dask._engine.plan import make_plan
from facet_dask._pipeline.fit import (
    Fit,
    expected_genes,
    facet_demand,
    fit_aspca,
    fit_facet,
    prepare,
)
from facet_dask._pipeline.preprocess import Normalize, Selection
from facet_dask._pipeline.sparsity_path import path_table, path_values

if TYPE_CHECKING:
    from distributed import Client


def facet(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    model: Model | None = None,
    genes_per_comp: int | Sequence[int] | None = None,
    gamma: float | Sequence[float] | None = None,
    weights: Sequence[float] | None = None,
    refit: bool = False,
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: str | ArrayLike | None = None,
    mask_var: str | ArrayLike | None = None,
    exclude_genes: str | Iterable[str] | None = None,
    include_genes: str | Iterable[str] | None = None,
    normalize: Normalize = "auto",
    target_sum: float = 1e4,
    n_top_genes: int | Literal["auto", "all"] | None = "auto",
    selection: Selection = "variance",
    scale: bool = True,
    max_value: float | None = 10,
    batch_key: str | None = None,
    covariates: str | Iterable[str] | None = None,
    solver: Solver = "lbfgs",
    route: Route = "auto",
    screening: bool = True,
    n_init: int = 1,
    tol: float = 1e-6,
    max_iter: int = 2_000,
    rng: int | np.random.Generator | None = 0,
    client: Client | None = None,
    memory_limit: str | float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find sparse gene programmes, and score every cell on them.

    Counts are normalised, logged, screened and scaled on the fly. The matrix is never changed.

    Parameters
    ----------
    adata
        Cells by genes: in memory, backed, or lazy as from :func:`facet_dask.read`.
    n_comps
        The number of programmes. The default is 20, or as many as the shape allows.
    model
        `"nonneg"`, the default, keeps each programme's largest positive loadings, and `"ht"` its
        largest of either sign. `"sq"`, the default with `gamma`, and `"sum"` shrink by `gamma`.
    genes_per_comp
        Genes in a programme, for `"nonneg"` and `"ht"`: one number (100 by default), or one each.
    gamma
        The threshold of `"sq"` and `"sum"`: one number, or one each. On scaled data it is a
        correlation.
    weights
        One positive weight per programme.
    refit
        Whether to optimise the loadings again on the genes found, without shrinkage.
    layer, use_raw
        Read this layer, or `raw.X`, and not `X`.
    mask_obs, mask_var
        The cells to fit, and the genes to choose from: booleans, or the name of a column. The
        other cells are projected. Cell totals always count all genes.
    exclude_genes
        Names or symbols to leave out, and the families `"mito"`, `"ribo"` and `"hemoglobin"`.
    include_genes
        Names or symbols that are always among the selected genes.
    normalize
        Whether to scale each cell to `target_sum` and take log1p. `"auto"` does so for whole
        counts, leaves logged or scaled data alone, and refuses anything else.
    target_sum
        Each cell's total after normalising.
    n_top_genes
        How many genes to select. `"auto"` takes `var["highly_variable"]` if it exists, else
        1,000. None or `"all"` takes every gene.
    selection
        Rank by `"variance"` above the trend with the mean, or by scanpy's `"dispersion"`.
    scale
        Whether to give each gene unit variance.
    max_value
        Clip scaled values to this, on both sides. None does not clip.
    batch_key
        An `obs` column whose groups are each centred. Genes are selected within the groups.
    covariates
        `obs` columns, numeric or categorical, to regress out.
    solver
        `"lbfgs"`, or the paper's `"safeguarded"` and `"polar"`.
    route
        `"gram"`, `"working_set"` or `"stream"`. `"auto"` is `"gram"` up to 5,000 genes, and
        `"working_set"` above.
    screening
        Whether streamed passes leave out genes that are provably inactive.
    n_init
        The number of starts. The best objective wins.
    tol, max_iter
        Stop when the relative tangent residual is below `tol`, or after so many iterations.
    rng
        Seeds the further starts, and the start of the streamed routes.
    client
        A `distributed` client. The default is the active one, else local threads.
    memory_limit
        A size such as `"4GB"`. The default follows the machine and its cgroup.
    checkpoint
        A folder that keeps finished passes over a file, so that the same call resumes.
    key_added
        Store the results under this key in `obsm`, `varm` and `uns`.
    copy
        Return a copy with the results, and leave `adata` as it is.

    Returns
    -------
    The copy, if `copy` is set. The results are `obsm["X_facet"]` (scores), `varm["facet"]`
    (unit-norm loadings) and `uns["facet"]` (the model, parameters and diagnostics).
    `uns["facet"]["variance"]` is what each programme explains beyond those before it, which is
    not the variance of its scores.
    """
    options = {k: v for k, v in locals().items() if k not in {"adata", "key_added", "copy"}}
    request = Request.of(adata, options)
    check_key(adata, "facet", key_added)
    method = request.method()
    fit, result, settled = fit_facet(request.data, request.preprocessing, method, request.resources)
    entries = describe_fit(fit, request, request.params(method)) | describe_ascent(result)
    entries["route"] = settled.route
    slots = entries, fit.scores, _loadings(fit, request)
    return store(adata, *slots, method="facet", key_added=key_added, copy=copy)


def aspca(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    denoise: bool = True,
    key_added: str | None = None,
    copy: bool = False,
    **options: Any,
) -> AnnData | None:
    """Johnstone and Lu's sparse PCA: screen genes by variance, run PCA, threshold the loadings.

    Parameters
    ----------
    adata, n_comps, key_added, copy
        As in :func:`facet`.
    denoise
        Whether to zero the loadings that noise could explain. Without it, this is PCA.
    **options
        The keywords of :func:`facet` that choose and preprocess the data, and its `client`,
        `memory_limit` and `checkpoint`.

    Returns
    -------
    The copy, if `copy` is set. The results are `obsm["X_aspca"]`, `varm["aspca"]` and
    `uns["aspca"]`.
    """
    request = Request.of(adata, {**Request.without_method(options), "n_comps": n_comps})
    check_key(adata, "aspca", key_added)
    count = request.n_comps
    fit, noise = fit_aspca(
        request.data, request.preprocessing, count, request.resources, denoise=denoise
    )
    params = request.params() | {"n_comps": count, "denoise": denoise}
    entries = describe_fit(fit, request, params) | {"noise_variance": noise}
    slots = entries, fit.scores, _loadings(fit, request)
    return store(adata, *slots, method="aspca", key_added=key_added, copy=copy)


def path(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    gamma: Sequence[float] | None = None,
    genes_per_comp: Sequence[int] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Trace variance against sparsity. Each fit starts from the one before, on one Gram matrix.

    Parameters
    ----------
    adata, n_comps, **options
        As in :func:`facet`.
    gamma, genes_per_comp
        The values to visit, in order. Give one of the two.

    Returns
    -------
    A row per value, with `total_nonzero`, `variance_ratio`, `objective`, `n_iter`, `converged`.
    """
    name, values = path_values(gamma=gamma, genes_per_comp=genes_per_comp)
    request = Request.of(adata, {**options, "n_comps": n_comps})
    methods = [request.method(**{name: value}) for value in values]
    demand = partial(facet_demand, request.data, methods[0])
    with prepare(request.data, request.preprocessing, demand, request.resources) as ready:
        return path_table(ready.covariance, methods, name, values)


def plan(adata: AnnData, n_comps: int | None = None, **options: Any) -> dict[str, str]:
    """Say how :func:`facet` would run with these arguments, from metadata alone.

    Returns
    -------
    The route, passes, blocks, threads, memory and scratch space, as text.
    """
    request = Request.of(adata, {**options, "n_comps": n_comps})
    source, n_genes = request.data.source, expected_genes(request.data, request.preprocessing)
    demand = facet_demand(request.data, request.method(), n_genes)
    shape = {
        "matrix": f"{source.shape[0]:,} cells x {source.shape[1]:,} genes",
        "stored values": f"{source.n_values:,}",
        "genes fitted": f"{n_genes:,}",
    }
    return shape | make_plan(source, demand, request.resources).describe()


def _loadings(fit: Fit, request: Request) -> pd.DataFrame:
    return pd.DataFrame(fit.model.wide_loadings(), index=request.matrix.var.index)
