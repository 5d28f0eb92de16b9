"""Annotations as a file can hold them, in encodings that older releases of anndata read too.

No fit needs what is changed here, so nothing is refused: each change is a warning, by name.
"""

import datetime
import io
import numbers
import os
import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from anndata.experimental.backed import Dataset2D
from pandas.api import types
from scipy import sparse

from facet_dask._annotated.record import is_record
from facet_dask._annotated.storing import ALIGNED_SLOTS
from facet_dask.errors import format_list, warn
from facet_dask.io._carried import is_lazy
from facet_dask.io._stores import anndata_writing

_UNSTORABLE_CHARACTER = re.compile("[\0\ud800-\udfff]")
_RESERVED = {"", ".", "..", "_index", "__categories"}
_RESERVED_IN_ZARR = {"zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata"}
_LONGEST_FILE_NAME = 200  # In bytes. Zarr makes a folder of each name.
_CHANGES = {
    "renamed": "These names cannot be stored as they are, and are changed in the output",
    "text": "These annotations hold dates, mixed types or the like, and are written as text",
    "left out": "These annotations are of a kind that no file can hold, and are left out",
}


def storable_annotations(adata: ad.AnnData, *, zarr: bool) -> dict[str, Any]:
    """The slots of `adata`, but for its matrices. `adata` itself is not changed."""
    with Conversion(zarr=zarr) as conversion:
        slots: dict[str, Any] = {
            axis: conversion.axis(adata, getattr(adata, axis), axis) for axis in ("obs", "var")
        }
        for slot in (*ALIGNED_SLOTS, "uns"):
            slots[slot] = conversion.mapping(getattr(adata, slot), slot)
        return slots


class Conversion:
    """Converts annotations for one format, and at the end warns of all that it changed."""

    def __init__(self, *, zarr: bool) -> None:
        self._zarr = zarr
        self._changed: dict[str, list[str]] = {change: [] for change in _CHANGES}

    def __enter__(self) -> "Conversion":
        return self

    def __exit__(self, *_: object) -> None:
        for change, names in self._changed.items():
            if names:
                warn(f"{_CHANGES[change]}: {format_list(names, 50)}.")

    def axis(self, adata: ad.AnnData, table: Any, where: str) -> pd.DataFrame:
        """`obs` or `var`, with repeated text as categories, as anndata writes them."""
        converted = self._table(table, where)
        adata.strings_to_categoricals(converted)
        return converted

    def mapping(self, entries: Mapping[Any, Any], where: str) -> dict[str, Any]:
        converted = {}
        for name, (key, value) in zip(self.names(entries, where), entries.items(), strict=True):
            label = f"{where}[{key!r}]"
            if is_record(value):
                converted[name] = value
            elif isinstance(value, Mapping):
                converted[name] = self.mapping(value, label)
            elif isinstance(value, pd.DataFrame | Dataset2D):
                converted[name] = self._table(value, label)
            elif self._can_hold(plain := list(value) if isinstance(value, tuple) else value):
                converted[name] = plain
            elif (text := _as_text(value)) is not None:
                converted[name] = text
                self._changed["text"].append(label)
            else:
                self._changed["left out"].append(label)
        return converted

    def names(self, keys: Collection[Any], where: str) -> list[str]:
        """Distinct names that are allowed. Those that are fine as they stand take precedence."""
        names: dict[str, None] = {}
        fine = {key for key in keys if isinstance(key, str) and key == self._allowed(key)}
        for key in keys:
            name = self._allowed(str(key))
            while name in names or (name in fine and name != key):
                name += "_"
            names[name] = None
            if name != str(key):
                self._changed["renamed"].append(f"{where}[{key!r}] to {name!r}")
        return list(names)

    def _allowed(self, name: str) -> str:
        name = _UNSTORABLE_CHARACTER.sub("_", name).replace("/", "_")
        if self._zarr:
            name = name.replace("\\", "_").encode()[:_LONGEST_FILE_NAME].decode(errors="ignore")
        is_reserved = name in _RESERVED or (self._zarr and name in _RESERVED_IN_ZARR)
        return f"{name}_" if is_reserved else name

    def _table(self, table: Any, where: str) -> pd.DataFrame:
        table = table.to_memory() if isinstance(table, Dataset2D) else table
        keys, label = list(table.columns), table.index.name
        rows = self._column(table.index.to_flat_index().to_series(), f"the index of {where}")
        columns = [self._column(values, f"{where}[{key!r}]") for key, values in table.items()]
        # A named index is stored as one more column, unless it repeats the column of that name.
        if keys.count(label) == 1 and rows.is_unique and rows.equals(columns[keys.index(label)]):
            names = self.names(keys, where)
            label = names[keys.index(label)]
        elif label not in (None, "_index"):
            *names, label = self.names([*keys, label], where)
        else:
            names = self.names(keys, where)
        columns = [column.reset_index(drop=True) for column in columns]
        converted = pd.DataFrame(dict(zip(names, columns, strict=True)), range(len(table)))
        return converted.set_axis(pd.Index(rows, dtype=rows.dtype).rename(label))

    def _column(self, values: pd.Series, label: str) -> pd.Series:
        converted, is_text_now = _storable_column(values)
        if is_text_now:
            self._changed["text"].append(label)
        return converted

    def _can_hold(self, value: Any) -> bool:
        """anndata decides, by writing the value to memory, unless it is plainly numbers."""
        is_array = isinstance(value, np.ndarray | np.generic) or sparse.issparse(value)
        if is_lazy(value) or isinstance(value, float) or (is_array and value.dtype.kind in "biufc"):
            return True
        import h5py
        import zarr

        with anndata_writing(), warnings.catch_warnings(), h5py.File(io.BytesIO(), "w") as file:
            warnings.simplefilter("ignore")
            try:
                ad.io.write_elem(file, "trial", value)  # Zarr would take some that it cannot read.
                if self._zarr:
                    ad.io.write_elem(zarr.open_group(mode="w"), "trial", value)
            except Exception:  # anndata, h5py, zarr and NumPy each have their own types.
                return False
        return True


def _storable_column(values: pd.Series) -> tuple[pd.Series, bool]:
    """The column in a type that can be stored, and whether it had to become text."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        levels, is_text_now = _storable_column(values.cat.categories.to_flat_index().to_series())
        if levels.is_unique:
            renamed = pd.Index(levels, dtype=levels.dtype).rename(None)
            return values.cat.rename_categories(renamed), is_text_now
        return _text(values.astype(object)), True
    is_masked = isinstance(values.array, pd.arrays.IntegerArray | pd.arrays.BooleanArray)
    if is_masked or (isinstance(values.dtype, np.dtype) and values.dtype.kind in "biufc"):
        return values, False
    values = values if isinstance(values.dtype, pd.StringDtype) else values.astype(object)
    kind = types.infer_dtype(values, skipna=True)
    if kind in {"string", "empty"}:
        if _has_unstorable_text(values.dropna()):
            return _text(values), True
        # pandas' own strings would get an encoding that anndata 0.10 lacks.
        plain = values.astype(object)
        return (_categorical(plain) if plain.hasnans else plain), False
    if kind in {"floating", "mixed-integer-float", "integer-na", "decimal"}:
        return values.mask(values.isna(), np.nan).astype(float), False
    if kind in {"integer", "boolean"}:
        with suppress(OverflowError, TypeError):  # Beyond 64 bits.
            return values.astype("Int64" if kind == "integer" else "boolean"), False
    return _text(values), True


def _has_unstorable_text(values: pd.Series) -> bool:
    parts = (values.iloc[start : start + 2**16] for start in range(0, len(values), 2**16))
    return any(_UNSTORABLE_CHARACTER.search("".join(part.tolist())) for part in parts)


def _text(values: pd.Series) -> pd.Series:
    """Missing values stay missing."""
    text = values.astype(object).map(_string, na_action="ignore").astype(object)
    return _categorical(text) if text.hasnans else text


def _categorical(text: pd.Series) -> pd.Series:
    levels = pd.Index(sorted(set(text.dropna())), dtype=object)
    return text.astype(pd.CategoricalDtype(levels))


def _string(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    elif isinstance(value, datetime.date | datetime.time):
        value = value.isoformat()
    return _UNSTORABLE_CHARACTER.sub("\ufffd", str(value))


def _as_text(value: Any) -> Any:
    """A date, a path or a collection as text. None for an object whose text would say nothing."""
    if isinstance(value, np.ndarray | pd.Series | pd.Index | pd.Categorical | list | tuple | set):
        items = np.asarray(value) if hasattr(value, "shape") else np.fromiter(value, object)
        return np.array([_string(item) for item in items.flat], object).reshape(items.shape)
    times = datetime.date | datetime.time | datetime.timedelta | np.datetime64
    is_plain = isinstance(value, times | os.PathLike | str | bytes | numbers.Number)
    return _string(value) if is_plain else None
