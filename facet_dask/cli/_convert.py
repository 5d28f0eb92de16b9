"""The `convert` command."""

from __future__ import annotations

from typing import Any

import click

import facet_dask as fd
from facet_dask.cli import _options as options
from facet_dask.cli._command import Command, read_input
from facet_dask.cli._options import given, option
from facet_dask.errors import logger

_STACKED = [
    option("--layer", "Of several inputs, stack this layer, and not X."),
    option("--use-raw", "Of several inputs, stack raw.X, and not X.", bool),
]


@click.command(
    cls=Command,
    params=[
        click.Argument(["inputs"], nargs=-1, required=True, metavar="INPUT..."),
        options.output("The .zarr store."),
        *_STACKED,
        *options.READING,
        option("--overwrite", "Replace an existing output.", bool),
        *options.from_table("memory_limit"),
        options.STORAGE,
    ],
)
def convert(**values: Any) -> None:
    """Write INPUT as the Zarr store that is read fastest.

    One input keeps all that it holds. Several are stacked, with all their genes and a column `file`
    in obs. The store then has one matrix, obs, var and obsm.
    """
    from facet_dask._storage.atomic import refuse_overlap
    from facet_dask._storage.location import Location

    inputs, storage = values["inputs"], values["storage_options"]
    target = Location.of(values["output"], storage)
    refuse_overlap(target, map(Location.of, inputs))
    if len(inputs) > 1:
        chosen = given(values, [*_STACKED, *options.READING, options.STORAGE])
        adata = fd.read_joint(inputs, join="outer", **chosen)
        logger.info("Stacking one matrix of each input: X, or that of `layer` or `use_raw`.")
    elif given(values, _STACKED):
        raise click.UsageError("One input keeps all its matrices. Drop --layer and --use-raw.")
    else:
        adata = read_input(inputs[0], values)
    chosen = {name: values[name] for name in ("memory_limit", "storage_options")}
    fd.convert(adata, values["output"], overwrite=bool(values["overwrite"]), **chosen)
    logger.info("Wrote %d cells x %d genes to %s.", *adata.shape, target)
