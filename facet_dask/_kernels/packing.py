"""Counts at about a byte and a half each, for the cache.

Fresh memory and scratch space cost more per byte than packing does. A byte holds the gap to the
index before, and half a byte a count. Longer gaps and larger counts are rare, and listed apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from facet_dask._core.types import Mask
from facet_dask._kernels.block import Block
from facet_dask._kernels.compile import kernel

Packed: TypeAlias = "Sequence[NDArray[Any]]"

_LONGEST_GAP, _LARGEST_COUNT = 2**8 - 1, 2**4 - 1


def pack(block: Block) -> Packed:
    """The packed arrays, or the block itself if its values are not counts."""
    size = len(block.values)
    if block.values.dtype.kind == "f" or size == 0:
        return block
    gaps, pairs = np.empty(size, np.uint8), np.empty(-(-size // 2), np.uint8)
    starts_run, is_large = np.empty((2, size), bool)
    _pack(block.indices, block.values, gaps, pairs, starts_run, is_large)
    if 3 * (np.count_nonzero(starts_run) + np.count_nonzero(is_large)) < size:
        runs = np.flatnonzero(starts_run).astype(np.uint32)
        small: list[NDArray[Any]] = [gaps, pairs, runs, block.indices[runs]]
    else:  # Read counts, or unsorted indices: counts take 16 bits, and indices stay as they are.
        small = [block.indices, block.values.astype(np.uint16, copy=False)]
        np.greater(block.values, np.iinfo(np.uint16).max, out=is_large)
    large = np.flatnonzero(is_large).astype(np.uint32)
    return block.offsets, large, block.values[large], *small


def unpack(packed: Packed) -> Block:
    if len(packed) == len(Block._fields):
        return Block(*packed)
    offsets, large, large_counts, *small = packed
    if len(small) == 2:
        indices, counts = small[0], small[1].astype(large_counts.dtype)
    else:
        gaps, pairs, runs, first_indices = small
        indices = np.empty(len(gaps), first_indices.dtype)
        counts = np.empty(len(gaps), large_counts.dtype)
        _unpack(gaps, pairs, runs, first_indices, indices, counts)
    counts[large] = large_counts
    return Block(offsets, indices, counts)


@kernel
def _pack(
    indices: NDArray[Any],
    counts: NDArray[Any],
    gaps: NDArray[np.uint8],
    pairs: NDArray[np.uint8],
    starts_run: Mask,
    is_large: Mask,
) -> None:
    """Each byte pairs a count from the first half with one from the second, so loops vectorise."""
    gaps[0], starts_run[0] = 0, True
    for k in range(len(indices) - 1):
        gap = np.uint32(indices[uint64(k + 1)] - indices[uint64(k)])  # A decrease wraps round.
        gaps[uint64(k + 1)], starts_run[uint64(k + 1)] = gap, gap > _LONGEST_GAP
    for k in range(len(counts)):
        is_large[k] = counts[k] > _LARGEST_COUNT
    for k in range(len(pairs)):
        pairs[k] = counts[k] & _LARGEST_COUNT
    second = counts[len(pairs) :]
    for k in range(len(second)):
        pairs[k] |= second[k] << 4


@kernel
def _unpack(
    gaps: NDArray[np.uint8],
    pairs: NDArray[np.uint8],
    runs: NDArray[np.uint32],
    first_indices: NDArray[Any],
    indices: NDArray[Any],
    counts: NDArray[Any],
) -> None:
    for k in range(len(pairs)):
        counts[k] = pairs[k] & _LARGEST_COUNT
    second = counts[len(pairs) :]
    for k in range(len(second)):
        second[k] = pairs[k] >> 4
    for run in range(len(runs)):
        start = uint64(runs[run])
        stop = uint64(runs[run + 1]) if run + 1 < len(runs) else uint64(len(gaps))
        indices[start] = index = uint64(first_indices[run])
        for k in range(start + uint64(1), stop):
            index += gaps[k]
            indices[k] = index
