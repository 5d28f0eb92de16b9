"""Arrays kept on disk, in files that have no name and so cannot outlive the process."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import dask
import numpy as np
from numpy.typing import NDArray

# Writes to one file take turns, so there are several.
_FILES = 8


def scratch_folder() -> str:
    """Dask's `temporary-directory` setting, or else the system's."""
    return str(dask.config.get("temporary-directory", None) or tempfile.gettempdir())


def scratch_room() -> int:
    """The bytes that a job may take: half of what is free."""
    try:
        return shutil.disk_usage(scratch_folder()).free // 2
    except OSError:
        return 0


class SpillRef(NamedTuple):
    file: int
    offset: int
    layout: list[tuple[int, np.dtype[Any]]]


class Scratch:
    """A thread-safe store for tuples of one-dimensional arrays."""

    def __init__(self) -> None:
        self._files: dict[int, IO[bytes]] = {}
        self._locks = [threading.Lock() for _ in range(_FILES)]
        self._last_file = 0

    def put(self, arrays: Sequence[NDArray[Any]]) -> SpillRef:
        number = self._last_file = (self._last_file + 1) % _FILES
        with self._locks[number]:
            if number not in self._files:
                self._files[number] = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
            file = self._files[number]
            offset = file.seek(0, 2)
            for array in arrays:
                file.write(array.data)
            file.flush()
        return SpillRef(number, offset, [(len(array), array.dtype) for array in arrays])

    def get(self, spill: SpillRef) -> list[NDArray[Any]]:
        arrays = [np.empty(length, dtype) for length, dtype in spill.layout]
        with self._locks[spill.file]:
            file: Any = self._files[spill.file]
            file.seek(spill.offset)
            for array in arrays:
                file.readinto(array.data)
        return arrays

    def close(self) -> None:
        while self._files:
            file: Any = self._files.popitem()[1]
            file.raw.close()  # Nothing buffered is worth writing, least of all to a full disk.

    __del__ = close
