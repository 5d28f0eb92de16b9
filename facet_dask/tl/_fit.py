"""The functions that take the options of a fit."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from facet_dask._annotated.fitting import add_aspca, add_facet
from facet_dask._annotated.recurring import add_recurrent
from facet_dask._annotated.request import Request
from facet_dask._annotated.tuning import compare_settings
from facet_dask._engine.plan import make_plan
from facet_dask._options.docstrings import documented
from facet_dask._options.table import (
    Model,
    Normalize,
    Route,
    Selection,
    Solver,
)
from facet_dask._pipeline.fit import needs_of
from facet_dask._pipeline.prepare import expected_genes, prepare
from facet_dask._pipeline.sparsity_path import path_table, path_values

if TYPE_CHECKING:
    from distributed import Client


@documented
def facet(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    model: Model | None = None,
    genes_per_comp: int | Sequence[int] | Literal["auto"] | None = None,
    gamma: float | Sequence[float] | None = None,
    weights: Sequence[float] | None = None,
    refit: bool = False,
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: str | ArrayLike | None = None,
    min_counts: float | None = None,
    mask_var: str | ArrayLike | None = None,
    exclude_genes: str | Iterable[str] | None = None,
    include_genes: str | Iterable[str] | None = None,
    normalize: Normalize = "auto",
    target_sum: float = 1e4,
    n_top_genes: int | Literal["auto", "all"] | None = "auto",
    selection: Selection = "variance",
    scale: bool = True,
    max_value: float | None = 30,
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

    Returns
    -------
    The copy, if `copy` is set. It writes:

    `obsm["facet_activity"]` : cells × programmes
        How active each programme is in each cell. Tables, plots and comparisons use it.
    `obsm["X_facet"]` : cells × programmes
        The embedding, for neighbours and UMAP.
    `varm["facet"]` : genes × programmes
        The loadings, each of unit length.
    `uns["facet"]` : dict
        The model, the parameters and the diagnostics; see :doc:`results`.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata)
    >>> adata.obsm["facet_activity"].shape
    (500, 4)
    """
    return add_facet(adata, locals())


@documented
def aspca(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    denoise: bool = True,
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: str | ArrayLike | None = None,
    min_counts: float | None = None,
    mask_var: str | ArrayLike | None = None,
    exclude_genes: str | Iterable[str] | None = None,
    include_genes: str | Iterable[str] | None = None,
    normalize: Normalize = "auto",
    target_sum: float = 1e4,
    n_top_genes: int | Literal["auto", "all"] | None = "auto",
    selection: Selection = "variance",
    scale: bool = True,
    max_value: float | None = 30,
    batch_key: str | None = None,
    covariates: str | Iterable[str] | None = None,
    client: Client | None = None,
    memory_limit: str | float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Johnstone and Lu's sparse PCA: screen genes by variance, run PCA, threshold the loadings.

    Parameters
    ----------
    adata
        Cells by genes: in memory, backed, or lazy as from :func:`facet_dask.read`.
    n_comps
        The number of components: by default 20, if the shape allows.
    denoise
        Whether to zero the loadings that noise could explain. Without it, this is PCA.

    Returns
    -------
    The copy, if `copy` is set. It writes `obsm["aspca_activity"]` and `obsm["X_aspca"]` (cells ×
    components), `varm["aspca"]` (genes × components) and `uns["aspca"]`, as :func:`facet` does.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.aspca(adata, 3)
    >>> adata.varm["aspca"].shape
    (2000, 3)
    """
    return add_aspca(adata, locals())


@documented
def path(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    gamma: Sequence[float] | None = None,
    genes_per_comp: Sequence[int] | None = None,
    model: Model | None = None,
    weights: Sequence[float] | None = None,
    refit: bool = False,
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: str | ArrayLike | None = None,
    min_counts: float | None = None,
    mask_var: str | ArrayLike | None = None,
    exclude_genes: str | Iterable[str] | None = None,
    include_genes: str | Iterable[str] | None = None,
    normalize: Normalize = "auto",
    target_sum: float = 1e4,
    n_top_genes: int | Literal["auto", "all"] | None = "auto",
    selection: Selection = "variance",
    scale: bool = True,
    max_value: float | None = 30,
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
) -> pd.DataFrame:
    """Trace variance against sparsity. Each fit starts from the one before, on one Gram matrix.

    Parameters
    ----------
    adata
        Cells by genes: in memory, backed, or lazy as from :func:`facet_dask.read`.
    n_comps
        The number of components: by default 20, if the shape allows.
    gamma, genes_per_comp
        The values to visit, in order. Give either `gamma` or `genes_per_comp`.

    Returns
    -------
    A row per value, with `total_nonzero`, `variance_ratio`, `objective`, `n_iter`, `converged`.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.path(adata, 4, genes_per_comp=[50, 20])["total_nonzero"].tolist()
    [200, 80]
    """
    arguments = dict(locals())
    name, values = path_values(gamma=gamma, genes_per_comp=genes_per_comp)
    request = Request.of(adata, arguments)
    methods = [
        replace(request.method(arguments | {name: value}), chooses_number=False) for value in values
    ]
    needs = needs_of(request.data, methods[0])
    with prepare(request.data, request.preprocessing, needs, request.resources) as ready:
        return path_table(ready.covariance(ready.select_genes()), methods, name, values)


@documented
def tune(
    adata: AnnData,
    n_comps: Sequence[int] | None = None,
    genes_per_comp: Sequence[int] | None = None,
    *,
    n_splits: int = 2,
    groupby: str | None = None,
    model: Model | None = None,
    weights: Sequence[float] | None = None,
    refit: bool = False,
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: str | ArrayLike | None = None,
    min_counts: float | None = None,
    mask_var: str | ArrayLike | None = None,
    exclude_genes: str | Iterable[str] | None = None,
    include_genes: str | Iterable[str] | None = None,
    normalize: Normalize = "auto",
    target_sum: float = 1e4,
    n_top_genes: int | Literal["auto", "all"] | None = "auto",
    selection: Selection = "variance",
    scale: bool = True,
    max_value: float | None = 30,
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
) -> pd.DataFrame:
    """Compare numbers of programmes and of genes, on disjoint halves of the cells.

    All settings together read the store once. `adata` is not changed.

    Parameters
    ----------
    adata
        Cells by genes: in memory, backed, or lazy as from :func:`facet_dask.read`.
    n_comps
        The numbers of programmes to try. The default is those near the number that :func:`facet`
        would choose, and 5, 10, 15, 20 and 30.
    genes_per_comp
        The sizes to try with each number. By default the data choose, and the table says `"auto"`.
    n_splits
        How many times the cells are halved.
    groupby
        An `obs` column, such as the donor, whose groups are never split between halves.

    Returns
    -------
    A row per setting: `n_comps`, `genes_per_comp`, `heldout_variance` (the share that one half's
    programmes explain in the other), `stability` (the mean cosine between the halves' matched
    programmes), `n_stable` (how many reach 0.5 and stand above noise in both halves), and
    `recommended`. The recommended number of programmes has the most stable ones, less half of the
    others. Of its sizes, the smallest with 98% of the best held-out variance is taken. If no
    programme is stable, nothing is recommended.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.tune(adata, [2, 4, 8], [60]).query("recommended")["n_comps"].item()
    4
    """
    return compare_settings(adata, locals())


@documented
def plan(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    model: Model | None = None,
    genes_per_comp: int | Sequence[int] | Literal["auto"] | None = None,
    gamma: float | Sequence[float] | None = None,
    weights: Sequence[float] | None = None,
    refit: bool = False,
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: str | ArrayLike | None = None,
    min_counts: float | None = None,
    mask_var: str | ArrayLike | None = None,
    exclude_genes: str | Iterable[str] | None = None,
    include_genes: str | Iterable[str] | None = None,
    normalize: Normalize = "auto",
    target_sum: float = 1e4,
    n_top_genes: int | Literal["auto", "all"] | None = "auto",
    selection: Selection = "variance",
    scale: bool = True,
    max_value: float | None = 30,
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
) -> dict[str, str]:
    """Say how :func:`facet` would run with these arguments, from metadata alone.

    Parameters
    ----------
    adata
        Cells by genes: in memory, backed, or lazy as from :func:`facet_dask.read`.

    Returns
    -------
    The route, passes, blocks, threads, memory and scratch space, as text. With `min_counts` they
    are upper bounds, as if every cell were kept.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.plan(adata)["route"]
    'gram'
    """
    arguments = dict(locals())
    request = Request.of(adata, arguments, kept=np.ones(adata.n_obs, bool) if min_counts else None)
    data, n_genes = request.data, expected_genes(request.data, request.preprocessing)
    needs = data.whole_job(needs_of(data, request.method(arguments))(n_genes))
    shape = {
        "matrix": f"{data.shape[0]:,} cells x {data.shape[1]:,} genes",
        "stored values": f"{data.source.n_values:,}",
        "genes fitted": f"{n_genes:,}",
    }
    return shape | make_plan(data.source, needs, request.resources).describe()


@documented
def recurrent(
    adata: AnnData,
    sample: str = "file",
    *,
    min_samples: int | None = None,
    min_cells: int = 50,
    min_similarity: float = 0.3,
    n_comps: int | None = None,
    genes_per_comp: int | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: str | ArrayLike | None = None,
    min_counts: float | None = None,
    mask_var: str | ArrayLike | None = None,
    exclude_genes: str | Iterable[str] | None = None,
    include_genes: str | Iterable[str] | None = None,
    normalize: Normalize = "auto",
    target_sum: float = 1e4,
    n_top_genes: int | Literal["auto", "all"] | None = "auto",
    selection: Selection = "variance",
    scale: bool = True,
    max_value: float | None = 30,
    covariates: str | Iterable[str] | None = None,
    rng: int | np.random.Generator | None = 0,
    client: Client | None = None,
    memory_limit: str | float | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find programmes in each sample alone, and keep those that recur.

    Each sample is fitted on its own genes, so what only tells samples apart is never seen. Alike
    programmes are clustered and averaged, and every cell is scored on the averages. That takes four
    passes, however many samples there are.

    Parameters
    ----------
    adata
        Cells by genes: in memory, backed, or lazy as from :func:`facet_dask.read`.
    sample
        The `obs` column of samples. The default is the files of :func:`facet_dask.read_joint`.
    min_samples
        In how many samples a programme must be found. The default is a fifth of those that are
        fitted, but at least 2 and at most 5.
    min_cells
        Samples with fewer cells are scored, but not fitted.
    min_similarity
        The mean cosine from which programmes count as the same. A higher one gives more and finer
        programmes, each with fewer samples.
    n_comps
        The number of programmes in each sample. By default each sample's data choose it.
    genes_per_comp
        The genes in each of a sample's programmes, and the most in an average. By default the data
        choose.

    Returns
    -------
    The copy, if `copy` is set. It writes an ordinary result, which other functions find with
    `key="recurrent"`: `obsm["X_recurrent"]`, `obsm["recurrent_activity"]`, `varm["recurrent"]`
    and `uns["recurrent"]`. There, `["recurrence"]["similarity"]` is samples × programmes: the
    cosine between a programme and the sample's own version of it, or 0 if it has none.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(1_200, 2_000, 4, n_donors=4, n_private=1).to_anndata()
    >>> fd.tl.recurrent(adata, "donor")
    >>> fd.get.programmes(adata, key="recurrent")["n_samples"].tolist()
    [4, 4, 4, 4]
    """
    return add_recurrent(adata, locals())
