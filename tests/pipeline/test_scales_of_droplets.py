"""An unfiltered droplet matrix is refused, and `min_counts` makes it the filtered one."""

import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import reference
from click.testing import CliRunner
from scipy import sparse
from support import SMALL, assert_same_fit, fitted, with_matrix

import facet_dask as fd
from facet_dask.cli import main

MIN_COUNTS = 80


def with_droplets(counts, n_empty=3_000):
    """The cells in their order, among droplets with a few counts of ambient RNA."""
    rng, ambient = np.random.default_rng(0), np.ravel(counts.X.sum(axis=0, dtype=np.float64))
    empty = rng.poisson(rng.uniform(0, 30, (n_empty, 1)) * ambient / ambient.sum())
    droplets = ad.AnnData(sparse.csr_matrix(empty, dtype=np.float32), var=counts.var)
    both = ad.concat([counts, droplets], join="inner")
    order = np.argsort(np.append(np.linspace(0, 1, counts.n_obs), rng.random(n_empty)))
    raw = both[order].copy()
    raw.obs["donor"] = counts.obs["donor"].reindex(raw.obs_names) if "donor" in counts.obs else "a"
    return raw


@pytest.fixture
def raw(counts):
    assert counts.X.sum(axis=1).min() >= MIN_COUNTS
    return with_droplets(counts)


def test_an_unfiltered_matrix_is_refused_with_the_remedy(raw):
    with pytest.raises(
        fd.FacetError, match=r"unfiltered droplet matrix.*`min_counts` at about 100"
    ):
        fitted(raw)
    with pytest.warns(fd.FacetWarning, match="unfiltered droplet matrix"):
        fd.pp.select_genes(raw, min_counts=1)


def test_min_counts_gives_the_fit_of_the_cells_alone(container, raw, counts, expected):
    adata = fitted(container(raw), min_counts=MIN_COUNTS)
    is_cell = raw.obs_names.isin(counts.obs_names)
    for key in ("X_facet", "facet_activity"):
        np.testing.assert_allclose(adata.obsm[key][is_cell], expected.obsm[key], atol=1e-3)
        np.testing.assert_allclose(adata.obsm[key][~is_cell], 0, atol=1e-30)


def test_later_steps_see_the_same_cells_even_after_a_logarithm(counts, many_blocks):
    counts.obs["donor"] = np.resize(list("abcd"), 400)
    raw, found = with_droplets(counts), []
    for adata, options in ((counts, {}), (raw, {"min_counts": MIN_COUNTS})):
        adata.obs["fit"] = adata.obs_names != "cell3"
        options |= {"batch_key": "donor", "mask_obs": "fit"}
        tuned = fd.tl.tune(adata, [4], [12], groupby="donor", **options)
        fitted(adata, **options).X = sparse.csr_matrix(reference.logged(adata.X))
        fd.tl.stability(adata, n_refits=2, groupby="donor")
        fd.tl.members(adata)
        stability = pd.DataFrame(adata.uns["facet"]["stability"])
        found.append([tuned, stability, fd.get.members(adata), fd.tl.correlate(adata)])
    for ours, theirs in zip(*found, strict=True):
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-3, rtol=1e-3)


def test_the_command_line_names_and_takes_its_flag(raw, counts, tmp_path):
    raw.write_h5ad(tmp_path / "raw.h5ad")
    command = ["run", str(tmp_path / "raw.h5ad"), "-o", str(tmp_path / "out.h5ad"), "-n", "4"]
    assert "--min-counts" in CliRunner().invoke(main, command).output
    assert CliRunner().invoke(main, [*command, "--min-counts", str(MIN_COUNTS)]).exit_code == 0
    result = ad.read_h5ad(tmp_path / "out.h5ad")
    assert (result.n_obs, result.uns["facet"]["n_cells"]) == (raw.n_obs, counts.n_obs)


def test_min_counts_needs_counts_and_leaves_some_cells(counts):
    with pytest.raises(fd.FacetError, match="`min_counts` needs counts"):
        fitted(with_matrix(counts, reference.logged(counts.X)), min_counts=10)
    with pytest.raises(fd.FacetError, match="leaves 0 cells"):
        fitted(counts, min_counts=1e6)


def test_empty_droplets_cost_little_beyond_their_rows_of_scores(counts, expected):
    n_rows = 200_000
    blank = sparse.csr_matrix((n_rows - 400, 300), dtype=np.float32)
    adata = ad.AnnData(sparse.vstack([counts.X, blank], "csr"), var=counts.var)
    tracemalloc.start()
    fitted(adata, min_counts=MIN_COUNTS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * n_rows * SMALL["n_comps"] * 4 + 10e6
    assert_same_fit(adata[:400], expected)


@pytest.mark.parametrize("data", ["panel", "shallow", "spots"])
def test_other_shallow_data_are_fitted(raw, data):
    adata = {
        "panel": fd.Simulation(2_000, 100, 4, 12, depth=6).to_anndata(),
        "shallow": fd.Simulation(1_000, 2_000, 4, 12, depth=90).to_anndata(),
        "spots": ad.AnnData(raw.X, obsm={"spatial": np.zeros((raw.n_obs, 2))}),
    }[data]
    fd.pp.select_genes(adata, 50)
    assert adata.var["highly_variable"].sum() == 50
