"""Finished passes kept on disk.

The driver is deterministic. So a fit that is run again replays its saved statistics, Gram
matrices and products, reaches the same iterate bit for bit, and carries on from there.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from facet_dask._engine.job import Job
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._version import __version__
from facet_dask.errors import FacetError, logger, warn

_WORTH_KEEPING_SECONDS = 30


class Checkpoint:
    """One file per pass, named by a digest of everything that went into it."""

    def __init__(self, folder: str | os.PathLike[str], job: Job, fingerprint: str) -> None:
        self._folder = Path(folder)
        self._job = digest((__version__, fingerprint, job.edges, job.cells))
        self._announced = False

    def replay_or_run(self, sweep: Sweep, run: Callable[[], Partial]) -> Partial:
        path = self._folder / f"{sweep.name}-{digest((self._job, sweep))}.npz"
        try:
            with path.open("rb") as file:
                partial: Partial = dict(np.load(file))
        except (OSError, BadZipFile, EOFError, ValueError):  # Absent, or cut short by a crash.
            partial = run()
            self._save(path, partial)
        else:
            if not self._announced:
                logger.info("Resuming from the checkpoint in %s.", self._folder)
            self._announced = True
        return partial

    def _save(self, path: Path, partial: Any) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            np.savez(path, **partial)
        except OSError as error:  # The fit itself can still succeed.
            with suppress(OSError):
                path.unlink()
            warn(f"No checkpoint was written: {error.strerror or error}.", routine=True)


def digest(value: object) -> str:
    """A hash of nested dataclasses, sequences, arrays and plain values, stable across processes."""
    state = hashlib.sha256()

    def feed(item: Any) -> None:
        if isinstance(item, np.ndarray):
            state.update(f"{item.dtype}{item.shape}".encode())
            state.update(np.ascontiguousarray(item).data)
        elif is_dataclass(item):
            feed([getattr(item, field.name) for field in fields(item)])
        elif isinstance(item, list | tuple):
            state.update(f"[{len(item)}".encode())
            for part in item:
                feed(part)
        else:
            state.update(f"{item!r},".encode())

    feed(value)
    return state.hexdigest()[:32]


@contextmanager
def kept_until_done(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Remove a checkpoint on success, and after a mistake that cost no time worth saving."""
    is_new, started = not os.path.exists(folder), time.monotonic()
    try:
        yield
    except FacetError:
        if is_new and time.monotonic() - started < _WORTH_KEEPING_SECONDS:
            _discard(folder)
        raise
    _discard(folder)


def _discard(folder: str | os.PathLike[str]) -> None:
    """Only a checkpoint's own files go, and the folder if nothing else is in it."""
    for path in Path(folder).glob(f"*-{'[0-9a-f]' * 32}.npz"):
        path.unlink()
    with suppress(OSError):
        os.rmdir(folder)
