"""Commands that work from a result."""

from __future__ import annotations

from typing import Any

import click

import facet_dask as fd
from facet_dask.cli import _options as options
from facet_dask.cli._command import Command, machine, read_input
from facet_dask.cli._console import print_table
from facet_dask.cli._options import given, option
from facet_dask.errors import collected_warnings, logger

_TABLES = ["genes", "members", "programmes", "scores", "network", "associations", "enrichment"]
_TABLES += ["correlations", "starcat"]


@click.command(
    cls=Command,
    params=[
        click.Argument(["result"]),
        click.Argument(["input"]),
        options.output("The scores: an .h5ad or .zarr without the matrix."),
        option(
            "--programmes", "Which of the sets or spectra to score.  [default: all]", options.NAMES
        ),
        option("--gene-map", "A table of two columns: INPUT's genes and RESULT's.", metavar="FILE"),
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
    """Score the cells of INPUT with the programmes in RESULT.

    RESULT may also be a GMT file, spectra of cNMF or starCAT, or a shipped collection of gene sets:
    hallmark or 3ca.
    """
    import pandas as pd

    from facet_dask._annotated.gene_map import read_gene_map
    from facet_dask._annotated.results import Result
    from facet_dask._storage.location import Location
    from facet_dask.io._programmes import names_programmes
    from facet_dask.io._storable import storable_annotations
    from facet_dask.io._write import check_output

    storage, overwrite = values["storage_options"], bool(values["overwrite"])
    target, *inputs = (Location.of(values[n], storage) for n in ("output", "result", "input"))
    check_output(target, inputs, overwrite=overwrite)
    if names_programmes(values["result"]):
        reference = fd.read_programmes(
            values["result"], values["programmes"], storage_options=storage
        )
    elif values["programmes"]:
        raise click.UsageError("--programmes chooses among gene sets or spectra, not in a result.")
    else:
        reference = fd.read(values["result"], storage_options=storage)
    adata = read_input(values["input"], values)
    chosen = given(values, [*options.MATRIX, options.KEY, options.KEY_ADDED])
    if values["gene_map"]:
        chosen["gene_map"] = read_gene_map(Location.of(values["gene_map"], storage))
    with collected_warnings():
        storable_annotations(adata, zarr=target.is_zarr)  # What cannot be written is said first.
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
        option("--title", "The name of the data."),
        options.KEY,
        options.STORAGE,
    ],
)
def report(**values: Any) -> None:
    """Write RESULT as one self-contained web page."""
    chosen = {name: values[name] for name in ("groupby", "title", "key", "storage_options")}
    fd.write_report(read_input(values["result"], values), values["output"], **chosen)


@click.command(
    cls=Command,
    params=[
        click.Argument(["result"]),
        options.output("A .csv or .tsv file; or a .gmt file, for the genes as sets."),
        option(
            "--table",
            "What to write. correlations needs the counts: a result added in place. starcat is a "
            "reference for starCAT, as .tsv.",
            _TABLES,
            default="genes",
            show_default=True,
        ),
        option("--obs", "obs columns, for programmes and associations.", options.NAMES),
        option(
            "--gene-sets",
            "A GMT file, for enrichment.  [default: the shipped sets]",
            metavar="FILE",
        ),
        options.KEY,
        options.STORAGE,
    ],
)
def export(**values: Any) -> None:
    """Write a table of RESULT for a spreadsheet or another tool."""
    from facet_dask._annotated.results import Result
    from facet_dask._storage.atomic import refuse_overlap
    from facet_dask._storage.location import Location

    table, key, storage = values["table"], values["key"], values["storage_options"]
    data = read_input(values["result"], values)
    inputs = Result.of(data, key).input, values["gene_sets"]
    refuse_overlap(Location.of(values["output"]), map(Location.of, filter(None, inputs)))
    if table == "enrichment":
        data = fd.get.enrichment(data, values["gene_sets"], key=key, storage_options=storage)
    elif table in ("programmes", "associations"):
        data = getattr(fd.get, table)(data, values["obs"], key=key)
    elif table not in ("genes", "starcat"):
        data = (fd.tl.correlate if table == "correlations" else getattr(fd.get, table))(
            data, key=key
        )
    layout: Any = "starcat" if table == "starcat" else "auto"
    fd.export(data, values["output"], layout=layout, key=key, storage_options=storage)
