"""Creating HDF5 files and Zarr stores for anndata to write into."""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anndata as ad
import dask
from anndata.experimental.backed import Dataset2D

from facet_dask._annotated.storing import ALIGNED_SLOTS
from facet_dask._blocks.scope import process_wide

if TYPE_CHECKING:
    from collections.abc import Iterator

    import pandas as pd

    from facet_dask._blocks.location import Location


def annotations_of(adata: ad.AnnData) -> ad.AnnData:
    """Everything but the matrices, in a form that anndata writes."""

    def loaded(value: Any) -> Any:
        return value.to_memory() if isinstance(value, Dataset2D) else value

    def table(frame: Any) -> pd.DataFrame:
        copied: pd.DataFrame = loaded(frame).copy(deep=False)
        adata.strings_to_categoricals(copied)
        return copied

    slots = {s: {k: loaded(v) for k, v in getattr(adata, s).items()} for s in ALIGNED_SLOTS}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*names are not unique")
        return ad.AnnData(obs=table(adata.obs), var=table(adata.var), uns=dict(adata.uns), **slots)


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
