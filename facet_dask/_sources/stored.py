"""Matrices in HDF5 files and Zarr stores. Only the location travels to workers."""

from __future__ import annotations

import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.types import Indices
from facet_dask._kernels.block import Block, check_offsets, damaged, from_csr
from facet_dask._sources.chunks import ChunkReader, Hdf5Reader, MayBeFilled, ZarrReader
from facet_dask._sources.resident import DenseSource
from facet_dask._sources.source import Read, Source, edges_by_offsets
from facet_dask._sources.transposed import Transposed
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError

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


class _Stored(Source):
    portable = True

    def _remember(self, location: Location, element: Any) -> None:
        """Note where the matrix is, and enough of it for `verify` to recognise it."""
        self.location, self.element = location, element.name.strip("/")
        self._first_checksum, self._verified = self._checksum(), ""

    @abstractmethod
    def _sample(self) -> tuple[Any, ...]:
        """A few arrays that another matrix would hardly share."""

    def _checksum(self) -> list[int]:
        return [zlib.crc32(np.ascontiguousarray(array).data) for array in self._sample()]

    def verify(self) -> None:
        # Adding results to a file changes its fingerprint too, so then the content decides.
        fingerprint = self.fingerprint()
        if fingerprint != self._verified and self._checksum() != self._first_checksum:
            raise FacetError(
                f"{self.location} has been written anew since it was opened. Open it again."
            )
        self._verified = fingerprint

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
        self._remember(location, group)

    @classmethod
    def of(cls, location: Location, group: Any, shape: tuple[int, int]) -> StoredCsr:
        return cls(location, group, shape)

    @property
    def n_values(self) -> int:
        return self.size

    def _sample(self) -> tuple[Any, ...]:
        first, count = np.empty(0), min(self.size, _SAMPLE_VALUES)
        # Damage is for whoever reads these rows to report.
        with self._readers() as reader, suppress(FacetError):
            first = reader("indices", lambda *_: True).read(0, count)
        return self._offsets(), first

    def _offsets(self) -> NDArray[Any]:
        with self._readers() as reader:
            indptr = reader("indptr", self._may_be_flat)
            return indptr.read(0, indptr.size)

    def edges(self, values: int) -> Indices:
        check_offsets(offsets := self._offsets(), self.shape[0], self.size, self._name)
        return edges_by_offsets(offsets, values)

    def reading_bytes(self, values: int) -> int:
        return 32 * min(values, self.size) + 4 * self._chunk_bytes + 2**27 * self.location.remote

    @contextmanager
    def open(self) -> Iterator[Read]:
        with self._readers() as reader:
            offsets: NDArray[Any]

            def one_a_row(span: slice, _: Any) -> bool:
                """Indices can all be the same only if no row has two of them."""
                return bool((np.diff(np.clip(offsets, span.start, span.stop)) <= 1).all())

            indptr, indices = reader("indptr", self._may_be_flat), reader("indices", one_a_row)
            data = reader("data", lambda _, fill: fill != 0)

            def read(start: int, stop: int) -> Block:
                nonlocal offsets
                offsets = indptr.read(start, stop + 1)
                span = int(offsets[0]), int(offsets[-1])
                arrays = offsets, indices.read(*span), data.read(*span)
                return from_csr(*arrays, n_columns=self.shape[1], first_row=start, name=self._name)

            yield read

    def _may_be_flat(self, span: slice, fill: Any) -> bool:
        """Whether a stretch of `indptr` could be all one value, as it is over empty rows."""
        leading = span.start == 0 and span.stop <= self.shape[0]
        return bool(fill or leading or not self.size)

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
        def corner(array: Any) -> tuple[Any, Any]:
            rows, columns = array.chunks or (_SAMPLE_ROWS, array.shape[1])
            return array.shape, array[: min(rows, _SAMPLE_ROWS), :columns]

        with self.location.open() as root:
            return self.location.attempt(lambda: corner(root[self.element]), self.element)

    @contextmanager
    def tiles(self) -> Iterator[Callable[[slice, slice], Any]]:
        with self.location.open() as root:
            array = self.location.attempt(lambda: root[self.element], self.element)

            def tile(rows: slice, columns: slice) -> Any:
                return array[columns, rows].T if self.by_column else array[rows, columns]

            yield lambda *where: self.location.attempt(lambda: tile(*where), self.element)
