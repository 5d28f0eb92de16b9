"""Outputs appear whole or not at all, and never at the cost of an input."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from facet_dask._process.signals import on_stop, uninterrupted
from facet_dask._storage.drafts import Draft, drafting, hidden_prefix, recover, taken_over
from facet_dask._storage.location import Location
from facet_dask._storage.scratch import scratch_folder
from facet_dask.errors import FacetError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def refuse_overlap(target: Location, inputs: Iterable[Location], hint: str = "") -> None:
    """Refuse an output that is an input, lies inside a Zarr one, or would swallow one."""

    def resolved(location: Location) -> Path:
        return Path(repr(location) if location.remote else os.path.realpath(location.url))

    for source in inputs:
        ours, theirs = resolved(target), resolved(source)
        linked = not target.remote and ours.exists() and theirs.exists() and ours.samefile(theirs)
        is_inside = source.is_zarr and ours.is_relative_to(theirs)
        if linked or is_inside or theirs.is_relative_to(ours):
            raise FacetError(
                f"The output {target} would overwrite the input {source}. "
                f"Choose another path.{hint}"
            )


def is_occupied(target: Location) -> bool:
    """Whether anything is there, beyond an empty file or folder."""

    def look() -> bool:
        fs, path = target.filesystem()
        fs.invalidate_cache()
        return bool(fs.exists(path) and (fs.ls(path) if fs.isdir(path) else fs.size(path)))

    return target.attempt(look)


def refuse_foreign(target: Location, mark: str) -> None:
    """Spare a text file that the user did not name, unless `mark` near its top shows it is ours."""

    def top() -> bytes:
        fs, path = target.filesystem()
        return bytes(fs.head(path, 1024))

    if is_occupied(target) and mark.encode() not in target.attempt(top):
        raise FacetError(
            f"{target} exists, and facet-dask did not write it. Move it, or replace it with "
            "`overwrite`."
        )


def check_writable(target: Location) -> None:
    """Fail before the work, and not after it. Clear what a killed writer of `target` left."""
    if not target.remote:
        final = os.path.realpath(target.url)
        with writing(target):
            os.makedirs(os.path.dirname(final), exist_ok=True)
            tempfile.TemporaryFile(dir=os.path.dirname(final)).close()
        recover(final)
    elif target.is_zarr and set(repr(target)) & set("*?["):
        # fsspec expands patterns in what it removes, so replacing it could remove other stores.
        raise FacetError(f"The output {target} reads as a pattern. Choose a URL without * ? or [.")


@contextmanager
def writing(target: Location) -> Iterator[None]:
    """Explain a failure of the storage."""
    try:
        yield
    except FacetError:
        raise
    except Exception as error:  # HDF5 and each storage library have their own types.
        if isinstance(error, BlockingIOError):
            remedy = "Close it in the program that has it open."
        elif isinstance(error, TypeError | ValueError):
            remedy = "Remove or convert the annotation that is named."
        else:
            remedy = "Check the free space and the permissions."
        # In full, a system's error would name the hidden draft. anndata's notes name an element.
        cause = getattr(error, "strerror", None)
        notes = cause or " ".join([str(error), *getattr(error, "__notes__", ())])
        raise FacetError(
            f"Cannot write {target}: {target.scrub(notes).rstrip('.')}. {remedy}"
        ) from None


@contextmanager
def staged(target: Location, *, larger_than_scratch: bool = False) -> Iterator[Location]:
    """A place to write to, which takes the target's place on success and vanishes otherwise.

    A remote output is drafted in scratch space, unless it is a store too large for that.
    """
    check_writable(target)
    suffix = Path(target.name).suffix
    with writing(target):
        if not target.remote:
            with drafting(os.path.realpath(target.url), suffix) as draft:
                yield Location(draft.path)
                _replace_with(draft)
        elif larger_than_scratch:
            with _remote_store(target) as remote:
                yield remote
        else:
            stand_in = os.path.join(scratch_folder(), hidden_prefix(f"{Path.home()} {target}"))
            with drafting(stand_in, suffix) as draft:
                yield Location(draft.path)
                _upload(Path(draft.path), target)


def _upload(draft: Path, target: Location) -> None:
    if draft.is_file():
        fs, final = target.filesystem()
        fs.put_file(str(draft), final)
        return
    with _remote_store(target) as remote:
        fs, root = remote.filesystem()
        files = [file for file in draft.rglob("*") if file.is_file()]
        paths = [f"{root}/{file.relative_to(draft).as_posix()}" for file in files]
        for folder in {os.path.dirname(path) for path in paths} if not fs.async_impl else ():
            fs.makedirs(folder, exist_ok=True)
        fs.put(list(map(str, files)), paths)


def _replace_with(draft: Draft) -> None:
    if os.path.isfile(draft.path):
        with open(draft.path, "rb+") as file:
            os.fsync(file.fileno())
        if os.path.isfile(draft.final):
            shutil.copymode(draft.final, draft.path)
    with draft.committing():
        if os.path.isfile(draft.path) or not os.path.lexists(draft.final):
            os.replace(draft.path, draft.final)
        elif not _exchange(draft.path, draft.final):
            os.rename(draft.final, draft.aside)  # `drafting` brings it back if nothing follows.
            os.rename(draft.path, draft.final)


def _exchange(first: str, second: str) -> bool:
    """Swap two paths in one step, as Linux can on most local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0


@contextmanager
def _remote_store(target: Location) -> Iterator[Location]:
    """Object stores can neither lock nor rename, so the last writer wins, and copies its draft."""
    fs, final = target.filesystem()
    drafts, name = f"{hidden_prefix(target.name)}.partial", f"{uuid.uuid4().hex[:8]}.zarr"
    folder = f"{os.path.dirname(final)}/{drafts}"
    first, claim = f"{folder}/{name}", f"{folder}/{name}.claim"

    def clear() -> None:
        fs.invalidate_cache()
        with suppress(OSError):
            fs.rm(folder, recursive=True)

    def is_ours() -> bool:
        fs.invalidate_cache()
        return bool(fs.exists(claim))

    clear()
    try:
        with on_stop(clear):
            if not fs.async_impl:  # An object store has no folders, and would make a bucket.
                fs.makedirs(folder, exist_ok=True)
            fs.pipe_file(claim, b"")
            yield target.parent / drafts / name
            if not is_ours():
                raise taken_over(target)
            with uninterrupted():
                _copy_store(fs, first, final)
    finally:
        with suppress(OSError):
            clear() if is_ours() else fs.rm(first, recursive=True)


def _copy_store(fs: Any, first: str, final: str) -> None:
    """The root's metadata leaves first and arrives last: without it, no part of a store opens."""
    names = [name.removeprefix(first) for name in fs.find(first)]
    root = [name for name in names if name.count("/") == 1]
    if fs.exists(final):
        if old_root := fs.find(final, maxdepth=1):
            fs.rm(old_root)
        with suppress(FileNotFoundError):
            fs.rm(final, recursive=True)
    for batch in ([name for name in names if name not in root], root):
        fs.copy([first + name for name in batch], [final + name for name in batch])
