"""Telling the scores of one model from those of another, once `ad.concat` has joined them.

Concatenation keeps one `uns` and all rows of `obsm`. So each row of the activity carries a mark of
its model in the two lowest bits of its values, which changes them by less than one part in a
million. Rows that a user has changed carry no mark, and are left alone.
"""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.types import Floats

_MARK, _MOST_COLUMNS = np.uint32(0b11), 16
_CELLS_CHECKED, _FEWEST_CELLS = 2**12, 8


def mark(activity: NDArray[np.float32], loadings: Floats) -> None:
    bits = activity.view(np.uint32)[:, :_MOST_COLUMNS]
    np.copyto(bits, bits & ~_MARK | _mark_of(loadings), where=bits != 0)  # Zeros stay zeros.


def has_foreign_rows(activity: NDArray[Any], loadings: Floats) -> bool:
    """Whether more rows than chance allows share the mark of another model."""
    rows = activity[:: -(-len(activity) // _CELLS_CHECKED) or 1, :_MOST_COLUMNS]
    marks = np.unique(rows.astype(np.float32).view(np.uint32), axis=0) & _MARK
    # Zeros and rounded numbers end in zeros, which no mark does.
    marks = marks[((marks != _mark_of(loadings)) & (marks != 0)).any(axis=1)]
    by_chance = 2 * len(marks) / 4 ** marks.shape[1]
    return bool(
        np.unique(marks, axis=0, return_counts=True)[1].max(initial=0) > by_chance + _FEWEST_CELLS
    )


def _mark_of(loadings: Floats) -> NDArray[np.uint32]:
    digest = hashlib.sha256(np.ascontiguousarray(loadings, np.float64).data).digest()
    return (np.frombuffer(digest, np.uint8) % 3 + 1).astype(np.uint32)[
        : min(loadings.shape[1], _MOST_COLUMNS)
    ]
