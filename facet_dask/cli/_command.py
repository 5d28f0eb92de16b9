"""What every command does around its work."""

from __future__ import annotations

import atexit
import gc
import signal
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

import facet_dask as fd
from facet_dask.cli._console import in_flags, messages, progress_bars
from facet_dask.cli._options import MACHINE, METHOD, READING, STORAGE, given
from facet_dask.errors import FacetError

if TYPE_CHECKING:
    from collections.abc import Iterator

    from anndata import AnnData


class Command(click.Command):
    """A command whose user's mistakes end in one message, and whose help has two parts."""

    def invoke(self, ctx: click.Context) -> Any:
        _load_libraries()
        with ExitStack() as stack:
            stack.enter_context(messages())
            if sys.stderr.isatty():
                stack.enter_context(progress_bars())
            if threading.current_thread() is threading.main_thread():
                # A queue ends a job with SIGTERM. As an exception, it lets drafts be removed.
                previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, signal.SIGTERM, previous)
            try:
                return super().invoke(ctx)
            except FacetError as error:
                raise click.ClickException(in_flags(str(error))) from None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": [], "Machine": [], "Method": []}
        for param in self.get_params(ctx):
            title = "Method" if param in METHOD else "Machine" if param in MACHINE else "Options"
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections[title].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


@cache
def _load_libraries() -> None:
    """Import the heavy libraries, and keep the garbage collector away from their objects.

    They live as long as the process. Searching them for garbage, as they are made and again at
    exit, takes longer than a small fit.
    """
    gc.disable()
    try:
        import_module("facet_dask._workflows.run")
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)  # numba imports much more when the first kernel runs.


def read_input(path: str, values: dict[str, Any]) -> AnnData:
    return fd.read(path, **given(values, [*READING, STORAGE]))


@contextmanager
def machine(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The `client` and `memory_limit` that the machine options ask for."""
    from facet_dask._workflows.cluster import connect

    chosen = given(values, MACHINE)
    limit = chosen.pop("memory_limit", None)
    with connect(**chosen, limit=limit) as client:
        yield {"client": client, "memory_limit": limit}
