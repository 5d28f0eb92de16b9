"""What Dask and dask-jobqueue make of our settings, and work that they cancel."""

import os
from unittest.mock import Mock

import dask
import dask_jobqueue  # noqa: F401  Its defaults must be there before a test sets one.
import pytest
from distributed import Client, Future, LocalCluster
from distributed.comm import CommClosedError
from support import fitted, free_port, write_h5ad

import facet_dask as fd
from facet_dask._engine.clients import wait_for_workers
from facet_dask._pipeline import sweeps
from facet_dask._workflows import cluster

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture
def queue_of(tmp_path, monkeypatch):
    """Submits the jobs of a cluster file to a queue that never runs them."""
    for name in ("sbatch", "scancel"):
        (tmp_path / name).write_text("#!/bin/sh\necho 1\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def submit(text):
        (tmp_path / "queue.yaml").write_text(text)
        return cluster._job_queue(str(tmp_path / "queue.yaml"))

    return submit


def test_the_scheduler_options_of_dasks_settings_apply(queue_of):
    port = free_port()
    with (
        dask.config.set({"jobqueue.slurm.scheduler-options": {"host": "127.0.0.1", "port": port}}),
        queue_of("type: slurm\ncores: 1\nmemory: 1GB") as (queue, _),
    ):
        assert queue.scheduler_address == f"tcp://127.0.0.1:{port}"


def test_every_process_of_a_job_counts_as_a_worker(queue_of):
    with queue_of("type: slurm\njobs: 3\ncores: 4\nmemory: 1GB") as (queue, n_workers):
        assert "--nworkers 4" in queue.job_script()
        assert n_workers == 12


def test_name_in_the_nested_form_names_the_jobs(queue_of):
    with queue_of("jobqueue: {slurm: {name: atlas, cores: 1, memory: 1GB}}") as (queue, _):
        assert "#SBATCH -J atlas" in queue.job_script()


def test_a_wait_of_zero_joins_and_then_gives_up():
    with (
        LocalCluster(n_workers=0, **LOOPBACK) as empty,
        cluster.connect(scheduler=empty.scheduler_address, wait=0) as client,
        pytest.raises(fd.FacetError, match="No worker arrived"),
    ):
        wait_for_workers(client)


@pytest.mark.parametrize("in_mid_request", [False, True])
def test_a_lost_scheduler_is_explained(counts, tmp_path, monkeypatch, in_mid_request):
    """A client that loses its scheduler cancels all its futures, and its requests break off."""
    adata = fd.read(write_h5ad(counts, tmp_path / "a.h5ad"))
    with (
        LocalCluster(n_workers=1, processes=False, protocol="tcp", **LOOPBACK) as local,
        Client(local, set_as_default=False) as client,
    ):

        def cancel_all(*_):
            client.cancel([Future(key, client) for key in list(client.futures)])

        if in_mid_request:
            monkeypatch.setattr(client, "gather", Mock(side_effect=CommClosedError))
        else:
            monkeypatch.setattr(sweeps.GramSweep, "add", cancel_all)
        with pytest.raises(fd.FacetError, match=r"cancelled.*scheduler"):
            fitted(adata, client=client)
