"""Where a graph runs: on this process's threads, or on a `distributed` client's workers."""

from __future__ import annotations

import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import reduce
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import dask
import dask.threaded
import numpy as np

from facet_dask._engine.cache import BlockCache, CacheBudget, CountsCache
from facet_dask._engine.graph import Tree, share
from facet_dask._engine.job import Job
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._process.progress import Advance, track
from facet_dask._storage.failures import MissingInputError
from facet_dask._version import __version__
from facet_dask.errors import FacetError, format_list, logger

if TYPE_CHECKING:
    from distributed import Client, Future

DEFAULT_WAIT = 600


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

    def compute(self, tree: Tree, sweep: Sweep, advance: Advance) -> Partial:
        from distributed import KilledWorker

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
        pending = dict(zip(futures, [len(blocks) for blocks, _ in leaves] + [0], strict=False))
        futures = futures if sweep.per_cell else futures[-1:]  # Lets the workers free the others.
        try:
            self._follow(pending, advance)
            result: Partial = reduce(sweep.merge, self._client.gather(futures))
        except MissingInputError as error:
            raise FacetError(
                f"The workers cannot see the input. {error} It must be on a file system that "
                "they share, or at a URL."
            ) from None
        except KilledWorker as error:
            raise FacetError(
                f"Workers died repeatedly on the task {error.task}, most often for lack of "
                "memory. See their logs, and give them more memory or fewer threads."
            ) from None
        except CancelledError:
            raise FacetError(
                "The work was cancelled, most often because the scheduler stopped, restarted or "
                "could not be reached. See its log, and run again."
            ) from None
        return result

    def _follow(self, pending: dict[Future, int], advance: Advance) -> None:
        """Report progress, stop at the first error, and give up if no worker is left for long."""
        from distributed import TimeoutError as WaitTimeout
        from distributed import wait

        while pending:
            try:
                with self._client.as_current():
                    wait(list(pending), timeout=2, return_when="FIRST_COMPLETED")
            except WaitTimeout:
                wait_for_workers(self._client)
            for future in [future for future in pending if future.done()]:
                if future.status == "error":
                    future.result()
                advance(pending.pop(future))

    def close(self) -> None:
        self._caches.clear()
        del self._job


Scheduler = Threads | Workers


def active_client() -> Client | None:
    """The default client, without importing `distributed` if nobody has."""
    if "distributed" not in sys.modules:
        return None
    from distributed import default_client

    try:
        return default_client()
    except ValueError:
        return None


def wait_for_workers(client: Client) -> dict[str, dict[str, Any]]:
    """The workers that are present, after a bounded wait for the first."""
    if not client.nthreads():
        seconds = dask.config.get("facet-dask.worker-wait", DEFAULT_WAIT)
        logger.warning("Waiting up to %g s for a worker.", seconds)
        try:
            with track("waiting for a worker"):
                client.wait_for_workers(1, timeout=seconds)
        except TimeoutError:
            raise FacetError(
                f"No worker arrived within {seconds:g} s. Look in the workers' logs "
                "(`log_directory`), check that they can reach the scheduler's network interface "
                "(`interface`), or allow longer (`--wait`)."
            ) from None
    workers: dict[str, dict[str, Any]] = client.scheduler_info(n_workers=-1)["workers"]
    return workers or wait_for_workers(client)


def check_workers(client: Client) -> None:
    """Refuse a cluster that lacks this version of the package."""

    def installed_version() -> str:  # Nested, so that it is sent whole and needs no import.
        try:
            return str(__import__("facet_dask").__version__)
        except ImportError:
            return "none"

    found = client.run(installed_version, on_error="ignore")
    found["the scheduler"] = client.run_on_scheduler(installed_version)  # It unpacks the graph.
    if others := [f"{address} has {v}" for address, v in found.items() if v != __version__]:
        raise FacetError(
            f"Workers need facet-dask {__version__}, but {format_list(others)}. Install it in "
            "their environment, and restart them."
        )
