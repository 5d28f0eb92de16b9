"""A batch gives small files whole to worker processes, and writes their results itself."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anndata as ad
import dask
import pandas as pd
import psutil
import pytest
from support import SMALL_FLAGS, assert_same_fit, cli, fitted, simulated, wait_until, write_h5ad

import facet_dask as fd
from facet_dask._engine import plan
from facet_dask._storage.location import Location
from facet_dask._workflows import whole_files
from facet_dask._workflows.run import Run


@pytest.fixture(autouse=True)
def paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [write_h5ad(simulated(200 + n, seed=n), f"s{n}.h5ad") for n in range(4)]


@pytest.fixture
def own_processes(monkeypatch):
    monkeypatch.setattr(whole_files, "_FILES_WORTH_STARTING", 2)
    with dask.config.set(num_workers=2):
        yield


def on(workers):
    return "--scheduler", workers.scheduler.address


def summary():
    return pd.read_csv("out/summary.csv", keep_default_na=False)


@pytest.mark.parametrize("where", ["own_processes", "workers"])
def test_workers_fit_what_the_driver_would(paths, fits, where, request):
    workers = request.getfixturevalue(where)
    simulated(150).to_df().rename_axis("barcode").to_csv("table.csv")
    os.truncate(paths[1], 5000)
    flags = *SMALL_FLAGS, "--exclude-genes", "TYPO", "--report", *(on(workers) if workers else ())
    printed = cli("batch", *paths, "table.csv", "-o", "out", *flags, ok=False)
    assert not fits
    assert summary()["status"].tolist() == ["fitted", "failed", "fitted", "fitted", "fitted"]
    assert "truncated" in summary()["message"][1]
    assert sum(line.startswith("Warn") and "TYPO" in line for line in printed.splitlines()) == 4
    assert "TYPO" in summary()["message"][0]
    assert "TYPO" in Path("out/s0.facet.html").read_text(encoding="utf-8")
    result = ad.read_h5ad("out/s2.facet.h5ad")
    assert_same_fit(result, fitted(ad.read_h5ad(paths[2])), 0)
    assert fd.get.programmes(result)["stability"].notna().all()
    cli("batch", paths[0], *paths[2:], "-o", "out", *flags)
    assert set(summary()["status"]) == {"skipped"}


def test_annotations_that_stay_on_disk_are_copied_through(workers, paths):
    adata = ad.read_h5ad(paths[0])
    adata.obsm["wide"], adata.uns["note"] = adata.X.toarray(), {"by": "me"}
    write_h5ad(adata, paths[0])
    with dask.config.set({"facet-dask.loaded-annotations": "1kB"}):
        cli("batch", *paths[:2], "-o", "out", *SMALL_FLAGS, *on(workers))
    result = ad.read_h5ad("out/s0.facet.h5ad")
    assert (result.obsm["wide"] == adata.obsm["wide"]).all()
    assert result.uns["note"] == {"by": "me"}
    assert result.obs.equals(adata.obs)


def test_the_summary_counts_the_fitted_cells_wherever_they_were_fitted(workers, paths):
    for path in paths[:3]:
        adata = ad.read_h5ad(path)
        adata.obs["kept"] = [True] * 150 + [False] * (adata.n_obs - 150)
        write_h5ad(adata, path)
    flags = "-o", "out", *SMALL_FLAGS, "--mask-obs", "kept"
    for arguments in ([paths[0]], [*paths[:3], *on(workers)]):
        cli("batch", *arguments, *flags)
        assert set(summary()["n_cells"]) == {150}
    assert summary()["status"].tolist() == ["skipped", "fitted", "fitted"]


def test_a_worker_that_sees_another_file_does_not_fit_it(workers, paths):
    runs = {n: Run(Location.of(paths[n]), Location.of("out.h5ad"), {"n_comps": 2}) for n in (0, 1)}
    assert runs[0].signature != runs[1].signature
    write_h5ad(simulated(333), paths[0])
    assert list(dict(whole_files.fit_on_workers(runs, workers, None))) == [1]


def test_a_file_that_needs_more_than_a_share_of_the_memory_gets_all(
    paths, fits, own_processes, monkeypatch
):
    monkeypatch.setattr(plan, "held_bytes", lambda _: 0)
    monkeypatch.setattr(whole_files, "_PROCESS_BYTES", 1)
    cli("batch", *paths[:2], "-o", "out", *SMALL_FLAGS, "--memory-limit", "300MB")
    assert fits == [200, 201]
    assert set(summary()["status"]) == {"fitted"}


def test_the_files_of_processes_that_die_are_fitted(paths, fits, own_processes, monkeypatch):
    start = whole_files._start_process

    def start_doomed():
        (process := start()).submit(os._exit, 1)
        return process

    monkeypatch.setattr(whole_files, "_start_process", start_doomed)
    cli("batch", *paths, "-o", "out", *SMALL_FLAGS)
    assert fits == [200, 201, 202, 203]


def test_processes_end_with_a_batch_that_is_killed(paths):
    for number in range(4, 30):
        os.link(paths[0], f"s{number}.h5ad")
    command = [sys.executable, "-m", "facet_dask", "batch", "s*.h5ad", "-o", "out", *SMALL_FLAGS]
    two = os.environ | {"DASK_NUM_WORKERS": "2"}
    with psutil.Popen(command, stderr=subprocess.DEVNULL, env=two) as batch:
        wait_until(lambda: list(Path("out").glob("s*.h5ad")), 300)
        children = batch.children()
        batch.kill()

    def has_ended(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    assert len(children) >= 2
    wait_until(lambda: all(map(has_ended, children)))
