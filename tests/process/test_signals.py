"""A signal ends a command promptly and quietly, and leaves no draft and no process."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from support import wait_until, write_h5ad

import facet_dask as fd
from facet_dask._process.signals import keeping_handlers

STUBBORN = """
import os, signal, sys, threading, time
from facet_dask._process.signals import on_stop, stopping_on_signals, uninterrupted

def write_on():
    while True:
        os.makedirs("draft/more", exist_ok=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_IGN if "nohup" in sys.argv else signal.SIG_DFL)
with stopping_on_signals(), on_stop("draft", lambda: os.mkdir("told")):
    os.mkdir("draft")
    threading.Thread(target=write_on, daemon=True).start()
    try:
        with uninterrupted():
            signal.raise_signal(signal.Signals[sys.argv[1]])
            os.mkdir("committed")
    except BaseException:
        pass
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_waits_for_a_commit_and_then_nothing_can_stop_it(name):
    done = python(STUBBORN, name)
    assert (done.returncode, done.stderr) == (128 + signal.Signals[name], f"Stopped by {name}.\n")
    assert sorted(os.listdir()) == ["committed", "told"]


def test_a_hangup_is_still_ignored_under_nohup():
    assert python(STUBBORN, "SIGHUP", "nohup").returncode == 0


def test_a_stopped_conversion_keeps_the_earlier_store(counts):
    fd.convert(counts[:10], "out.zarr")
    write_h5ad(counts, "in.h5ad")
    script = (
        "import signal; from facet_dask.io import _convert; from facet_dask.cli import main; "
        "_convert._Appender.close = lambda _: signal.raise_signal(signal.SIGTERM); main()"
    )
    done = python(script, "convert", "in.h5ad", "-o", "out.zarr", "--overwrite")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (143, "Stopped by SIGTERM.")
    assert sorted(os.listdir()) == ["in.h5ad", "out.zarr"]
    assert fd.read("out.zarr").n_obs == 10


@pytest.mark.parametrize("workers", [[], ["--workers", "2"]])
def test_ctrl_c_ends_a_batch_and_its_workers(counts, tmp_path, workers):
    for number in range(30):
        write_h5ad(counts, f"{number}.h5ad")
    command = [sys.executable, "-m", "facet_dask", "batch", "*.h5ad", "-o", "out", *workers]
    with (log := tmp_path / "log").open("w") as file:
        batch = psutil.Popen(
            command,
            stderr=file,
            env=os.environ | {"DASK_NUM_WORKERS": "2"},
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        wait_until(lambda: ": fitted" in log.read_text() or batch.poll() is not None, 300)
        children = batch.children(recursive=True)
        os.killpg(batch.pid, signal.SIGINT)  # As a terminal does.
        assert batch.wait(20) == 130
        assert len(children) >= 2
        assert not [child for child in children if child.is_running()]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(batch.pid, signal.SIGKILL)
    assert log.read_text().endswith("Stopped by SIGINT.\n")
    assert "Traceback" not in log.read_text()
    assert not list(tmp_path.glob("out/.*partial*"))


def test_a_signal_cancels_the_jobs_in_a_queue(tmp_path, monkeypatch):
    """The queue never runs them, so the command is still waiting for its first worker."""
    for name, action in {"sbatch": "echo 17", "scancel": 'echo "$@" > cancelled'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{action}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "queue.yaml").write_text("type: slurm\ncores: 1\nmemory: 1GB")
    script = (
        "import signal; from facet_dask._workflows import cluster; from facet_dask.cli import main;"
        " cluster.wait_for_workers = lambda _: signal.raise_signal(signal.SIGTERM); main()"
    )
    done = python(script, "demo", "--cluster", "queue.yaml")
    assert (done.returncode, done.stderr) == (143, "Stopped by SIGTERM.\n")
    assert (tmp_path / "cancelled").read_text() == "17\n"


def test_a_library_cannot_take_ctrl_c_over():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with keeping_handlers():
        signal.signal(signal.SIGINT, lambda *_: sys.exit())
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
