"""The cost of `recurrent` and `compare`, beside a plain fit of the same cells.

python pipelines/benchmarks/studies.py [SHARE]

A share below 1 takes so much of the cells, and writes no table.
"""

import sys
import time
from contextlib import contextmanager
from functools import partial as call

import numpy as np
from inputs import FOLDER
from measure import fastest, measure, seconds, timed
from run import write_table

import facet_dask as fd

N_SAMPLES, N_PERTURBATIONS, N_REPLICATES, LIMIT = 100, 5_000, 3, "2GB"


@contextmanager
def timed_with_cpu():
    started = time.process_time()
    with timed() as record:
        yield
        record.cpu = time.process_time() - started


def store(n_cells, n_donors):
    path = FOLDER / f"study-{n_cells}-{n_donors}.zarr"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        settings = {"n_activities": 4, "n_donors": n_donors, "n_private": n_donors // 10}
        fd.Simulation(n_cells, 20_000, 12, (30, 120), 1_370, seed=9, **settings).write(path)
    return str(path)


def fit(path):
    with timed_with_cpu():
        fd.tl.facet(fd.read(path), memory_limit=LIMIT)


def recurrent(path, *, mixed):
    with timed_with_cpu():
        adata = fd.read(path)
        if mixed:
            adata.obs["donor"] = np.random.default_rng(0).permutation(
                adata.obs["donor"].array.codes
            )
        fd.tl.recurrent(adata, "donor", memory_limit=LIMIT)


def fit_and_compare(path):
    with timed_with_cpu():
        fd.tl.facet(adata := fd.read(path))
    rng = np.random.default_rng(0)
    is_control = rng.random(adata.n_obs) < 0.05
    numbers = rng.integers(1, N_PERTURBATIONS + 1, adata.n_obs) * ~is_control
    adata.obs["perturbation"] = numbers.astype(str)
    adata.obs["replicate"] = rng.integers(N_REPLICATES, size=adata.n_obs)
    with timed_with_cpu():
        fd.tl.compare(adata, "perturbation", sample="replicate", reference="0", min_cells=1)


def row(label, n_cells, found, plain):
    return {
        "Call": label,
        "Cells": f"{n_cells:,}",
        "Seconds": seconds(found),
        "One fit (s)": seconds(plain),
        "Ratio": f"{found.seconds / plain.seconds:.2g}×",
        "Ratio of CPU time": f"{found.cpu / plain.cpu:.2g}×",
        "Peak (GB)": f"{found.peak:.2f}",
    }


def studies(share=1.0):
    tiny = store(4_000, 4)
    warm_up = [call(recurrent, tiny, mixed=True), call(fit_and_compare, tiny)]
    n_cells, n_samples = int(500_000 * share), int(N_SAMPLES * share)
    path = store(n_cells, n_samples)
    calls = [call(fit, path), *(call(recurrent, path, mixed=mixed) for mixed in (False, True))]
    found = measure(*calls * 2, warm_up=warm_up)
    plain, in_order, mixed = (fastest(found[start::3]) for start in range(3))
    yield row(f"`recurrent`, {n_samples} samples one after another", n_cells, in_order, plain)
    yield row(f"`recurrent`, {n_samples} samples mixed cell by cell", n_cells, mixed, plain)
    n_cells = int(1_000_000 * share)
    found = measure(*[call(fit_and_compare, store(n_cells, 1))] * 2, warm_up=warm_up)
    label = f"`compare`, {N_PERTURBATIONS:,} perturbations in {N_REPLICATES} replicates"
    yield row(label, n_cells, fastest(found[1::2]), fastest(found[::2]))


if __name__ == "__main__":
    share = float(sys.argv[1]) if sys.argv[1:] else 1.0
    rows = list(studies(share))
    for line in rows:
        print(*line.values(), sep=" | ")
    if share == 1:
        write_table("studies", rows)
