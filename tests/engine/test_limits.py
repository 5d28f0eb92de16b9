"""The memory limit bounds the whole process, and never changes a result."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import anndata as ad
import dask
import numpy as np
import pandas as pd
import psutil
import pytest
import zarr
from scipy import sparse
from support import SMALL, assert_same_fit, cli, fitted, simulated, write_h5ad, write_zarr

import facet_dask as fd
from facet_dask._engine import machine, plan
from facet_dask._engine.engine import Engine
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._options.table import Resources
from facet_dask._pipeline import dataset, levels, members, resample
from facet_dask._pipeline.sweeps import StatisticsSweep
from facet_dask._sources.dispatch import as_source
from facet_dask.errors import MemoryLimitError

HELD = 300_000_000


@pytest.fixture
def spare(monkeypatch):
    """The process holds `HELD` bytes. This gives the limit that leaves so many for the work."""
    monkeypatch.setattr(plan, "held_bytes", lambda _: HELD)
    return lambda size: HELD + plan.RESERVE + int(size)


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.delattr(Engine, "run")


@pytest.fixture
def small_slabs(monkeypatch):
    """A function after which a few batches count as many."""

    def shrink():
        monkeypatch.setattr(dataset, "_MOST_MOMENTS", 0)
        for module in (levels, members):
            monkeypatch.setattr(module, "SLAB_VALUES", 4_000)

    return shrink


def wide(n_cells, n_genes=20_000):
    return ad.AnnData(sparse.random_array((n_cells, n_genes), density=1e-3, format="csr", rng=0))


def traced_peak(work):
    work()  # Imports and kernels are not counted.
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_job_that_cannot_fit_is_refused_before_any_work(spare, no_work):
    adata = wide(200, 30_000)
    with pytest.raises(MemoryLimitError, match=r"needs about \d+\.\d+ GB.*1\.00 GB.*memory_limit"):
        fd.tl.facet(adata, n_top_genes=None, route="gram", memory_limit="1GB")
    assert fd.tl.plan(adata, n_top_genes=None, memory_limit="2GB")["route"] == "working_set"


def test_what_the_process_holds_counts(counts, spare, no_work, monkeypatch):
    limit = spare(5e7)
    fd.tl.plan(counts, memory_limit=limit)
    monkeypatch.setattr(plan, "held_bytes", lambda _: HELD + 100_000_000)
    with pytest.raises(MemoryLimitError, match="400 MB that the process holds already"):
        fd.tl.facet(counts, memory_limit=limit)


def test_an_array_adds_to_what_the_process_holds():
    # In a fresh process, which has no garbage whose release could offset the array.
    script = (
        "from facet_dask._engine.machine import held_bytes\n"
        "before, ballast = held_bytes(0), b'x' * 100_000_000\n"
        "print(held_bytes(0) - before)"
    )
    grown = subprocess.check_output([sys.executable, "-c", script])
    assert int(grown) == pytest.approx(100_000_000, rel=0.1)


def test_the_default_limit_leaves_room_however_much_is_held(counts, monkeypatch):
    little = psutil.virtual_memory()._replace(available=250_000_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    assert fd.tl.plan(counts)["route"] == "gram"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job", {"slurm/job/memory.max": "max", "slurm/memory.max": "5000"}),
        ("4:memory:/job\n3:cpu:/other", {"memory/job/memory.limit_in_bytes": "5000"}),
    ],
)
def test_cgroup_limits_are_found(membership, files, tmp_path):
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        file = (tmp_path / "sys/fs/cgroup" / name).resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    assert machine.cgroup_limits(tmp_path) == [5000]


def test_a_cgroup_bounds_any_limit(monkeypatch):
    allowed = (held := psutil.Process().memory_info().rss) + 10**8
    for module in (machine, plan):
        monkeypatch.setattr(module, "cgroup_limits", lambda: [allowed])
    assert held < plan.memory_limit(None) < plan.memory_limit("1TB") == allowed


def test_a_tight_limit_takes_cache_and_threads_and_changes_no_bit(tmp_path, spare, block_values):
    block_values(10_000)
    path = write_h5ad(simulated(2000), tmp_path / "a.h5ad")
    with dask.config.set(num_workers=16):
        tight, roomy = (
            fd.tl.plan(fd.read(path), **SMALL, memory_limit=spare(size)) for size in (2e6, 1e9)
        )
        assert int(tight["threads"]) < int(roomy["threads"]) == 16
        assert "scratch space" in tight["caching"] != roomy["caching"] == "memory"
        assert_same_fit(fitted(fd.read(path), memory_limit=spare(2e6)), fitted(fd.read(path)), 0)


def test_a_step_that_turns_out_larger_takes_cache_and_threads_first(
    counts, tmp_path, spare, many_blocks
):
    data = dataset.Dataset.whole(as_source(fd.read(write_h5ad(counts, tmp_path / "a.h5ad")).X))
    sweep, resources = StatisticsSweep((), counts.n_vars, 1), Resources(memory_limit=spare(1e8))
    with dask.config.set(num_workers=8), data.engine(MemoryEstimate(), resources) as engine:
        first, before = engine.plan, engine.run(sweep)
        engine.require(MemoryEstimate(driver=10**6))
        assert engine.plan is first
        engine.require(MemoryEstimate(driver=10**8 - 2 * first.reading.per_thread))
        assert (first.threads, engine.plan.threads) == (8, 2)
        assert first.budget.counts > engine.plan.budget.counts == 0
        np.testing.assert_equal(engine.run(sweep), before)
        with pytest.raises(MemoryLimitError):
            engine.require(MemoryEstimate(driver=10**8))


@pytest.mark.parametrize("step", ["fit", "batches", "covariates", "members", "stability", "tune"])
def test_a_plan_covers_what_is_allocated(step, monkeypatch):
    adata, plans, make_plan = simulated(1_200, n_genes=3_000), [], dataset.make_plan
    adata.obs["well"] = (np.arange(1_200) % 600).astype(str)
    options = {"n_comps": 4, "genes_per_comp": 12, "n_top_genes": 600}
    if step in {"members", "stability"}:
        fd.tl.facet(adata, **options)
    work = {
        "fit": lambda: fd.tl.facet(adata, **options),
        "batches": lambda: fd.tl.facet(adata, **options, batch_key="well"),
        "covariates": lambda: fd.tl.facet(adata, **options, covariates="well"),
        "members": lambda: fd.tl.members(adata),
        "stability": lambda: fd.tl.stability(adata, n_refits=2),
        "tune": lambda: fd.tl.tune(adata, **options, n_splits=1),
    }
    monkeypatch.setattr(dataset, "make_plan", lambda *a: plans.append(make_plan(*a)) or plans[-1])
    with dask.config.set(num_workers=1):
        peak = traced_peak(work[step])
    assert plans[-1].working_memory / 6 < peak < plans[-1].working_memory


def test_refits_take_only_the_threads_that_fit(counts, spare, monkeypatch):
    threads, found = [], []
    monkeypatch.setattr(
        resample, "ThreadPoolExecutor", lambda n: threads.append(n) or ThreadPoolExecutor(n)
    )
    fitted(counts)
    for size in (60e6, 4e9):
        with dask.config.set(num_workers=64):
            fd.tl.stability(counts, memory_limit=spare(size))
        found.append(counts.uns["facet"]["stability"])
    assert threads[0] < 6 < threads[1] == 64
    np.testing.assert_array_equal(*found)


def test_a_pass_for_each_half_gives_what_the_sums_by_fold_do(counts, monkeypatch):
    counts.obs["well"] = (np.arange(counts.n_obs) % 7).astype(str)
    options = {**SMALL, "n_splits": 2, "covariates": "well"}
    by_fold = fd.tl.tune(counts, **options)
    monkeypatch.setattr(resample, "_MOST_FOLD_VALUES", 0)
    pd.testing.assert_frame_equal(fd.tl.tune(counts, **options), by_fold, atol=1e-4)


@pytest.mark.parametrize("option", ["batch_key", "covariates"])
def test_the_stated_limits_are_planned_within_4_gb(option, spare, monkeypatch):
    class Planned(Exception):
        pass

    def stop(*_):
        raise Planned

    adata = wide(10_000)
    adata.obs["guide"] = (np.arange(10_000) % 5_000).astype(str)
    monkeypatch.setattr(dataset, "start_engine", stop)
    for step in (fd.tl.facet, fd.tl.tune):
        with dask.config.set(num_workers=64), pytest.raises(Planned):
            step(adata, n_top_genes=5_000, **{option: "guide"}, memory_limit="4GB")
    with pytest.raises(MemoryLimitError, match=r"needs about.*`covariates`"):
        fd.tl.plan(adata, **{option: "guide"}, memory_limit=spare(1e8))


@pytest.mark.parametrize("offset", [0, 1e6])
def test_many_batches_give_the_variance_within_them(offset, small_slabs):
    rng, batches = np.random.default_rng(0), np.arange(300) % 40
    values = rng.normal(size=(300, 250)) + 3 * rng.normal(size=(40, 250))[batches] + offset
    values[:, 0], values[:, 1] = batches + 0.1, 2.5
    adata, chosen = ad.AnnData(values), batches * rng.random(300) < 25
    adata.obs["well"] = batches.astype(str)
    small_slabs()
    options = {"batch_key": "well", "mask_obs": chosen, "normalize": False, "inplace": False}
    found = fd.pp.select_genes(adata, n_top_genes=10, **options)["variances"]
    groups = pd.DataFrame(values[chosen]).groupby(batches[chosen])
    left = values[chosen] - groups.transform("mean").to_numpy()
    np.testing.assert_allclose(found[2:], (left**2).sum(0)[2:] / (chosen.sum() - groups.ngroups))
    assert found[:2].tolist() == [0, 0]


def test_slabs_change_no_result(counts, small_slabs):
    counts.obs["well"] = (np.arange(counts.n_obs) % 30).astype(str)
    counts.obs["age"] = np.linspace(0, 1, counts.n_obs)

    def analysed():
        adata = fitted(counts.copy(), batch_key="well", covariates="age")
        fd.tl.members(adata)
        fd.tl.stability(adata, n_refits=4)
        return adata

    whole = analysed()
    small_slabs()
    in_slabs = analysed()
    assert in_slabs.uns["facet"]["n_passes"] > whole.uns["facet"]["n_passes"]
    assert_same_fit(in_slabs, whole)
    pd.testing.assert_frame_equal(fd.get.members(in_slabs), fd.get.members(whole), rtol=1e-3)
    np.testing.assert_allclose(*(a.uns["facet"]["stability"] for a in (in_slabs, whole)), 1e-4)


def test_stability_that_cannot_fit_is_refused_before_the_fit(tmp_path, spare, no_work):
    path = write_h5ad(simulated(n_genes=3_000), tmp_path / "a.h5ad")
    fd.tl.plan(fd.read(path), memory_limit=spare(2e8))
    flags = "-o", tmp_path / "b.h5ad", "--stability", "--memory-limit", spare(2e8)
    assert "This job needs about" in cli("run", path, *flags, ok=False)


def test_a_slice_of_a_lazy_array_counts_the_chunks_behind_it(tmp_path, spare, no_work):
    stored = zarr.open(write_zarr(simulated(4_000), tmp_path / "a.zarr"), mode="r")["X"]
    small, large = (
        ad.AnnData(ad.experimental.read_elem_lazy(stored, chunks=(rows, -1))[::50])
        for rows in (100, 4_000)
    )
    limit = spare(16 * stored["data"].size)
    fd.tl.plan(small, **SMALL, memory_limit=limit)
    with pytest.raises(MemoryLimitError, match="smaller `chunks`"):
        fd.tl.facet(large, **SMALL, memory_limit=limit)
