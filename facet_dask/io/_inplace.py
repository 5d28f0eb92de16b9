"""Adding results to the file that holds the counts.

The new elements are written in full where no reader looks. Only then is the file changed, in a
few steps that no signal interrupts, and that the next run completes if the process is killed.
"""

import errno
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata as ad

from facet_dask._annotated.results import Result
from facet_dask._process.progress import track
from facet_dask._process.signals import uninterrupted
from facet_dask._storage.atomic import check_writable, writing
from facet_dask._storage.drafts import Draft, drafting, lock_file
from facet_dask._storage.hdf5_output import GuardedFile
from facet_dask._storage.location import Location
from facet_dask._storage.zarr_update import SLOTS, can_update, prepare_update
from facet_dask.errors import FacetError
from facet_dask.io._anndata import predates_encodings
from facet_dask.io._annotations import read_frame
from facet_dask.io._carried import has_plain_keys
from facet_dask.io._stores import hdf5_store, new_store

Elements = Mapping[str, Mapping[str, Any]]

_UNLINKED = "new results"


def check_inplace(target: Location) -> None:
    """Refuse a file to which results cannot be added."""
    if target.remote or not target.name.lower().endswith((".h5ad", ".zarr")):
        raise _unsuitable(target)
    if os.path.exists(target.url):
        check_writable(target)
    with target.open() as root:
        if "obs" not in root or "mod" in root or predates_encodings(root):
            raise _unsuitable(target)
        if odd := [slot for slot in SLOTS if slot in root and not has_plain_keys(root[slot])]:
            raise FacetError(
                f"`inplace` cannot add to {odd[0]} of {target}, whose entries are not stored under "
                "their names. Write the results to a new file."
            )
    with writing(target):
        if not target.is_zarr:
            with _exclusively(target.url):
                pass
        elif not can_update(Path(os.path.realpath(target.url))):
            raise PermissionError(errno.EACCES, "The store is read-only, or a mount of its own")


def _unsuitable(target: Location) -> FacetError:
    return FacetError(
        f"`inplace` needs a local .h5ad or .zarr from anndata 0.7 or later, and {target} is not "
        "one. Write the results to a new file."
    )


def check_same_cells(adata: ad.AnnData, target: Location) -> None:
    with target.open() as root:
        for axis in ("obs", "var"):
            stored = target.attempt(lambda axis=axis: read_frame(target, root[axis]), axis).index  # type: ignore[misc]
            if stored.astype(str).tolist() != getattr(adata, f"{axis}_names").astype(str).tolist():
                raise FacetError(
                    f"{target} has other {axis}_names than these data, or another order. Write "
                    "the results to a new file."
                )


@track("adding the results")
def add_results(adata: ad.AnnData, keys: Iterable[str], target: Location) -> None:
    check_inplace(target)
    check_same_cells(adata, target)
    parts = [Result.of(adata, key).slots() for key in keys]
    elements = {slot: {k: v for part in parts for k, v in part[slot].items()} for slot in SLOTS}
    with writing(target), drafting(os.path.realpath(target.url), Path(target.name).suffix) as draft:
        (_add_to_zarr if target.is_zarr else _add_to_hdf5)(draft, elements)


@contextmanager
def _exclusively(path: str) -> Iterator[io.FileIO]:
    """The file, with the lock that HDF5 would take. Opening it so does not change it."""
    with io.FileIO(path, "r+") as file:
        lock_file(file, wait=False)
        yield file


def _add_to_hdf5(draft: Draft, elements: Elements) -> None:
    with uninterrupted(), _exclusively(draft.final) as file:
        guarded = GuardedFile(file)
        try:
            with hdf5_store(guarded, "r+") as store:
                store.write(store.root, _UNLINKED, elements)
                _link(store.root, elements)
            guarded.save_patches(draft.path)
        except BaseException:
            guarded.discard()
            raise
        draft.apply_as_update()


def _link(root: Any, elements: Elements) -> None:
    for slot, entries in elements.items():
        if slot not in root:
            root[slot] = root[_UNLINKED][slot]
            continue
        for key in entries:
            root[slot].pop(key, None)
            root[slot][key] = root[_UNLINKED][slot][key]
    del root[_UNLINKED]


def _add_to_zarr(draft: Draft, elements: Elements) -> None:
    zarr_format = 3 if Path(draft.final, "zarr.json").exists() else 2
    with new_store(Location(draft.path), zarr_format) as store:
        for slot, entries in elements.items():
            store.write(store.root, slot, entries)
    prepare_update(Path(draft.path), Path(draft.final))
    draft.apply_as_update()
