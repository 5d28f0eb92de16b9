"""The `batch` command."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import click

import facet_dask as fd
from facet_dask.cli import _options as options
from facet_dask.cli._command import Command, machine
from facet_dask.cli._console import in_flags, print_table
from facet_dask.cli._options import given, option
from facet_dask.cli._studies import STUDY, study_of
from facet_dask.errors import FacetError, format_list, logger

if TYPE_CHECKING:
    from facet_dask._storage.location import Location
    from facet_dask._workflows.run import Run

_SUMMARY = "summary.csv"
_RESULTS = (".facet.h5ad", ".facet.zarr", ".facet.html")


@click.command(
    cls=Command,
    params=[
        click.Argument(["inputs"], nargs=-1, required=True, metavar="INPUT..."),
        options.output("The folder for the results and summary.csv."),
        option(
            "--joint", "Fit one model to all files. `--batch-key file` makes each a batch.", bool
        ),
        option(
            "--report",
            "Also measure stability and members, and write a report for each file.",
            bool,
        ),
        option(
            "--format", "The results' format.", ["h5ad", "zarr"], default="h5ad", show_default=True
        ),
        options.STABILITY,
        *STUDY,
        *options.FIT,
        options.OVERWRITE,
        options.STORAGE,
        *options.MACHINE,
    ],
)
def batch(**values: Any) -> None:
    """Find gene programmes in many files.

    Each INPUT is a path, a quoted glob, or a CSV or TSV manifest. A manifest has a column `input`,
    and may have `name` and any option that says how to read, prepare or fit a file. Its other
    columns, such as the donor, become annotations of that file's cells. One bad file does not stop
    the others, and a second run skips what is finished and unchanged.
    """
    import pandas as pd

    from facet_dask._report import page_beside
    from facet_dask._storage.atomic import check_writable, refuse_foreign, refuse_overlap
    from facet_dask._storage.location import Location
    from facet_dask._workflows.batch import fit_each, fit_jointly

    storage = values["storage_options"]
    folder = Location.of(values["output"], storage)
    summary = folder / _SUMMARY
    refuse_overlap(summary, map(Location.of, values["inputs"]))
    runs = _runs(folder, values)
    check_writable(summary)
    if not values["overwrite"]:
        refuse_foreign(summary, "variance_ratio")

    def report(run: Run) -> None:
        if values["report"]:
            result = fd.read(run.target.url, storage_options=storage)
            page = page_beside(run.target, overwrite=run.overwrite)
            groupby = [name for name in run.groupby if name in result.obs]
            fd.write_report(result, page, groupby=groupby, storage_options=storage)

    with machine(values) as resources:
        shared: Any = {
            "client": resources["client"],
            "limit": resources["memory_limit"],
            "after": report,
        }
        if values["joint"]:
            outcomes = fit_jointly(runs, **shared)
        else:
            outcomes = fit_each(
                list(runs.values()),
                **shared,
                announce=lambda o: logger.info("%s: %s", o.input, o.status),
            )
    table = pd.DataFrame(map(asdict, outcomes))
    table["message"] = table["message"].map(in_flags)
    fd.export(table, summary.url, storage_options=storage)
    table["output"] = [run.target.name for run in runs.values()]
    print_table(table[["output", "status", "n_cells", "seconds", "message"]])
    if failed := [outcome.input for outcome in outcomes if outcome.status == "failed"]:
        raise FacetError(
            f"{len(failed)} of {len(runs)} inputs failed: {format_list(failed)}. See {summary}."
        )


def _runs(folder: Location, values: dict[str, Any]) -> dict[str, Run]:
    from facet_dask._storage.location import Location
    from facet_dask._workflows.run import Run
    from facet_dask.cli._manifest import entries
    from facet_dask.io._manifest import expand
    from facet_dask.io._names import distinct_names, safe_name, with_digest

    def output(name: str) -> Location:
        return folder / f"{name}.facet.{values['format']}"

    def is_output(file: Location) -> bool:
        is_ours = file.name.endswith(_RESULTS) or file.url == (folder / _SUMMARY).url
        return is_ours and file.url.startswith(f"{folder.url}/")

    arguments = (Location.of(path, values["storage_options"]) for path in values["inputs"])
    # A glob over the output folder finds what an earlier batch wrote, too.
    files = [file for argument in arguments for file in expand(argument) if not is_output(file)]
    # A file that two arguments name is fitted once.
    found = list({repr((e.source.url, *e[1:-1])): e for f in files for e in entries(f)}.values())
    if not found:
        raise FacetError("There is no input: only earlier results, or a manifest without rows.")
    runs: dict[str, Run] = {}
    for entry, default in zip(found, distinct_names([e.source for e in found]), strict=True):
        name = safe_name(entry.name) if entry.name else default
        if name.casefold() in map(str.casefold, runs):
            raise FacetError(
                f"Two inputs would both be named {name!r}. Give each its own `name` in a manifest."
            )
        run = Run(
            entry.source,
            output(name),
            given(values, options.FIT) | entry.options,
            entry.annotations,
            **study_of(values),
            stability=bool(values["stability"]),
            report=bool(values["report"]),
            overwrite=bool(values["overwrite"]),
        )
        if (earlier := run.earlier and run.earlier[0].input) not in {None, repr(run.source)}:
            if not entry.name:
                run = replace(run, target=output(with_digest(name, run.source)))
            elif not run.overwrite:
                raise FacetError(
                    f"{run.target} holds the result of {earlier}. Give {run.source} another "
                    "`name`, or replace that result with `overwrite`."
                )
        runs[name] = run
    return runs
