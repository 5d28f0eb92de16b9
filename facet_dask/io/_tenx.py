"""Cell Ranger's HDF5 files."""

from __future__ import annotations

from typing import Any

import anndata as ad
import numpy as np
import pandas as pd

from facet_dask._sources.derived import Remapped
from facet_dask._sources.dispatch import lazy_matrix
from facet_dask._sources.source import Source
from facet_dask._sources.stored import StoredCsr
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, format_list
from facet_dask.io._annotations import stored_values
from facet_dask.io._choices import ALL_GENOMES, by_symbol, choose_features
from facet_dask.io._matrix_market import with_labels as with_labels

# Each column of `var`, and its dataset from Cell Ranger 3 on, and before it.
_FEATURES = {
    "gene_ids": ("features/id", "genes"),
    "name": ("features/name", "gene_names"),
    "feature_types": ("features/feature_type",),
    "genome": ("features/genome",),
}


def read_10x_h5(
    location: Location, root: Any, genome: str | None, modality: str | None
) -> ad.AnnData:
    groups = [name for name in root if f"{name}/barcodes" in root and f"{name}/indptr" in root]
    if not groups:
        raise FacetError(
            f"{location} is not an AnnData, MuData, 10x, loom or h5Seurat file: it holds "
            f"{format_list(list(root)) or 'nothing'}."
        )
    if "matrix" in groups:
        group = root["matrix"]
    else:
        group, genome = root[_group_of_genome(location, groups, genome)], ALL_GENOMES
    found = ((name, path) for name, paths in _FEATURES.items() for path in paths if path in group)
    var = pd.DataFrame({name: stored_values(group[path]) for name, path in found})
    keep = choose_features(location, var, genome, modality)
    # Genes by cells in CSC is cells by genes in CSR.
    n_genes, n_cells = map(int, group["shape"][:])
    source: Source = StoredCsr(location, group, (n_cells, n_genes))
    if not keep.all():
        source = Remapped(source, np.where(keep, np.cumsum(keep) - 1, -1), int(keep.sum()))
    obs = pd.DataFrame(index=stored_values(group["barcodes"]))
    return by_symbol(lazy_matrix(source), obs, var[keep])


def _group_of_genome(location: Location, groups: list[str], genome: str | None) -> str:
    """Before Cell Ranger 3, each genome has a matrix of its own, with its own cells."""
    if genome in {None, ALL_GENOMES} and len(groups) == 1:
        return groups[0]
    if genome is None or genome not in groups:
        raise FacetError(
            f"{location} holds the genomes {format_list(groups, 20)}, each with its own cells. "
            "Choose one with `genome`."
        )
    return genome
