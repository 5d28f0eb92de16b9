"""Progress bars, in a terminal or a notebook, for the steps that take long enough to need one."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

import dask

from facet_dask._process.scope import process_wide

if TYPE_CHECKING:
    from rich.progress import Progress

Advance: TypeAlias = Callable[[int], object]

_SECONDS_BEFORE_SHOWING = 1.0
_SECONDS_BETWEEN_FRAMES = 0.25


@contextmanager
def track(name: str, total: int | None = None) -> Iterator[Advance]:
    """Show a step while it runs. Any thread may call the yielded function with the parts done."""
    if not (_in_notebook() or _in_terminal()) or not dask.config.get("facet-dask.progress", True):
        yield lambda _: None
        return
    with _showing():
        task = _bars().add_task(name[:1].upper() + name[1:], total=total)

        def advance(n_parts: int) -> None:
            with suppress(KeyError):  # A thread may outlive a step that failed.
                _bars().advance(task, n_parts)

        try:
            yield advance
        finally:
            _bars().remove_task(task)


def _in_terminal() -> bool:
    # While bars show, rich stands in for the stream, and its stand-in may deny being a terminal.
    stream = getattr(sys.stderr, "rich_proxied_file", sys.stderr)
    return stream is not None and stream.isatty()


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@cache
def _bars() -> Progress:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
    )


@process_wide
def _showing() -> Iterator[None]:
    """Draw all running steps from one thread, which starts late so that quick work shows none."""
    _bars()
    finished = threading.Event()
    draw = _draw_in_notebook if _in_notebook() else _draw_in_terminal
    thread = threading.Timer(_SECONDS_BEFORE_SHOWING, draw, [finished])
    thread.daemon = True
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.cancel()
        thread.join()


def _draw_in_terminal(finished: threading.Event) -> None:
    from rich.live import Live

    with Live(_bars(), console=_bars().console, transient=True, redirect_stdout=False):
        finished.wait()


def _draw_in_notebook(finished: threading.Event) -> None:
    """Update one output in place. rich's own way needs ipywidgets."""
    from IPython.display import HTML, display

    output = display(HTML(""), display_id=True)
    while not finished.is_set():
        output.update(_bars().make_tasks_table(_bars().tasks))
        finished.wait(_SECONDS_BETWEEN_FRAMES)
    output.update(HTML(""))
