"""Adding results to the file that holds the counts.

The new elements are written in full where no reader looks, and only then linked in. `uns` comes
last, so a new result that is visible is complete.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import anndata as ad
import h5py

from facet_dask._annotated.results import Result
from facet_dask._storage.atomic import swap_folder, writing
from facet_dask._storage.location import Location
from facet_dask._storage.scratch import scratch_folder
from facet_dask.errors import FacetError
from facet_dask.io._anndata import predates_encodings
from facet_dask.io._stores import anndata_writing, new_store

Elements = Mapping[str, Mapping[str, Any]]

_SLOTS = ("obsm", "varm", "uns")


def check_inplace(target: Location) -> None:
    """Refuse a file to which results cannot be added."""
    if not target.remote and target.name.lower().endswith((".h5ad", ".zarr")):
        with target.open() as root:
            if "obs" in root and not predates_encodings(root):
                return
    raise FacetError(
        f"`inplace` needs a local .h5ad or .zarr from anndata 0.7 or later, and {target} is not "
        "one. Write the results to a new file."
    )


def add_results(adata: ad.AnnData, keys: Iterable[str], target: Location) -> None:
    check_inplace(target)
    with target.open() as root:
        for axis in ("obs", "var"):
            stored = ad.io.read_elem(root[axis]).index
            if stored.tolist() != getattr(adata, f"{axis}_names").tolist():
                raise FacetError(
                    f"{target} has other {axis}_names than these data, or another order. Write "
                    "the results to a new file."
                )
    parts = [Result.of(adata, key).slots() for key in keys]
    elements = {slot: {k: v for part in parts for k, v in part[slot].items()} for slot in _SLOTS}
    with writing(target):
        (_add_to_zarr if target.is_zarr else _add_to_hdf5)(target, elements)


def _write_draft(draft: Location, elements: Elements, zarr_format: int = 3) -> None:
    with new_store(draft, zarr_format) as root:
        for slot in _SLOTS:
            ad.io.write_elem(root, slot, dict(elements[slot]))


def _add_to_hdf5(target: Location, elements: Elements) -> None:
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
        draft = Location(os.path.join(folder, "results.h5"))
        _write_draft(draft, elements)
        _reserve(target.url, 2 * os.path.getsize(draft.url))
        with draft.open() as new, h5py.File(target.url, "r+") as file:
            unlinked = file.create_group(None)
            for slot in _SLOTS:
                file.copy(new[slot], unlinked, slot)
            file.flush()
            for slot in _SLOTS:
                if slot not in file:
                    file[slot] = unlinked[slot]
                    continue
                for key in elements[slot]:
                    file[slot].pop(key, None)
                    file[slot][key] = unlinked[slot][key]


def _reserve(path: str, size: int) -> None:
    """Fail now if the disk is full: HDF5 has no way back from a write that fails."""
    with tempfile.TemporaryFile(dir=os.path.dirname(path)) as probe:
        probe.write(bytes(size))
        probe.flush()


def _add_to_zarr(target: Location, elements: Elements) -> None:
    import zarr

    root = zarr.open_group(Path(target.url), mode="r")
    store = os.path.realpath(target.url)
    with tempfile.TemporaryDirectory(dir=os.path.dirname(store), prefix=".partial-") as folder:
        draft = os.path.join(folder, "results.zarr")
        _write_draft(Location(draft), elements, root.metadata.zarr_format)
        try:
            for slot in _SLOTS:
                is_new = not os.path.exists(os.path.join(store, slot))
                for name in [slot] if is_new else [f"{slot}/{key}" for key in elements[slot]]:
                    swap_folder(f"{draft}/{name}", f"{store}/{name}", f"{folder}/old")
        finally:
            if root.metadata.consolidated_metadata is not None:
                with anndata_writing():
                    zarr.consolidate_metadata(Path(store))
