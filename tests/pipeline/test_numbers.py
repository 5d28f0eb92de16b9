"""Awkward values give the right number or a clear message."""

import logging

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import reference
import scanpy as sc
from scipy import sparse
from support import (
    any_concerns,
    assert_matches_reference,
    assert_same_fit,
    at_stage,
    fitted,
    simulated,
    with_matrix,
)

import facet_dask as fd

KINDS = [np.asarray, sparse.csr_matrix]


@pytest.mark.parametrize(
    ("dtype", "factor"), [("uint16", 200), ("int64", 10**6), ("float32", 10**4), ("uint8", 1)]
)
def test_large_counts(counts, dtype, factor):
    adata = with_matrix(counts, (counts.X.minimum(250) * factor).astype(dtype))
    assert_matches_reference(fitted(adata), reference.logged(adata.X))


@pytest.mark.parametrize("route", ["gram", "stream"])
def test_more_genes_than_sixteen_bits_hold(counts, expected, route, tmp_path):
    padded = sparse.hstack([sparse.csr_matrix((400, 69_700), dtype=np.float32), counts.X], "csr")
    ad.AnnData(padded).write_h5ad(tmp_path / "wide.h5ad")
    adata = fitted(fd.read(tmp_path / "wide.h5ad"), route=route)
    assert_same_fit(adata[:, 69_700:], expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("route", ["gram", "stream"])
@pytest.mark.parametrize("scaling", [{}, {"max_value": None}, {"scale": False}])
def test_a_mean_far_above_the_deviation(kind, route, scaling, many_blocks):
    values = (1e4 + 0.1 * reference.planted(0, n=500)).astype(np.float32)
    adata = fitted(
        ad.AnnData(kind(values)),
        n_comps=3,
        genes_per_comp=6,
        normalize=False,
        route=route,
        **scaling,
    )
    assert_matches_reference(adata, values, **scaling)


@pytest.mark.parametrize("kind", KINDS)
def test_implicit_zeros_are_clipped_too(kind, counts):
    values = counts.X.toarray()
    values[:, 0], values[7, 0] = 500, 0
    adata = fitted(
        with_matrix(counts, kind(values)),
        max_value=1,
        n_top_genes=None,
        model="ht",
        genes_per_comp=300,
    )
    assert adata.varm["facet"][0].all()
    assert_matches_reference(adata, reference.logged(values), max_value=1)


@pytest.mark.parametrize(
    "choice", [{"n_top_genes": None}, {"include_genes": ["0", "1", "2"], "n_top_genes": 20}]
)
def test_constant_genes_get_zero_loadings_and_are_reported(choice, many_blocks):
    values, cells = reference.planted(0, n=300), np.arange(300) % 4 > 0
    values[:, 0], values[:, 1], values[cells, 2] = 0, 0.1, 7.3
    with pytest.warns(fd.FacetWarning, match=r"3 genes are constant.*0, 1, 2"):
        adata = fitted(ad.AnnData(values), n_comps=3, mask_obs=cells, **choice)
    assert not adata.varm["facet"][:3].any()
    assert_matches_reference(adata, values, fitted=cells)


def test_empty_cells_are_kept_and_reported(counts):
    values, chosen = counts.X.toarray(), np.arange(300) < 200
    values[5], values[9, :200] = 0, 0
    with pytest.warns(fd.FacetWarning, match="2 cells have no counts"):
        adata = fitted(with_matrix(counts, sparse.csr_matrix(values)), mask_var=chosen)
    assert_matches_reference(adata, reference.logged(values))


def test_nan_names_its_cell_and_gene(counts):
    adata = with_matrix(counts, counts.X.toarray())
    adata.X[17, 23] = np.nan
    with pytest.raises(fd.FacetError, match=r"cell17.*gene23"):
        fitted(adata)


def test_logged_data_never_get_a_second_logarithm(counts, expected, caplog):
    adata = with_matrix(counts, sparse.csr_matrix(reference.logged(counts.X)))
    with pytest.raises(fd.FacetError, match=r"normalize=True.*already logged"):
        fitted(adata, normalize=True)
    with caplog.at_level(logging.INFO, "facet_dask"):
        assert_same_fit(fitted(adata), expected)
    assert "as they were" in caplog.text
    assert (
        adata.uns["facet"]["params"]["normalize"],
        expected.uns["facet"]["params"]["normalize"],
    ) == (False, True)


def test_counts_declared_as_logged_are_reported(counts):
    with pytest.warns(fd.FacetWarning, match="look like counts.*normalize"):
        assert_matches_reference(fitted(counts, normalize=False), counts.X)


def test_tpm_is_ambiguous_until_declared(counts, expected):
    adata = with_matrix(counts, sparse.csr_matrix(counts.X.multiply(1e6 / counts.X.sum(axis=1))))
    with pytest.raises(fd.FacetError, match="normalize=True"):
        fitted(adata)
    assert_same_fit(fitted(adata, normalize=True), expected)


def test_the_kind_of_values_is_judged_on_all_blocks(counts, many_blocks):
    values = reference.logged(counts.X)
    values[:100] = values[:100].round()
    assert_matches_reference(fitted(with_matrix(counts, sparse.csr_matrix(values))), values)


def test_scaled_data_keep_all_their_genes():
    adata = ad.AnnData(reference.planted(0, p=1200))
    fd.tl.facet(adata, 3, genes_per_comp=6)
    assert len(adata.uns["facet"]["genes"]) == 1200


def test_every_step_reads_the_layer_alone(counts):
    alone = fitted(counts.copy(), batch_key="cell_type")
    counts.layers["counts"], counts.X = counts.X, sparse.csr_matrix(np.full(counts.shape, np.nan))
    assert_same_fit(fitted(counts, layer="counts", batch_key="cell_type"), alone, 0)


def test_a_hundred_batches_cost_no_pass(counts, expected, many_blocks):
    counts.obs["batch"] = np.arange(400) % 100
    fitted(counts, batch_key="batch")
    assert counts.uns["facet"]["n_passes"] == expected.uns["facet"]["n_passes"] == 3
    assert_matches_reference(
        counts, reference.logged(counts.X), batches=counts.obs[["batch"]].astype(str)
    )


def test_missing_labels_are_a_level_and_missing_numbers_an_error(counts):
    counts.obs["donor"] = pd.Categorical(np.resize(["a", "b", None], 400))
    obs = counts.obs[["donor"]].astype(object).fillna("none")
    assert_matches_reference(
        fitted(counts, batch_key="donor"), reference.logged(counts.X), batches=obs
    )
    counts.obs["age"] = np.resize([1.0, 2.0, np.nan], 400)
    with pytest.raises(fd.FacetError, match=r"age.*mask_obs"):
        fitted(counts, covariates="age")


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_two_genes_with_one_name_fit_by_position(counts, expected):
    twins = np.flatnonzero(expected.varm["facet"][:, 0])[:2]
    counts.var_names = np.where(np.isin(np.arange(300), twins), "TWIN", counts.var_names)
    assert_same_fit(fitted(counts), expected, 0)
    with pytest.raises(fd.FacetError, match=r"not unique: TWIN"):
        fd.tl.project(counts.copy(), counts)


def test_antibodies_stay_out_of_genes_and_totals(counts, expected, caplog):
    both = ad.AnnData(sparse.hstack([counts.X, counts.X[:, :5] * 100], "csr"))
    both.var["feature_types"] = ["Gene Expression"] * 300 + ["Antibody Capture"] * 5
    assert_same_fit(fitted(both)[:, :300], expected)
    assert "leaving out 5 features of type Antibody Capture" in caplog.text


@pytest.mark.parametrize("lazy", [False, True])
def test_a_cellxgene_file(counts, expected, lazy, tmp_path):
    counts.var["feature_name"] = pd.Categorical(counts.var_names.str.upper())
    counts.var_names = [f"ENSG{number:011}" for number in range(300)]
    counts.raw = counts.copy()
    adata = counts[:, 200:20:-1].copy()
    sc.pp.log1p(adata)
    if lazy:
        adata.write_h5ad(tmp_path / "cellxgene.h5ad")
        adata = fd.read(tmp_path / "cellxgene.h5ad")
    fitted(adata, use_raw=True)
    assert adata.uns["facet"]["params"]["use_raw"]
    assert_same_fit(adata, expected[:, 200:20:-1])
    assert list(fd.get.genes(adata)["symbol"]) == list(fd.get.genes(expected)["gene"].str.upper())
    assert fd.get.genes(adata)["gene"].str.startswith("ENSG").all()
    fd.tl.project(counts, adata)
    assert_same_fit(counts, expected)
    assert not fitted(adata).uns["facet"]["params"]["use_raw"]


def test_the_number_of_components_is_limited_by_the_shape():
    adata = ad.AnnData(np.random.default_rng(0).poisson(5, (6, 30)))
    with any_concerns():
        fd.tl.aspca(adata)
        fd.tl.facet(adata, 5)
    assert adata.obsm["X_facet"].shape == adata.obsm["X_aspca"].shape == (6, 5)
    with pytest.raises(fd.FacetError, match=r"n_comps.*at most 5"):
        fd.tl.facet(adata, 6)


def test_shallow_counts_beside_logged_values_are_a_mixture(many_blocks):
    shallow = fd.Simulation(400, 300, 4, 12, depth=60).to_anndata()
    assert shallow.X.max() <= 20
    with pytest.raises(fd.FacetError, match="mixes counts"):
        fitted(ad.concat([shallow, at_stage(simulated(), "logged")], index_unique="-"))


def test_fractional_counts_may_start_with_shallow_cells(counts, expected, many_blocks):
    values = counts.X.toarray() * np.where(np.arange(400) < 100, 0.01, 0.9)[:, None]
    adata = fitted(with_matrix(counts, values), normalize=True)
    assert_same_fit(adata, expected)
    assert_same_fit(
        fd.tl.project(with_matrix(counts, values), adata, normalize=True, copy=True), adata
    )
    pd.testing.assert_frame_equal(fd.tl.correlate(adata), fd.tl.correlate(expected), atol=1e-5)


def test_ranking_scaled_genes_is_reported(counts):
    with pytest.warns(fd.FacetWarning, match="choice of genes by variance is arbitrary"):
        fd.pp.select_genes(at_stage(counts, "scaled"), 100)
    with pytest.warns(fd.FacetWarning, match="choice of genes by variance is arbitrary"):
        fitted(at_stage(counts, "scaled"))


def test_features_typed_as_in_the_neurips_data_are_told_apart(counts):
    counts.var["feature_types"] = ["GEX"] * 280 + ["ADT"] * 20
    assert_same_fit(fitted(counts)[:, :280], fitted(counts[:, :280].copy()))


def test_a_simulation_that_cannot_hold_its_programmes_is_refused():
    with pytest.raises(fd.FacetError, match="Raise `n_genes`"):
        fd.Simulation(300, n_genes=500)
