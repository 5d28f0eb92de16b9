"""Commands for studies of several samples: compare and recurrent."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import facet_dask as fd
from facet_dask._options.option import as_names
from facet_dask.cli import _options as options
from facet_dask.cli._command import Command, machine, read_input
from facet_dask.cli._console import print_table
from facet_dask.cli._options import given, option
from facet_dask.errors import FacetError, logger, respell, reworded

if TYPE_CHECKING:
    from collections.abc import Sequence
    from contextlib import AbstractContextManager

    from anndata import AnnData

    from facet_dask._storage.location import Location

_ROWS_SHOWN = 20
_FIGURE_SUFFIXES = ".png", ".pdf", ".svg"
_FIGURE = option("--figure", "Also draw the result, as PNG, PDF or SVG.", metavar="PATH")
_SAMPLE = option("--sample", "The obs column of replicates, such as the donor.", required=True)
STUDY = [
    option("--groupby", "obs columns to describe the programmes by.", options.NAMES),
    option(
        "--sample",
        "The obs column of samples, such as the donor. Stability then splits by sample, and "
        "programmes that one sample carries are flagged.",
    ),
]
_DESIGN = [
    option("--condition", "The obs column to test: labels or numbers.", required=True),
    _SAMPLE,
    option("--reference", "The level that the others are compared with.", metavar="LEVEL"),
    option("--within", "Compare in each group of this obs column, such as the cell type."),
    option("--covariates", "obs columns to adjust for.", options.NAMES),
    option("--min-cells", "The fewest cells with which a sample counts.  [default: 5]", int),
    option("--moderate/--no-moderate", "Weigh samples, and moderate variances.", bool),
    options.KEY,
]


@click.command(
    cls=Command,
    params=[
        click.Argument(["result"]),
        options.output("Also write the whole table, as CSV or TSV.", required=False),
        *_DESIGN,
        _FIGURE,
        options.STORAGE,
    ],
)
def compare(**values: Any) -> None:
    """Test which programmes of RESULT change with a condition, with the sample as the unit."""
    from facet_dask._storage.atomic import check_writable, refuse_overlap
    from facet_dask._storage.location import Location
    from facet_dask.io._export import delimiter_of

    storage, figure = values["storage_options"], _figure_target(values)
    if target := values["output"] and Location.of(values["output"], storage):
        delimiter_of(target)
        check_writable(target)
    adata = read_input(values["result"], values)
    with _in_flags(_DESIGN):
        table = fd.tl.compare(adata, **given(values, _DESIGN))
    if target:
        inputs = values["result"], _input_of(adata, values["key"])
        refuse_overlap(target, [Location.of(path, storage) for path in inputs if path])
        fd.export(table, values["output"], storage_options=storage)
    shown = table.dropna().nsmallest(_ROWS_SHOWN, "p_value")
    print_table(shown.drop(columns=["p_value"] + ["group"] * (not values["within"])))
    counts = (table["fdr"] < 0.05).sum(), table["fdr"].count()
    logger.info("%d of %d tests have an FDR below 0.05. The strongest are shown.", *counts)
    if target:
        logger.info("Wrote %s.", target)
    if figure:
        _draw(fd.pl.effects, table, figure, adata=adata, key=values["key"])


_RULE = [
    option("--sample", "The obs column of samples.  [default: the files]"),
    option("--min-samples", "In how many a programme must be found.  [default: 2 to 5]", int),
    option("--min-cells", "The fewest cells with which a sample is fitted.  [default: 50]", int),
    option("--min-similarity", "The cosine from which programmes are one.  [default: 0.3]", float),
    option("-n --n-comps", "Programmes in each sample; by default, the data choose.", int),
    option("-k --genes-per-comp", "Genes in a programme; by default, the data choose.", int),
]
_PREPARATION = [*options.MATRIX, *(o for o in options.DATA if o.name != "batch_key")]
_PREPARATION += [*(o for o in options.METHOD if o.name == "rng"), options.KEY_ADDED]


@click.command(
    cls=Command,
    params=[
        click.Argument(["inputs"], nargs=-1, required=True, metavar="INPUT..."),
        options.output("The result: an .h5ad or .zarr without the matrix."),
        option("--report", "Also write an HTML report.", metavar="PAGE"),
        _FIGURE,
        *_RULE,
        *_PREPARATION,
        *options.READING,
        options.OVERWRITE,
        options.STORAGE,
        *options.MACHINE,
    ],
)
def recurrent(**values: Any) -> None:
    """Find programmes in each sample alone, and keep those that recur.

    INPUT is one file with a column of samples; or several files, a quoted glob or a sample sheet.
    Other commands find the result with `--key recurrent`.
    """
    from facet_dask._report import check_page
    from facet_dask._storage.location import Location
    from facet_dask.io._manifest import entries, expand
    from facet_dask.io._write import check_output

    storage, overwrite = values["storage_options"], bool(values["overwrite"])
    target, figure = Location.of(values["output"], storage), _figure_target(values)
    files = [file for path in values["inputs"] for file in expand(Location.of(path, storage))]
    sources = [entry.source for file in files for entry in entries(file)]
    check_output(target, [*files, *sources], overwrite=overwrite)
    if values["report"]:
        check_page(Location.of(values["report"], storage))
    chosen = given(values, [*_RULE, *_PREPARATION])
    if len(sources) > 1:
        matrix = {name: chosen.pop(name) for name in ("layer", "use_raw") if name in chosen}
        reading = given(values, [*options.READING, options.STORAGE])
        adata = fd.read_joint([file.url for file in files], **matrix, **reading)
    elif "sample" in chosen:
        adata = read_input(files[0].url, values)
    else:
        raise click.UsageError("Name the column of samples with --sample, or give several files.")
    with machine(values) as resources, _in_flags(_RULE):
        fd.tl.recurrent(adata, **chosen, **resources)
    fd.write(adata, values["output"], overwrite=overwrite, storage_options=storage)
    key = values["key_added"] or "recurrent"
    table = fd.get.programmes(adata, n_genes=8, key=key).reset_index()
    print_table(table[["component", "n_samples", "top_genes", "best_match", "flags"]])
    logger.info("Wrote %s. Other commands find the result with --key %s.", target, key)
    if values["report"]:
        fd.write_report(adata, values["report"], key=key, storage_options=storage)
    if figure:
        _draw(fd.pl.recurrence, adata, figure, key=key)


def study_of(values: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Run` that the flags of a study give."""
    return {"sample": values["sample"], "groupby": as_names(values["groupby"])}


def print_explanations(adata: AnnData, columns: Sequence[str], key: str) -> None:
    table = fd.get.programmes(adata, columns, key=key).reset_index()
    print_table(table.filter(regex="^(component|name|r2_.*|explained_by|top_group|direction)$"))


def _input_of(adata: AnnData, key: str) -> str | None:
    from facet_dask._annotated.results import Result

    return Result.of(adata, key).input


def _in_flags(own: Sequence[click.Option]) -> AbstractContextManager[None]:
    """Have the library's messages name a command's own options as its flags."""
    flags = {flag.name: flag.opts[-1] for flag in own}
    return reworded(
        lambda text: respell(text, lambda name, value: None if value else flags.get(name))
    )


def _figure_target(values: dict[str, Any]) -> Location | None:
    from facet_dask._storage.atomic import check_writable
    from facet_dask._storage.location import Location

    if not values["figure"]:
        return None
    target = Location.of(values["figure"], values["storage_options"])
    if not target.name.lower().endswith(_FIGURE_SUFFIXES):
        raise FacetError(f"The figure {target} must end in .png, .pdf or .svg.")
    check_writable(target)
    return target


def _draw(plot: Any, data: Any, target: Location, **settings: Any) -> None:
    from matplotlib import pyplot

    from facet_dask._storage.atomic import staged

    pyplot.switch_backend("agg")
    figure = plot(data, show=False, **settings).figure
    with staged(target) as draft:
        kind = Path(target.name).suffix[1:]
        figure.savefig(draft.url, format=kind, dpi=300, bbox_inches="tight")
    pyplot.close(figure)
    logger.info("Wrote %s.", target)
