"""Elements of a store: a matrix as a Dask array, and labels that may have lost a chunk."""

from __future__ import annotations

import sys
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facet_dask._kernels.block import damaged
from facet_dask._sources.chunks import ZarrReader
from facet_dask._sources.dispatch import lazy_matrix, location_of
from facet_dask._sources.stored import stored_matrix
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, format_list

# So many equal labels beside an absent chunk show that a run of them goes on through it.
_RUN = 8


def lazy_element(location: Location, root: Any, name: str) -> Any:
    """A matrix as a Dask array."""

    def opened() -> Any:
        if location.remote and not location.is_zarr:
            _refuse_links(location, root, name)
        element = root[name]
        # An HDF5 link can lead to another file, and the element's name is its name there.
        origin = location if location.is_zarr else location_of(element) or location
        return lazy_matrix(stored_matrix(origin, element))

    return location.attempt(opened, name)


def _refuse_links(location: Location, root: Any, name: str) -> None:
    """HDF5 would follow a remote file's link into that same file, and find another matrix."""
    for path in accumulate(name.strip("/").split("/"), "{}/{}".format):
        if isinstance(root.get(path, getlink=True), sys.modules["h5py"].ExternalLink):
            raise FacetError(f"{path} in {location} links to another file. Download both.")


class DoubtfulLabelsError(ValueError):
    """A column may or may not have lost a chunk. The rest of the store can still be used."""


def check_complete(location: Location, element: Any) -> None:
    """Refuse a table, or a column of names or labels, that has lost a chunk.

    Zarr leaves out a chunk of zeros or of empty text, so only the rest can show one to be lost.
    """
    if location.is_zarr and not location.attempt(lambda: _check(location, element), element.name):
        raise DoubtfulLabelsError(
            "a chunk is absent and a category is unused, so the chunk may be lost. If the store "
            "is sound, write it again after `remove_unused_categories()`"
        )


def _check(location: Location, element: Any, *, distinct: bool = False) -> bool:
    """Raise for a chunk that is surely lost, and tell whether the element is beyond doubt."""
    encoding = element.attrs.get("encoding-type")
    if encoding == "dataframe":
        index = element.attrs.get("_index") or f"column_{element.attrs.get('df:index')}"
        verdicts = [
            _check(location, part, distinct=key == index) for key, part in element.members()
        ]
        return all(verdicts)
    if encoding == "categorical":
        _check(location, element["categories"], distinct=True)
        codes = _with_absent_chunks(location, element["codes"], distinct=False)
        n_categories = _values(element["categories"]).shape[0]
        return codes is None or len(np.unique(codes[codes >= 0])) >= n_categories
    # A missing value is stored as empty text, so with those any chunk may be absent.
    if encoding == "string-array" or (
        encoding == "nullable-string-array" and not element["mask"][:].any()
    ):
        distinct = distinct or element.basename == "_index"
        _with_absent_chunks(location, _values(element), distinct=distinct)
    return True


def _values(element: Any) -> Any:
    return element if hasattr(element, "dtype") else element["values"]


def _with_absent_chunks(location: Location, array: Any, *, distinct: bool) -> NDArray[Any] | None:
    """The values if some chunks are absent, as they may be; None if all are stored."""
    if array.ndim != 1 or not array.size:
        return None
    with location.zarr_files() as files:
        absent = ZarrReader(array, location, files, lambda *_: True).absent_chunks()
    if not absent:
        return None
    values = array[:]
    is_absent = np.isin(np.arange(array.size) // array.chunks[0], absent)
    repeats = distinct and is_absent.sum() > 1
    if repeats or _breaks_off(values == values[is_absent.argmax()], is_absent):
        raise damaged(f"{array.path} in {location}", f"it has no chunk {format_list(absent)}")
    return values


def _breaks_off(is_fill: NDArray[np.bool_], is_absent: NDArray[np.bool_]) -> bool:
    """Whether the fill value is in stored chunks too, but not on both sides of the absent ones."""
    starts = np.flatnonzero(np.diff(is_absent)) + 1
    beside = (is_fill[max(at - _RUN, 0) : at + _RUN].all() for at in starts)
    return bool(is_fill[~is_absent].any()) and not all(beside)
