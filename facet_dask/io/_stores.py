"""HDF5 files and Zarr stores for anndata to write into, piece by piece."""

import asyncio
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anndata as ad
import dask
import numpy as np

from facet_dask._annotated.record import is_record
from facet_dask._process.scope import process_wide
from facet_dask._process.signals import interrupted_between_steps
from facet_dask._storage.failures import ServerError
from facet_dask._storage.hdf5_output import GuardedFile
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, warn
from facet_dask.io._carried import Origin, is_lazy, origin_of, pieces_of, regions_of

_SECONDS_FOR_LAST_WRITES = 10


@dataclass(frozen=True)
class Store:
    """An open output. `check` raises if the write should stop, and is called between pieces."""

    root: Any
    check: Callable[[], None] = lambda: None

    def write_slots(self, slots: Mapping[str, Any]) -> None:
        """Make the root an AnnData with these slots."""
        self.root.attrs.update(encoding("anndata"))
        for slot, value in {**slots, "layers": {}}.items():
            self.write(self.root, slot, value)

    def write(self, parent: Any, name: str, value: Any) -> None:
        """As `anndata.io.write_elem`, but what is still on disk is never loaded whole."""
        if isinstance(value, Mapping) and not is_record(value):
            ad.io.write_elem(parent, name, {})
            group = parent[name]
            for key, entry in value.items():
                self.write(group, key, entry)
        elif origin := origin_of(value):
            self._copy_through(parent, name, origin)
        elif is_lazy(value) and value.size > 1 and _holds_dense_numbers(value):
            copy = _empty_like(parent, name, value, compress=True)
            copy.attrs.update(encoding("array", "0.2.0"))
            for region in regions_of(value.chunks):
                copy[region] = np.asarray(value[region])
                self.check()
        else:
            ad.io.write_elem(parent, name, value)
        self.check()

    def _copy_through(self, parent: Any, name: str, origin: Origin) -> None:
        def reading(read: Callable[[], Any]) -> Any:
            return origin.location.attempt(read, origin.path)

        try:
            with origin.location.open() as root:
                self._copy(parent, name, reading(lambda: origin.find_in(root)), reading)
        except ServerError:
            raise
        except FacetError as error:  # No fit needed it, so it must not cost one.
            if name in parent:
                del parent[name]
            warn(f"Leaving out {origin.path}. {error}")

    def _copy(self, parent: Any, name: str, element: Any, reading: Callable[..., Any]) -> None:
        if not hasattr(element, "dtype"):
            copy = parent.create_group(name)
            for part in ("data", "indices", "indptr"):
                self._copy(copy, part, reading(lambda part=part: element[part]), reading)
            copy.attrs.update(encoding(element.attrs["encoding-type"]))
            copy.attrs["shape"] = [int(length) for length in element.attrs["shape"]]
            return
        if _is_hdf5(parent) and _has_portable_chunks(element):
            copy = parent.create_dataset_like(name, element, maxshape=element.maxshape)
            for region in element.iter_chunks() if element.size else ():
                corner = tuple(part.start for part in region)
                if element.id.get_chunk_info_by_coord(corner).size:
                    mask, chunk = reading(lambda at=corner: element.id.read_direct_chunk(at))
                    copy.id.write_direct_chunk(corner, chunk, mask)
                    self.check()
        else:
            copy = _empty_like(parent, name, element, compress=element.chunks is not None)
            for region in regions_of(pieces_of(element)) if element.size else ():
                copy[region] = reading(lambda region=region: element[region])
                self.check()
        copy.attrs.update(encoding("array", "0.2.0"))


def encoding(kind: str, version: str = "0.1.0") -> dict[str, Any]:
    return {"encoding-type": kind, "encoding-version": version}


def _holds_dense_numbers(array: Any) -> bool:
    from dask.array.utils import meta_from_array

    return isinstance(meta_from_array(array), np.ndarray) and array.dtype.kind in "biufc"


def _is_hdf5(element: Any) -> bool:
    return hasattr(element, "id")


def _has_portable_chunks(array: Any) -> bool:
    """Whether its chunks can be copied as they are stored, without compressing them again."""
    if not _is_hdf5(array) or array.compression not in {"gzip", "lzf"}:
        return False
    filters = array.id.get_create_plist()
    order = [filters.get_filter(n)[3].decode() for n in range(filters.get_nfilters())]
    return order[:-1] in ([], ["shuffle"]) and order[-1] in {"deflate", "lzf"}


def _empty_like(parent: Any, name: str, array: Any, *, compress: bool) -> Any:
    """Zarr always compresses."""
    chunks = tuple(lengths[0] for lengths in pieces_of(array)) if array.size else None
    if not _is_hdf5(parent):
        dtype = array.dtype.newbyteorder("=")
        return parent.create_array(name, shape=array.shape, dtype=dtype, chunks=chunks or "auto")
    options = {"chunks": chunks, "compression": "gzip", "compression_opts": 1, "shuffle": True}
    return parent.create_dataset(name, array.shape, array.dtype, **(options if compress else {}))


@process_wide
def anndata_writing() -> Iterator[None]:
    """Settings under which anndata writes what it holds, quietly, from this process."""
    import zarr

    with (
        zarr.config.set({"array.write_empty_chunks": True}),  # An absent chunk then means damage.
        dask.config.set(scheduler="synchronous"),
        ad.settings.override(allow_write_nullable_strings=True),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", message=".*(Consolidated metadata|Zarr V3|zarr v3)")
        yield


@contextmanager
def new_store(location: Location, zarr_format: Any = 3) -> Iterator[Store]:
    """An empty HDF5 file or Zarr store."""
    if not location.is_zarr:
        with io.FileIO(location.url, "w+") as file, hdf5_store(GuardedFile(file), "w") as store:
            yield store
        return
    import zarr
    from zarr.core.sync import sync

    path = location.url if location.remote else Path(location.url)
    options = dict(location.storage_options) if location.remote else None
    with anndata_writing():
        try:
            root = zarr.open_group(
                path, mode="w", zarr_format=zarr_format, storage_options=options or None
            )
            yield Store(root)
            zarr.consolidate_metadata(root.store)
        except BaseException:
            sync(_other_tasks())  # zarr's thread writes on, and would make a removed draft anew.
            raise


async def _other_tasks() -> None:
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=_SECONDS_FOR_LAST_WRITES)


@contextmanager
def hdf5_store(file: GuardedFile, mode: str) -> Iterator[Store]:
    """HDF5 calls the file's methods, so Ctrl-C in one of those would be a failed write too."""
    import h5py

    with anndata_writing(), interrupted_between_steps() as deliver:

        def check() -> None:
            deliver()
            file.raise_failure()

        with h5py.File(file, mode) as root:
            yield Store(root, check)
    file.finish()
