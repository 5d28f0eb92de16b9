"""Putting a result into an AnnData, which may be a view or backed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated import genes
from facet_dask._annotated.matrix import lazy_x
from facet_dask._annotated.provenance import mark
from facet_dask._annotated.record import Record, keys_in_obsm
from facet_dask._annotated.results import Result, result_keys
from facet_dask._pipeline.scoring import Scores
from facet_dask.errors import FacetError

ALIGNED_SLOTS = ("obsm", "varm", "obsp", "varp")


def _keys(method: str, key_added: str | None) -> tuple[str, str, str]:
    """The keys in `uns` and `varm`, of the embedding, and of the activity."""
    stem = "facet" if method == "imported" else method
    key = key_added or stem
    return key, key_added or f"X_{stem}", f"{key}_activity"


def check_key(adata: AnnData, method: str, key_added: str | None) -> None:
    """Refuse, before any work, a key that no file could hold, or that another result uses."""
    if key_added and (not isinstance(key_added, str) or "/" in key_added):
        raise FacetError(f"`key_added` must be a name without a slash, not {key_added!r}.")
    key, *ours = _keys(method, key_added)
    for other in set(result_keys(adata)) - {key}:
        for taken in keys_in_obsm(adata.uns[other]).intersection(ours):
            raise FacetError(
                f"obsm[{taken!r}] holds the scores of uns[{other!r}]. Choose another `key_added`."
            )


def store(
    adata: AnnData,
    record: Record,
    scores: Scores,
    loadings: pd.DataFrame,
    key_added: str | None,
    *,
    var: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Write the slots. `loadings` has the matrix's genes, which `var` may say more of."""
    if copy:
        adata = _detached(adata) if adata.isbacked else adata.copy()
    _make_writable(adata)
    key, scores_key, activity_key = _keys(record.method, key_added)
    wide = loadings.to_numpy(copy=True)
    if not loadings.index.equals(adata.var_names):  # `raw` may hold other genes.
        rows = genes.same_genes(adata.var, loadings[[]] if var is None else var)
        wide = np.where(rows[:, None] >= 0, wide[rows], 0.0)
    mark(scores.activity, record.model.loadings)
    adata.obsm[scores_key], adata.obsm[activity_key] = scores
    adata.varm[key] = wide
    adata.uns[key] = replace(record, scores_key=scores_key, activity_key=activity_key).to_uns()
    return adata if copy else None


def amend(result: Result, **changes: Any) -> None:
    """Change a result's fields, in a new dictionary: a view shares the old with its parent."""
    _make_writable(result.adata)
    stored = result.adata.uns[result.key]
    result.adata.uns[result.key] = stored | replace(result, **changes).to_uns()


def _make_writable(adata: AnnData) -> None:
    """anndata cannot add to a view of a backed file, or make it real by itself."""
    if adata.isbacked and adata.is_view:
        AnnData.__init__(adata, _detached(adata))


def _detached(adata: AnnData) -> AnnData:
    """A copy of a backed AnnData that reads its matrices lazily."""
    slots = (*ALIGNED_SLOTS, "layers", "uns")
    raw = adata.raw and {"X": lazy_x(adata, raw=True), "var": adata.raw.var.copy()}
    return AnnData(
        X=lazy_x(adata) if "X" in adata.file else None,
        obs=adata.obs.copy(),
        var=adata.var.copy(),
        raw=raw,
        **{s: {k: v for k, v in getattr(adata, s).items() if k is not None} for s in slots},
    )
