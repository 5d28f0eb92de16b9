"""Loom files: genes by cells, dense, with attributes of any shape."""

from __future__ import annotations

from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd

from facet_dask._sources.dispatch import lazy_matrix
from facet_dask._sources.stored import StoredDense
from facet_dask._storage.location import Location


def read_loom(location: Location, root: Any) -> ad.AnnData:
    def lazy(array: Any) -> Any:
        return lazy_matrix(StoredDense(location, array, by_column=True))

    n_genes, n_cells = root["matrix"].shape
    obs, obsm = _attributes(root["col_attrs"], n_cells, ("CellID", "obs_names", "cell_names"))
    var, varm = _attributes(root["row_attrs"], n_genes, ("Gene", "var_names", "gene_names"))
    layers = {name: lazy(layer) for name, layer in root.get("layers", {}).items()}
    return ad.AnnData(lazy(root["matrix"]), obs=obs, var=var, obsm=obsm, varm=varm, layers=layers)


def _attributes(
    group: Any, length: int, index_names: tuple[str, ...]
) -> tuple[pd.DataFrame, dict[str, Any]]:
    columns, matrices = {}, {}
    for name, stored in group.items():
        values = stored.asstr("utf-8")[:] if h5py.check_string_dtype(stored.dtype) else stored[:]
        if values.size == length:
            columns[name] = values.ravel()
        else:
            matrices[name] = values
    index = next((columns.pop(name) for name in index_names if name in columns), np.arange(length))
    return pd.DataFrame(columns, index=pd.Index(index).astype(str)), matrices
