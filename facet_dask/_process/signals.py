"""What SIGINT, SIGTERM and SIGHUP do: they end a command at once, but never in mid-commit.

A command does not turn a signal into an exception. A library can swallow that, and other threads
would write on while it unwinds. The process is replaced by `cleanup.py`, which ends every thread.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any, TypeVar

from facet_dask._process import cleanup

_T = TypeVar("_T")
_SIGNALS = [number for number in signal.Signals if number.name in {"SIGINT", "SIGTERM", "SIGHUP"}]
_SECONDS_FOR_ACTIONS = 10
_CLEAR_LINE_AND_SHOW_CURSOR = "\r\x1b[2K\x1b[?25h"

# A signal waits for this lock and keeps it, so that no thread starts or commits an output later.
_committing = threading.RLock()
_leftovers: list[str | Callable[[], object]] = []


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Let a signal end the process, with the status 128 plus its number."""
    with _handled_by(_stop, lambda _: True):
        yield


@contextmanager
def on_stop(*leftovers: str | Callable[[], object]) -> Iterator[None]:
    """Name paths to remove, and functions to call, if a signal ends the command meanwhile."""
    with _committing:
        _leftovers.extend(leftovers)
    try:
        yield
    finally:
        for leftover in leftovers:
            _leftovers.remove(leftover)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold signals back during the few steps in which a new output takes an old one's place."""
    with _postponed(lambda _: True), _committing:
        yield


@contextmanager
def interrupted_between_steps() -> Iterator[Callable[[], None]]:
    """Hold back a signal that would raise an exception, until the yielded function is called."""
    with _postponed(lambda handler: callable(handler) and handler is not _stop) as deliver:
        yield deliver


@contextmanager
def keeping_handlers() -> Iterator[None]:
    """Undo what a library does to the signals. dask-jobqueue makes Ctrl-C exit with status 0."""
    with _postponed(lambda _: True):
        yield


def with_sheltered_children(start: Callable[[], _T]) -> _T:
    """Call `start`, whose processes will not hear the terminal's signals. `_stop` ends them."""

    def sheltered() -> _T:
        if sys.platform != "win32":
            # The tracker frees the semaphores of killed children, and would warn of each.
            filters = os.environ.get("PYTHONWARNINGS"), f"ignore:::{resource_tracker.__name__}"
            os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
            resource_tracker.ensure_running()  # Starting it unblocks SIGINT, so it goes first.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        return start()

    with ThreadPoolExecutor(1) as thread:  # Threads and processes inherit its mask.
        return thread.submit(sheltered).result()


@contextmanager
def _handled_by(
    handler: Callable[[int, Any], None], replaces: Callable[[Any], bool]
) -> Iterator[dict[int, Any]]:
    """Yield the handlers that were replaced. A signal that is ignored, as by nohup, stays so."""
    previous: dict[int, Any] = {}
    try:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            current = signal.getsignal(number)
            if current not in (signal.SIG_IGN, None) and replaces(current):
                previous[number] = current
                signal.signal(number, handler)
        yield previous
    finally:
        for replaced, current in previous.items():
            signal.signal(replaced, current)


@contextmanager
def _postponed(applies_to: Callable[[Any], bool]) -> Iterator[Callable[[], None]]:
    received: list[int] = []

    def deliver() -> None:
        if received:
            number = received.pop()
            previous[number](number, None)

    try:
        with _handled_by(lambda number, _: received.append(number), applies_to) as previous:
            yield deliver
    finally:
        for number in received:
            signal.raise_signal(number)


def _stop(number: int, _frame: Any) -> None:
    for other in _SIGNALS:
        signal.signal(other, signal.SIG_IGN)
    with suppress(OSError):  # After SIGHUP there is no terminal.
        reset = _CLEAR_LINE_AND_SHOW_CURSOR * os.isatty(2)
        os.write(2, f"{reset}Stopped by {signal.Signals(number).name}.\n".encode())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Other threads are about to see errors.
    _committing.acquire()
    leftovers = list(_leftovers)
    _call_all([action for action in leftovers if callable(action)])
    for child in multiprocessing.active_children():
        child.kill()
    arguments = [str(128 + number), *(path for path in leftovers if isinstance(path, str))]
    if sys.platform != "win32":
        with suppress(OSError):
            os.execv(sys.executable, [sys.executable, "-I", "-S", cleanup.__file__, *arguments])
    cleanup.main(*arguments)


def _call_all(actions: list[Callable[[], object]]) -> None:
    """Call each in a thread: one may need a lock that the interrupted code holds."""
    threads = [threading.Thread(target=action, daemon=True) for action in actions]
    deadline = time.monotonic() + _SECONDS_FOR_ACTIONS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
