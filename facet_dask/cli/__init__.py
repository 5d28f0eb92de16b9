"""The `facet-dask` command. Heavy imports wait until a command runs, so that help is instant."""

from __future__ import annotations

import click

from facet_dask._version import __version__
from facet_dask.cli import _batch, _convert, _demo, _fit, _studies, _tools


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="facet-dask")
def main() -> None:
    """Sparse gene programmes from single-cell counts of any size.

    Try `facet-dask demo`, and then `facet-dask run COUNTS.h5ad -o RESULT.h5ad`.
    """


for _command in (
    _fit.run,
    _fit.plan,
    _fit.tune,
    _demo.demo,
    _batch.batch,
    _studies.compare,
    _studies.recurrent,
    _tools.project,
    _tools.report,
    _tools.export,
    _convert.convert,
):
    main.add_command(_command)
