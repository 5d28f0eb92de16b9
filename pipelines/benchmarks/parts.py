"""Where the time of a fit goes."""

import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial as call
from unittest.mock import patch

import dask
import ours
from dask.system import CPU_COUNT
from inputs import simulated
from measure import fastest, measure, timed

import facet_dask as fd
from facet_dask._core import geometry, start, subsets
from facet_dask._engine import cache, schedulers
from facet_dask._kernels import expression, gram, products
from facet_dask._pipeline import sweeps
from facet_dask._sources import chunks, stored

# The CPU time of these is spread over the cores.
ON_ALL_CORES = {
    "Reading and decoding": [(chunks.ChunkReader, "read")],
    "Checking blocks": [(stored, "from_csr")],
    "Packing, writing and reading the cache": [
        (cache.CountsCache, "keep"),
        (cache.CountsCache, "get"),
    ],
    "Statistics kernel": [(sweeps, "add_moments")],
    "Preprocessing, for the Gram and scores passes": [
        (expression.Transform, "select"),
        (expression.Transform, "finish"),
    ],
    "Gram kernel": [(products, "add_gram")],
    "Scores kernel": [(products, "multiply")],
}
# Time in one of these that another has called counts for the inner one alone.
ON_THE_DRIVER = {
    "Reading `obs` and `var`": [(fd, "read")],
    "Start: Lanczos and varimax": [(start, "leading_eigenpairs"), (start, "varimax")],
    "Solver: matrix products": [
        (geometry.Vectors, "__matmul__"),
        (geometry.Vectors, "cross"),
        (gram._GramCovariance, "product"),
    ],
    "Solver: all else": [(subsets, "ascend")],
}
CASES = {
    "500,000 cells": ("500k", "zarr"),
    "The same, converted": ("500k", "converted"),
    "68,551 cells": ("68k", "zarr"),
    "150,000 cells with 50 programmes": ("fifty", "zarr"),
}


def profiled_fit(path):
    spans, inner = defaultdict(list), [0.0]

    def on_all_cores(part, function):
        def wrapper(*arguments, **keywords):
            started = time.thread_time()
            result = function(*arguments, **keywords)
            spans[part].append((time.thread_time() - started) / CPU_COUNT)
            return result

        return wrapper

    def on_the_driver(part, function):
        def wrapper(*arguments, **keywords):
            inner.append(0.0)
            started = time.perf_counter()
            result = function(*arguments, **keywords)
            elapsed = time.perf_counter() - started
            spans[part].append(elapsed - inner.pop())
            inner[-1] += elapsed
            return result

        return wrapper

    with ExitStack() as stack:
        for parts, timer in ((ON_ALL_CORES, on_all_cores), (ON_THE_DRIVER, on_the_driver)):
            for part, functions in parts.items():
                for owner, name in functions:
                    stack.enter_context(
                        patch.object(owner, name, timer(part, getattr(owner, name)))
                    )
        with timed() as record:
            fd.tl.facet(adata := fd.read(path))
    record.parts = {part: sum(spans[part]) for part in (*ON_ALL_CORES, *ON_THE_DRIVER)}
    record.n_iter = adata.uns["facet"]["n_iter"]


def on_one_thread(path):
    """A fit, and how much of it lies outside the passes, which alone use more threads."""
    compute, spans = schedulers.Threads.compute, []

    def timed_pass(*arguments):
        started = time.perf_counter()
        result = compute(*arguments)
        spans.append(time.perf_counter() - started)
        return result

    with (
        dask.config.set(num_workers=1),
        patch.object(schedulers.Threads, "compute", timed_pass),
        timed() as record,
    ):
        fd.tl.facet(fd.read(path))
    record.serial = 1 - sum(spans) / record.seconds


def parts():
    columns = {}
    for label, store in CASES.items():
        fit, alone = (call(job, simulated(*store)) for job in (profiled_fit, on_one_thread))
        runs = measure(*[fit, alone] * 3, warm_up=[call(ours.fit, simulated("tiny"))])
        found, single = fastest(runs[::2]), fastest(runs[1::2])
        rest = found.seconds - sum(found.parts.values())
        seconds = found.parts | {"All else, and waiting": rest, "Whole fit": found.seconds}
        columns[label] = {part: f"{value:.2f}" for part, value in seconds.items()}
        columns[label] |= {
            "Iterations": found.n_iter,
            "Whole fit on one thread": f"{single.seconds:.2f}",
            "Its serial share": f"{single.serial:.0%}",
        }
    for part in next(iter(columns.values())):
        yield {"Seconds": part, **{label: column[part] for label, column in columns.items()}}
