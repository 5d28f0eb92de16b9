"""A Zarr store on any fsspec file system. zarr is slow to import, so import this when needed."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import AsyncIterator
from typing import Any

import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from facet_dask._storage.failures import ABSENT_FILE


class _Store(zarr.storage.FsspecStore):
    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """zarr's own misses names at the top of an archive, and those with # or ? in a URL."""
        folder = posixpath.join(self.path, prefix).rstrip("/")
        for path in await self.fs._ls(folder, detail=False):
            if path.rstrip("/") != folder:
                yield posixpath.basename(path.rstrip("/"))


def open_zarr(fs: Any, root: str, *, zipped: bool) -> Any:
    """The root group, for reading."""
    # The members of an archive share one file position, so reads must take turns.
    turns = asyncio.Semaphore() if zipped else None
    fs = AsyncFileSystemWrapper(fs, asynchronous=True, semaphore=turns, skip_instance_cache=True)
    absent = ABSENT_FILE if zipped else (FileNotFoundError, IsADirectoryError, NotADirectoryError)
    store = _Store(fs, read_only=True, path=root, allowed_exceptions=absent)
    # Consolidated metadata can be out of date, but it saves a request for each element.
    return zarr.open_group(store, mode="r", use_consolidated=False if zipped else None)
