"""The one in-memory format that kernels see, and the checks on the way into it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import uint64
from numpy.typing import NDArray
from scipy import sparse

from facet_dask._core.types import Indices
from facet_dask._kernels.compile import kernel
from facet_dask.errors import FacetError

_MAX_16_BIT_COLUMNS = 2**16
_MAX_EXACT_FLOAT32 = 2**24


class Block(NamedTuple):
    """Rows in CSR form: finite values, and in each row distinct indices within range.

    Indices and whole counts are 16 bits wide where they fit. Indices need not be sorted.
    """

    offsets: NDArray[np.int64]
    indices: NDArray[Any]
    values: NDArray[Any]

    @property
    def n_rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    def take(self, rows: Indices) -> Block:
        """Some rows, in rising order."""
        if len(rows) == self.n_rows:
            return self
        offsets = np.append(0, np.cumsum(np.diff(self.offsets)[rows]))
        taken = Block(offsets, *(np.empty(offsets[-1], array.dtype) for array in self[1:]))
        _take(self, rows, taken)
        return taken

    def to_scipy(self, n_columns: int) -> sparse.csr_array:
        arrays = self.values, self.indices.astype(np.int32), self.offsets.astype(np.int32)
        return sparse.csr_array(arrays, shape=(self.n_rows, n_columns))


class NonFiniteError(FacetError):
    """A NaN or an infinity. Callers that have names for the row and the column add them."""

    def __init__(self, row: Any, column: Any) -> None:
        super().__init__(row, column)
        self.row, self.column = row, column

    def __str__(self) -> str:
        return (
            f"The matrix holds NaN or infinity, at cell (row) {self.row!r} and gene (column) "
            f"{self.column!r}. Replace such values, or remove those cells or genes."
        )


def index_dtype(n_columns: int) -> type[np.unsignedinteger[Any]]:
    return np.uint16 if n_columns <= _MAX_16_BIT_COLUMNS else np.uint32


def damaged(name: str, problem: str) -> FacetError:
    return FacetError(f"{name} is damaged: {problem}. Copy or write it again.")


def check_offsets(offsets: NDArray[Any], n_rows: int, n_values: int, name: str) -> None:
    """Refuse an `indptr` that could send a kernel outside its arrays."""
    if len(offsets) != n_rows + 1:
        raise damaged(name, f"its indptr has {len(offsets):,} entries for {n_rows:,} rows")
    if offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any():
        raise damaged(name, "its indptr decreases, or does not start at zero")
    if offsets[-1] > n_values:
        raise damaged(name, f"its indptr points past its {n_values:,} stored values")


def from_csr(
    offsets: NDArray[Any],
    indices: NDArray[Any],
    values: NDArray[Any],
    *,
    n_columns: int,
    first_row: int,
    name: str,
) -> Block:
    """Check and narrow a slice of CSR arrays. The arguments are never written to."""
    offsets = offsets.astype(np.int64) - int(offsets[0])
    check_offsets(offsets, len(offsets) - 1, min(len(indices), len(values)), name)
    narrow = np.empty(len(indices), index_dtype(n_columns))
    if not _narrow_indices(_native(indices), n_columns, narrow):
        raise damaged(name, f"its indices are out of range for {n_columns:,} columns")
    block = Block(offsets, narrow, _native(values))
    if _has_duplicates(offsets, narrow, n_columns):
        summed = block._replace(values=values.astype(np.float64)).to_scipy(n_columns)
        summed.sum_duplicates()
        block = Block(
            summed.indptr.astype(np.int64), summed.indices.astype(narrow.dtype), summed.data
        )
    return _with_narrow_values(block, first_row)


def from_matrix(matrix: Any, *, first_row: int, name: str) -> Block:
    """Convert rows held as a NumPy array or any SciPy sparse format."""
    n_columns = matrix.shape[1]
    if sparse.issparse(matrix):
        if matrix.format == "csc":
            _check_by_column(matrix, first_row, name)
        csr = matrix.tocsr()
        check_offsets(csr.indptr, csr.shape[0], len(csr.data), name)
        stored = slice(csr.indptr[-1])
        arrays = csr.indptr, csr.indices[stored], csr.data[stored]
        return from_csr(*arrays, n_columns=n_columns, first_row=first_row, name=name)
    dense = _native(np.asarray(matrix))
    size = np.count_nonzero(dense != 0)  # Faster than counting the numbers themselves.
    offsets = np.zeros(len(dense) + 1, np.int64)
    indices, values = np.empty(size + 1, index_dtype(n_columns)), np.empty(size + 1, dense.dtype)
    _compress(dense, offsets, indices, values)
    return _with_narrow_values(Block(offsets, indices[:size], values[:size]), first_row)


def _check_by_column(matrix: Any, first_row: int, name: str) -> None:
    """SciPy's conversion to CSR trusts the structure, and would crash on a damaged one."""
    try:
        from_matrix(matrix.T, first_row=0, name=name)
    except NonFiniteError as error:
        raise NonFiniteError(first_row + error.column, error.row) from None


def _native(array: NDArray[Any]) -> NDArray[Any]:
    """Contiguous, in this machine's byte order, and of a type that numba has."""
    if array.dtype.kind not in "biuf":
        raise FacetError(f"The matrix must hold real numbers, not {array.dtype}. Convert it.")
    odd = array.dtype.kind == "b" or array.dtype.char in "eg"
    return np.ascontiguousarray(array, np.float64 if odd else array.dtype.newbyteorder("="))


def _with_narrow_values(block: Block, first_row: int) -> Block:
    for dtype in (np.uint16, np.int32):
        counts = np.empty(len(block.values), dtype)
        if _narrow_counts(block.values, min(np.iinfo(dtype).max, _MAX_EXACT_FLOAT32), counts):
            return block._replace(values=counts)
    if block.values.dtype.kind != "f":
        return block._replace(values=block.values.astype(np.float64))
    finite = np.isfinite(block.values)
    if not finite.all():
        position = int(finite.argmin())
        row = int(np.searchsorted(block.offsets, position, side="right")) - 1
        raise NonFiniteError(first_row + row, int(block.indices[position]))
    return block


@kernel
def _narrow_indices(indices: NDArray[Any], n_columns: int, out: NDArray[Any]) -> bool:
    outside = False
    for k in range(len(indices)):
        outside |= (indices[k] < 0) | (indices[k] >= n_columns)
        out[k] = indices[k]
    return not outside


@kernel
def _narrow_counts(values: NDArray[Any], largest: int, out: NDArray[Any]) -> bool:
    inexact = False
    for k in range(len(values)):
        single = np.float32(values[k])
        count = np.int32(
            single if (single >= 0) & (single <= np.float32(largest)) else np.float32(0)
        )
        inexact |= np.float32(count) != values[k]
        out[k] = count
    return not inexact


@kernel
def _has_duplicates(offsets: NDArray[np.int64], indices: NDArray[Any], n_columns: int) -> bool:
    last_seen = np.zeros(n_columns, np.int32)
    for row in range(len(offsets) - 1):
        columns = indices[offsets[row] : offsets[row + 1]]
        unsorted = False
        for k in range(len(columns) - 1):
            unsorted |= columns[uint64(k)] >= columns[uint64(k + 1)]
        if unsorted:
            for column in columns:
                if last_seen[column] == row + 1:
                    return True
                last_seen[column] = row + 1
    return False


@kernel
def _take(block: Block, rows: Indices, out: Block) -> None:
    for position, row in enumerate(rows):
        source, target = uint64(block.offsets[row]), uint64(out.offsets[position])
        for k in range(uint64(block.offsets[row + 1]) - source):
            out.indices[target + k] = block.indices[source + k]
            out.values[target + k] = block.values[source + k]


@kernel
def _compress(
    dense: NDArray[Any], offsets: NDArray[np.int64], indices: NDArray[Any], values: NDArray[Any]
) -> None:
    """Write every entry and advance past the non-zeros: no branch, but one spare slot."""
    size = uint64(0)
    for row in range(dense.shape[0]):
        for column in range(dense.shape[1]):
            indices[size], values[size] = column, dense[row, column]
            size += uint64(dense[row, column] != 0)
        offsets[row + 1] = size
