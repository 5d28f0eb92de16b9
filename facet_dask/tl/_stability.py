"""Judging which programmes to trust."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from anndata import AnnData

from facet_dask._annotated.confounders import Confounder
from facet_dask._annotated.genes import gene_names
from facet_dask._annotated.request import Request
from facet_dask._annotated.rereading import scored_cells
from facet_dask._annotated.results import Result
from facet_dask._annotated.samples import name_samples
from facet_dask._annotated.storing import amend
from facet_dask._annotated.tuning import folds_of
from facet_dask._core.components import pair_up
from facet_dask._core.method import seed_of
from facet_dask._kernels.expression import Transform
from facet_dask._options.docstrings import documented
from facet_dask._options.option import check_count
from facet_dask._pipeline.resample import split_in_halves
from facet_dask._pipeline.statistics import Statistics
from facet_dask.errors import FacetError, collected_warnings

if TYPE_CHECKING:
    from distributed import Client

_CHANGED = (
    "The cells, genes, values or batches have changed since the fit. Run `fd.tl.facet` again, or "
    "measure stability before such changes."
)


@documented
def stability(
    adata: AnnData,
    *,
    n_refits: int = 20,
    groupby: str | None = None,
    key: str = "facet",
    rng: int | np.random.Generator | None = 0,
    client: Client | None = None,
    memory_limit: str | float | None = None,
) -> None:
    """Find programmes in each half of the cells, and see which of the fit's come back.

    Stability is how alike the two halves' versions of a programme are: 1 is identical, and 0
    unrelated. From 0.5, both halves found the same programme. A rare cell type can be real and
    still fall short, as each half has only half of its cells.

    Each half selects its own genes, if the fit did. Genes that you chose are shared by the halves,
    which flatters weak programmes. The matrix is read once for all refits.

    Parameters
    ----------
    adata
        The data that were fitted, with their matrix and their result.
    n_refits
        The number of halves: two for each split. There are 35 different splits, and fewer with
        fewer than eight groups.
    groupby
        The `obs` column of samples, such as the donor. Each half then takes whole samples, so a
        stable programme is one that other donors show too. Programmes that one sample carries
        are flagged in :func:`facet_dask.get.programmes`.

    Returns
    -------
    Nothing. `uns[key]["stability"]` gets, per programme, the mean cosine between its matches in
    the two halves. `uns[key]["gene_frequency"]` gets the share of refits whose match holds each
    gene, which :func:`facet_dask.get.genes` shows.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.tl.stability(adata, n_refits=4)
    >>> adata.uns["facet"]["stability"].shape
    (4,)
    """
    check_count("n_refits", n_refits)
    result = Result.of(adata, key)
    if result.method != "facet" or result.projection:
        raise FacetError("Stability needs the cells and the result of `fd.tl.facet` itself.")
    model, generator = result.model.thaw(), np.random.default_rng(seed_of(rng))
    with collected_warnings(result.warnings) as warnings:
        request = _as_fitted(result, client=client, memory_limit=memory_limit)
        # Each half tries as many programmes as the fit did, before it dropped those of noise.
        method = request.method(
            result.params | {"n_comps": result.n_candidates or result.params["n_comps"]}
        )
        with split_in_halves(
            request.data,
            request.preprocessing,
            request.resources,
            folds=folds_of(adata, request, groupby, generator),
            n_splits=-(-n_refits // 2),
            n_comps=[method.n_comps],
            rng=generator,
            check=partial(_check_unchanged, model.transform),
        ) as split:
            pairs = split.map(lambda half, _: half.widen(half.fit(half.covariance(), method)[0]))
    union = split.genes
    reference = model.wide_loadings()[union]
    matched = np.array([[half[:, pair_up(reference, half)[1]] for half in pair] for pair in pairs])
    cosines = np.abs(np.einsum("sgj,sgj->sj", matched[:, 0], matched[:, 1]))
    frequency = np.zeros((result.model.n_columns, reference.shape[1]))
    frequency[union] = (matched != 0).mean(axis=(0, 1))
    stable = np.minimum(cosines.mean(axis=0), 1) * reference.any(axis=0)
    frequency, count = frequency[result.model.positions], 2 * len(pairs)
    refits = {"n_refits": count, "stability_by": groupby or "", "warnings": warnings}
    amend(result, stability=stable, gene_frequency=frequency, **refits)
    if groupby is not None:
        name_samples(Result.of(adata, key), groupby)


def _as_fitted(result: Result, **resources: Any) -> Request:
    """The request of the fit, whatever `var["highly_variable"]` says now."""
    model = result.model
    n_top_genes = len(result.genes) if result.ranked else "all"
    covariates = [found.spelled_out for found in model.confounders["batch_key" in result.params :]]
    as_fitted: dict[str, Any] = {"n_top_genes": n_top_genes, "covariates": covariates}
    if not result.ranked:  # The stored genes decide, whatever the mask's column holds now.
        as_fitted["mask_var"] = None
    request = Request.of(
        result.adata, result.params | as_fitted | resources, kept=scored_cells(result)
    )
    data, names = request.data, gene_names(request.matrix.var)
    if not result.ranked:
        data = replace(data, eligible=data.eligible & names.isin(result.genes))
    looked_up = result.ranked and isinstance(result.params.get("mask_var"), str)
    if (
        len(names) != model.n_columns
        or (names[model.positions] != model.genes).any()
        or data.n_cells != result.n_cells
        or not all(map(Confounder.matches, request.confounders, model.confounders))
        or (looked_up and data.n_candidates != result.n_eligible_genes)
    ):
        raise FacetError(_CHANGED)
    return replace(
        request, data=data, preprocessing=replace(request.preprocessing, was_fitted=True)
    )


def _check_unchanged(fitted: Transform, statistics: Statistics) -> None:
    """Other values, or a mask on cells that have been sorted since, give other moments."""
    now = statistics.moments[:, fitted.genes].pooled()
    changes = now.mean[0] - fitted.mean, np.sqrt(now.variance()) - fitted.deviation
    if (np.abs(changes) > 1e-4 * fitted.deviation).any():
        raise FacetError(_CHANGED)
