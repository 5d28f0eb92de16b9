"""What a fit puts into `obsm`, `varm` and `uns`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

import facet_dask
from facet_dask._annotated import genes
from facet_dask._annotated.results import FORMAT_VERSION, ranked_rows, text
from facet_dask._blocks.dispatch import as_source, lazy_matrix
from facet_dask.errors import FacetError

if TYPE_CHECKING:
    from collections.abc import Mapping

    from numpy.typing import NDArray

    from facet_dask._annotated.request import Request
    from facet_dask._core.decompose import Decomposition
    from facet_dask._core.types import Floats
    from facet_dask.fit import Fit

_GENES_IN_A_NAME = 3


def describe_fit(fit: Fit, request: Request, params: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `uns` that every method has."""
    var, transform = request.matrix.var, fit.model.transform
    used, eligible = transform.genes, request.data.eligible | request.data.forced
    in_model = var.iloc[used]
    model = {
        "genes": text(in_model.index),
        "symbols": text(genes.symbols(in_model)),
        "identifiers": text(genes.identifiers(in_model)),
        "positions": used,
        "n_columns": transform.n_columns,
        "repeated": var.index.duplicated(keep=False)[used],
        "loadings": fit.model.loadings,
        "mean": transform.mean,
        "deviation": transform.deviation,
        "regression": fit.model.regression,
        "input": fit.kind,
        "target_sum": transform.expression.target_sum,
        "scale": bool(transform.scale),
        "max_value": transform.max_value,
        "confounders": {str(i): c.to_stored() for i, c in enumerate(request.confounders)},
    }
    return {
        "format_version": FORMAT_VERSION,
        "version": facet_dask.__version__,
        "params": {**params, "normalize": transform.expression.target_sum > 0},
        "n_cells": request.data.n_cells,
        "n_eligible_genes": int(eligible.sum()),
        "ranked": request.preprocessing.n_genes(int(eligible.sum()), fit.kind) < eligible.sum(),
        "genes": text(var.index[fit.genes]),
        "symbols": text(genes.symbols(var.iloc[fit.genes])),
        "names": _default_names(model["symbols"], fit.model.loadings),
        "variance": fit.components.variance,
        "variance_ratio": fit.components.variance_ratio,
        "n_passes": len(fit.genes_per_pass),
        "genes_per_pass": np.array(fit.genes_per_pass),
        "warnings": {str(i): concern for i, concern in enumerate(fit.concerns)},
        "model": model,
    }


def describe_ascent(result: Decomposition) -> dict[str, Any]:
    """The entries of `uns` that FACET adds."""
    refit = {} if result.refit_objective is None else {"refit_objective": result.refit_objective}
    return {
        "objective": result.objective,
        "converged": result.converged,
        "n_iter": result.n_iter,
        "trace": result.trace,
        "identified_at": result.identified_at,
        "order": result.components.order,
        "margins": result.margins,
        **refit,
    }


def _default_names(symbols: Any, loadings: Floats) -> NDArray[np.object_]:
    names: list[str] = []
    for number, component in enumerate(loadings.T):
        # Names become `obs` columns, in which h5ad forbids a slash.
        name = "+".join(symbols[ranked_rows(component)[:_GENES_IN_A_NAME]]).replace("/", "_")
        names.append(name if name and name not in names else f"{name or 'empty'} ({number})")
    return text(names)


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

    slots = ("obsm", "varm", "obsp", "varp", "layers", "uns")
    raw = adata.raw and {"X": lazy(adata.raw.X), "var": adata.raw.var.copy()}
    return AnnData(
        X=lazy(adata.X) if "X" in adata.file else None,
        obs=adata.obs.copy(),
        var=adata.var.copy(),
        raw=raw,
        **{s: {k: v for k, v in getattr(adata, s).items() if k is not None} for s in slots},
    )
