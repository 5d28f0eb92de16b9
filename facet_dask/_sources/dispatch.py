"""The one place that knows the containers: matrix to source, and source to lazy matrix."""

from __future__ import annotations

import math
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from scipy import sparse

from facet_dask._sources.anndata_internals import LAZY_READER, lazy_reader_origin
from facet_dask._sources.resident import DaskRows, DenseSource, ResidentCsr, ResidentDense
from facet_dask._sources.source import Source, block_values
from facet_dask._sources.stored import StoredCsr, rewritten, stored_matrix
from facet_dask._sources.transposed import Transposed
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError

if TYPE_CHECKING:
    from dask.array import Array

# Whoever computes a lazy matrix pays Dask's overhead for each chunk.
_LAZY_FACTOR = 8
_LAZY_BYTES = 32  # For each value of a chunk, while it is read and converted.


def as_source(matrix: Any) -> Source:
    """Wrap any supported matrix, without reading or copying it."""
    if isinstance(matrix, Source):
        return matrix
    if len(matrix.shape) != 2:
        raise FacetError(f"The matrix must have two dimensions, but its shape is {matrix.shape}.")
    if sparse.issparse(matrix):
        by_column = matrix.format == "csc"
        return Transposed(ResidentCsr(matrix.T)) if by_column else ResidentCsr(matrix.tocsr())
    if hasattr(matrix, "__dask_graph__"):
        return _from_dask(matrix)
    element = getattr(matrix, "group", matrix)  # anndata's backed sparse matrices have a group.
    if (location := location_of(element)) is not None:
        return stored_matrix(location, element)
    if element is matrix:
        return ResidentDense(matrix)
    from anndata.experimental import read_elem_lazy

    return _from_dask(read_elem_lazy(element))


def lazy_matrix(source: Source) -> Array:
    """A Dask array of the source, from which `as_source` gets the source back."""
    from dask.array import Array

    name = f"read-{uuid.uuid4().hex}"
    by_column = isinstance(source, Transposed)
    major = source.columns if isinstance(source, Transposed) else source
    edges = [0, major.shape[0]]
    if major.has_rows and major.shape[0]:
        edges = major.edges(_lazy_values(major)).tolist()
    graph: dict[Any, Any] = {f"source-{name}": source}
    for number, span in enumerate(pairwise(edges)):
        key = (name, 0, number) if by_column else (name, number, 0)
        graph[key] = (_read_chunk, f"source-{name}", *span)
    chunks = (tuple(np.diff(edges).tolist()), (major.shape[1],))
    kind = sparse.csc_matrix if by_column else sparse.csr_matrix
    dtype = source.dtype.newbyteorder("=")  # SciPy has no other.
    meta = (np.empty if isinstance(source, DenseSource) else kind)((0, 0), dtype=dtype)
    return Array(graph, name, chunks[::-1] if by_column else chunks, meta=meta)


def _lazy_values(source: Source) -> int:
    return _LAZY_FACTOR * block_values(source.shape[1])


def _read_chunk(source: Source, start: int, stop: int) -> Any:
    if isinstance(source, Transposed):
        return _read_chunk(source.columns, start, stop).T
    dtype = source.dtype.newbyteorder("=")
    if isinstance(source, DenseSource):
        with source.tiles() as tile:
            return tile(slice(start, stop), slice(None)).astype(dtype, copy=False)
    if isinstance(source, StoredCsr):
        return source.as_stored(start, stop)
    values = block_values(source.shape[1])
    readable = nullcontext(source) if source.has_rows else source.by_rows(values, 1)
    with readable as rows, rows.open() as read:
        spans = [(start, stop)] if source.has_rows else pairwise(rows.edges(values).tolist())
        blocks = [read(*span).to_scipy(source.shape[1]).astype(dtype) for span in spans]
    return sparse.csr_matrix(sparse.vstack(blocks))


def _from_dask(array: Any) -> Source:
    from dask.array import Array

    beneath = [held for held in _all_held_by(array) if isinstance(held, Source)]
    for source in beneath:
        source.verify()
    layer = array.dask.layers.get(array.name)
    if isinstance(layer, MaterializedLayer) and f"source-{array.name}" in layer:
        return as_source(layer[f"source-{array.name}"])
    # Reading an untouched array of anndata's ourselves is faster, and finds missing chunks.
    if array.name.startswith(LAZY_READER):
        for source in filter(None, map(_behind_reader, _held_by(layer))):
            if source.shape != array.shape:
                raise rewritten(*source.locations())
            return source
    if np.isnan(array.shape).any():
        raise FacetError("The Dask array's shape is unknown. Call `compute_chunk_sizes()` on it.")
    # However little of them the array keeps, it computes their chunks whole.
    needs = [_LAZY_BYTES * min(s.n_values, _lazy_values(s)) for s in beneath]
    layers = dict(array.dask.layers)
    for name, layer in layers.items():
        layers[name], stored = _with_our_reader(layer)
        beneath += filter(None, [stored])
        needs.append(_chunk_bytes(layer, stored))
    graph = HighLevelGraph(layers, array.dask.dependencies)
    array = Array(graph, array.name, array.chunks, meta=array)
    if array.numblocks[0] == 1 and array.numblocks[1] > 1:
        return Transposed(DaskRows(array.T, max(needs), beneath))
    return DaskRows(array, max(needs), beneath)


def _behind_reader(task: Any) -> Source | None:
    """The matrix that a task of `read_lazy` reads, if we can open it too."""
    holder, name = lazy_reader_origin(task) or (None, "")
    if (location := location_of(holder)) is None:
        return None
    with location.open() as root:
        element = location.attempt(lambda: root[name], name)
        return stored_matrix(location, element) if getattr(element, "ndim", 2) == 2 else None


def _with_our_reader(layer: Any) -> tuple[Any, Source | None]:
    """A layer of `read_lazy` changed to find missing chunks, and its source; or else as it is."""
    for position, (task, index) in enumerate(layer.indices if isinstance(layer, Blockwise) else ()):
        if (stored := _behind_reader(task)) is None:
            continue
        if not isinstance(stored, DenseSource):
            # Operators mean different things for SciPy's matrices and its arrays.
            container = type(task(block_info={None: {"array-location": [(0, 0), (0, 0)]}}))
            ours = partial(_read_located_chunk, stored, container), index
            layer = copy(layer)
            layer.indices = (*layer.indices[:position], ours, *layer.indices[position + 1 :])
            vars(layer).pop("_cached_dict", None)  # Dask keeps the tasks that it has listed.
        return layer, stored
    return layer, None


def _read_located_chunk(source: Source, container: type, block_info: Any) -> Any:
    rows, columns = block_info[None]["array-location"]
    return container(_read_chunk(source, *(columns if isinstance(source, Transposed) else rows)))


def _chunk_bytes(layer: Any, stored: Source | None) -> int:
    """The memory to compute a layer's largest chunk, as far as that is known beforehand."""
    facts = layer.collection_annotations or {}
    size = math.prod(facts.get("chunksize", [0]))
    if stored and not isinstance(stored, DenseSource):
        return int(_LAZY_BYTES * stored.n_values * size / max(math.prod(stored.shape), 1))
    is_dense = facts.get("chunk_type") == "numpy.ndarray" and not math.isnan(size)
    return int(2 * size * facts["dtype"].itemsize) if is_dense else 0


def files_behind(array: Array) -> Iterator[Location]:
    """The files that a Dask array reads, whatever has been done to it since."""
    for held in _all_held_by(array):
        if isinstance(held, Source):
            yield from held.locations()
        elif found := location_of((lazy_reader_origin(held) or [held])[0]):
            yield found


def _all_held_by(array: Array) -> list[Any]:
    return [held for layer in array.dask.layers.values() for held in _held_by(layer)]


def _held_by(layer: Any) -> list[Any]:
    """A layer's arguments or entries. Other kinds of layer are costly to list, and hold no file."""
    if isinstance(layer, Blockwise):
        return [argument for argument, _ in layer.indices]
    return list(layer.values()) if isinstance(layer, MaterializedLayer) else []


def location_of(element: Any) -> Location | None:
    """Where a path or an open h5py or Zarr object can be opened again, if anywhere."""
    if isinstance(element, Path):
        return Location.of(element)
    h5py, zarr = sys.modules.get("h5py"), sys.modules.get("zarr")
    if h5py and isinstance(element, h5py.HLObject):
        return _location_of_hdf5(element.file)
    if not (zarr and isinstance(element, zarr.Group | zarr.Array) and element.path):
        return None
    store = element.store
    if isinstance(store, zarr.storage.LocalStore):
        location = Location.of(store.root)
        return location if location.is_zarr else None
    if isinstance(store, zarr.storage.ZipStore) and store.read_only:
        return replace(Location.of(store.path), kind="zip")
    if isinstance(store, zarr.storage.FsspecStore) and not hasattr(store.fs, "sync_fs"):
        options = {k: v for k, v in store.fs.storage_options.items() if k != "asynchronous"}
        return replace(Location.of(store.fs.unstrip_protocol(store.path), options), kind="zarr")
    return None


def _location_of_hdf5(file: Any) -> Location | None:
    # The usual driver's name depends on the system, so this names those that have no plain file.
    if file.driver in {"fileobj", "ros3", "family", "split", "multi"}:
        return None
    path, is_there = file.filename, os.path.isfile(file.filename)
    if file.driver == "core" and (file.mode != "r" or not is_there):
        return None
    if is_there and file.driver == "sec2":  # Only this one tells which file it has open.
        is_there = os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(path))
    if not is_there:
        raise FacetError(
            f"{path} is no longer the file that was opened: it has been moved or replaced, "
            "or the working folder has changed. Open it again."
        )
    return replace(Location.of(path), kind="file")
