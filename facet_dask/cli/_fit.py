"""Commands that fit one input: run, plan and tune."""

from __future__ import annotations

from typing import Any

import click

import facet_dask as fd
from facet_dask.cli import _options as options
from facet_dask.cli._command import Command, machine, read_input
from facet_dask.cli._console import print_programmes, print_table
from facet_dask.cli._options import given, option
from facet_dask.cli._studies import STUDY, print_explanations, study_of
from facet_dask.errors import logger


@click.command(
    cls=Command,
    params=[
        click.Argument(["input"]),
        options.output("The result: an .h5ad or .zarr without the matrix.", required=False),
        option(
            "--report",
            "Also measure stability and members, and write an HTML report.",
            is_flag=False,
            flag_value="",
            metavar="[PAGE]",
        ),
        options.STABILITY,
        *STUDY,
        *options.FIT,
        options.KEY_ADDED,
        option(
            "--inplace",
            "Add the results to INPUT, or to an existing output, and keep its matrix.",
            bool,
        ),
        options.OVERWRITE,
        option(
            "--checkpoint",
            "Where finished passes wait.  [default: beside the output]",
            metavar="FOLDER",
        ),
        options.STORAGE,
        *options.MACHINE,
    ],
)
def run(**values: Any) -> None:
    """Find gene programmes in INPUT.

    INPUT is h5ad, Zarr, 10x h5, a 10x folder, loom, CSV or TSV, as a path or a URL. If a run is
    interrupted, the same command resumes it.
    """
    from facet_dask._report import check_page, page_beside
    from facet_dask._storage.location import Location
    from facet_dask._workflows.run import Run

    source = Location.of(values["input"], values["storage_options"])
    if values["output"] is None and not values["inplace"]:
        raise click.UsageError("Give --output, or --inplace.")
    job = Run(
        source,
        Location.of(values["output"] or values["input"], values["storage_options"]),
        given(values, [*options.FIT, options.KEY_ADDED]),
        **study_of(values),
        report=values["report"] is not None,
        stability=bool(values["stability"]),
        inplace=bool(values["inplace"]),
        overwrite=bool(values["overwrite"]),
    )
    job.check()
    if (page := values["report"]) == "":
        page = page_beside(job.target, overwrite=job.overwrite)
    if page:
        check_page(Location.of(page, values["storage_options"]))
    if not source.remote:  # Before a cluster is started for nothing.
        source.size()
    with machine(values) as resources:
        adata = job.execute(**resources, checkpoint=values["checkpoint"])
    print_programmes(adata, job.key)
    if job.groupby:
        print_explanations(adata, job.groupby, job.key)
    logger.info("Wrote %s.", job.target)
    if page:
        storage = values["storage_options"]
        fd.write_report(adata, page, groupby=job.groupby, key=job.key, storage_options=storage)


@click.command(
    cls=Command, params=[click.Argument(["input"]), *options.FIT, options.STORAGE, *options.MACHINE]
)
def plan(**values: Any) -> None:
    """Show how `run` would go: route, passes, memory and scratch space."""
    adata = read_input(values["input"], values)
    chosen = given(values, (o for o in options.FIT if o not in options.READING))
    with machine(values) as resources:
        for name, value in fd.tl.plan(adata, **chosen, **resources).items():
            click.echo(f"{name:<16} {value}")


@click.command(
    cls=Command,
    params=[
        click.Argument(["input"]),
        options.output("Also write the table, as CSV or TSV.", required=False),
        *options.TUNE,
        *options.READING,
        options.STORAGE,
        *options.MACHINE,
    ],
)
def tune(**values: Any) -> None:
    """Compare numbers of programmes and of genes, and recommend one setting."""
    from facet_dask._storage.atomic import check_writable, refuse_overlap
    from facet_dask._storage.location import Location
    from facet_dask.io._export import delimiter_of

    if values["output"]:
        target = Location.of(values["output"])
        refuse_overlap(target, [Location.of(values["input"])])
        delimiter_of(target)
        check_writable(target)
    adata = read_input(values["input"], values)
    with machine(values) as resources:
        table = fd.tl.tune(adata, **given(values, options.TUNE), **resources)
    print_table(table)
    if values["output"]:
        fd.export(table, values["output"], storage_options=values["storage_options"])
