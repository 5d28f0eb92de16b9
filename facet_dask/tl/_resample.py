"""Choosing the number of programmes, and judging which ones to trust."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from facet_dask._annotated.columns import column
from facet_dask._annotated.confounders import Confounder, labels
from facet_dask._annotated.genes import gene_names
from facet_dask._annotated.request import Request
from facet_dask._annotated.results import Result
from facet_dask._annotated.storing import amend
from facet_dask._core.components import STABLE, pair_up
from facet_dask._core.method import DEFAULT_NONZERO, check_count, seed_of
from facet_dask._core.types import Floats
from facet_dask._kernels.expression import Transform
from facet_dask._pipeline.preprocess import Statistics
from facet_dask._pipeline.resample import (
    Half,
    explained_share,
    grouped_folds,
    on_halves,
    striped_folds,
)
from facet_dask.errors import FacetError

if TYPE_CHECKING:
    from distributed import Client

# The fewest genes that keep this share of the best held-out variance are recommended.
_ENOUGH_VARIANCE = 0.98
_CHANGED = (
    "The cells, genes, values or batches have changed since the fit. Run `fd.tl.facet` again, or "
    "measure stability before such changes."
)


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
    """Refit on disjoint halves of the cells, and see which programmes come back.

    Each half selects its own genes, if the fit did. Genes from `var["highly_variable"]` are
    shared, which flatters weak programmes. All refits together cost two passes over the cells.

    Parameters
    ----------
    adata
        The data that were fitted, with their matrix and their result.
    n_refits
        The number of halves: two for each split. There are 35 different splits, and fewer with
        fewer than eight groups.
    groupby
        An `obs` column, such as the donor, whose groups are never split between halves.
    key
        The result's key in `uns`.
    rng
        Seeds the splits.
    client, memory_limit
        As in :func:`facet`.

    Returns
    -------
    Nothing. `uns[key]["stability"]` gets, per programme, the mean cosine between its matches in
    the two halves. `uns[key]["gene_frequency"]` gets the share of refits whose match holds each
    gene, which :func:`facet_dask.get.genes` shows.
    """
    check_count("n_refits", n_refits)
    result = Result.of(adata, key)
    if result.entries["method"] != "facet" or "projection" in result.entries:
        raise FacetError("Stability needs the cells and the result of `fd.tl.facet` itself.")
    request = _as_fitted(result, client=client, memory_limit=memory_limit)
    positions, n_columns = result.model.transform.genes, request.data.source.shape[1]
    method, generator = request.method(), np.random.default_rng(seed_of(rng))
    union, pairs = on_halves(
        request.data,
        request.preprocessing,
        request.resources,
        lambda half, _: half.widen(half.fit(half.covariance(), method)),
        folds=_folds(adata, request, groupby, generator),
        n_splits=-(-n_refits // 2),
        rng=generator,
        check=partial(_check_unchanged, result.model.transform),
    )
    reference = result.model.wide_loadings()[union]
    matched = np.array([[half[:, pair_up(reference, half)[1]] for half in pair] for pair in pairs])
    cosines = np.abs(np.einsum("sgj,sgj->sj", matched[:, 0], matched[:, 1]))
    frequency = np.zeros((n_columns, reference.shape[1]))
    frequency[union] = (matched != 0).mean(axis=(0, 1))
    stable = np.minimum(cosines.mean(axis=0), 1) * reference.any(axis=0)
    amend(
        adata, key, stability=stable, gene_frequency=frequency[positions], n_refits=2 * len(pairs)
    )


def _as_fitted(result: Result, **resources: Any) -> Request:
    """The request of the fit, whatever `var["highly_variable"]` says now."""
    entries, model = result.entries, result.model.transform
    n_top_genes = len(entries["genes"]) if entries["ranked"] else "all"
    request = Request.of(result.adata, {**result.params, "n_top_genes": n_top_genes, **resources})
    data, names = request.data, gene_names(request.matrix.var)
    if not entries["ranked"]:
        data = replace(data, eligible=data.eligible & names.isin(entries["genes"]))
    looked_up = entries["ranked"] and isinstance(result.params.get("mask_var"), str)
    if (
        len(names) != model.n_columns
        or (names[model.genes] != result.labels("genes")).any()
        or data.n_cells != entries["n_cells"]
        or not all(map(Confounder.matches, request.confounders, result.confounders))
        or (looked_up and data.n_candidates != entries["n_eligible_genes"])
    ):
        raise FacetError(_CHANGED)
    return replace(request, data=data, preprocessing=replace(request.preprocessing, revisits=True))


def _check_unchanged(fitted: Transform, statistics: Statistics) -> None:
    """Other values, or a mask on cells that have been sorted since, give other moments."""
    now = statistics.moments[:, fitted.genes].pooled()
    changes = now.mean[0] - fitted.mean, np.sqrt(now.variance()) - fitted.deviation
    if (np.abs(changes) > 1e-4 * fitted.deviation).any():
        raise FacetError(_CHANGED)


def tune(
    adata: AnnData,
    n_comps: Sequence[int] = (5, 10, 15, 20, 30),
    genes_per_comp: Sequence[int] = (DEFAULT_NONZERO,),
    *,
    n_splits: int = 2,
    groupby: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Compare numbers of programmes and of genes, on disjoint halves of the cells.

    All settings together cost two passes over the cells. `adata` is not changed.

    Parameters
    ----------
    adata
        Cells by genes.
    n_comps, genes_per_comp
        Every combination of these is tried.
    n_splits
        How many times the cells are halved.
    groupby
        An `obs` column, such as the donor, whose groups are never split between halves.
    **options
        Further keywords of :func:`facet`, except `gamma`: :func:`path` compares thresholds.

    Returns
    -------
    A row per setting: `n_comps`, `genes_per_comp`, `heldout_variance` (the share that one half's
    programmes explain in the other), `stability` (the mean cosine between the halves' matched
    programmes), `n_stable` (how many reach 0.7), and `recommended`. The recommended number of
    programmes has the most stable ones, less half of the unstable ones. Of its gene counts, the
    smallest with 98% of the best held-out variance is taken.
    """
    check_count("n_splits", n_splits)
    if options.get("gamma") is not None or options.get("model") in {"sq", "sum"}:
        raise FacetError(
            "Tuning compares numbers of genes, so it takes model='nonneg' or 'ht'. To compare "
            "thresholds, use `fd.tl.path`."
        )
    request = Request.of(adata, options)
    settings = list(product(*(np.unique(values).tolist() for values in (n_comps, genes_per_comp))))
    if not settings:
        raise FacetError("`n_comps` and `genes_per_comp` each need at least one value.")
    methods = [request.method(n_comps=m, genes_per_comp=k) for m, k in settings]

    def try_all(half: Half, other: Half) -> list[tuple[Floats, float]]:
        own, held_out = half.covariance(), half.covariance(other.folds)
        fits = [half.fit(own, method) for method in methods]
        return [(half.widen(loadings), explained_share(held_out, loadings)) for loadings in fits]

    generator = np.random.default_rng(methods[0].seed)
    _, pairs = on_halves(
        request.data,
        request.preprocessing,
        request.resources,
        try_all,
        folds=_folds(adata, request, groupby, generator),
        n_splits=n_splits,
        rng=generator,
    )
    rows = []
    for number, (count, n_genes) in enumerate(settings):
        fits = [(first[number], second[number]) for first, second in pairs]
        cosines = np.abs([pair_up(first[0], second[0])[2] for first, second in fits])
        rows.append(
            {
                "n_comps": count,
                "genes_per_comp": n_genes,
                "heldout_variance": np.mean([share for pair in fits for _, share in pair]),
                "stability": cosines.mean(),
                "n_stable": (cosines >= STABLE).sum(axis=1).mean(),
            }
        )
    table = pd.DataFrame(rows)
    return table.assign(recommended=table.index == _recommend(table))


def _recommend(table: pd.DataFrame) -> int:
    # Missing a real programme is worse than carrying an unstable one, which is flagged.
    unstable = table["n_comps"] - table["n_stable"]
    net = (table["n_stable"] - unstable / 2).groupby(table["n_comps"]).mean()
    variance = table.loc[table["n_comps"] == net.idxmax(), "heldout_variance"]
    return int((variance >= _ENOUGH_VARIANCE * variance.max()).idxmax())


def _folds(
    adata: AnnData, request: Request, groupby: str | None, rng: np.random.Generator
) -> NDArray[Any]:
    if groupby is None:
        return striped_folds(request.data, rng)
    return grouped_folds(request.data, labels(column(adata.obs, groupby, "groupby"))[0])
