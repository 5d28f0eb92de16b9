import json
import os
import pickle
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anndata as ad
import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream
from sklearn.base import clone
from support import (
    CONTAINERS,
    SMALL_FLAGS,
    assert_same_fit,
    cli,
    fitted,
    listening_hosts,
    program,
    wait_until,
    write_h5ad,
)

import facet_dask as fd
from facet_dask._engine import cache
from facet_dask._pipeline import scoring, sweeps
from facet_dask._sources import stored
from facet_dask._workflows.cluster import connect


@pytest.fixture(autouse=True)
def folder(counts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_h5ad(counts, "in.h5ad")


@contextmanager
def passes_on(client):
    """The kinds of task that the workers ran, once the block has ended."""
    names = set()
    with get_task_stream(client) as stream:
        yield names
    names.update(dask.utils.key_split(task["key"]) for task in stream.data)


@pytest.mark.parametrize("route", ["gram", "working_set", "stream"])
@pytest.mark.parametrize("name", ["h5ad", "zarr-sharded"])
def test_workers_give_the_bits_of_threads(
    workers, counts, name, route, many_blocks, tmp_path, monkeypatch
):
    adata, options = CONTAINERS[name](counts, tmp_path), {"route": route, "batch_key": "cell_type"}
    local = fitted(adata.copy(), **options)
    monkeypatch.delattr(sweeps.GramSweep, "add")  # The driver does none of the work.
    monkeypatch.delattr(sweeps.ProductSweep, "add")
    assert_same_fit(fitted(adata, client=workers, **options), local, 0)


@pytest.mark.parametrize(
    "name", ["backed", "read_lazy-zarr", "dask-by-both", "10x-h5", "zarr-zip", "h5ad-csc", "dense"]
)
def test_any_container_works_under_the_active_client(workers, counts, expected, name, tmp_path):
    adata = CONTAINERS[name](counts, tmp_path)
    with Client(workers.scheduler.address), passes_on(workers) as passes:
        assert_same_fit(fitted(adata), expected)
        fd.write(adata, "out.h5ad")
    assert ("gram" in passes) == (name not in {"h5ad-csc", "dense"})


def test_a_persisted_array_works(workers, counts, expected, tmp_path):
    adata = CONTAINERS["dask-by-cell"](counts, tmp_path)
    adata.X = workers.persist(adata.X)
    assert_same_fit(fitted(adata, client=workers), expected)


def test_workers_keep_their_blocks_and_then_let_go(workers, many_blocks):
    def count_reads():
        stored.reads, original = [], getattr(stored.from_csr, "original", stored.from_csr)
        stored.from_csr = lambda *a, **k: stored.reads.append(k["first_row"]) or original(*a, **k)
        stored.from_csr.original = original

    workers.run(count_reads)
    with passes_on(workers) as passes:
        adata = fitted(fd.read("in.h5ad"), client=workers, route="stream")
    reads = workers.run(lambda: stored.reads).values()
    assert all(reads)
    assert all(len(rows) == len(set(rows)) for rows in reads)
    assert adata.uns["facet"]["n_passes"] > 5
    assert {"statistics", "product", "product-sum", "scores"} <= passes
    wait_until(lambda: not any(workers.run(lambda: len(cache._CACHES)).values()))


def test_other_tools_run_on_workers(workers, expected):
    adata = fd.read("in.h5ad")
    local = fitted(fd.read("in.h5ad"))
    remote = local.copy()
    with passes_on(workers) as passes:
        fd.tl.project(adata, expected, client=workers)
        fd.tl.stability(remote, client=workers)
        correlations = fd.tl.correlate(remote, client=workers)
    assert {"scores", "gram", "correlations"} <= passes
    assert_same_fit(adata, expected, 0)
    fd.tl.stability(local)
    np.testing.assert_array_equal(remote.uns["facet"]["stability"], local.uns["facet"]["stability"])
    assert correlations.equals(fd.tl.correlate(local))


def test_a_path_that_workers_cannot_see_is_an_error(workers):
    with pytest.raises(fd.FacetError, match=r"workers cannot see.*in\.h5ad"):
        fitted(fd.read("/proc/self/cwd/in.h5ad"), client=workers)


def test_an_error_on_a_worker_keeps_its_message(workers, counts, many_blocks):
    counts.X.data[-1] = np.nan
    with pytest.raises(fd.FacetError, match=r"NaN.*cell399"):
        fitted(fd.read(write_h5ad(counts, "nan.h5ad")), client=workers)


def test_one_failed_task_of_the_scores_fails_them_all(workers, counts, expected, many_blocks):
    counts.X.data[-1] = np.nan
    with pytest.raises(fd.FacetError, match=r"NaN.*cell399"):
        fd.tl.project(fd.read(write_h5ad(counts, "nan.h5ad")), expected, client=workers)


def test_another_version_on_the_workers_is_refused(workers, monkeypatch):
    monkeypatch.setattr("facet_dask._engine.clients.__version__", "99")
    with pytest.raises(
        fd.FacetError, match=r"need facet-dask 99, but tcp://127\.0\.0\.1:\d+ has 0"
    ):
        fitted(fd.read("in.h5ad"), client=workers)


def test_the_limit_of_the_workers_is_honoured(workers):
    assert fd.tl.plan(fd.read("in.h5ad"), client=workers)["memory limit"] == "4.00 GB"


@pytest.mark.parametrize("sweep", ["StatisticsSweep", "GramSweep", "ProductSweep", "ScoreSweep"])
def test_a_killed_worker_changes_nothing(workers, sweep, many_blocks, tmp_path):
    def arm(marker):
        kind = getattr(scoring if sweep == "ScoreSweep" else sweeps, sweep)
        add = kind.add

        def add_or_die(self, partial, visit):
            if visit.start > 350 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            add(self, partial, visit)

        kind.add = add_or_die

    workers.wait_for_workers(2, timeout=60)
    workers.run(arm, marker := tmp_path / "killed")
    survived = fitted(fd.read("in.h5ad"), client=workers, route="working_set")
    assert marker.exists()
    assert_same_fit(survived, fitted(fd.read("in.h5ad"), route="working_set"), 0)


def test_a_killed_driver_resumes_with_the_same_command():
    arguments = ["run", "in.h5ad", "-o", "out.h5ad", "--route", "stream", *SMALL_FLAGS]
    script = (
        "import os; from facet_dask._engine.engine import Engine as E\n"
        "from facet_dask.cli import main\n"
        "run = E.run\n"
        "die = lambda: os.kill(os.getpid(), 9)\n"
        "E.run = lambda e, s: die() if len(e.genes_per_pass) == 8 else run(e, s)\n"
        "main()"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, *arguments], check=False).returncode
        == -signal.SIGKILL
    )
    assert len(os.listdir(".out.h5ad.checkpoint")) == 8
    assert "Resuming" in cli(*arguments)
    assert_same_fit(ad.read_h5ad("out.h5ad"), fitted(fd.read("in.h5ad"), route="stream"), 0)
    assert sorted(os.listdir()) == ["in.h5ad", "out.h5ad"]


def test_commands_join_a_scheduler_by_address_or_file(workers, expected, monkeypatch):
    monkeypatch.delattr(sweeps.GramSweep, "add")  # The driver does none of the work.
    Path("scheduler.json").write_text(json.dumps({"address": workers.scheduler.address}))
    cli("run", "in.h5ad", "-o", "out.h5ad", *SMALL_FLAGS, "--scheduler", "scheduler.json")
    assert_same_fit(ad.read_h5ad("out.h5ad"), expected, 0)
    write_h5ad(expected, "twin.h5ad")
    cli(
        "batch",
        "in.h5ad",
        "twin.h5ad",
        "-o",
        "out",
        *SMALL_FLAGS,
        "--scheduler",
        workers.scheduler.address,
    )
    assert_same_fit(ad.read_h5ad("out/twin.facet.h5ad"), expected, 0)


def test_the_wait_for_workers_is_visible_and_bounded():
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as empty:
        said = cli(
            "run",
            "in.h5ad",
            "-o",
            "out.h5ad",
            "--scheduler",
            empty.scheduler_address,
            "--wait",
            1,
            ok=False,
        )
    assert "Waiting up to 1 s" in said
    assert "logs" in said
    assert "network interface" in said


def test_our_own_cluster_listens_on_loopback_and_uses_tls(expected, tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    make = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-keyout",
        key,
        "-out",
        certificate,
    ]
    subprocess.run([program("openssl"), *make], check=True, capture_output=True)
    settings = {"require-encryption": True, "tls.ca-file": certificate}
    for role in ("client", "scheduler", "worker"):
        settings |= {f"tls.{role}.key": key, f"tls.{role}.cert": certificate}
    with (
        dask.config.set({f"distributed.comm.{k}": v for k, v in settings.items()}),
        connect(workers=1) as client,
    ):
        assert client.scheduler.address.startswith("tls://127.0.0.1")
        assert listening_hosts() == {"127.0.0.1"}
        assert_same_fit(fitted(fd.read("in.h5ad")), expected, 0)


@pytest.mark.parametrize("kind", [fd.Facet, fd.ASPCA])
def test_an_estimator_with_a_client_survives_clone_and_pickle(workers, kind):
    matrix = fd.read("in.h5ad").X
    copy = clone(kind(2, client=workers))
    assert copy.client is workers
    with passes_on(workers) as passes:
        copy.fit(matrix)
    assert "statistics" in passes
    np.testing.assert_array_equal(copy.components_, kind(2).fit(matrix).components_)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(copy)).components_, copy.components_)
