"""Files that hold several AnnData: MuData's modalities, and SpatialData's tables."""

from __future__ import annotations

from typing import Any

import anndata as ad
import numpy as np

from facet_dask._storage.location import Location
from facet_dask.io._anndata import read_anndata
from facet_dask.io._annotations import members, optional, read_frame
from facet_dask.io._choices import choose_modality


def read_mudata(location: Location, root: Any, modality: str | None) -> ad.AnnData:
    """One modality, with the cell annotations that all modalities share."""
    modalities = members(root["mod"])
    name = choose_modality(location, sorted(modalities), modality)
    adata = read_anndata(location, root[f"mod/{modalities[name]}"])
    with optional(location, "obs"):
        shared = read_frame(location, root["obs"])
        if f"obsmap/{name}" in root:  # Each cell's row in the modality, from 1; 0 if it has none.
            rows = np.ravel(root[f"obsmap/{name}"][...])
            shared = shared.iloc[np.argsort(rows)[np.count_nonzero(rows == 0) :]]
        if not shared.index.equals(adata.obs_names):
            shared = shared.reindex(adata.obs_names)
        for column in shared:
            if column.removeprefix(f"{name}:") not in adata.obs:
                adata.obs[column] = shared[column].array
    return adata


def read_spatialdata(location: Location, root: Any, modality: str | None) -> ad.AnnData:
    """One table. Early stores keep theirs under `table`."""
    tables = root["tables" if "tables" in root else "table"]
    return read_anndata(location, tables[choose_modality(location, sorted(tables), modality)])
