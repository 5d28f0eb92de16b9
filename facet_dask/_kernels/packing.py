"""Counts at about a byte and a half each, for the cache.

Fresh memory and scratch space cost more per byte than packing does. A byte holds the gap to the
index before, and half a byte a count. An entry that does not fit is rare, and listed apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from facet_dask._kernels import simd
from facet_dask._kernels.block import Block
from facet_dask._kernels.compile import kernel

Packed: TypeAlias = "Sequence[NDArray[Any]]"

_LONGEST_GAP, _LARGEST_COUNT = 2**8 - 1, 2**4 - 1
_LANES = simd.lanes(32)


def pack(block: Block) -> Packed:
    """The packed arrays, or the block itself if its values are not counts."""
    offsets, indices, counts = block
    size = len(counts)
    if counts.dtype.kind == "f" or size == 0:
        return block
    gaps, pairs = np.empty(size, np.uint8), np.empty(-(-size // 2), np.uint8)
    is_apart = np.empty(-(-size // 8) * 8, bool)
    if 4 * _pack(indices, counts, gaps, pairs, is_apart) < size:
        apart = _positions(is_apart)
        long_gaps = indices[apart] - indices[apart - 1] * (apart > 0)  # A decrease wraps round.
        return offsets, apart.astype(np.uint32), counts[apart], long_gaps, gaps, pairs
    # Read counts, or unsorted indices: counts take 16 bits, and indices stay as they are.
    apart = np.flatnonzero(counts > np.iinfo(np.uint16).max).astype(np.uint32)
    return offsets, apart, counts[apart], indices, counts.astype(np.uint16, copy=False)


def unpack(packed: Packed) -> Block:
    if len(packed) == len(Block._fields):
        return Block(*packed)
    offsets, apart, large_counts, *rest = packed
    if len(rest) == 2:
        indices, counts = rest[0], rest[1].astype(large_counts.dtype)
    else:
        long_gaps, gaps, pairs = rest
        indices, counts = gaps.astype(long_gaps.dtype), np.empty(len(gaps), large_counts.dtype)
        indices[apart] = long_gaps
        _add_up(indices)
        _split(pairs, counts)
    counts[apart] = large_counts
    return Block(offsets, indices, counts)


@kernel
def _pack(
    indices: NDArray[Any],
    counts: NDArray[Any],
    gaps: NDArray[np.uint8],
    pairs: NDArray[np.uint8],
    is_apart: NDArray[np.bool_],
) -> int:
    """Each byte pairs a count from the first half with one from the second, so loops vectorise.

    Returns the number of entries that do not fit.
    """
    gaps[0], is_apart[0], is_apart[len(gaps) :], n_apart = 0, True, False, np.int32(1)
    for k in range(uint64(1), uint64(len(indices))):
        gap = np.uint32(indices[k] - indices[k - uint64(1)])
        too_large = (gap > _LONGEST_GAP) | (counts[k] > _LARGEST_COUNT)
        gaps[k], is_apart[k], n_apart = gap, too_large, np.int32(n_apart + too_large)
    for k in range(len(pairs)):
        pairs[k] = counts[k] & _LARGEST_COUNT
    second = counts[len(pairs) :]
    for k in range(len(second)):
        pairs[k] |= second[k] << 4
    return int(n_apart)


@kernel
def _positions(flags: NDArray[np.bool_]) -> NDArray[np.intp]:
    """`np.flatnonzero` for rare flags, eight at a time and without a branch to mispredict."""
    words = flags.view(np.uint64)
    hits, n_hits = np.empty(len(words) + 1, np.uint32), uint64(0)
    for word in range(len(words)):
        hits[n_hits] = word
        n_hits += uint64(words[word] != 0)
    found, n_found = np.empty(8 * int(n_hits) + 1, np.intp), uint64(0)
    for word in hits[:n_hits]:
        for k in range(8):
            found[n_found] = 8 * word + k
            n_found += uint64(flags[uint64(8 * word + k)])
    return found[:n_found]


@kernel
def _add_up(gaps: NDArray[Any]) -> None:
    """Replace gaps with their running sums, which wrap round."""
    whole = len(gaps) - len(gaps) % len(_LANES)
    sums = simd.zeros(gaps, _LANES)
    for start in range(0, whole, len(_LANES)):
        sums = simd.running_sums(sums, simd.load(gaps, start, _LANES))
        simd.store(gaps, start, sums)
    for k in range(max(whole, 1), len(gaps)):
        gaps[k] += gaps[k - 1]


@kernel
def _split(pairs: NDArray[np.uint8], counts: NDArray[Any]) -> None:
    for k in range(len(pairs)):
        counts[k] = pairs[k] & _LARGEST_COUNT
    second = counts[len(pairs) :]
    for k in range(len(second)):
        second[k] = pairs[k] >> 4
