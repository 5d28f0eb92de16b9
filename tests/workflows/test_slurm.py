"""A real single-node SLURM."""

import getpass
import os
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import anndata as ad
import psutil
import pytest
from support import (
    SMALL_FLAGS,
    assert_same_fit,
    cli,
    free_port,
    program,
    running,
    wait_until,
    write_h5ad,
)

from facet_dask._workflows import cluster

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MpiDefault=none
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes={host} Default=YES State=UP
"""


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    munged, slurmctld, slurmd = map(program, ("munged", "slurmctld", "slurmd"))
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().split(".")[0]
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    values = {
        "host": host,
        "ports": (free_port(), free_port()),
        "user": getpass.getuser(),
        "folder": folder,
    }
    (folder / "slurm.conf").write_text(CONFIGURATION.format(**values))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "SLURM_CONF", str(folder / "slurm.conf")
        )
        stack.enter_context(
            running(munged, "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        )
        wait_until((folder / "munge.socket").exists)
        stack.enter_context(running(slurmctld, "-D"))
        stack.enter_context(running(slurmd, "-D"))
        wait_until(lambda: output_of("sinfo", "-h", "-o", "%T") == "idle")
        yield


@pytest.fixture
def configure(slurm, counts, tmp_path, monkeypatch):
    """Writes the recipe of `cluster/`, sized for this node, with further lines."""
    recipe = (Path(__file__).parents[2] / "cluster/slurm.yaml").read_text().splitlines()
    monkeypatch.chdir(tmp_path)
    write_h5ad(counts, "in.h5ad")

    def write(**changes):
        changes = {"cores": 1, "memory": "2GB", "interface": "null", **changes}
        kept = [line for line in recipe if line.split(":")[0] not in changes]
        Path("slurm.yaml").write_text("\n".join(kept + [f"{k}: {v}" for k, v in changes.items()]))
        return [
            "run",
            "in.h5ad",
            "-o",
            "out.h5ad",
            *SMALL_FLAGS,
            "--cluster",
            "slurm.yaml",
            "--wait",
            90,
        ]

    yield write
    wait_until(lambda: not output_of("squeue", "-h"))


def test_a_fit_starts_with_the_jobs_that_the_queue_has_room_for(configure, expected):
    said = cli(*configure(jobs=3, queue="main"))
    assert "of 3 workers" in said
    assert_same_fit(ad.read_h5ad("out.h5ad"), expected, 0)


def test_scheduler_dashboard_and_workers_listen_on_loopback(configure):
    configure(jobs=1, queue="main")
    with cluster.connect(cluster="slurm.yaml", wait=90) as client:
        (worker,) = client.run(os.getpid).values()
        processes = psutil.Process(), psutil.Process(worker), psutil.Process(worker).parent()
        listening = [
            c for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


def test_a_refusal_comes_with_the_message_of_the_queue(configure):
    said = cli(*configure(jobs=1, queue="nowhere"), ok=False)
    assert "refused the job" in said
    assert "Invalid partition" in said
    assert "Waiting" not in said
