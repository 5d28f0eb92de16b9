"""Reading `obs` and `var`, whether they are DataFrames or anndata's lazy tables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, overload

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from facet_dask._core.types import Mask
from facet_dask.errors import FacetError, format_list


def column(table: Any, name: str, option: str) -> pd.Series:
    """One column, in memory. `option` is the keyword that asked for it."""
    if name not in table.columns:
        choices = format_list([repr(c) for c in table.columns], 20) or "none"
        raise FacetError(f"`{option}` names the column {name!r}, but the columns are: {choices}.")
    if isinstance(table, pd.DataFrame):
        return table[name]
    return table[[name]].to_memory()[name]


@overload
def mask(table: Any, choice: None, option: str) -> None: ...
@overload
def mask(table: Any, choice: str | ArrayLike, option: str) -> Mask: ...
def mask(table: Any, choice: str | ArrayLike | None, option: str) -> Mask | None:
    """A boolean mask, from an array or the name of a column."""
    if choice is None:
        return None
    values = column(table, choice, option) if isinstance(choice, str) else choice
    if isinstance(values, pd.Series) and _is_reordering(values.index, table.index):
        values = values.reindex(table.index)
    if isinstance(values, pd.Series) and values.dtype != bool:
        # Files from R hold 0 and 1, and a concatenation leaves gaps, which are not chosen.
        known = values.dropna().astype(object)
        if len(known) and known.isin([False, True]).all():
            values = values.astype(object).isin([True])
    found = np.asarray(values)
    if found.dtype != bool or found.shape != (len(table.index),):
        raise FacetError(
            f"`{option}` must hold {len(table.index):,} True or False values, but it has shape "
            f"{found.shape} and type {found.dtype}."
        )
    return found


def _is_reordering(labels: pd.Index, names: pd.Index) -> bool:
    same_length = len(labels) == len(names) and not labels.equals(names)
    return bool(same_length and labels.is_unique and labels.isin(names).all())


def text(values: Iterable[Any]) -> NDArray[np.object_]:
    """Strings, in the one array type that every anndata version stores."""
    listed = values.tolist() if isinstance(values, pd.Index | np.ndarray) else values  # Far faster.
    return np.array(list(map(str, listed)), dtype=object)


def is_numeric(values: pd.Series) -> bool:
    return bool(values.dtype.kind in "iuf")
