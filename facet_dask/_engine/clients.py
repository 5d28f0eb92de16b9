"""Waiting on a `distributed` cluster, whose workers can come and go, but never without end."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import dask

from facet_dask._process.progress import track
from facet_dask._storage.failures import MissingInputError
from facet_dask._version import __version__
from facet_dask.errors import FacetError, format_list, logger

if TYPE_CHECKING:
    from distributed import Client, Future, Scheduler

DEFAULT_WAIT = 600
SECONDS_BETWEEN_CHECKS = 2
_SECONDS_BETWEEN_REPORTS = 0.1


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


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Turn what goes wrong on a cluster into errors that name a remedy."""
    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    try:
        yield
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
    except (futures.CancelledError, CommClosedError):
        raise FacetError(
            "The work was cancelled, most often because the scheduler stopped, restarted or "
            "could not be reached. See its log, and run again."
        ) from None


def gather(client: Client, tasks: list[Future], report: Callable[[], None]) -> list[Any]:
    """The results of the tasks. A worker can be lost until the last one has been fetched."""

    async def fetch() -> list[Any]:
        # Told to raise errors, Dask would leave tasks behind whose tracebacks are logged later.
        return list(await client.gather(tasks, errors="skip", asynchronous=True))

    def report_or_raise() -> None:
        report()
        for task in tasks:
            if task.status in {"error", "cancelled"}:
                task.result()

    fetching = asyncio.run_coroutine_threadsafe(fetch(), client.loop.asyncio_loop)
    try:
        checked = time.monotonic()
        while futures.wait([fetching], _SECONDS_BETWEEN_REPORTS).not_done:
            report_or_raise()
            if time.monotonic() - checked > SECONDS_BETWEEN_CHECKS:
                keep_tasks_running(client)
                checked = time.monotonic()
        report_or_raise()
        return fetching.result()
    finally:
        fetching.cancel()


def keep_tasks_running(client: Client) -> None:
    """Whatever waits for tasks that prefer a worker must call this now and then.

    While no worker is running, Dask sets tasks aside. It takes them up again only for a worker
    that they name, even if they allow others, so those of a replaced worker would never run.
    """
    wait_for_workers(client)
    client.run_on_scheduler(_offer_to_other_workers)


def _offer_to_other_workers(dask_scheduler: Scheduler) -> None:
    set_aside = [task.key for task in dask_scheduler.unrunnable if task.loose_restrictions]
    dask_scheduler.transitions(dict.fromkeys(set_aside, "processing"), "facet-dask-offer")
