"""Counts at about two bytes each, for the cache.

Fresh memory and scratch space cost more per byte than packing does. One 16-bit word holds an
index's low 12 bits and a count below 16. The index's high bits change only a few times along a
row, and larger counts are rare, so both are listed apart.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numba import uint64

from facet_dask._blocks.block import Block
from facet_dask._blocks.compile import kernel

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import NDArray

    from facet_dask._core.types import Mask

Packed: TypeAlias = "Sequence[NDArray[Any]]"

_LOW_BITS = 12
_LOW_MASK = 2**_LOW_BITS - 1
_LARGEST_COUNT = 2 ** (16 - _LOW_BITS) - 1


def pack(block: Block) -> Packed:
    """The packed arrays, or the block itself if its values are not counts."""
    size = len(block.values)
    if block.values.dtype.kind == "f" or size == 0:
        return block
    words, (starts_run, is_large) = (
        np.empty(size, np.uint16),
        np.zeros((2, -(-size // 8) * 8), bool),
    )
    _pack(block.indices, block.values, words, starts_run, is_large)
    if 3 * (np.count_nonzero(starts_run) + np.count_nonzero(is_large)) < size:
        runs = _positions(starts_run)
        small: list[NDArray[Any]] = [words, runs, block.indices[runs]]
    else:  # Read counts, or unsorted indices: counts take 16 bits, and indices stay as they are.
        small = [block.values.astype(np.uint16, copy=False), block.indices]
        np.greater(block.values, np.iinfo(np.uint16).max, out=is_large[:size])
    large = _positions(is_large)
    return block.offsets, large, block.values[large], *small


def unpack(packed: Packed) -> Block:
    if len(packed) == len(Block._fields):
        return Block(*packed)
    offsets, large, large_counts, words, *rest = packed
    if len(rest) == 1:
        block = Block(offsets, rest[0], words.astype(large_counts.dtype))
    else:
        runs, first_indices = rest
        indices, counts = (
            np.empty(len(words), like.dtype) for like in (first_indices, large_counts)
        )
        _unpack(words, runs, first_indices, indices, counts)
        block = Block(offsets, indices, counts)
    block.values[large] = large_counts
    return block


@kernel
def _pack(
    indices: NDArray[Any],
    counts: NDArray[Any],
    words: NDArray[np.uint16],
    starts_run: Mask,
    is_large: Mask,
) -> None:
    for k in range(len(words)):
        words[k] = (indices[k] & _LOW_MASK) | (counts[k] << _LOW_BITS)
        is_large[k] = counts[k] > _LARGEST_COUNT
    starts_run[0] = True
    for k in range(len(words) - 1):
        starts_run[uint64(k + 1)] = (indices[uint64(k)] ^ indices[uint64(k + 1)]) > _LOW_MASK


@kernel
def _positions(flags: Mask) -> NDArray[np.uint32]:
    """`np.flatnonzero` for rare flags, which it looks for eight at a time and without a branch."""
    octets = flags.view(np.uint64)
    hits, n_hits = np.empty(len(octets) + 1, np.uint32), uint64(0)
    for k in range(len(octets)):
        hits[n_hits] = k
        n_hits += uint64(octets[k] != 0)
    found, n_found = np.empty(8 * int(n_hits), np.uint32), uint64(0)
    for hit in hits[:n_hits]:
        for k in range(uint64(8) * hit, uint64(8) * hit + uint64(8)):
            found[n_found] = k
            n_found += uint64(flags[k])
    return found[:n_found].copy()


@kernel
def _unpack(
    words: NDArray[np.uint16],
    runs: NDArray[np.uint32],
    first_indices: NDArray[Any],
    indices: NDArray[Any],
    counts: NDArray[Any],
) -> None:
    for k in range(len(words)):
        counts[k] = words[k] >> _LOW_BITS
    for run in range(len(runs)):
        high = first_indices[run] & ~_LOW_MASK
        stop = uint64(runs[run + 1]) if run + 1 < len(runs) else uint64(len(words))
        for k in range(uint64(runs[run]), stop):
            indices[k] = high | (words[k] & _LOW_MASK)
