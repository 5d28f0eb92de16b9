"""The planted and the real data on which quality is measured."""

import os
from dataclasses import replace
from pathlib import Path

import anndata as ad

import facet_dask as fd

_TYPICAL = fd.Simulation(
    n_cells=4_000,
    n_genes=8_000,
    n_programmes=8,
    genes_per_programme=(15, 250),
    n_activities=4,
    shared_genes=0.2,
    rare_share=0.008,
    strength=0.5,
    depth_spread=0.5,
    type_depth_spread=0.3,
)
PLANTED = {
    "Typical": _TYPICAL,
    "Many": replace(_TYPICAL, n_cells=6_000, n_genes=12_000, n_programmes=14, n_activities=5),
    "Shallow": replace(_TYPICAL, n_programmes=6, n_activities=3, depth=700, strength=1),
    "Reads": replace(_TYPICAL, n_cells=2_500, depth=8_000, reads_per_molecule=50),
    "Donors": replace(_TYPICAL, n_cells=6_000, n_activities=3, n_donors=12, condition_effect=2),
}


def planted(design, seed=0):
    """One of `PLANTED`. Designs get different seeds, so that they share no draws."""
    return replace(PLANTED[design], seed=100 * list(PLANTED).index(design) + seed)


def noise(n_cells, seed=0):
    """Cells that differ in depth alone."""
    return fd.Simulation(n_cells, 8_000, 0, depth_spread=0.5, seed=seed)


def real(name):
    return ad.read_h5ad(_folder() / f"{name}.h5ad")


def labelled():
    """The name and the counts of each real data set that has `obs["cell_type"]`."""
    for path in sorted(_folder().glob("*.h5ad")):
        if "cell_type" in (adata := real(path.stem)).obs:
            yield path.stem, adata


def _folder():
    if not (folder := Path(os.environ.get("FACET_DASK_DATA", "data"))).is_dir():
        raise SystemExit("Set FACET_DASK_DATA to the folder that holds the real data sets.")
    return folder
