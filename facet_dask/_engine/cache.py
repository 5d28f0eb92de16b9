"""Blocks kept between passes. A miss only costs time, never the result."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from facet_dask._kernels.block import Block
from facet_dask._kernels.packing import Packed, pack, unpack
from facet_dask._storage.scratch import Scratch, SpillRef, scratch_room

_ALIGNMENT = 64
# Tasks find their job's cache here. It lives as long as the job holds it: locally through the
# engine, and on a worker through a future, which Dask drops if the driver dies.
_CACHES: WeakValueDictionary[str, BlockCache] = WeakValueDictionary()


@dataclass(frozen=True)
class CacheBudget:
    """Bytes that one process may keep."""

    counts: int = 0
    prepared: int = 0
    scratch: int = 0


class CountsCache:
    """Blocks as they were read, packed. They go to memory, and then to scratch space."""

    def __init__(self, budget: CacheBudget) -> None:
        self._lock = threading.Lock()
        # One large allocation gets huge pages, which cost half as much to touch as small ones.
        self._free = np.empty(budget.counts, np.uint8)
        self._scratch_left = budget.scratch and min(budget.scratch, scratch_room())
        self._has_room = bool(budget.counts or self._scratch_left)
        self._scratch = Scratch()
        self._blocks: dict[int, Packed | SpillRef] = {}

    def __len__(self) -> int:
        return len(self._blocks)

    def get(self, number: int) -> Block | None:
        if (kept := self._blocks.get(number)) is None:
            return None
        return unpack(self._scratch.get(kept) if isinstance(kept, SpillRef) else kept)

    def keep(self, number: int, block: Block) -> None:
        if not self._has_room:
            return
        packed = pack(block)
        if (kept := self._in_memory(packed) or self._in_scratch(packed)) is None:
            self._has_room = False  # Blocks are alike in size, so packing more would be wasted.
        else:
            self._blocks[number] = kept

    def spill(self) -> None:
        """Give up all memory. Blocks for which scratch space has no room will be read again."""
        self._free = np.empty(0, np.uint8)
        moved = (
            (number, kept if isinstance(kept, SpillRef) else self._in_scratch(kept))
            for number, kept in self._blocks.items()
        )
        self._blocks = {number: kept for number, kept in moved if kept}

    def close(self) -> None:
        self._free, self._scratch_left = np.empty(0, np.uint8), 0
        self._blocks.clear()
        self._scratch.close()

    def _in_memory(self, packed: Packed) -> Packed | None:
        ends = np.cumsum([-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in packed])
        with self._lock:
            if len(self._free) < ends[-1]:
                return None
            *places, self._free = np.split(self._free, ends)
        return list(map(_copied_into, places, packed))

    def _in_scratch(self, packed: Packed) -> SpillRef | None:
        size = sum(array.nbytes for array in packed)
        with self._lock:
            if self._scratch_left < size:
                return None
            self._scratch_left -= size
        try:
            return self._scratch.put(packed)
        except OSError:  # The disk has filled up, so the rest will be read again.
            return None


class BlockCache:
    """What one process keeps for a job: its counts and, in memory alone, prepared blocks."""

    def __init__(self, budget: CacheBudget, counts: CountsCache | None = None) -> None:
        self._lock = threading.Lock()
        self._prepared_left = budget.prepared
        self._prepared: dict[str, dict[int, Block]] = {}
        self.counts = CountsCache(budget) if counts is None else counts

    @classmethod
    def open(cls, job: str, budget: CacheBudget, counts: CountsCache | None = None) -> BlockCache:
        return _CACHES.get(job) or _CACHES.setdefault(job, cls(budget, counts))

    @classmethod
    def find(cls, job: str) -> BlockCache:
        return _CACHES.get(job) or cls(CacheBudget())

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is short of memory spills its data. This cache then simply empties."""
        return BlockCache, (CacheBudget(),)

    def prepared(self, columns: str, number: int) -> Block | None:
        return self._prepared.get(columns, {}).get(number)

    def keep_prepared(self, columns: str, number: int, block: Block) -> None:
        """Keep blocks of the first set of columns, which is the widest, and of the latest."""
        with self._lock:
            if columns not in self._prepared and len(self._prepared) > 1:
                _, outdated = self._prepared.popitem()
                self._prepared_left += sum(old.nbytes for old in outdated.values())
            kept = self._prepared.setdefault(columns, {})
            if block.nbytes > self._prepared_left:
                return
            self._prepared_left -= block.nbytes
        kept[number] = _owned(block)

    def close(self) -> None:
        """Let go of everything. The counts last as long as anybody else holds them."""
        self.counts, self._prepared_left = CountsCache(CacheBudget()), 0
        self._prepared.clear()


def _copied_into(memory: NDArray[np.uint8], array: NDArray[Any]) -> NDArray[Any]:
    copy = memory[: array.nbytes].view(array.dtype)
    copy[:] = array
    return copy


def _owned(block: Block) -> Block:
    """Copy views that would keep a much larger buffer alive."""
    return Block(
        *(a.copy() if getattr(a.base, "nbytes", 0) > 1.05 * a.nbytes else a for a in block)
    )
