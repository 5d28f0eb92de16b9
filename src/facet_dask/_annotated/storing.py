"""Putting a result into an AnnData, which may be a view or backed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd
from anndata import AnnData

from facet_dask._blocks.dispatch import as_source, lazy_matrix
from facet_dask.errors import FacetError

if TYPE_CHECKING:
    from numpy.typing import NDArray


ALIGNED_SLOTS = ("obsm", "varm", "obsp", "varp")


def check_key(key_added: str | None) -> None:
    """Refuse, before any work, a key that no file could hold."""
    if key_added and (not isinstance(key_added, str) or "/" in key_added):
        raise FacetError(f"`key_added` must be a name without a slash, not {key_added!r}.")


def store(
    adata: AnnData,
    entries: dict[str, Any],
    scores: NDArray[Any],
    loadings: pd.DataFrame,
    *,
    method: str,
    key_added: str | None,
    copy: bool,
) -> AnnData | None:
    """Write the three slots, named as by scanpy's PCA. `loadings` has the matrix's genes."""
    if copy:
        adata = _detached(adata) if adata.isbacked else adata.copy()
    _make_writable(adata)
    key, scores_key = key_added or method, key_added or f"X_{method}"
    if not loadings.index.equals(adata.var_names):  # `raw` may hold other genes.
        loadings = loadings.set_axis(_numbered(loadings.index))
        loadings = loadings.reindex(_numbered(adata.var_names), fill_value=0.0)
    adata.obsm[scores_key] = scores
    adata.varm[key] = loadings.to_numpy(copy=True)
    adata.uns[key] = {**entries, "method": method, "scores_key": scores_key}
    return adata if copy else None


def amend(adata: AnnData, key: str, **entries: Any) -> None:
    """Change a result's entries, in a new dictionary: a view shares the old with its parent."""
    _make_writable(adata)
    adata.uns[key] = {**adata.uns[key], **entries}


def _make_writable(adata: AnnData) -> None:
    """anndata cannot add to a view of a backed file, or make it real by itself."""
    if adata.isbacked and adata.is_view:
        adata._init_as_actual(_detached(adata))


def _numbered(names: pd.Index) -> pd.MultiIndex:
    """Repeated names, told apart by their order."""
    return pd.MultiIndex.from_arrays([names, names.to_series().groupby(level=0).cumcount()])


def _detached(adata: AnnData) -> AnnData:
    """A copy of a backed AnnData that reads its matrices lazily."""

    def lazy(matrix: Any) -> Any:
        on_disk = hasattr(matrix, "group") or hasattr(matrix, "file")
        return lazy_matrix(as_source(matrix)) if on_disk else matrix

    slots = (*ALIGNED_SLOTS, "layers", "uns")
    raw = adata.raw and {"X": lazy(adata.raw.X), "var": adata.raw.var.copy()}
    return AnnData(
        X=lazy(adata.X) if "X" in adata.file else None,
        obs=adata.obs.copy(),
        var=adata.var.copy(),
        raw=raw,
        **{s: {k: v for k, v in getattr(adata, s).items() if k is not None} for s in slots},
    )
