"""What every command does around its work."""

from __future__ import annotations

import io
import sys
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import click

import facet_dask as fd
from facet_dask.cli._console import in_flags, messages
from facet_dask.cli._options import MACHINE, METHOD, READING, STORAGE, given
from facet_dask.errors import FacetError

if TYPE_CHECKING:
    from collections.abc import Iterator

    from anndata import AnnData


class Command(click.Command):
    """A command whose user's mistakes end in one message, and whose help has two parts."""

    def invoke(self, ctx: click.Context) -> Any:
        from facet_dask._process.signals import stopping_on_signals
        from facet_dask._process.startup import load_libraries

        # A name that the terminal's encoding lacks must not end a command that has done its work.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        with stopping_on_signals():
            load_libraries()
            try:
                with messages(), _loading_few_annotations():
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


def _loading_few_annotations() -> AbstractContextManager[object]:
    """A command only copies most annotations through, so it leaves more of them on disk."""
    import dask

    from facet_dask.io._carried import LOADED_SETTING

    return dask.config.set({LOADED_SETTING: dask.config.get(LOADED_SETTING, "32MB")})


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
