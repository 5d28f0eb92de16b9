"""Comparing numbers of programmes and of genes, on halves of the cells."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from facet_dask._annotated.columns import column
from facet_dask._annotated.confounders import labels
from facet_dask._annotated.request import Request
from facet_dask._core.components import STABLE, pair_up
from facet_dask._core.penalties import PENALTIES, TopK
from facet_dask._core.types import Floats
from facet_dask._options.option import check_count
from facet_dask._pipeline.resample import (
    Half,
    explained_share,
    grouped_folds,
    on_halves,
    striped_folds,
)
from facet_dask.errors import FacetError

# The fewest genes that keep this share of the best held-out variance are recommended.
_ENOUGH_VARIANCE = 0.98


def compare_settings(adata: AnnData, options: Mapping[str, Any]) -> pd.DataFrame:
    check_count("n_splits", options["n_splits"])
    if PENALTIES.get(options["model"], TopK).option != "genes_per_comp":
        raise FacetError(
            "Tuning compares numbers of genes, so it takes model='nonneg' or 'ht'. To compare "
            "thresholds, use `fd.tl.path`."
        )
    request = Request.of(adata, options)
    settings = list(
        product(*(np.unique(options[n]).tolist() for n in ("n_comps", "genes_per_comp")))
    )
    if not settings:
        raise FacetError("`n_comps` and `genes_per_comp` each need at least one value.")
    methods = [request.method({**options, "n_comps": m, "genes_per_comp": k}) for m, k in settings]

    def try_all(half: Half, other: Half) -> list[tuple[Floats, float]]:
        own, held_out = half.covariance(), half.covariance(other.folds)
        fits = [half.fit(own, method) for method in methods]
        return [(half.widen(loadings), explained_share(held_out, loadings)) for loadings in fits]

    generator = np.random.default_rng(methods[0].rng)
    _, pairs = on_halves(
        request.data,
        request.preprocessing,
        request.resources,
        try_all,
        folds=folds_of(adata, request, options["groupby"], generator),
        n_splits=options["n_splits"],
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


def folds_of(
    adata: AnnData, request: Request, groupby: str | None, rng: np.random.Generator
) -> NDArray[Any]:
    if groupby is None:
        return striped_folds(request.data, rng)
    return grouped_folds(request.data, labels(column(adata.obs, groupby, "groupby"))[0])
