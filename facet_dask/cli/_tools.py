"""Commands that work from a result."""

from __future__ import annotations

from typing import Any

import click

import facet_dask as fd
from facet_dask.cli import _options as options
from facet_dask.cli._command import Command, machine, read_input
from facet_dask.cli._console import print_table
from facet_dask.cli._options import given, option
from facet_dask.errors import logger

_TABLES = ["genes", "programmes", "scores", "network", "associations", "enrichment", "correlations"]


@click.command(
    cls=Command,
    params=[
        click.Argument(["result"]),
        click.Argument(["input"]),
        options.output("The scores: an .h5ad or .zarr without the matrix."),
        *options.MATRIX,
        *options.READING,
        options.KEY,
        options.KEY_ADDED,
        options.OVERWRITE,
        options.STORAGE,
        *options.MACHINE,
    ],
)
def project(**values: Any) -> None:
    """Score the cells of INPUT with the programmes in RESULT."""
    import pandas as pd

    from facet_dask._annotated.results import Result
    from facet_dask._storage.location import Location
    from facet_dask.io._write import check_output

    storage, overwrite = values["storage_options"], bool(values["overwrite"])
    target, *inputs = (Location.of(values[n], storage) for n in ("output", "result", "input"))
    check_output(target, inputs, overwrite=overwrite)
    reference, adata = (read_input(values[name], values) for name in ("result", "input"))
    chosen = given(values, [*options.MATRIX, options.KEY, options.KEY_ADDED])
    with machine(values) as resources:
        fd.tl.project(adata, reference, **chosen, **resources)
    fd.write(adata, values["output"], overwrite=overwrite, storage_options=storage)
    result = Result.of(adata, values["key_added"] or values["key"])
    print_table(pd.DataFrame({"programme": result.names, "coverage": result.coverage}))
    logger.info("Wrote %s.", target)


@click.command(
    cls=Command,
    params=[
        click.Argument(["result"]),
        options.output("The HTML page."),
        option("--groupby", "obs columns to compare the programmes with.", options.NAMES),
        options.KEY,
        options.STORAGE,
    ],
)
def report(**values: Any) -> None:
    """Write RESULT as one self-contained web page."""
    chosen = {name: values[name] for name in ("groupby", "key", "storage_options")}
    fd.write_report(read_input(values["result"], values), values["output"], **chosen)


@click.command(
    cls=Command,
    params=[
        click.Argument(["result"]),
        options.output("A .csv or .tsv file; or a .gmt file, for the genes as sets."),
        option(
            "--table",
            "What to write. correlations needs the counts: a result added in place.",
            _TABLES,
            default="genes",
            show_default=True,
        ),
        option("--obs", "obs columns, for programmes and associations.", options.NAMES),
        option("--gene-sets", "A GMT file, for enrichment.", metavar="FILE"),
        options.KEY,
        options.STORAGE,
    ],
)
def export(**values: Any) -> None:
    """Write a table of RESULT for a spreadsheet or another tool."""
    from facet_dask._annotated.results import Result
    from facet_dask._storage.atomic import refuse_overlap
    from facet_dask._storage.location import Location

    table, key = values["table"], values["key"]
    if table == "enrichment" and not values["gene_sets"]:
        raise click.UsageError("--table enrichment needs --gene-sets.")
    data = read_input(values["result"], values)
    inputs = Result.of(data, key).input, values["gene_sets"]
    refuse_overlap(Location.of(values["output"]), map(Location.of, filter(None, inputs)))
    if table != "genes":
        make = fd.tl.correlate if table == "correlations" else getattr(fd.get, table)
        extra = {"programmes": "obs", "associations": "obs", "enrichment": "gene_sets"}.get(table)
        data = make(data, key=key, **({extra: values[extra]} if extra else {}))
    fd.export(data, values["output"], key=key, storage_options=values["storage_options"])
