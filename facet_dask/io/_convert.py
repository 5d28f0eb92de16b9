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

from facet_dask._engine.plan import local_threads
from facet_dask._process.progress import track
from facet_dask._sources.dispatch import as_source
from facet_dask._sources.resident import DenseSource
from facet_dask._sources.source import Source, block_values
from facet_dask._storage.atomic import is_occupied, refuse_overlap, staged
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError
from facet_dask.io._stores import new_store, storable, write_annotations
from facet_dask.io._write import inputs_of

_CHUNK = 2**18
_SHARD = 2**23


def convert(
    adata: ad.AnnData,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write data, with all matrices and annotations, as the Zarr store that is read fastest.

    `X`, `raw.X` and sparse layers keep their shapes and values, and are streamed into sharded
    CSR. The store appears whole or not at all, and plain anndata opens it.

    Parameters
    ----------
    adata
        Any data, such as from :func:`read` or :func:`read_joint`.
    path
        A path or an fsspec URL that ends in `.zarr`.
    overwrite
        Replace what is at `path`. A store that `adata` reads from is never replaced.
    storage_options
        Passed to fsspec for a URL.

    Examples
    --------
    >>> import facet_dask as fd
    >>> fd.convert(fd.Simulation(500, 2_000, 4).to_anndata(), "counts.zarr")
    >>> fd.read("counts.zarr").shape
    (500, 2000)
    """
    target = Location.of(path, storage_options)
    refuse_overlap(target, inputs_of(adata))
    write_store(adata, None, target, overwrite=overwrite)


def write_store(
    adata: ad.AnnData,
    blocks: Iterable[sparse.csr_matrix] | None,
    target: Location,
    *,
    overwrite: bool,
) -> None:
    """Write a store. `blocks`, if given, supplies the rows of `X` as they are generated."""
    if not target.name.lower().endswith(".zarr"):
        raise FacetError(f"The output {target} must end in .zarr.")
    if not overwrite and is_occupied(target):
        raise FacetError(f"{target} exists. Choose another path, or replace it with `overwrite`.")
    with staged(target, folder=True) as draft, new_store(draft) as root:
        write_annotations(root, adata)
        if blocks is not None:
            _write_csr(root, "X", blocks, adata.n_vars, np.dtype(np.float32))
        elif adata.X is not None:
            _write_source(root, "X", as_source(adata.X))
        for name, layer in adata.layers.items():
            if name is not None:
                source = as_source(layer)
                if isinstance(source, DenseSource):  # Dense layers are seldom counts.
                    ad.io.write_elem(root["layers"], name, layer)
                else:
                    _write_source(root["layers"], name, source)
        if adata.raw is not None:
            raw = root.create_group("raw", attributes=_encoding("raw"))
            ad.io.write_elem(raw, "var", storable(adata, adata.raw.var))
            ad.io.write_elem(raw, "varm", dict(adata.raw.varm))
            _write_source(raw, "X", as_source(adata.raw.X))


def _encoding(kind: str) -> dict[str, Any]:
    return {"encoding-type": kind, "encoding-version": "0.1.0"}


def _write_source(parent: Any, name: str, source: Source) -> None:
    values = block_values(source.shape[1])
    # SciPy's sparse matrices have neither half precision nor another byte order.
    dtype = np.dtype(np.float32) if source.dtype.char == "e" else source.dtype.newbyteorder("=")

    def blocks(rows: Source) -> Iterator[sparse.csr_array]:
        spans = list(pairwise(rows.edges(values).tolist()))
        with rows.open() as read, track(f"convert {name}", len(spans)) as advance:
            for span in spans:
                yield read(*span).to_scipy(source.shape[1]).sorted_indices()
                advance(1)

    with source.by_rows(values, local_threads()) as rows:
        _write_csr(parent, name, blocks(rows), source.shape[1], dtype)


def _write_csr(
    parent: Any, name: str, blocks: Iterable[Any], n_columns: int, dtype: np.dtype[Any]
) -> None:
    group = parent.create_group(name, overwrite=True)
    lengths = [np.zeros(1, np.int64)]
    with ThreadPoolExecutor(2) as pool:
        data = _Appender(group, "data", dtype, pool)
        indices = _Appender(group, "indices", np.dtype(np.int32), pool)
        for block in blocks:
            data.append(block.data)
            indices.append(block.indices)
            lengths.append(np.diff(block.indptr))
        data.close()
        indices.close()
    offsets = np.concatenate(lengths).cumsum()
    group.create_array("indptr", data=offsets, chunks=(_CHUNK,))
    group.attrs.update(_encoding("csr_matrix") | {"shape": [len(offsets) - 1, n_columns]})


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
            config={"write_empty_chunks": True},  # So that an absent chunk always means damage.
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
