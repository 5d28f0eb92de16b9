"""Progress shows where somebody is watching, and nowhere else."""

import io
import sys
import time

import dask
import nbclient
import nbformat
import pytest
from support import wait_until

from facet_dask._process import progress

CELL = """
import time
from facet_dask._process import progress
progress._SECONDS_BEFORE_SHOWING = 0
with progress.track("<b>slow</b> [step]", 4) as advance:
    advance(1)
    time.sleep(1.5)
"""


class Stream(io.StringIO):
    is_terminal = True

    def isatty(self):
        return self.is_terminal


def watch(monkeypatch, *, delay=0):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_SHOWING", delay)
    monkeypatch.setattr(progress, "_bars", progress.cache(progress._bars.__wrapped__))
    return stream


def test_a_terminal_shows_every_running_step(monkeypatch):
    stream = watch(monkeypatch)
    with progress.track("fitting"), progress.track("pass [/1]", 4) as advance:
        advance(3)
        wait_until(lambda: all(s in stream.getvalue() for s in ("Fitting", "Pass [/1]", "75%")))
    assert sys.stderr is stream


@pytest.mark.parametrize("reason", ["quick", "redirected", "turned off"])
def test_otherwise_nothing_shows(reason, monkeypatch):
    stream = watch(monkeypatch, delay=60 * (reason == "quick"))
    stream.is_terminal = reason != "redirected"
    with dask.config.set({"facet-dask.progress": reason != "turned off"}), progress.track("step"):
        time.sleep(0.1)
    assert stream.getvalue() == ""


def test_a_notebook_shows_a_bar_and_keeps_none():
    frames = []

    class Watcher(nbclient.NotebookClient):
        def process_message(self, message, *arguments):
            frames.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *arguments)

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    (output,) = Watcher(notebook, kernel_name="python3").execute().cells[0].outputs
    assert any("&lt;b&gt;slow&lt;/b&gt; [step]" in frame and "25%" in frame for frame in frames)
    assert "slow" not in str(output)
