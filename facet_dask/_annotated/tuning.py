"""Comparing numbers of programmes and of genes, on halves of the cells."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from facet_dask._annotated.columns import column
from facet_dask._annotated.confounders import labels
from facet_dask._annotated.request import Request
from facet_dask._core.choosing import MAX_CANDIDATES, count_candidates, find_programmes
from facet_dask._core.components import STABLE, pair_up
from facet_dask._core.method import Method
from facet_dask._core.noise import Evidence
from facet_dask._core.penalties import PENALTIES, TopK
from facet_dask._core.types import Floats, Mask
from facet_dask._options.option import check_count
from facet_dask._pipeline.resample import (
    Half,
    explained_share,
    grouped_folds,
    split_in_halves,
    striped_folds,
)
from facet_dask.errors import FacetError, warn

# The fewest genes that keep this share of the best held-out variance are recommended.
_ENOUGH_VARIANCE = 0.98
_USUAL_COUNTS = (5, 10, 15, 20, 30)
_NEARBY = 2
_PLANNED_COUNTS = _USUAL_COUNTS + (MAX_CANDIDATES,) * (2 * _NEARBY + 1)


def compare_settings(adata: AnnData, options: Mapping[str, Any]) -> pd.DataFrame:
    check_count("n_splits", options["n_splits"])
    if PENALTIES.get(options["model"], TopK).option != "genes_per_comp":
        raise FacetError(
            "Tuning compares numbers of genes, so it takes model='nonneg' or 'ht'. To compare "
            "thresholds, use `fd.tl.path`."
        )
    request = Request.of(adata, options)
    sizes = ["auto"] if options["genes_per_comp"] is None else _values(options, "genes_per_comp")

    def methods_for(counts: Sequence[int | None]) -> list[Method]:
        settings = [
            {"n_comps": count, "genes_per_comp": size} for count, size in product(counts, sizes)
        ]
        return [request.method({**options, **setting}) for setting in settings]

    is_open = options["n_comps"] is None
    methods = methods_for([None] if is_open else _values(options, "n_comps"))
    generator = np.random.default_rng(methods[0].rng)

    def try_all(half: Half, other: Half) -> list[_Trial]:
        own, held_out = half.covariance(), half.covariance(other.folds)
        fits = [half.fit(own, method) for method in methods]
        return [_Trial(half.widen(z), above, explained_share(held_out, z)) for z, above in fits]

    with split_in_halves(
        request.data,
        request.preprocessing,
        request.resources,
        folds=folds_of(adata, request, options["groupby"], generator),
        n_splits=options["n_splits"],
        rng=generator,
        n_comps=_PLANNED_COUNTS * len(sizes) if is_open else [m.n_comps for m in methods],
    ) as split:
        if is_open:
            methods = methods_for(_counts_to_try(split.halves[0], split.halves[1], methods[0]))
        pairs = split.map(try_all, held_out=True)
    table = pd.DataFrame(
        _row(method, [(first[number], second[number]) for first, second in pairs])
        for number, method in enumerate(methods)
    )
    return table.assign(recommended=table.index == _recommend(table))


class _Trial(NamedTuple):
    loadings: Floats
    above_noise: Mask
    heldout_variance: float


def _values(options: Mapping[str, Any], name: str) -> list[Any]:
    if not np.size(options[name]):
        raise FacetError(f"`{name}` needs at least one value.")
    return np.unique(options[name]).tolist()


def _counts_to_try(half: Half, other: Half, method: Method) -> list[int]:
    whole, n_cells = half.covariance(half.folds + other.folds), half.n_cells + other.n_cells
    candidates = replace(method, n_comps=count_candidates(whole, n_cells), route="gram")
    found = Evidence.of(find_programmes(whole, candidates, n_cells), n_cells).above_noise.sum()
    most = min(half.n_cells, other.n_cells, whole.n_genes + 1) - 1
    nearby = range(found - _NEARBY, found + _NEARBY + 1)
    return sorted({n for n in (*_USUAL_COUNTS, *nearby) if 0 < n <= most})


def _row(method: Method, pairs: list[tuple[_Trial, _Trial]]) -> dict[str, Any]:
    cosines, n_stable = [], []
    for first, second in pairs:
        ours, theirs, found = pair_up(first.loadings, second.loadings)
        cosines.append(np.abs(found))
        n_stable.append(
            ((cosines[-1] >= STABLE) & first.above_noise[ours] & second.above_noise[theirs]).sum()
        )
    return {
        "n_comps": method.n_comps,
        "genes_per_comp": "auto" if method.chooses_sizes else method.genes_per_comp,
        "heldout_variance": np.mean([trial.heldout_variance for pair in pairs for trial in pair]),
        "stability": np.mean(cosines),
        "n_stable": np.mean(n_stable),
    }


def _recommend(table: pd.DataFrame) -> int | None:
    if table["n_stable"].max() < 1:
        warn("No setting gives a stable programme, so none is recommended.", routine=True)
        return None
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
    groups = labels(column(adata.obs, groupby, "groupby"))[0]
    return grouped_folds(request.data, request.of_kept_cells(groups))
