"""Matrices in HDF5 files and Zarr stores. Only the location travels to workers."""

from __future__ import annotations

import os
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from facet_dask._core.types import Indices
from facet_dask._kernels.block import check_offsets, damaged, from_csr
from facet_dask._sources.chunks import ChunkReader, Hdf5Reader, MayBeFilled, ZarrReader
from facet_dask._sources.resident import DenseSource
from facet_dask._sources.source import Read, Source, edges_by_offsets
from facet_dask._sources.transposed import Transposed
from facet_dask._storage.containers import ZARR_MARKERS
from facet_dask._storage.failures import ServerError
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError

_CsrArrays = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]
_SAMPLE_VALUES, _SAMPLE_ROWS = 4096, 16


def stored_matrix(location: Location, element: Any) -> Source:
    """The source for an open dataset, or a sparse group in any of anndata's encodings."""
    if hasattr(element, "dtype"):
        return StoredDense(location, element)
    attributes = element.attrs
    encoding = attributes.get("encoding-type", attributes.get("h5sparse_format"))
    rows, columns = map(int, attributes.get("shape", attributes.get("h5sparse_shape")))
    if (encoding.decode() if isinstance(encoding, bytes) else encoding).startswith("csc"):
        return Transposed(StoredCsr(location, element, (columns, rows)))
    return StoredCsr(location, element, (rows, columns))


def rewritten(location: Location) -> FacetError:
    return FacetError(f"{location} has been written anew since it was opened. Open it again.")


class _Stored(Source):
    portable = True

    def _remember(self, location: Location, element: Any) -> None:
        """Note where the matrix is, and enough of it for `verify` to recognise it."""
        self.location, self.element = location, element.name.strip("/")
        self._verified, self._first_checksum = self._version(), self._checksum()

    @abstractmethod
    def _sample(self) -> tuple[Any, ...]:
        """A few arrays that another matrix would hardly share."""

    def _checksum(self) -> list[int]:
        return [zlib.crc32(np.ascontiguousarray(array).data) for array in self._sample()]

    def _version(self) -> str:
        """Changes when the matrix is written anew. It is quick to ask."""
        if not (self.location.is_web and self.location.is_folder):
            return self.fingerprint()
        metadata = (self.location / name for name in ZARR_MARKERS)
        return next((replace(m, kind="file").fingerprint() for m in metadata if m.exists()), "")

    def verify(self) -> None:
        # Adding results to a file changes its version too, so then the content decides.
        version = self._version()
        if version != self._verified and self._checksum() != self._first_checksum:
            raise rewritten(self.location)
        self._verified = version

    @contextmanager
    def by_rows(self, values: int, threads: int) -> Iterator[Source]:
        """While a job reads, no other file may take this one's place, however alike they are."""
        first = self._identity()
        with super().by_rows(values, threads):
            yield self
        # Some network file systems change a file's number by themselves.
        if first and all(old != new for old, new in zip(first, self._identity(), strict=True)):
            raise rewritten(self.location)

    def _identity(self) -> tuple[int, ...]:
        if self.location.remote:
            return ()
        target = self.location / self.element if self.location.is_folder else self.location
        stat = self.location.attempt(lambda: os.stat(target.url))
        return stat.st_ino, stat.st_mtime_ns

    def fingerprint(self) -> str:
        return self.element + self.location.fingerprint(self.element)

    def locations(self) -> list[Location]:
        return [self.location]


class StoredCsr(_Stored):
    """A group with `data`, `indices` and `indptr`."""

    def __init__(self, location: Location, group: Any, shape: tuple[int, int]) -> None:
        self._name = f"{group.name.strip('/')} in {location}"
        for part in ("data", "indices", "indptr"):
            if part not in group:
                raise damaged(self._name, f"it has no {part}")
        data, indices = group["data"], group["indices"]
        if data.shape != indices.shape:
            raise damaged(self._name, "its data and indices differ in length")
        self.shape, self.dtype, self.size = shape, data.dtype, int(data.shape[0])
        self._chunk_bytes = sum((a.chunks or (0,))[0] * a.dtype.itemsize for a in (data, indices))
        self._leading_zeros = self._stop = shape[0]
        self._remember(location, group)
        if location.is_zarr and self.size and group["indptr"].chunks[0] <= shape[0]:
            self._leading_zeros = self._count_leading_zeros()

    @property
    def n_values(self) -> int:
        return self.size

    def _sample(self) -> tuple[Any, ...]:
        count = min(self.size, _SAMPLE_VALUES)
        spans = (0, count), (self.size - count, self.size)
        return self.offsets(), *self._peek("indices", *spans), *self._peek("data", *spans)

    def _peek(self, part: str, *spans: tuple[int, int]) -> list[NDArray[Any]]:
        """Some stretches of an array. Damage is for whoever reads their rows to report."""
        with self._readers() as reader:
            array = reader(part, lambda *_: True)
            try:
                return [array.read(*span, ahead=False) for span in spans]
            except ServerError:
                raise
            except FacetError:
                return []

    def offsets(self) -> NDArray[Any]:
        """The whole `indptr`."""
        with self._readers() as reader:
            indptr = reader("indptr", self._may_be_flat)
            return indptr.read(0, indptr.size)

    def edges(self, values: int) -> Indices:
        check_offsets(offsets := self.offsets(), self.shape[0], self.size, self._name)
        return edges_by_offsets(offsets, values)

    def until(self, stop: int) -> Source:
        bounded = copy(self)
        bounded._stop = stop
        return bounded

    def reading_bytes(self, values: int) -> int:
        return 32 * min(values, self.size) + 4 * self._chunk_bytes + 2**27 * self.location.remote

    @contextmanager
    def open(self) -> Iterator[Read]:
        with self._open_arrays() as arrays:
            yield lambda start, stop: from_csr(
                *arrays(start, stop), n_columns=self.shape[1], first_row=start, name=self._name
            )

    def as_stored(self, start: int, stop: int) -> sparse.csr_matrix:
        """Some rows, with their structure checked and their values left for the caller to judge."""
        with self._open_arrays(ahead=False) as arrays:
            offsets, indices, data = (
                a.astype(a.dtype.newbyteorder("="), copy=False) for a in arrays(start, stop)
            )
        offsets = offsets.astype(np.int64) - int(offsets[0])
        check_offsets(offsets, stop - start, len(data), self._name)
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.shape[1]:
            raise damaged(self._name, f"its indices are out of range for {self.shape[1]:,} columns")
        return sparse.csr_matrix((data, indices, offsets), shape=(stop - start, self.shape[1]))

    @contextmanager
    def _open_arrays(self, *, ahead: bool = True) -> Iterator[Callable[[int, int], _CsrArrays]]:
        with self._readers() as reader:
            indptr, indices = (
                reader("indptr", self._may_be_flat),
                reader("indices", self._may_repeat),
            )
            data = reader("data", lambda _, fill: fill != 0)
            if self.location.remote and self._stop < self.shape[0]:
                indptr.horizon = self._stop + 1
                (end,) = reader("indptr", self._may_be_flat).read(
                    self._stop, self._stop + 1, ahead=False
                )
                indices.horizon = data.horizon = int(end)

            def read(start: int, stop: int) -> _CsrArrays:
                offsets = indptr.read(start, stop + 1, ahead=ahead)
                span = int(offsets[0]), int(offsets[-1])
                return offsets, indices.read(*span, ahead=ahead), data.read(*span, ahead=ahead)

            yield read

    def _may_repeat(self, span: slice, _: Any) -> bool:
        """Whether a stretch of `indices` could be all one value: no row may have two of them."""
        return bool((np.diff(np.clip(self.offsets(), span.start, span.stop)) <= 1).all())

    def _may_be_flat(self, span: slice, fill: Any) -> bool:
        """Whether a stretch of `indptr` could be all one value, as it is over empty rows."""
        return bool(fill or not self.size or span.stop <= self._leading_zeros)

    def _count_leading_zeros(self) -> int:
        """How much of `indptr` is rightly zero. A lost start would merge rows, and repeat genes."""
        offsets = self.offsets()
        zeros = int((offsets != 0).argmax())
        first_row = self._peek("indices", (0, min(offsets[zeros], self.shape[1] + 1, self.size)))
        return 0 if any(len(np.unique(row)) < len(row) for row in first_row) else zeros

    @contextmanager
    def _readers(self) -> Iterator[Callable[[str, MayBeFilled], ChunkReader]]:
        location = self.location
        with ExitStack() as stack:
            root = stack.enter_context(location.open())
            files = stack.enter_context(location.zarr_files()) if location.is_zarr else None

            def reader(part: str, may_be_filled: MayBeFilled) -> ChunkReader:
                path = f"{self.element}/{part}"
                array = location.attempt(lambda: root[path], path)
                if files is None:
                    return Hdf5Reader(array, location)
                return ZarrReader(array, location, files, may_be_filled)

            yield reader


class StoredDense(DenseSource, _Stored):
    """A two-dimensional dataset; with `by_column`, its transpose, as loom stores cells."""

    def __init__(self, location: Location, array: Any, *, by_column: bool = False) -> None:
        self.by_column, order = by_column, -1 if by_column else 1
        super().__init__(array.shape[::order], array.dtype, array.chunks and array.chunks[::order])
        self._remember(location, array)

    def _sample(self) -> tuple[Any, ...]:
        def corners(array: Any) -> tuple[Any, ...]:
            rows, columns = array.chunks or (_SAMPLE_ROWS, array.shape[1])
            rows = min(rows, _SAMPLE_ROWS)
            return array.shape, array[:rows, :columns], array[-rows:, -columns:]

        with self.location.open() as root:
            return self.location.attempt(lambda: corners(root[self.element]), self.element)

    @contextmanager
    def tiles(self) -> Iterator[Callable[[slice, slice], Any]]:
        with self.location.open() as root:
            array = self.location.attempt(lambda: root[self.element], self.element)

            def tile(rows: slice, columns: slice) -> Any:
                return array[columns, rows].T if self.by_column else array[rows, columns]

            yield lambda *where: self.location.attempt(lambda: tile(*where), self.element)
