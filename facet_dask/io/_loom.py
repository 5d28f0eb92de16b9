"""Loom files: genes by cells, dense, with attributes of any shape."""

from __future__ import annotations

import html
import re
from collections.abc import MutableMapping
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd

from facet_dask._sources.dispatch import lazy_matrix
from facet_dask._sources.stored import StoredDense
from facet_dask._storage.location import Location
from facet_dask.io._annotations import numbers_only, optional, stored_values

# The attributes that may hold the names, the likeliest first, in small letters and without marks.
_CELL_NAMES = ("cellid", "obsnames", "cellnames", "cellname", "barcode", "barcodes", "cell")
_GENE_NAMES = (
    *("gene", "varnames", "genenames", "genename", "genesymbol", "symbol", "genes"),
    *("featurename", "features", "name", "accession", "geneid", "geneids", "ensemblid"),
)
_ENTITY = re.compile(r"&#?\w+;")


def read_loom(location: Location, root: Any) -> ad.AnnData:
    def lazy(array: Any) -> Any:
        return lazy_matrix(StoredDense(location, array, by_column=True))

    n_genes, n_cells = root["matrix"].shape
    obs, obsm = _attributes(location, root["col_attrs"], n_cells, _CELL_NAMES)
    var, varm = _attributes(location, root["row_attrs"], n_genes, _GENE_NAMES)
    adata = ad.AnnData(lazy(root["matrix"]), obs=obs, var=var)
    _add_matrices(location, obsm, adata.obsm, adata.obs_names)
    _add_matrices(location, varm, adata.varm, adata.var_names)
    for name, layer in root.get("layers", {}).items():
        with optional(location, layer.name):
            adata.layers[name] = numbers_only(lazy(layer))
    return adata


def _attributes(
    location: Location, group: Any, length: int, likely_names: tuple[str, ...]
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The attributes with one value for each row, and the others."""
    columns, matrices = {}, {}
    for name, stored in group.items():
        with optional(location, stored.name):
            values = _unescaped(stored_values(stored))
            if values.size == length and not values.dtype.names:
                columns[name] = values.ravel()
            else:
                matrices[name] = values
    key = _names_column(columns, likely_names)
    index = pd.Index(np.arange(length) if key is None else columns.pop(key)).astype(str)
    return pd.DataFrame(columns, index=index), matrices


def _names_column(columns: dict[str, Any], likely_names: tuple[str, ...]) -> str | None:
    """The attribute with a likely name, or else the first text that differs in most rows."""
    plain = {re.sub(r"[\W_]", "", name.lower()): name for name in columns}
    named = [plain[name] for name in likely_names if name in plain]
    texts = (name for name, values in columns.items() if values.dtype == object)
    varied = (name for name in texts if 2 * len(set(columns[name])) > len(columns[name]))
    return named[0] if named else next(varied, None)


def _unescaped(values: Any) -> Any:
    """Loom stores what is not ASCII as XML entities."""
    if values.dtype != object:
        return values
    return np.frompyfunc(lambda text: _ENTITY.sub(lambda m: html.unescape(m[0]), text), 1, 1)(
        values
    )


def _add_matrices(
    location: Location, matrices: dict[str, Any], slot: MutableMapping[str, Any], index: pd.Index
) -> None:
    """SCope and pySCENIC store their tables with a compound type."""
    for name, values in matrices.items():
        with optional(location, name):
            if values.dtype.names:
                values = pd.DataFrame(values.ravel(), index).apply(_decoded)
            slot[name] = values


def _decoded(column: pd.Series) -> pd.Series:
    return (
        column.map(lambda text: text.decode(errors="replace"))
        if column.dtype.kind in "OS"
        else column
    )
