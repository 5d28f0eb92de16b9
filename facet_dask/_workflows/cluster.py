"""Starting or joining a Dask cluster for one command."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import dask

from facet_dask._engine.clients import DEFAULT_WAIT, wait_for_workers
from facet_dask._engine.plan import local_threads, memory_limit
from facet_dask._process.progress import track
from facet_dask._process.signals import keeping_handlers, on_stop, with_sheltered_children
from facet_dask._workflows.cluster_file import QUEUES, read_cluster_file
from facet_dask.errors import FacetError, logger

if TYPE_CHECKING:
    from distributed import Client

_LOOPBACK = "127.0.0.1"
# Once the first worker is there, the others get this long to join the first pass.
_STRAGGLER_SECONDS = 10


@contextmanager
def connect(
    *,
    scheduler: str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    wait: float = DEFAULT_WAIT,
    limit: str | None = None,
) -> Iterator[Client | None]:
    """A client for one of: a scheduler's address or file, local processes, or a job queue."""
    if sum(choice is not None for choice in (scheduler, workers, cluster)) > 1:
        raise FacetError("Give only one of --scheduler, --workers and --cluster.")
    if scheduler is None and workers is None and cluster is None:
        yield None
        return
    from distributed import Client

    wait = max(wait, 1)  # Dask takes 0 for no limit.
    # The second setting keeps our own cluster from giving up a worker that is slow to restart.
    waits = "facet-dask.worker-wait", "distributed.deploy.lost-worker-timeout"
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(dict.fromkeys(waits, wait)))
        if scheduler is not None:
            client = stack.enter_context(_join(scheduler, wait))
        elif workers is not None:
            with track("starting workers"):
                processes = with_sheltered_children(lambda: _processes(workers, limit))
            client = stack.enter_context(Client(stack.enter_context(processes)))
        else:
            assert cluster is not None
            queue, n_workers = stack.enter_context(_job_queue(cluster))
            client = stack.enter_context(Client(queue))
            wait_for_workers(client)
            try:
                client.wait_for_workers(n_workers, timeout=min(wait, _STRAGGLER_SECONDS))
            except TimeoutError:
                logger.warning("Starting with %d of %d workers.", len(client.nthreads()), n_workers)
        yield client


def _join(scheduler: str, wait: float) -> Client:
    from distributed import Client

    is_file = scheduler.endswith(".json") or os.path.isfile(scheduler)
    if is_file and not os.path.isfile(scheduler):  # Dask would wait for it without end.
        raise FacetError(f"Cannot find the scheduler file {scheduler}. Start the scheduler first.")
    try:
        where = {"scheduler_file" if is_file else "address": scheduler}
        return Client(**where, timeout=min(wait, 30))
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise FacetError(
            f"Cannot reach the scheduler at {scheduler}: {error}. Check its address, its network "
            "interface and Dask's TLS settings."
        ) from None


def _processes(count: int, limit: str | None) -> Any:
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=count,
        threads_per_worker=max(local_threads() // count, 1),
        memory_limit=memory_limit(limit) // (1 if limit else count),
        host=_LOOPBACK,
        dashboard_address=f"{_LOOPBACK}:0",
        silence_logs=logging.ERROR,
        **_encryption(),
    )


def _encryption() -> dict[str, Any]:
    from distributed import Security

    security = Security()
    return {"security": security, "protocol": "tls://"} if security.require_encryption else {}


@contextmanager
def _job_queue(path: str) -> Iterator[tuple[Any, int]]:
    """A dask-jobqueue cluster whose jobs are submitted, and the number of workers they bring."""
    kind, n_jobs, options = read_cluster_file(path)
    from distributed import Status

    try:
        with keeping_handlers():
            import dask_jobqueue
    except ImportError:
        raise FacetError("--cluster needs dask-jobqueue. Install the `cluster` extra.") from None

    def setting(keyword: str) -> Any:
        """A keyword hides Dask's setting from dask-jobqueue, so ours must extend that setting."""
        section = options.get("config_name", kind)
        return options.get(keyword, dask.config.get(f"jobqueue.{section}.{keyword}", None))

    scheduler = {"dashboard_address": f"{_LOOPBACK}:0", **(setting("scheduler_options") or {})}
    worker = ["--dashboard-address", f"{_LOOPBACK}:0"]
    if not setting("interface") and not scheduler.keys() & {"host", "interface"}:
        scheduler["host"] = _LOOPBACK
        worker += ["--host", _LOOPBACK]
    options["scheduler_options"] = scheduler
    options["worker_extra_args"] = [*worker, *(setting("worker_extra_args") or ())]
    try:
        queue = getattr(dask_jobqueue, QUEUES[kind])(**(_encryption() | options))
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        raise FacetError(f"{path} is not a usable cluster configuration: {error}") from None

    async def submit() -> None:
        # `scale` would only log a refusal. Awaiting the cluster raises it.
        for _ in range(n_jobs):
            queue.worker_spec.update(queue.new_worker_spec())
        await queue

    with queue, on_stop(queue.close):  # Closing it cancels its jobs.
        try:
            queue.sync(submit)
        except (RuntimeError, OSError) as error:
            for job in queue.workers.values():  # Else closing the cluster trips over them.
                job.status = Status.failed if job.job_id is None else job.status
            said = str(error).rpartition("stderr:")[2].strip()
            raise FacetError(f"The {kind} queue refused the job: {said}. Correct {path}.") from None
        # `plan` counts a job once if `processes` is left to follow from `cores`.
        yield queue, sum(job.worker_processes for job in queue.workers.values())
