"""Large annotations stay in their file, as Dask arrays, until they are used or copied through."""

from __future__ import annotations

import math
import uuid
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, product
from typing import TYPE_CHECKING, Any

import anndata as ad
import dask
import numpy as np
from dask.utils import parse_bytes
from scipy import sparse

from facet_dask._annotated.storing import ALIGNED_SLOTS
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError

if TYPE_CHECKING:
    from dask.array import Array

Region = tuple[slice, ...]

#: Dask's setting for how many bytes of annotations one file may load.
LOADED_SETTING = "facet-dask.loaded-annotations"
_DEFAULT_LOADED = "256MB"
_PIECE_BYTES = 2**23
_SPARSE = {"csr_matrix": sparse.csr_matrix, "csc_matrix": sparse.csc_matrix}


class Annotations:
    """Reads the entries of a file's slots. The smallest are loaded, up to a total size."""

    def __init__(self, location: Location, root: Any, load: Callable[[Any], Any]) -> None:
        self._location, self._root, self._load = location, root, load
        self._embeddings: set[str] = set()
        slots = [slot for slot in (*ALIGNED_SLOTS, "uns") if slot in root]
        sizes = sorted(found for slot in slots for found in self._sizes(slot))
        sizes.sort(key=lambda found: found[1] not in self._embeddings)  # scanpy will want those.
        limit = parse_bytes(dask.config.get(LOADED_SETTING, _DEFAULT_LOADED))
        totals = accumulate(size for size, _ in sizes)
        self._lazy = [name for (_, name), total in zip(sizes, totals, strict=True) if total > limit]

    def read(self, name: str) -> Any:
        element = self._root[name]
        if name in self._lazy:
            path = f"{self._root.name}/{name}".strip("/")
            return _lazy_array(Origin(self._location, path, _checksum(element)), element)
        if any(lazy.startswith(f"{name}/") for lazy in self._lazy):
            return {key: self.read(f"{name}/{key}") for key in element}
        return self._load(element)

    def _sizes(self, name: str) -> Iterator[tuple[int, str]]:
        """The bytes of each numeric array at or under `name`. A result's own record stays whole."""
        try:
            element = self._root[name]
            if _encoding(element) in _SPARSE or _is_numeric(element):
                yield sum(_nbytes(array) for array in _arrays(element)), name
            elif _is_plain_mapping(element) and "format_version" in element:
                key = name.removeprefix("uns/")
                self._embeddings |= {f"obsm/{key}", f"obsm/X_{key}"}
            elif _is_plain_mapping(element):
                for key in element:
                    yield from self._sizes(f"{name}/{key}")
        except Exception:  # Whatever the damage, loading it will explain.
            return


@dataclass(frozen=True)
class Origin:
    """Where a lazy annotation is stored, and a checksum that shows whether it still is."""

    location: Location
    path: str
    checksum: int

    def find_in(self, root: Any) -> Any:
        if self.path not in root or _checksum(element := root[self.path]) != self.checksum:
            raise FacetError(f"{self.location} has changed since it was opened. Open it again.")
        return element


def origin_of(value: Any) -> Origin | None:
    """The origin of a lazy annotation that has not been sliced or changed."""
    return value.dask.get(f"origin-{value.name}") if is_lazy(value) else None


def is_lazy(value: Any) -> bool:
    return hasattr(value, "dask") and hasattr(value, "numblocks")


def pieces_of(array: Any) -> tuple[tuple[int, ...], ...]:
    """Dask chunks of a few megabytes that follow a stored array's own, or else its rows."""
    from dask.array.core import normalize_chunks

    stored = getattr(array, "chunksize", None) or array.chunks or (1, *array.shape[1:])
    return normalize_chunks("auto", array.shape, _PIECE_BYTES, array.dtype, previous_chunks=stored)


def regions_of(chunks: tuple[tuple[int, ...], ...]) -> list[Region]:
    from dask.array.core import slices_from_chunks

    return slices_from_chunks(chunks)


def _lazy_array(origin: Origin, element: Any) -> Array:
    from dask.array import Array

    if kind := _SPARSE.get(_encoding(element)):
        meta = kind((0, 0), dtype=element["data"].dtype.newbyteorder("="))
        shape, axis = [int(n) for n in element.attrs["shape"]], int(meta.format == "csc")
        step = max(shape[axis] * _PIECE_BYTES // max(_nbytes(element["data"]), 1), 1)
        lengths = tuple(min(step, shape[axis] - start) for start in range(0, shape[axis], step))
        chunks: Any = ((shape[0],), lengths) if axis else (lengths, (shape[1],))
    else:
        meta, chunks = np.empty((0,) * element.ndim, element.dtype), pieces_of(element)
    name = f"annotation-{uuid.uuid4().hex}"
    keys = product([name], *(range(len(lengths)) for lengths in chunks))
    tasks = ((_read_region, f"origin-{name}", region) for region in regions_of(chunks))
    graph: dict[Any, Any] = dict(zip(keys, tasks, strict=True))
    graph[f"origin-{name}"] = origin
    return Array(graph, name, chunks, meta=meta)


def _read_region(origin: Origin, region: Region) -> Any:
    def read() -> Any:
        element = origin.find_in(root)
        if kind := _SPARSE.get(_encoding(element)):
            return kind(ad.io.sparse_dataset(element)[region])
        return element[region]

    with origin.location.open() as root:
        return origin.location.attempt(read, origin.path)


def _checksum(element: Any) -> int:
    """Of the shape, and of the first and last few values."""
    parts = [
        repr(array.shape).encode() + array[(end,) * array.ndim].tobytes()
        for array in _arrays(element)
        for end in (slice(8), slice(-8, None))
    ]
    return zlib.crc32(b"".join(parts))


def _arrays(element: Any) -> list[Any]:
    return [element] if hasattr(element, "dtype") else [element["data"], element["indices"]]


def _nbytes(array: Any) -> int:
    return int(math.prod(array.shape) * array.dtype.itemsize)


def _encoding(element: Any) -> str:
    return str(element.attrs.get("encoding-type", ""))


def _is_numeric(element: Any) -> bool:
    is_array = hasattr(element, "dtype") and _encoding(element) in {"array", ""}
    return is_array and element.dtype.kind in "biufc" and math.prod(element.shape) > 1


def has_plain_keys(group: Any) -> bool:
    """Whether a mapping's entries are stored under their names, which anndata 0.14 need not do."""
    return str(group.attrs.get("encoding-version", "0.1.0")) == "0.1.0"


def _is_plain_mapping(element: Any) -> bool:
    is_group = not hasattr(element, "dtype")
    return is_group and _encoding(element) in {"dict", ""} and has_plain_keys(element)
