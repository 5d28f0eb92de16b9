"""Opening HDF5 files, zip archives and remote files for reading."""

from __future__ import annotations

import gc
import io
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from typing import Any

import fsspec

from facet_dask._process.scope import process_wide
from facet_dask._storage.failures import lacks_locks
from facet_dask.errors import FacetError

#: A Zarr group holds one of these, in format 3 and in format 2.
ZARR_MARKERS = ("zarr.json", ".zgroup")


def open_hdf5(file: Any) -> Any:
    """Open a path or a file object."""
    import h5py

    with suppress(ImportError):
        import_module("hdf5plugin")  # It registers the compressors that anndata's manual suggests.
    try:
        return h5py.File(file, "r")
    except OSError as error:
        # A file that this process has open without a lock can only be opened so again.
        if not (lacks_locks(error) or "locking flag values" in str(error)):
            raise
        return h5py.File(file, "r", locking=False)


@contextmanager
def zipped_zarr(file: Any, name: str) -> Iterator[tuple[Any, str]]:
    """An archive as a file system, and the path of the Zarr store in it."""
    with closing(fsspec.filesystem("zip", fo=file, skip_instance_cache=True)) as archive:
        # Zipping a store from outside puts its folder at the top.
        roots = [os.path.dirname(n) for n in archive.zip.namelist() if n.endswith(ZARR_MARKERS)]
        if not roots:
            raise FacetError(f"{name} holds no Zarr store. Unpack it first.")
        yield archive, min(roots, key=len)


class RetryingFile(io.RawIOBase):
    """A remote file, each read of which goes through `retry`."""

    def __init__(self, file: Any, retry: Callable[[Callable[[], bytes]], bytes]) -> None:
        self._file, self._retry, self._position = file, retry, 0
        #: The read that failed for good, if any. HDF5 can take one for a missing element.
        self.failure: FacetError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(self._position)
        self._position = self._file.seek(offset, whence)
        return self._position

    def readinto(self, buffer: Any) -> int:
        def read() -> bytes:
            self._file.seek(self._position)
            return self._file.read(len(buffer))

        if self.failure:
            raise self.failure
        try:
            data = self._retry(read)
        except FacetError as error:
            self.failure = error
            raise
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)


@process_wide
def no_background_collection() -> Iterator[None]:
    """h5py holds its lock while it waits for fsspec's I/O thread.

    If that thread collected an h5py object, it would wait for the lock, and neither would go on.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
