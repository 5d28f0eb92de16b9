"""Putting a result into an AnnData, which may be a view or backed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from facet_dask._annotated.matrix import lazy_x
from facet_dask._annotated.record import Record
from facet_dask._annotated.results import Result, result_keys
from facet_dask.errors import FacetError

ALIGNED_SLOTS = ("obsm", "varm", "obsp", "varp")


def _keys(method: str, key_added: str | None) -> tuple[str, str]:
    """The key in `uns` and `varm`, and that in `obsm`, as scanpy's PCA names them."""
    return key_added or method, key_added or f"X_{method}"


def check_key(adata: AnnData, method: str, key_added: str | None) -> None:
    """Refuse, before any work, a key that no file could hold, or that another result uses."""
    if key_added and (not isinstance(key_added, str) or "/" in key_added):
        raise FacetError(f"`key_added` must be a name without a slash, not {key_added!r}.")
    key, scores_key = _keys(method, key_added)
    for other in result_keys(adata):
        if other != key and adata.uns[other].get("scores_key") == scores_key:
            raise FacetError(
                f"obsm[{scores_key!r}] holds the scores of uns[{other!r}]. "
                "Choose another `key_added`."
            )


def store(
    adata: AnnData,
    record: Record,
    scores: NDArray[Any],
    loadings: pd.DataFrame,
    key_added: str | None,
    *,
    copy: bool = False,
) -> AnnData | None:
    """Write the three slots. `loadings` has the matrix's genes."""
    if copy:
        adata = _detached(adata) if adata.isbacked else adata.copy()
    _make_writable(adata)
    key, scores_key = _keys(record.method, key_added)
    if not loadings.index.equals(adata.var_names):  # `raw` may hold other genes.
        loadings = loadings.set_axis(_numbered(loadings.index))
        loadings = loadings.reindex(_numbered(adata.var_names), fill_value=0.0)
    adata.obsm[scores_key] = scores
    adata.varm[key] = loadings.to_numpy(copy=True)
    adata.uns[key] = replace(record, scores_key=scores_key).to_uns()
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


def _numbered(names: pd.Index) -> pd.MultiIndex:
    """Repeated names, told apart by their order."""
    return pd.MultiIndex.from_arrays([names, names.to_series().groupby(level=0).cumcount()])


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
