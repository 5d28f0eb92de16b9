"""A file or store at an address: what kind it is, how to open it, and whether it has changed."""

from __future__ import annotations

import gc
import hashlib
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

from facet_dask._storage import containers
from facet_dask._storage.address import Address, as_text
from facet_dask._storage.containers import ZARR_MARKERS
from facet_dask._storage.failures import ForbiddenError, MissingInputError, ServerError

Kind = Literal["file", "zip", "zarr", "folder"]
FILE_SUFFIXES = "h5ad|h5|h5mu|h5seurat|rds|zip|loom|mtx|csv|tsv|txt|tab|tar|tgz|gz|bz2|xz"

_T = TypeVar("_T")
_FILE_SUFFIX = re.compile(rf"\.({FILE_SUFFIXES}|xlsx|html)$", re.I)
_NOT_THERE = (MissingInputError, ForbiddenError)  # A bucket that forbids listings answers 403.
_VERSIONS = (
    *("ETag", "etag", "generation"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "created"),
)


@dataclass(frozen=True, repr=False)
class Location(Address):
    """It travels to workers. Without `kind`, the name tells what it is, or else the content."""

    kind: Kind | None = None

    @property
    def is_zip(self) -> bool:
        return self._kind() == "zip"

    @property
    def is_zarr(self) -> bool:
        return self._kind() in {"zarr", "zip"}

    @property
    def is_folder(self) -> bool:
        return self._kind() in {"zarr", "folder"} if self.remote else os.path.isdir(self.url)

    def _kind(self) -> Kind:
        suffix = os.path.splitext(self.name)[1].lower()
        if self.kind or suffix in {".zip", ".zarr"}:
            return self.kind or ("zip" if suffix == ".zip" else "zarr")
        if _FILE_SUFFIX.search(suffix) and (self.remote or not os.path.isdir(self.url)):
            return "file"
        return self._remote_kind if self.remote else self._kind_by_content()

    @cached_property
    def _remote_kind(self) -> Kind:
        return self._kind_by_content()

    def _kind_by_content(self) -> Kind:
        # A web server answers for a folder with a page.
        if self.exists() and not (head := self.head()).lstrip().startswith(b"<"):
            return "zip" if head.startswith(b"PK\3\4") else "file"
        return "zarr" if any((self / name).exists() for name in ZARR_MARKERS) else "folder"

    def _ask(self, question: Callable[[Any, str], _T]) -> _T:
        return self.attempt(lambda: question(*self.filesystem()))

    def exists(self) -> bool:
        """Whether a file is there. A server that fails is an error, and not an absence."""
        if not self.remote:
            return os.path.isfile(self.url)
        with suppress(*_NOT_THERE):
            return self._ask(lambda fs, path: fs.info(path)["type"] == "file")
        return False

    def listing(self) -> list[str] | None:
        """The names in the folder, or None if a server does not tell them."""
        with suppress(*(_NOT_THERE if self.remote else ())):
            paths = self._ask(lambda fs, path: fs.ls(path, detail=False))
            names = sorted(
                as_text(os.path.basename(p.rstrip("/")), "surrogateescape") for p in paths
            )
            return names if names or not self.is_web else None
        return None

    def head(self, length: int = 512) -> bytes:
        """The first bytes of the file."""
        return self._ask(lambda fs, path: fs.cat_file(path, start=0, end=length))

    def size(self) -> int:
        """The bytes of the file, or of all files in the folder; 0 if a web server does not tell."""
        if self.is_web and self.is_folder:
            return 0
        return int(self._ask(lambda fs, path: (fs.du if self.is_folder else fs.size)(path)) or 0)

    @contextmanager
    def open_file(self) -> Iterator[BinaryIO]:
        """A seekable binary file. From a server without ranges, it is a downloaded copy."""
        if not self.remote:
            with self.attempt(lambda: open(self.url, "rb")) as file:
                yield file
            return
        with self._remote_file() as remote:
            yield io.BufferedReader(remote, 2**16)

    @contextmanager
    def _remote_file(self, *, repeated: bool = False) -> Iterator[containers.RetryingFile]:
        """`repeated` is for a file that each task opens anew, to read a few parts of it."""
        options = {"cache_type": "blockcache", "block_size": 2**22} if repeated else {}
        options |= {"repeated": repeated} if self.is_web else {}
        with self._ask(lambda fs, path: fs.open(path, **options)) as opened:
            file = containers.RetryingFile(opened, self.attempt)
            try:
                yield file
            except Exception:
                if not file.failure:
                    raise
            if file.failure:  # Whatever its reader made of it, this is the cause.
                raise file.failure

    @contextmanager
    def zarr_files(self) -> Iterator[tuple[Any, str]]:
        """As `filesystem`, but inside the archive if the store is zipped."""
        if not self.is_zip:
            yield self.filesystem(zarr=True)
            return
        opening = self._remote_file(repeated=True) if self.remote else self.open_file()
        with opening as file, containers.zipped_zarr(file, repr(self)) as files:
            yield files

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The root group of the HDF5 file or the Zarr store, for reading."""
        with ExitStack() as stack:
            yield self.attempt(lambda: self._open(stack))

    def _open(self, stack: ExitStack) -> Any:
        if not self.remote:
            os.stat(self.url)
        if not self.is_zarr:
            file: Any = self.url
            if self.remote:
                stack.enter_context(containers.no_background_collection())
                file = stack.enter_context(self._remote_file(repeated=True))
            return stack.enter_context(containers.open_hdf5(file))
        if not (self.remote or self.is_zip):
            import zarr

            # zarr would parse a string as a URL.
            return zarr.open_group(Path(self.url), mode="r", use_consolidated=False)
        from facet_dask._storage.zarr_store import open_zarr

        root = open_zarr(*stack.enter_context(self.zarr_files()), zipped=self.is_zip)
        is_indexed = self.is_zip or root.metadata.consolidated_metadata is not None
        if not (is_indexed or any(name in root for name in self.listing() or ())):
            raise ServerError(
                f"{self} has no consolidated metadata, and its server does not list folders, so "
                "its layers and annotations cannot be found. Run `zarr.consolidate_metadata` on "
                "the store, or copy it to a disk."
            )
        return root

    def attempt(self, read: Callable[[], _T], element: str = "") -> _T:
        if element and not gc.isenabled():
            gc.collect(0)  # Safe on this thread; see `no_background_collection`.
        return super().attempt(read, element)

    def fingerprint(self, element: str = "") -> str:
        """A digest that changes whenever the file, or an element of a folder, does."""
        target = self / element.strip("/") if element and self.is_folder else self
        state: list[Any] = []
        if not self.remote:
            state = self.attempt(lambda: _local_state(target.url))
        elif not self.is_folder:
            state = [_version(self._ask(lambda fs, path: fs.info(path)))]
        elif not self.is_web:  # A web server's listing has no sizes or times.
            with suppress(ForbiddenError):
                files = target._ask(lambda fs, path: fs.find(path, detail=True))
                state = [(name, _version(info)) for name, info in sorted(files.items())]
        # If nothing says that the content is the same, it counts as changed.
        return hashlib.sha256(repr((repr(self), state or time.time_ns())).encode()).hexdigest()


def _local_state(path: str) -> list[Any]:
    top = os.path.realpath(path)
    tree = os.walk(top, followlinks=True)  # fsspec does not enter linked folders.
    names = sorted(f"{folder}/{name}" for folder, _, files in tree for name in files)
    stats = ((name, os.stat(name)) for name in names or [top])
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def _version(info: dict[str, Any]) -> tuple[Any, Any]:
    return info.get("size"), [info[name] for name in _VERSIONS if name in info] or time.time_ns()
