"""Real workers and servers, all on 127.0.0.1."""

import os

import dask
import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """Two worker processes in a folder of their own. The client is not the active one."""
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        # Or the cluster would drop a worker that restarts 15 s after an earlier one was killed.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="4GB", **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.run(os.chdir, str(tmp_path_factory.mktemp("elsewhere")))
        yield client
