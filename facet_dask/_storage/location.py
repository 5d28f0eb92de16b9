"""Where a store is, in a form that travels to workers and never shows a secret."""

from __future__ import annotations

import asyncio
import gc
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from facet_dask._process.scope import process_wide
from facet_dask._storage.credentials import bare_urls, scrubbed
from facet_dask._storage.failures import ABSENT_FILE, explained, may_pass, unmasked
from facet_dask.errors import FacetError

_T = TypeVar("_T")
_RETRY_WAITS = (0.2, 0.8, 3.2, 6.4)
FILE_SUFFIXES = "h5ad|h5|zip|loom|mtx|csv|tsv|txt|tab|tar|tgz|gz|bz2"
_FILE_SUFFIX = re.compile(rf"\.({FILE_SUFFIXES})$", re.I)
_URL = re.compile(r"[A-Za-z][\w+.-]+://")
# Without a version or a time, nothing says that a remote file's content is still the same.
_STAMPS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")


@dataclass(frozen=True, repr=False)
class Location:
    """An absolute path or a URL, with its fsspec options."""

    url: str
    storage_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> Location:
        url = os.fspath(path).removeprefix("file://")
        if not _URL.search(url):
            url = os.path.abspath(os.path.expanduser(url))  # Workers may be in another folder.
        return cls(url.rstrip("/") or url, dict(storage_options or {}))

    def __repr__(self) -> str:
        return bare_urls(self.url)

    @property
    def remote(self) -> bool:
        return not os.path.isabs(self.url)

    @property
    def name(self) -> str:
        """The last part of the path."""
        return os.path.basename(repr(self))

    @property
    def is_zip(self) -> bool:
        return self.name.lower().endswith(".zip")

    @property
    def is_zarr(self) -> bool:
        if self.is_zip or self.name.lower().endswith(".zarr"):
            return True
        markers = (os.path.join(self.url, name) for name in ("zarr.json", ".zgroup"))
        return not self.remote and any(map(os.path.exists, markers))

    @property
    def is_folder(self) -> bool:
        """For a URL the name decides: asking a web server would download the file."""
        return not _FILE_SUFFIX.search(self.name) if self.remote else os.path.isdir(self.url)

    def filesystem(self) -> tuple[Any, str]:
        """An fsspec file system, and this location's path in it."""
        if not self.remote:  # Not through the URL parser, to which "::" has a meaning.
            return fsspec.filesystem("file"), self.url
        return fsspec.core.url_to_fs(self.url, **self.storage_options)

    @contextmanager
    def zarr_files(self) -> Iterator[tuple[Any, str]]:
        """As `filesystem`, but inside the archive if the store is zipped."""
        fs, path = self.filesystem()
        if not self.is_zip:
            yield fs, path
            return
        with fs.open(path) as file:
            archive = fsspec.filesystem("zip", fo=file, skip_instance_cache=True)
            # Zipping a store from outside puts its folder at the top.
            names = archive.zip.namelist()
            roots = [os.path.dirname(n) for n in names if n.endswith(("zarr.json", ".zgroup"))]
            try:
                if not roots:
                    raise FacetError(f"{self} holds no Zarr store. Unpack it first.")
                yield archive, min(roots, key=len)
            finally:
                archive.close()

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The root group of the HDF5 file or the Zarr store, for reading."""
        with ExitStack() as stack:
            yield self.attempt(lambda: self._open(stack))

    def _open(self, stack: ExitStack) -> Any:
        if not self.remote:
            os.stat(self.url)
        if not self.is_zarr:
            import h5py

            fs, path = self.filesystem()
            file = path
            if self.remote:
                stack.enter_context(_no_background_collection())
                file = stack.enter_context(fs.open(path, cache_type="blockcache", block_size=2**22))
            return stack.enter_context(h5py.File(file, "r"))
        import zarr
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

        store: Any = Path(self.url)  # zarr would parse a string as a URL.
        if self.is_zip:
            archive, root = stack.enter_context(self.zarr_files())
            # The members share one file position, so reads must take turns.
            serial = AsyncFileSystemWrapper(
                archive, asynchronous=True, semaphore=asyncio.Semaphore()
            )
            store = zarr.storage.FsspecStore(
                serial, read_only=True, path=root, allowed_exceptions=ABSENT_FILE
            )
        elif self.remote:
            options = dict(self.storage_options)
            # Servers that cannot list a folder are readable only through consolidated metadata.
            return zarr.open_group(self.url, mode="r", storage_options=options or None)
        return zarr.open_group(store, mode="r", use_consolidated=False)

    def attempt(self, read: Callable[[], _T], element: str = "") -> _T:
        """Read, with back-off if the storage is remote, and explain a failure."""
        if not gc.isenabled():
            gc.collect(0)  # Safe on this thread; see `_no_background_collection`.
        for wait in (*(_RETRY_WAITS if self.remote else ()), None):
            try:
                return read()
            except (FacetError, MemoryError):
                raise
            except Exception as raised:  # Each storage library and codec has its own types.
                error = unmasked(raised)
                if wait is None or not may_pass(error):
                    what = f"{element.strip('/')} in {self}" if element else repr(self)
                    raise explained(error, what, self.scrub(str(error))) from None
                time.sleep(wait)
        raise AssertionError

    def fingerprint(self, element: str = "") -> str:
        """A digest that changes whenever the file, or an element of a Zarr folder, does."""
        fs, path = self.attempt(self.filesystem)
        fs.invalidate_cache()
        if self.is_folder:
            path = f"{path}/{element.strip('/')}".rstrip("/")

        def describe() -> list[Any]:
            if not self.remote:
                top = os.path.realpath(path)
                tree = os.walk(top, followlinks=True)  # fsspec does not enter linked folders.
                names = sorted(f"{folder}/{name}" for folder, _, files in tree for name in files)
                stats = ((name, os.stat(name)) for name in names or [top])
                return [(n, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats]
            files = fs.find(path, detail=True) if self.is_folder else {path: fs.info(path)}
            return [
                (name, info.get("size"), [info[k] for k in _STAMPS if k in info] or time.time_ns())
                for name, info in sorted(files.items())
            ] or [time.time_ns()]

        return hashlib.sha256(repr((repr(self), self.attempt(describe))).encode()).hexdigest()

    def size(self) -> int:
        """The bytes of the file, or of all files in the folder."""

        def measure() -> int:
            fs, path = self.filesystem()
            return int(fs.du(path) if self.is_folder else fs.size(path) or 0)

        return self.attempt(measure)

    def scrub(self, text: str) -> str:
        """Remove this location's credentials from a library's message."""
        return scrubbed(text, self.url if self.remote else "", self.storage_options)


@process_wide
def _no_background_collection() -> Iterator[None]:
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
