"""SeuratDisk's h5Seurat files."""

from __future__ import annotations

from typing import Any

import anndata as ad
import numpy as np
import pandas as pd

from facet_dask._sources.dispatch import lazy_matrix
from facet_dask._sources.stored import StoredCsr, StoredDense
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError
from facet_dask.io._annotations import optional, stored_values, text_attribute
from facet_dask.io._choices import choose_modality

_R_MISSING = np.iinfo(np.int32).min


def read_h5seurat(location: Location, root: Any, modality: str | None) -> ad.AnnData:
    name = choose_modality(location, list(root["assays"]), modality)
    assay = root[f"assays/{name}"]
    obs = _frame(location, root.get("meta.data", {}), root["cell.names"])
    var = _frame(location, assay.get("meta.features", {}), assay["features"])
    if "active.ident" in root and "ident" not in obs:
        with optional(location, "active.ident"):
            obs["ident"] = _column(root["active.ident"], is_logical=False)
    holder = assay.get("layers", assay)  # As in Seurat 5, or before it.
    matrices = {
        slot: _lazy(location, holder[slot]) for slot in ("counts", "data") if slot in holder
    }
    first = next(iter(matrices), "")
    if not first or matrices[first].shape != (len(obs), len(var)):
        raise FacetError(
            f"The assay {name!r} of {location} has no matrix of all its cells and genes. Call "
            "`JoinLayers` in R before you save it, or save the object with `saveRDS`."
        )
    adata = ad.AnnData(matrices.pop(first), obs, var)
    for slot, matrix in matrices.items():
        with optional(location, f"{assay.name}/{slot}"):
            adata.layers[slot] = matrix
    for key, reduction in root.get("reductions", {}).items():
        with optional(location, reduction.name):
            adata.obsm[f"X_{key}"] = reduction["cell.embeddings"][()].T
    return adata


def _lazy(location: Location, matrix: Any) -> Any:
    """R stores genes by cells, column after column, which is cells by genes, row after row."""
    if hasattr(matrix, "dtype"):
        return lazy_matrix(StoredDense(location, matrix))
    n_genes, n_cells = map(int, matrix.attrs["dims"])
    return lazy_matrix(StoredCsr(location, matrix, (n_cells, n_genes)))


def _frame(location: Location, stored: Any, names: Any) -> pd.DataFrame:
    index, columns = pd.Index(stored_values(names)), {}
    if hasattr(stored, "dtype"):  # A table without factors may be one compound array.
        for name in stored.dtype.names:
            with optional(location, f"{stored.name}/{name}"):
                values = pd.Series(stored[name], index)
                is_text = values.dtype.kind in "OS"
                columns[name] = values.str.decode("utf-8", "replace") if is_text else values
    elif len(stored):
        logicals = text_attribute(stored, "logicals")
        for name in text_attribute(stored, "colnames") or list(stored):
            with optional(location, f"{stored.name}/{name}"):
                columns[name] = pd.Series(_column(stored[name], is_logical=name in logicals), index)
    return pd.DataFrame(columns, index).drop(columns="_index", errors="ignore")


def _column(stored: Any, *, is_logical: bool) -> Any:
    if not hasattr(stored, "dtype"):
        codes = np.maximum(stored["values"][()].astype(np.int64), 0) - 1
        return pd.Categorical.from_codes(codes, stored_values(stored["levels"]))
    values = stored_values(stored)
    if is_logical or "logical" in text_attribute(stored, "s3class"):
        missing = ~np.isin(values, (0, 1))
        return pd.arrays.BooleanArray(values == 1, missing) if missing.any() else values == 1
    if values.dtype == np.int32 and (missing := values == _R_MISSING).any():
        return pd.arrays.IntegerArray(values, missing)
    return values
