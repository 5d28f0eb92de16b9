import numpy as np
import pytest
import reference
import scanpy as sc
from support import any_concerns, fitted, simulated

import facet_dask as fd


def test_variance_screening_finds_the_planted_genes():
    adata = fd.Simulation(3000, 4000, 6, 30).to_anndata()
    fd.pp.select_genes(adata, 250)
    assert adata.var["highly_variable"].sum() == 250
    assert adata.var["highly_variable"][adata.var["programme"] >= 0].mean() > 0.95
    values = reference.logged(adata.X)
    np.testing.assert_allclose(adata.var["means"], values.mean(axis=0), rtol=1e-9)
    np.testing.assert_allclose(adata.var["variances"], values.var(axis=0, ddof=1), rtol=1e-9)
    fd.tl.facet(adata, 6, n_top_genes=250)
    assert list(adata.uns["facet"]["genes"]) == list(adata.var_names[adata.var["highly_variable"]])


@pytest.mark.parametrize("batch_key", [None, "cell_type"])
@pytest.mark.parametrize("logged", [False, True])
def test_dispersion_picks_the_genes_of_scanpy(batch_key, logged, many_blocks):
    adata = simulated(n_genes=900)
    theirs = adata.copy()
    theirs.X = theirs.X.astype(np.float64)
    sc.pp.normalize_total(theirs, target_sum=1e4)
    sc.pp.log1p(theirs)
    ours = fd.pp.select_genes(
        theirs if logged else adata, 150, selection="dispersion", batch_key=batch_key, inplace=False
    )
    sc.pp.highly_variable_genes(theirs, n_top_genes=150, batch_key=batch_key)
    np.testing.assert_array_equal(ours["highly_variable"], theirs.var["highly_variable"])


def test_variance_is_pooled_within_batches(counts):
    table = fd.pp.select_genes(counts, 50, batch_key="cell_type", inplace=False)
    residual = reference.prepared(reference.logged(counts.X), scale=False, obs=counts.obs)
    np.testing.assert_allclose(table["variances"], (residual**2).sum(axis=0) / (400 - 4), rtol=1e-9)


def test_a_number_gives_exactly_that_many_and_the_lower_index_wins(counts):
    twice = counts[:, np.repeat(np.arange(150), 2)].copy()
    twice.var_names = np.arange(300).astype(str)
    chosen = fd.pp.select_genes(twice, 21, inplace=False)["highly_variable"].to_numpy()
    assert (chosen[::2].sum(), chosen[1::2].sum()) == (11, 10)


def test_genes_can_be_left_out_and_forced_in(counts):
    counts.var_names = [
        "MT-CO1",
        "mt-Nd1",
        "RPS6",
        "RPS6KA1",
        "Hba-a1",
        "HBEGF",
        "RPL36AL",
        *counts.var_names[7:],
    ]
    with any_concerns():
        fitted(counts, n_top_genes=None, exclude_genes=["mito", "ribo", "hemoglobin", "GENE10"])
    left_out = set(counts.var_names) - set(counts.uns["facet"]["genes"])
    assert left_out == {"MT-CO1", "mt-Nd1", "RPS6", "Hba-a1", "RPL36AL", "gene10"}
    dull = sorted(set(counts.var_names) - set(fitted(counts).uns["facet"]["genes"]))[:3]
    genes = fitted(counts, include_genes=dull).uns["facet"]["genes"]
    assert len(genes) == 100
    assert set(dull) <= set(genes)
    with pytest.raises(fd.FacetError, match=r"include_genes.*NOPE"):
        fitted(counts, include_genes="NOPE")


def test_dispersion_undoes_a_logarithm_of_another_base(counts):
    sc.pp.normalize_total(counts, target_sum=1e4)
    sc.pp.log1p(counts, base=2)
    ours = fd.pp.select_genes(counts, 150, selection="dispersion", inplace=False)
    sc.pp.highly_variable_genes(counts, n_top_genes=150)
    assert ours["highly_variable"].tolist() == counts.var["highly_variable"].tolist()
