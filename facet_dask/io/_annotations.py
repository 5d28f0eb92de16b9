"""Annotations in HDF5 files and Zarr stores. One that makes no sense does not stop a read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anndata as ad
import pandas as pd
from numpy.typing import NDArray

from facet_dask._sources.elements import check_complete
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, warn

_NONSENSE = (ValueError, TypeError, LookupError, AttributeError, NotImplementedError)


@contextmanager
def optional(location: Location, name: str) -> Iterator[None]:
    """Go on without an annotation that cannot be understood. Damage and outages remain errors."""
    try:
        yield
    except Exception as error:
        if not _is_nonsense(error):
            raise
        cause = location.scrub(str(error)).rstrip(".")
        warn(f"Leaving out {name.strip('/')} of {location}, which cannot be read: {cause}.")


def _is_nonsense(error: Exception) -> bool:
    """anndata's error for an encoding that it does not know has no public name."""
    is_anndatas = type(error).__module__.startswith("anndata")
    return is_anndatas or (isinstance(error, _NONSENSE) and not isinstance(error, FacetError))


def stored_values(dataset: Any) -> NDArray[Any]:
    """An array's values. R's libraries, among others, label UTF-8 text in HDF5 as ASCII."""
    is_text = hasattr(dataset, "asstr") and dataset.dtype.kind in "OS"
    return (dataset.asstr("utf-8", "replace") if is_text else dataset)[()]


def read_element(location: Location, element: Any) -> Any:
    """As `anndata.io.read_elem`, but text is UTF-8 whatever its label, and no chunk may be lost."""

    def read(usual: Any, name: str, part: Any, iospec: Any) -> Any:
        is_text = hasattr(part, "asstr") and part.dtype.kind in "OS"
        return stored_values(part) if is_text else usual(part)

    check_complete(location, element)
    return ad.experimental.read_dispatched(element, read)


def members(group: Any) -> dict[str, str]:
    """Each entry's name, and its key in the group. anndata 0.14 can store the names apart."""
    if text_attribute(group, "encoding-version") == ["0.2.0"] and "keys" in group:
        return {name: f"item_{n}" for n, name in enumerate(stored_values(group["keys"]))}
    return {name: name for name in group}


def read_frame(location: Location, group: Any) -> pd.DataFrame:
    """`obs` or `var`."""
    if text_attribute(group, "encoding-type") == ["dataframe"]:
        try:
            return read_element(location, group)
        except Exception as error:
            if not _is_nonsense(error):
                raise
    return _by_column(location, group)


def _by_column(location: Location, group: Any) -> pd.DataFrame:
    """A table with an odd column, or from SeuratDisk, which may mark no encoding and no columns."""

    def read(name: str) -> Any:
        element = group[name]
        values = read_element(location, element)
        if "categories" not in element.attrs:
            return values
        # anndata 0.7 keeps the categories elsewhere.
        categories = group[f"__categories/{name}"]
        ordered = bool(categories.attrs.get("ordered", False))
        return pd.Categorical.from_codes(values, read_element(location, categories), ordered)

    if "df:index" in group.attrs:
        keys = {name: f"column_{n}" for n, name in enumerate(stored_values(group["columns"]))}
        index_name = list(keys)[group.attrs["df:index"]]
    else:
        index_name, *_ = text_attribute(group, "_index") or ["_index"]
        names = text_attribute(group, "column-order") or sorted(set(group) - {"__categories"})
        keys = {name: name for name in (index_name, *names)}
    index = pd.Index(
        read(keys.pop(index_name)), name=None if index_name in {"_index", ""} else index_name
    )
    columns = {}
    for name, key in keys.items():
        with optional(location, f"{group.name}/{name}"):
            columns[name] = pd.Series(read(key), index)
    return pd.DataFrame(columns, index)


def text_attribute(element: Any, name: str) -> list[str]:
    """An attribute as a list, whether it was stored as one text or several, as bytes or not."""
    stored = element.attrs.get(name, ())
    items = [stored] if isinstance(stored, str | bytes) else stored
    encoded = (i if isinstance(i, bytes) else i.encode(errors="surrogateescape") for i in items)
    return [item.decode(errors="replace") for item in encoded]


def numbers_only(layer: Any) -> Any:
    if layer.dtype.kind not in "biuf":
        raise TypeError("it holds no numbers")
    return layer
