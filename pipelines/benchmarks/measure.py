"""Timing calls in a fresh process, without imports or compilation."""

import gc
import logging
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

_measured = []


@contextmanager
def timed():
    """Record the seconds and the peak resident size of a block, and whatever it adds."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    record, started = SimpleNamespace(), time.perf_counter()
    yield record
    record.seconds = time.perf_counter() - started
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    record.peak = int(status["VmHWM"].split()[0]) * 1024 / 1e9
    _measured.append(record)


def measure(*calls, warm_up=()):
    """Run the calls in one new process, after the warm-up calls. Returns what they timed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_run, warm_up, calls).result()


@contextmanager
def local_workers(count):
    """A client of single-threaded worker processes."""
    from distributed import Client, LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 40}
    with (
        LocalCluster(n_workers=count, threads_per_worker=1, **settings) as workers,
        Client(workers) as client,
    ):
        yield client


def fastest(records):
    return min(records, key=lambda record: record.seconds)


def seconds(record):
    return f"{record.seconds:.3g}"


def times(slow, fast):
    return f"{slow.seconds / fast.seconds:.1f}×"


def _run(warm_up, calls):
    warnings.simplefilter("ignore")
    logging.getLogger("facet_dask").addHandler(logging.NullHandler())
    for call in warm_up:
        call()
    _measured.clear()
    for call in calls:
        call()
    return _measured
