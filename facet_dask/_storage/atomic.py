"""Outputs appear whole or not at all, and never at the cost of an input."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from facet_dask._storage.location import Location
from facet_dask._storage.scratch import scratch_folder
from facet_dask.errors import FacetError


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
    """Fail before the work, and not after it."""
    if not target.remote:
        with writing(target):
            os.makedirs(os.path.dirname(target.url), exist_ok=True)
            tempfile.TemporaryFile(dir=os.path.dirname(target.url)).close()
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
        if isinstance(error, BlockingIOError) or "already open" in str(error):
            remedy = "Close it in the program that has it open."
        elif isinstance(error, TypeError | ValueError):
            remedy = "Remove or convert the annotation that is named."
        else:
            remedy = "Check the free space and the permissions."
        notes = " ".join([str(error).rstrip(".") + ".", *getattr(error, "__notes__", ())])
        raise FacetError(f"Cannot write {target}: {target.scrub(notes)} {remedy}") from None


@contextmanager
def staged(target: Location, *, folder: bool = False) -> Iterator[Location]:
    """A place to write to, which takes the target's place on success and vanishes otherwise."""
    check_writable(target)
    hidden = f".{uuid.uuid4().hex[:12]}.partial{Path(target.name).suffix}"
    if target.remote and not folder:
        draft = Location(os.path.join(scratch_folder(), hidden))
    else:
        final = target.url if target.remote else os.path.realpath(target.url)
        draft = Location(f"{os.path.dirname(final)}/{hidden}", target.storage_options)
    try:
        with writing(target):
            yield draft
            (_upload if target.remote else _swap)(draft, target)
    finally:
        fs, path = draft.filesystem()
        with suppress(OSError):
            fs.rm(path, recursive=True) if draft.remote else remove(path)


def remove(path: str) -> None:
    shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)


def _swap(draft: Location, target: Location) -> None:
    final = os.path.realpath(target.url)
    if os.path.isfile(draft.url):
        with open(draft.url, "rb+") as file:
            os.fsync(file.fileno())
        if os.path.isfile(final):
            shutil.copymode(final, draft.url)
        os.replace(draft.url, final)
    else:
        swap_folder(draft.url, final, f"{draft.url}.old")


def swap_folder(new: str, final: str, aside: str) -> None:
    """A folder cannot replace another in one step, so the old one steps aside first."""
    try:
        if os.path.lexists(final):
            os.rename(final, aside)
        os.rename(new, final)
    finally:
        if os.path.lexists(aside):
            remove(aside) if os.path.lexists(final) else os.rename(aside, final)


def _upload(draft: Location, target: Location) -> None:
    fs, final = target.filesystem()
    if not draft.remote:
        fs.put_file(draft.url, final)
        return
    # Object stores cannot rename. The root's metadata goes last: without it nothing opens.
    _, first = draft.filesystem()
    fs.invalidate_cache()
    names = [name.removeprefix(first) for name in fs.find(first)]
    root = [name for name in names if name.count("/") == 1]
    if fs.exists(final):
        fs.rm(final, recursive=True)
    for batch in ([name for name in names if name not in root], root):
        fs.copy([first + name for name in batch], [final + name for name in batch])
