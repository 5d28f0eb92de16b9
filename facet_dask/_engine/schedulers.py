"""Where a graph runs: on this process's threads, or on a `distributed` client's workers."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import reduce
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import dask.threaded
import numpy as np

from facet_dask._engine.cache import BlockCache, CacheBudget, CountsCache
from facet_dask._engine.clients import explaining_failures, gather, wait_for_workers
from facet_dask._engine.graph import Tree, share
from facet_dask._engine.job import Job
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._process.progress import Advance

if TYPE_CHECKING:
    from distributed import Client, Future


class Threads:
    """Local threads. Kernels and codecs release the GIL."""

    def __init__(
        self, job: Job, budget: CacheBudget, threads: int, counts: CountsCache | None = None
    ) -> None:
        self._job, self._threads = share(job, f"job-{job.token}"), threads
        self._cache = BlockCache.open(job.token, budget, counts)
        self._pool, self._closed = ThreadPoolExecutor(threads), threading.Event()

    def compute(self, tree: Tree, sweep: Sweep, advance: Advance) -> Partial:
        def advance_or_stop(n_blocks: int) -> None:
            if self._closed.is_set():  # Another task has failed, or the user has pressed Ctrl-C.
                raise CancelledError
            advance(n_blocks)

        root, _ = tree.build(
            self._job,
            sweep,
            threads=self._threads,
            place=lambda _: {},
            advance=advance_or_stop,
            in_place=True,
        )
        # Given by name, the scheduler would make Dask import `distributed`, which is slow.
        threads = dask.threaded.get
        return root.compute(scheduler=threads, pool=self._pool, optimize_graph=False)

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(cancel_futures=True)
        self._cache.close()


class Workers:
    """A client's workers. Each is preferred for the same blocks in every pass, as it has them."""

    def __init__(self, job: Job, budget: CacheBudget, client: Client) -> None:
        self._client, self._budget, self._token = client, budget, job.token
        # Persisted, not scattered: if its workers die, the scheduler can make it again.
        self._job = client.persist(share(job, f"job-{job.token}"))
        self._caches: dict[str, Future] = {}

    @explaining_failures()
    def compute(self, tree: Tree, sweep: Sweep, advance: Advance) -> Partial:
        workers = wait_for_workers(self._client)
        for address in workers.keys() - self._caches.keys():
            self._caches[address] = self._client.submit(
                BlockCache.open,
                self._token,
                self._budget,
                key=f"block-cache-{self._token}-{len(self._caches)}",
                workers=[address],
                allow_other_workers=True,
                priority=1,
            )
        addresses = sorted(workers)
        ends = list(accumulate(workers[address]["nthreads"] for address in addresses))

        def place(blocks: range) -> dict[str, Any]:
            middle = (blocks.start + blocks.stop) / 2 / tree.size * ends[-1]
            return {
                "workers": [addresses[np.searchsorted(ends, middle)]],
                "allow_other_workers": True,
            }

        root, leaves = tree.build(self._job, sweep, threads=ends[-1], place=place, in_place=False)
        # Scores would pile up on the worker at the root, so they go straight to the driver.
        tasks = [task for _, task in leaves] + ([] if sweep.per_cell else [root])
        futures = self._client.compute(tasks, optimize_graph=False)
        pending = dict(zip(futures, [len(blocks) for blocks, _ in leaves], strict=False))
        futures = futures if sweep.per_cell else futures[-1:]  # Lets the workers free the others.

        def report_progress() -> None:
            for future in [future for future in pending if future.status == "finished"]:
                advance(pending.pop(future))

        result: Partial = reduce(sweep.merge, gather(self._client, futures, report_progress))
        return result

    def close(self) -> None:
        self._caches.clear()
        del self._job


Scheduler = Threads | Workers
