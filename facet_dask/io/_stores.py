"""Creating HDF5 files and Zarr stores for anndata to write into."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata as ad
import dask
import pandas as pd
from anndata.experimental.backed import Dataset2D

from facet_dask._annotated.storing import ALIGNED_SLOTS
from facet_dask._process.scope import process_wide
from facet_dask._storage.location import Location


def write_annotations(root: Any, adata: ad.AnnData) -> None:
    """Write everything but the matrices, in encodings that older readers know too."""
    slots = {s: {k: _plain(v) for k, v in getattr(adata, s).items()} for s in ALIGNED_SLOTS}
    obs, var = storable(adata, adata.obs), storable(adata, adata.var)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*names are not unique")
        ad.io.write_elem(root, "/", ad.AnnData(obs=obs, var=var, uns=dict(adata.uns), **slots))
    for name in {"X", "raw"} & set(root):  # They hold "null", which anndata 0.11 cannot read.
        del root[name]


def storable(adata: ad.AnnData, table: Any) -> pd.DataFrame:
    """`obs` or `var` with repeated text as categories, as anndata writes them."""
    copied: pd.DataFrame = _plain(table)
    adata.strings_to_categoricals(copied)
    return copied


def _plain(value: Any) -> Any:
    """A table in memory. pandas' own strings would get an encoding that anndata 0.10 lacks."""
    table = value.to_memory() if isinstance(value, Dataset2D) else value
    if not isinstance(table, pd.DataFrame):
        return value

    def is_plain_text(values: Any) -> bool:
        return isinstance(values.dtype, pd.StringDtype) and not values.hasnans

    table = table.astype({name: object for name, values in table.items() if is_plain_text(values)})
    return table.set_axis(table.index.astype(object)) if is_plain_text(table.index) else table


@process_wide
def anndata_writing() -> Iterator[None]:
    """Settings under which anndata writes what it holds, quietly, from this process."""
    with (
        dask.config.set(scheduler="synchronous"),
        ad.settings.override(allow_write_nullable_strings=True),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", message=".*(Consolidated metadata|Zarr V3|zarr v3)")
        yield


@contextmanager
def new_store(location: Location, zarr_format: Any = 3) -> Iterator[Any]:
    """The root of an empty HDF5 file or Zarr store."""
    with anndata_writing():
        if not location.is_zarr:
            import h5py

            with h5py.File(location.url, "w") as file:
                yield file
            return
        import zarr

        store = location.url if location.remote else Path(location.url)
        options = dict(location.storage_options) if location.remote else None
        root = zarr.open_group(
            store, mode="w", zarr_format=zarr_format, storage_options=options or None
        )
        yield root
        zarr.consolidate_metadata(root.store)
