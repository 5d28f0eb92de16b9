"""Threads, caches, graphs, plans and checkpoints change the cost, never the answer."""

import gc
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import anndata as ad
import dask
import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from support import SMALL, assert_same_fit, fitted, simulated, with_matrix, write_h5ad, write_zarr
from threadpoolctl import threadpool_info

import facet_dask as fd
from facet_dask._engine import plan
from facet_dask._engine.cache import CacheBudget
from facet_dask._engine.engine import Engine
from facet_dask._engine.graph import Tree, share
from facet_dask._kernels import gram, packing, products
from facet_dask._kernels.block import from_matrix
from facet_dask._pipeline import dataset, fit
from facet_dask._pipeline.sweeps import GramSweep, StatisticsSweep
from facet_dask._storage.location import Location
from facet_dask._storage.scratch import Scratch


@pytest.fixture
def budget(monkeypatch):
    def force(**sizes):
        planned = plan.make_plan
        monkeypatch.setattr(
            dataset, "make_plan", lambda *a: replace(planned(*a), budget=CacheBudget(**sizes))
        )

    return force


@given(
    st.integers(0, 999),
    st.sampled_from([3, 70, 300]),
    st.sampled_from([0.02, 0.3, 0.9]),
    st.integers(1, 90),
)
def test_kernels_equal_dense_products(seed, n_columns, density, n_vectors):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(600, n_columns)) * (rng.random((600, n_columns)) < density)
    block, vectors = (
        from_matrix(matrix, first_row=0, name=""),
        rng.normal(size=(n_columns, n_vectors)),
    )
    gram, back = products.aligned_zeros(products.gram_shape(n_columns)), products.pad(0 * vectors)
    products.add_gram(block, gram)
    products.add_transposed(block, products.multiply(block, products.pad(vectors)), back)
    np.testing.assert_allclose(np.tril(gram[:, :n_columns]), np.tril(matrix.T @ matrix), atol=1e-10)
    np.testing.assert_allclose(back[:, :n_vectors], matrix.T @ matrix @ vectors, atol=1e-9)


@given(
    st.integers(0, 999),
    st.sampled_from([50, 20_000, 70_000]),
    st.sampled_from([1, 12, 3_000, 65_500]),
)
def test_packing_loses_nothing(seed, n_columns, typical):
    rng = np.random.default_rng(seed)
    matrix = sparse.random_array((9, n_columns), density=0.1, rng=rng, format="csr")
    matrix.data = rng.poisson(typical, matrix.nnz)
    block = from_matrix(matrix, first_row=0, name="")
    packed = packing.pack(block)
    for ours, theirs in zip(packing.unpack(packed), block, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert (
        typical > 1 or n_columns < 100 or sum(array.nbytes for array in packed) < 2.2 * matrix.nnz
    )


@pytest.mark.parametrize("last", [1_000, 70_000])
@pytest.mark.parametrize("size", [1, 2, 99, 100])
def test_packing_keeps_falls_long_gaps_and_counts_at_their_limits(size, last):
    indices = np.array([5, 260, 516, 4, last, *range(600, 695)])[:size]
    counts = np.array([15, 16, 0, 255, 256, *[1, 2] * 48])[:size]
    matrix = sparse.csr_array((counts, indices, [0, 0, size]), shape=(2, last + 1))
    block = from_matrix(matrix, first_row=0, name="")
    packed = packing.pack(block)
    assert any(array.dtype == np.uint8 for array in packed) == (size > 2)
    for ours, theirs in zip(packing.unpack(packed), block, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 20, 40, 41, 50, 81, 130])
def test_products_are_right_at_every_vector_length(width, dtype):
    rng = np.random.default_rng(width)
    matrix = sparse.random_array((7, 30), density=0.4, rng=rng, format="csr", dtype=dtype)
    vectors = rng.standard_normal((30, width))
    found = products.multiply(
        from_matrix(matrix, first_row=0, name=""), products.pad(vectors, dtype)
    )
    np.testing.assert_allclose(found[:, :width], matrix @ vectors, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("route", ["gram", "stream"])
def test_threads_never_change_a_bit(path, route, many_blocks):
    fits = []
    for threads in (1, 2, 7):
        with dask.config.set(num_workers=threads):
            fits.append(fitted(fd.read(path), route=route))
    assert_same_fit(fits[1], fits[0], 0)
    assert_same_fit(fits[2], fits[0], 0)


def test_threads_that_share_a_product_change_no_bit():
    rng = np.random.default_rng(0)
    lower = np.tril(rng.random((1500, 1500), np.float32))
    vectors = rng.random((1500, 23)) * (rng.random((1500, 23)) < 0.2)
    alone, shared = (gram.from_triangle(lower.copy(), np.arange(1500), n) for n in (1, 5))
    np.testing.assert_array_equal(shared.product(vectors), alone.product(vectors))
    np.testing.assert_allclose(shared.product(vectors), (lower + np.tril(lower, -1).T) @ vectors)


def test_a_fresh_process_gives_the_same_bits(path, expected, tmp_path):
    script = (
        "import facet_dask as fd; a = fd.read('a.h5ad'); "
        f"fd.tl.facet(a, **{SMALL}); fd.write(a, 'b.h5ad')"
    )
    settings = {
        "NUMBA_THREADING_LAYER": "workqueue",
        "OPENBLAS_NUM_THREADS": "4",
        "DASK_NUM_WORKERS": "3",
    }
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | settings, check=True
    )
    assert_same_fit(ad.read_h5ad(tmp_path / "b.h5ad"), expected, 0)


def test_blas_has_one_thread_in_kernels_and_is_restored(counts, monkeypatch):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    before, inside, add = blas_threads(), set(), GramSweep.add
    monkeypatch.setattr(GramSweep, "add", lambda *a: inside.update(blas_threads()) or add(*a))
    fitted(counts)
    assert inside == {1}
    assert blas_threads() == before


@pytest.mark.parametrize("route", ["gram", "stream"])
@pytest.mark.parametrize(
    "tier",
    [
        {"counts": 10**8, "prepared": 10**8},
        {"scratch": 10**8},
        {"counts": 30_000, "scratch": 10**8},
        {},
    ],
)
def test_caching_decides_only_how_often_the_store_is_decoded(
    path, tier, route, budget, reads, many_blocks
):
    default = fitted(fd.read(path), route=route)
    once = sorted(reads)
    assert once == sorted(set(reads))
    reads.clear()
    budget(**tier)
    adata = fitted(fd.read(path), route=route)
    assert_same_fit(adata, default, 0)
    # Without a cache, every pass reads every block, after a look at the first.
    assert len(reads) == (len(once) if tier else 1 + len(once) * adata.uns["facet"]["n_passes"])


def test_a_full_scratch_disk_only_costs_time(path, expected, budget, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    budget(scratch=10**8)
    monkeypatch.setattr(Scratch, "put", full)
    assert_same_fit(fitted(fd.read(path)), expected)


@pytest.mark.parametrize("ending", [None, RuntimeError, KeyboardInterrupt])
def test_scratch_files_go_away(counts, ending, budget, monkeypatch, tmp_path):
    path = write_h5ad(with_matrix(counts, counts.X.tocsc()), tmp_path / "a.h5ad")
    (scratch := tmp_path / "scratch").mkdir()

    def held():
        links = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
        return [link for link in links if link.startswith(str(scratch))]

    def solve(*arguments):
        assert held()
        if ending:
            raise ending
        return find_programmes(*arguments)

    find_programmes = fit.find_programmes
    monkeypatch.setattr(fit, "find_programmes", solve)
    budget(scratch=10**8)
    with dask.config.set({"temporary-directory": str(scratch)}):
        if ending:
            with pytest.raises(ending):
                fitted(fd.read(path))
        else:
            fitted(fd.read(path))
            gc.collect()  # The counts wait for another call as long as their data live.
    assert not held()
    assert not list(scratch.iterdir())


def test_the_graph_does_not_grow_with_the_blocks():
    sizes, sweep = [], StatisticsSweep((), 10, 1)
    for n_blocks in (10, 10_000):
        job = share(np.zeros(100_000), "job")
        root, _ = Tree(n_blocks, 1).build(job, sweep, threads=2, place=lambda _: {}, in_place=True)
        sizes.append(len(root.dask))
        assert len(pickle.dumps(dict(root.dask))) < 1.1 * 800_000  # The shared array, once.
    assert sizes[0] == sizes[1] <= 17


def test_a_job_carries_paths_and_no_matrix(tmp_path, monkeypatch):
    sizes, run = [], Engine.run
    monkeypatch.setattr(
        Engine, "run", lambda self, s: sizes.append(len(pickle.dumps(self.job))) or run(self, s)
    )
    fitted(fd.read(write_zarr(simulated(3000), tmp_path / "a.zarr")))
    assert max(sizes) < 2_000


@pytest.mark.parametrize("route", ["gram", "working_set", "stream"])
def test_a_checkpoint_serves_only_the_same_input_and_options(path, route, tmp_path, monkeypatch):
    computed, compute = [], Engine._compute
    monkeypatch.setattr(
        Engine, "_compute", lambda self, s: computed.append(s.name) or compute(self, s)
    )

    def run(**options):
        computed.clear()
        return fitted(fd.read(path), route=route, checkpoint=tmp_path / "saved", **options)

    first = run()
    assert_same_fit(run(), first, 0)
    assert computed == ["scores"]
    os.truncate(next((tmp_path / "saved").glob("statistics*")), 100)
    assert_same_fit(run(), first, 0)
    assert computed == ["statistics", "scores"]
    assert_same_fit(run(max_value=2), fitted(fd.read(path), route=route, max_value=2), 0)

    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    with h5py.File(path, "r+") as file:
        file["X/data"][:5000] = 3
    os.utime(path, ns=times)  # As `cp -p` or `rsync -t` leave it.
    assert_same_fit(run(), fitted(fd.read(path), route=route), 0)


def test_a_fingerprint_follows_linked_folders(tmp_path):
    (tmp_path / "a.zarr").mkdir(), (tmp_path / "far").mkdir()
    (tmp_path / "a.zarr" / "zarr.json").write_text("{}")
    (tmp_path / "a.zarr" / "data").symlink_to(tmp_path / "far")
    before = Location.of(tmp_path / "a.zarr").fingerprint()
    (tmp_path / "far" / "0").write_text("new")
    assert Location.of(tmp_path / "a.zarr").fingerprint() != before
