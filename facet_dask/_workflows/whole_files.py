"""Small files, each fitted whole by a worker process.

Threads gain nothing on a small file, as most of its work holds the GIL. A worker only reads and
fits. The driver writes, so workers need not see the output, and a lost one leaves nothing behind.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing import get_context
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import anndata as ad
import dask

from facet_dask._annotated.storing import ALIGNED_SLOTS
from facet_dask._engine.clients import (
    SECONDS_BETWEEN_CHECKS,
    check_workers,
    explaining_failures,
    keep_tasks_running,
    wait_for_workers,
)
from facet_dask._engine.plan import Allowance, local_threads, on_own_threads, worker_limit
from facet_dask._process.signals import with_sheltered_children
from facet_dask._process.startup import start_child
from facet_dask._workflows.run import Run
from facet_dask.errors import unsaid_warnings

if TYPE_CHECKING:
    from distributed import Client

# Starting processes takes about as long as two of them save on this many files.
_FILES_WORTH_STARTING = 16
# The libraries, and the fit of a small file.
_PROCESS_BYTES = 10**9


class Fitted(NamedTuple):
    """The annotations and results of a file, without its matrices."""

    adata: ad.AnnData
    warnings: list[str]
    seconds: float


class _Worker(NamedTuple):
    executor: futures.Executor
    threads: int
    limit: int


#: Gives the workers that are there now, by name.
_Pool = Callable[[], Mapping[str, _Worker]]


def fit_on_workers(
    runs: Mapping[int, Run], client: Client | None, limit: str | None
) -> Iterator[tuple[int, Fitted]]:
    """The fits as they finish. One that fails, for whatever cause, is left out for the caller."""
    waiting = deque(runs)
    busy: dict[futures.Future[Fitted | None], tuple[str, int]] = {}
    settings = {**dask.config.get("facet-dask", {}), "progress": False}

    def hand_out(workers: Mapping[str, _Worker]) -> None:
        for name in workers.keys() - {name for name, _ in busy.values()}:
            executor, *resources = workers[name]
            with suppress(futures.BrokenExecutor):  # Its process has died.
                if waiting:
                    future = executor.submit(_fit, runs[waiting[0]], settings, *resources)
                    busy[future] = name, waiting.popleft()

    with _workers(len(runs), client, limit) as pool:
        hand_out(pool())
        while busy:
            done, _ = futures.wait(busy, SECONDS_BETWEEN_CHECKS, futures.FIRST_COMPLETED)
            numbers = {future: busy.pop(future)[1] for future in done}
            hand_out(pool())
            for future, number in numbers.items():
                is_lost = future.cancelled() or future.exception()
                if not is_lost and (fitted := future.result()):
                    yield number, fitted


def _fit(run: Run, settings: dict[str, Any], threads: int, limit: int) -> Fitted | None:
    started = perf_counter()
    with (
        suppress(Exception),  # Dask would log it. The driver tries again, and explains.
        dask.config.set({"facet-dask": settings}),
        on_own_threads(threads),
        unsaid_warnings() as warnings,
    ):
        # The driver has computed the second. They differ if another file is at that path here.
        if replace(run).signature == run.signature:
            run.fit(adata := run.read(), checkpoint=None, memory_limit=limit)
            slots = {slot: dict(getattr(adata, slot)) for slot in ALIGNED_SLOTS}
            annotations = ad.AnnData(obs=adata.obs, var=adata.var, uns=adata.uns, **slots)
            return Fitted(annotations, warnings, perf_counter() - started)
    return None


@contextmanager
def _workers(n_files: int, client: Client | None, limit: str | None) -> Iterator[_Pool]:
    if client is not None and n_files > 1:
        wait_for_workers(client)
        check_workers(client)
        yield lambda: _of_client(client, limit)
        return
    free = Allowance.here(limit).free
    count = min(local_threads(), n_files, free // _PROCESS_BYTES)
    workers: dict[str, _Worker] = {}
    with ExitStack() as stack:
        for number in range(count if count > 1 and n_files >= _FILES_WORTH_STARTING else 0):
            process = stack.enter_context(with_sheltered_children(_start_process))
            workers[str(number)] = _Worker(process, local_threads() // count, free // count)
        yield lambda: workers


@explaining_failures()
def _of_client(client: Client, limit: str | None) -> dict[str, _Worker]:
    keep_tasks_running(client)
    return {
        address: _Worker(
            client.get_executor(workers=[address], allow_other_workers=True, pure=False),
            worker["nthreads"],
            worker_limit(worker, limit),
        )
        for address, worker in wait_for_workers(client).items()
    }


def _start_process() -> futures.Executor:
    """A pool of one: a process that dies would take the others of its pool with it."""
    pool = futures.ProcessPoolExecutor(1, get_context("spawn"), initializer=start_child)
    pool.submit(int)  # It starts its process for the first task.
    return pool
