"""The decoded counts of the last job, kept a while for the next call on the same data.

There is at most one such cache. It goes with the data that it was read for, when other data are
worked on, or when nobody has asked for it in ten minutes. It moves to scratch space whenever
memory is limited.
"""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from facet_dask._engine.cache import CountsCache
from facet_dask._sources.source import Source

PATIENCE_SECONDS = 600


@dataclass
class _Waiting:
    counts: CountsCache
    signature: str
    timer: threading.Timer

    def __del__(self) -> None:
        self.timer.cancel()


_WAITING: WeakKeyDictionary[Source, _Waiting] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # A child would move its parent's place in the scratch files.
    os.register_at_fork(after_in_child=_WAITING.clear)


def set_aside(source: Source, signature: str, counts: CountsCache) -> None:
    """Keep a finished job's counts. The signature changes with the matrix and its blocks."""
    _WAITING.clear()
    timer = threading.Timer(PATIENCE_SECONDS, _WAITING.clear)
    timer.daemon = True
    _WAITING[_opened(source)] = _Waiting(counts, signature, timer)
    timer.start()


def claim(source: Source, signature: str) -> CountsCache | None:
    waiting = _WAITING.pop(_opened(source), None)
    return waiting.counts if waiting and waiting.signature == signature else None


def forget_all_but(source: Source) -> None:
    if _opened(source) not in _WAITING:
        _WAITING.clear()


def release_memory() -> None:
    """Move the counts to scratch space. Meanwhile no job can claim them."""
    for reference in _WAITING.keyrefs():
        if (source := reference()) and (waiting := _WAITING.pop(source, None)):
            waiting.counts.spill()
            set_aside(source, waiting.signature, waiting.counts)


def _opened(source: Source) -> Source:
    """The source that the user's data hold. Those that are made from it last for one job."""
    return _opened(source.inputs[0]) if source.inputs else source
