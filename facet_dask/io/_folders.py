"""The files of a folder and of a tar archive, seen in the same way."""

from __future__ import annotations

import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, TypeAlias

from facet_dask._storage.location import Location
from facet_dask._storage.text import unpacked

_DEPTH = 4


class Folder:
    """Paths are relative to the folder, and have forward slashes."""

    def __init__(self, location: Location) -> None:
        self._location = location

    def __truediv__(self, path: str) -> Location:
        location = self._location
        for name in path.split("/"):
            location = location.parent if name == ".." else location / name
        return location

    def __contains__(self, path: str) -> bool:
        return (self / path).exists()

    def paths(self, likely: Iterable[str]) -> list[str]:
        """All files, or those of the likely ones that exist if the server lists no folders."""
        if self._location.listing() is None:
            return [path for path in likely if path in self]
        fs, top = self._location.filesystem()
        return [path.removeprefix(top).lstrip("/") for path in fs.find(top, maxdepth=_DEPTH)]

    @contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        with (self / path).open_file() as file:
            yield unpacked(file)


class Archive:
    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive = archive
        self._members = {posixpath.normpath(m.name): m for m in archive if not m.isdir()}

    def __contains__(self, path: str) -> bool:
        return posixpath.normpath(path) in self._members

    def paths(self, likely: Iterable[str]) -> list[str]:
        return sorted(self._members)

    @contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        file = self._archive.extractfile(self._members[posixpath.normpath(path)])
        assert file is not None
        with file:
            yield unpacked(file)


Files: TypeAlias = Folder | Archive


@contextmanager
def open_files(location: Location) -> Iterator[Files]:
    if location.is_folder:
        yield Folder(location)
        return
    with location.open_file() as file, tarfile.open(fileobj=file) as archive:
        yield Archive(archive)
