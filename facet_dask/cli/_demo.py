"""The `demo` command."""

from __future__ import annotations

import tempfile
import time
import warnings
from typing import TYPE_CHECKING, Any

import click

import facet_dask as fd
from facet_dask.cli import _options as options
from facet_dask.cli._command import Command, machine
from facet_dask.cli._console import print_programmes
from facet_dask.cli._options import option
from facet_dask.errors import FacetError, logger

if TYPE_CHECKING:
    from anndata import AnnData


@click.command(
    cls=Command,
    params=[
        option("--cells", "Simulate a store with so many cells.", click.IntRange(100), metavar="N"),
        options.output("Also write the result.", required=False),
        option("--report", "Also write an HTML report.", metavar="PAGE"),
        *options.MACHINE,
    ],
)
def demo(**values: Any) -> None:
    """Find programmes in real blood cells that ship with scanpy, or in simulated ones."""
    from facet_dask._report import check_page
    from facet_dask._report.measuring import measure_for_report
    from facet_dask._storage.location import Location
    from facet_dask.io._write import check_output

    if values["output"]:
        check_output(Location.of(values["output"]), [], overwrite=False)
    if values["report"]:
        check_page(Location.of(values["report"]))
    with machine(values) as resources:
        if values["cells"] is None:
            adata = _blood_cells()
            fd.tl.facet(adata, use_raw=True, **resources)
            fd.tl.stability(adata, **resources)
            if values["report"]:
                measure_for_report(adata, **resources)
            print_programmes(adata, "facet")
        else:
            adata = _simulated_cells(values["cells"], resources, for_report=bool(values["report"]))
    if values["output"]:
        fd.write(adata, values["output"])
    if values["report"]:
        title = "Simulated cells" if values["cells"] else "Blood cells (pbmc68k_reduced)"
        fd.write_report(adata, values["report"], title=title)


def _blood_cells() -> AnnData:
    import scanpy

    with warnings.catch_warnings(action="ignore"):  # Its file has an old encoding.
        return scanpy.datasets.pbmc68k_reduced()


def _simulated_cells(n_cells: int, resources: dict[str, Any], *, for_report: bool) -> AnnData:
    import numpy as np

    from facet_dask._process.signals import on_stop
    from facet_dask._report.measuring import measure_for_report
    from facet_dask._storage.scratch import scratch_folder, scratch_room

    simulation = fd.Simulation(n_cells)
    if 4 * simulation.depth * n_cells > 2 * scratch_room():
        raise FacetError(
            f"{scratch_folder()} has no room for {n_cells:,} cells. Point TMPDIR elsewhere."
        )
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder, on_stop(folder):
        logger.info("Simulating %d cells x %d genes.", n_cells, simulation.n_genes)
        simulation.write(f"{folder}/simulated.zarr")
        started = time.perf_counter()
        adata = fd.read(f"{folder}/simulated.zarr")
        fd.tl.facet(adata, **resources)
        seconds = time.perf_counter() - started
        if for_report:
            measure_for_report(adata, **resources)
        adata.X, adata.obsm = None, {key: np.asarray(array) for key, array in adata.obsm.items()}
    print_programmes(adata, "facet")
    recovery = simulation.recovery(adata.varm["facet"])
    click.echo(
        f"Recovered {(recovery > 0.5).sum()} of {len(recovery)} planted programmes, with "
        f"{recovery.mean():.0%} of their genes, in {seconds:.1f} s."
    )
    return adata
