"""A file for HDF5 to write to, in which no write fails and no earlier byte changes.

HDF5 has no way back from a write that fails: it crashes, or leaves the file unreadable. So a
failure is kept from it until it has closed the file. Its changes to an existing file are held in
memory too, and are applied together once everything new is on the disk.
"""

import io
import os
from typing import Any

import numpy as np


class GuardedFile(io.RawIOBase):
    """Wraps an unbuffered file. Only what lies beyond its present end is written to it."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._protected = self._size = file.seek(0, os.SEEK_END)
        self._position = 0
        self._held: list[tuple[int, bytes]] = []
        self._failure: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def write(self, buffer: Any) -> int:
        data, start = memoryview(buffer).cast("B"), self._position
        n_held = min(max(self._protected - start, 0), len(data))
        try:
            if not self._failure:
                _write_at(self._file, start + n_held, data[n_held:])
        except OSError as error:
            self._failure = error
        if held := data if self._failure else data[:n_held]:
            self._held.append((start, bytes(held)))
        self._position += len(data)
        self._size = max(self._size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        data, start = memoryview(buffer).cast("B"), self._position
        data[:] = _read_at(self._file, start, len(data)).ljust(len(data), b"\0")
        for offset, held in self._held:
            first, last = max(offset, start), min(offset + len(held), start + len(data))
            if first < last:
                data[first - start : last - start] = held[first - offset : last - offset]
        self._position += len(data)
        return len(data)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def finish(self) -> None:
        """Make sure that all that is new is on the disk."""
        self.raise_failure()
        self._file.truncate(max(self._size, self._protected))
        os.fsync(self._file.fileno())

    def discard(self) -> None:
        self._file.truncate(self._protected)

    def save_patches(self, path: str) -> None:
        """Save the changes to the earlier bytes, for `apply_patches`."""
        spans = sorted({(offset, len(held)) for offset, held in self._held})
        old = b"".join(_read_at(self._file, *span) for span in spans)
        new = b"".join(_read_at(self, *span) for span in spans)
        contents = {"old": np.frombuffer(old, np.uint8), "new": np.frombuffer(new, np.uint8)}
        with open(path, "wb") as file:
            np.savez(file, spans=spans, size=self._size, allow_pickle=False, **contents)
            file.flush()
            os.fsync(file.fileno())


def apply_patches(patches: str, path: str) -> None:
    """Apply saved changes, or the rest of them. A file that has changed otherwise is left alone."""
    with np.load(patches) as saved, io.FileIO(path, "r+") as file:
        spans, old, new = saved["spans"].tolist(), saved["old"], saved["new"]
        if file.seek(0, os.SEEK_END) < saved["size"]:
            return
        now = np.frombuffer(b"".join(_read_at(file, *span) for span in spans), np.uint8)
        if len(now) != len(old) or not ((now == old) | (now == new)).all():
            return
        for offset, length in spans:
            _write_at(file, offset, new[:length].data)
            new = new[length:]
        os.fsync(file.fileno())


def _read_at(file: io.RawIOBase, offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length) or b""


def _write_at(file: io.FileIO, offset: int, data: memoryview) -> None:
    file.seek(offset)
    while data:
        data = data[file.write(data) :]
