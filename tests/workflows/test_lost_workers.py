"""A cluster that has no running worker for a while: work goes on, or ends with an error."""

import gc
import os
import signal

import dask
import pytest
from distributed import Status
from support import SMALL, assert_same_fit, fitted, write_h5ad

import facet_dask as fd
from facet_dask._pipeline import sweeps
from facet_dask._storage.location import Location
from facet_dask._workflows.cluster import connect
from facet_dask._workflows.run import Run
from facet_dask._workflows.whole_files import fit_on_workers


@pytest.fixture
def path(counts, tmp_path):
    return write_h5ad(counts, tmp_path / "in.h5ad")


@pytest.fixture
def one_worker():
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"}),  # Restarts are slower.
        connect(workers=1, wait=120) as client,
    ):
        yield client


def doom(client, moment):
    """The workers die when they next compute a Gram matrix, or are asked for a result."""

    def arm(dask_worker):
        def die(*_, **__):
            os.kill(os.getpid(), signal.SIGKILL)

        if moment == "computing":
            sweeps.GramSweep.add = die
        else:
            dask_worker.handlers["get_data"] = die

    return client.run(arm).keys()


@pytest.mark.parametrize("moment", ["computing", "sending"])
def test_a_fit_goes_on_when_its_only_worker_is_replaced(one_worker, path, expected, moment):
    doomed = doom(one_worker, moment)
    assert_same_fit(fitted(fd.read(path)), expected, 0)
    assert doomed.isdisjoint(one_worker.nthreads())


def test_a_batch_goes_on_when_its_only_worker_is_replaced(one_worker, path, expected):
    doomed = doom(one_worker, "computing")
    run = Run(Location.of(path), Location.of(path.with_name("out.h5ad")), SMALL)
    fits = dict(fit_on_workers({0: run, 1: run}, one_worker, None))
    assert_same_fit(fits[0].adata, expected, 0)
    assert_same_fit(fits[1].adata, expected, 0)
    assert doomed.isdisjoint(one_worker.nthreads())


def test_the_wait_for_a_result_that_was_lost_is_bounded_and_ends_quietly(one_worker, path, caplog):
    doom(one_worker, "sending")
    one_worker.cluster.workers[0].status = Status.closing_gracefully  # It restarts no worker.
    with (
        dask.config.set({"facet-dask.worker-wait": 1}),
        pytest.raises(fd.FacetError, match="No worker arrived"),
    ):
        fitted(fd.read(path))
    one_worker.close()
    gc.collect()  # asyncio logs the traceback of an abandoned task when it is collected.
    assert not [record for record in caplog.records if record.name == "asyncio"]
