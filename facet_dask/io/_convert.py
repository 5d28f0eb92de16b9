"""Streaming any input into the layout that is read fastest."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import anndata as ad
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from facet_dask._engine.plan import Allowance
from facet_dask._process.progress import track
from facet_dask._sources.dispatch import as_source
from facet_dask._sources.resident import DenseSource
from facet_dask._sources.source import Source, block_values
from facet_dask._storage.atomic import check_writable, is_occupied, refuse_overlap, staged
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError
from facet_dask.io._read import read
from facet_dask.io._storable import Conversion, storable_annotations
from facet_dask.io._stores import encoding, new_store
from facet_dask.io._write import inputs_of

_CHUNK = 2**18
_SHARD = 2**23


def convert(
    adata: ad.AnnData | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    memory_limit: str | float | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write data, with all matrices and annotations, as the Zarr store that is read fastest.

    `X`, `raw.X` and sparse layers keep their shapes and values, and are streamed into sharded
    CSR. The store appears whole or not at all, and plain anndata opens it.

    Parameters
    ----------
    adata
        Any data, such as from :func:`read` or :func:`read_joint`; or a path for :func:`read`.
    path
        A path or an fsspec URL that ends in `.zarr`.
    overwrite
        Replace what is at `path`. A store that `adata` reads from is never replaced.
    memory_limit
        The most memory that the process may use, such as `"4GB"`. The default is what is free.
    storage_options
        Passed to fsspec for a URL.

    Returns
    -------
    Nothing. It writes the store.

    Examples
    --------
    >>> import facet_dask as fd
    >>> fd.convert(fd.Simulation(500, 2_000, 4).to_anndata(), "counts.zarr")
    >>> fd.read("counts.zarr").shape
    (500, 2000)
    """
    target = Location.of(path, storage_options)
    if not isinstance(adata, ad.AnnData):
        refuse_overlap(target, [Location.of(adata)])
        adata = read(adata, storage_options=storage_options)
    refuse_overlap(target, inputs_of(adata))
    write_store(adata, None, target, overwrite=overwrite, memory_limit=memory_limit)


def write_store(
    adata: ad.AnnData,
    blocks: Iterable[sparse.csr_matrix] | None,
    target: Location,
    *,
    overwrite: bool,
    memory_limit: str | float | None = None,
) -> None:
    """Write a store. `blocks`, if given, supplies the rows of `X` as they are generated."""
    if not target.name.lower().endswith(".zarr"):
        raise FacetError(f"The output {target} must end in .zarr.")
    check_writable(target)
    if not overwrite and is_occupied(target):
        raise FacetError(f"{target} exists. Choose another path, or replace it with `overwrite`.")
    slots = storable_annotations(adata, zarr=True)
    layers = {name: layer for name, layer in adata.layers.items() if name is not None}
    with Conversion(zarr=True) as conversion:
        layers = dict(zip(conversion.names(layers, "layers"), layers.values(), strict=True))
        raw = adata.raw and {
            "var": conversion.axis(adata, adata.raw.var, "raw.var"),
            "varm": conversion.mapping(adata.raw.varm, "raw.varm"),
        }
    room = Allowance.here(memory_limit)
    for matrix in (adata.X, *layers.values(), adata.raw and adata.raw.X):
        if matrix is not None:
            _threads_for(as_source(matrix), room)  # It refuses now what would not fit.
    with (
        track("converting"),
        staged(target, larger_than_scratch=True) as draft,
        new_store(draft) as store,
    ):
        root = store.root
        store.write_slots(slots)
        if blocks is not None:
            _write_csr(root, "X", blocks, adata.n_vars, np.dtype(np.float32))
        elif adata.X is not None:
            _write_source(root, "X", as_source(adata.X), room)
        for name, layer in layers.items():
            if isinstance(source := as_source(layer), DenseSource):  # It seldom holds counts.
                store.write(root["layers"], name, layer)
            else:
                _write_source(root["layers"], name, source, room)
        if raw:
            store.write(root, "raw", raw)
            root["raw"].attrs.update(encoding("raw"))
            _write_source(root["raw"], "X", as_source(adata.raw.X), room)


def _threads_for(source: Source, room: Allowance) -> int:
    each = source.reading_bytes(block_values(source.shape[1]))
    # One shard is filling, one is waiting and one is being compressed. Each row has its offsets.
    writing = 3 * min(_SHARD, source.n_values) * (4 + source.dtype.itemsize) + 24 * source.shape[0]
    room.require(each + writing, source.memory_advice)
    return room.threads(each, writing)


def _write_source(parent: Any, name: str, source: Source, room: Allowance) -> None:
    values = block_values(source.shape[1])
    # SciPy's sparse matrices have neither half precision nor another byte order.
    dtype = np.dtype(np.float32) if source.dtype.char == "e" else source.dtype.newbyteorder("=")

    def blocks(rows: Source) -> Iterator[sparse.csr_array]:
        spans = list(pairwise(rows.edges(values).tolist()))
        with rows.open() as read_rows, track(f"writing {name}", len(spans)) as advance:
            for span in spans:
                yield read_rows(*span).to_scipy(source.shape[1]).sorted_indices()
                advance(1)

    with source.by_rows(values, _threads_for(source, room)) as rows:
        _write_csr(parent, name, blocks(rows), source.shape[1], dtype)


def _write_csr(
    parent: Any, name: str, blocks: Iterable[Any], n_columns: int, dtype: np.dtype[Any]
) -> None:
    group = parent.create_group(name, overwrite=True)
    # SciPy widens the indices as it loads them. Narrow values would overflow in users' hands.
    index_type = np.dtype(np.uint16 if n_columns <= 2**16 else np.int32)
    lengths = [np.zeros(1, np.int64)]
    with ThreadPoolExecutor(2) as pool:
        data = _Appender(group, "data", dtype, pool)
        indices = _Appender(group, "indices", index_type, pool)
        for block in blocks:
            data.append(block.data)
            indices.append(block.indices)
            lengths.append(np.diff(block.indptr))
        data.close()
        indices.close()
    offsets = np.concatenate(lengths).cumsum()
    group.create_array("indptr", data=offsets, chunks=(_CHUNK,))
    group.attrs.update(encoding("csr_matrix") | {"shape": [len(offsets) - 1, n_columns]})


class _Appender:
    """Grows an array by whole shards, each compressed while the next one fills."""

    def __init__(
        self, group: Any, name: str, dtype: np.dtype[Any], pool: ThreadPoolExecutor
    ) -> None:
        from zarr.codecs import BloscCodec

        self._array = group.create_array(
            name,
            shape=(0,),
            dtype=dtype,
            chunks=(_CHUNK,),
            shards=(_SHARD,),
            compressors=BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"),
        )
        self._pool, self._shard, self._filled = pool, np.empty(_SHARD, dtype), 0
        self._writing: Future[Any] = pool.submit(int)

    def append(self, values: NDArray[Any]) -> None:
        while len(values):
            taken, values = np.split(values, [_SHARD - self._filled])
            self._shard[self._filled : self._filled + len(taken)] = taken
            self._filled += len(taken)
            if self._filled == _SHARD:
                self._flush()

    def close(self) -> None:
        self._flush()
        self._writing.result()

    def _flush(self) -> None:
        self._writing.result()
        if self._filled:
            self._writing = self._pool.submit(self._array.append, self._shard[: self._filled])
        self._shard, self._filled = np.empty_like(self._shard), 0
