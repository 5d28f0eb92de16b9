from itertools import permutations

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import reference
from scipy import sparse
from support import STAGES, assert_same_fit, at_stage, fitted, with_matrix

import facet_dask as fd


def scores_of(cells, model, **options):
    return fd.tl.project(cells, model, copy=True, **options).obsm["X_facet"]


@pytest.mark.parametrize("cells", [slice(7, 8), slice(100, 180), slice(None)])
def test_one_some_or_all_cells_get_their_training_scores(counts, cells):
    counts.obs["batch"], counts.obs["age"] = np.resize(list("abc"), 400), np.arange(400.0)
    model = fitted(counts.copy(), batch_key="batch", covariates="age")
    np.testing.assert_array_equal(scores_of(counts[cells], model), model.obsm["X_facet"][cells])


def test_every_container_is_projected(container, counts, expected):
    adata = container(counts)
    fd.tl.project(adata, expected)
    assert_same_fit(adata, expected, 1e-6)


def test_genes_are_aligned_by_name_in_any_order_and_case(counts, expected):
    extra = ad.AnnData(sparse.csr_matrix((400, 7), dtype=np.float32), obs=counts.obs)
    cells = ad.concat([extra, counts[:, np.random.default_rng(0).permutation(300)]], axis=1)
    cells.var_names = cells.var_names.str.upper()
    np.testing.assert_allclose(scores_of(cells, expected), expected.obsm["X_facet"], atol=1e-5)


def test_identifiers_are_matched_to_symbols(counts, expected):
    counts.var["feature_name"], counts.var_names = (
        counts.var_names,
        [f"ENSG{n}" for n in range(300)],
    )
    np.testing.assert_array_equal(scores_of(counts, expected), expected.obsm["X_facet"])


def test_missing_genes_take_the_mean_and_are_reported(counts, expected):
    missing = fd.get.genes(expected).query("component == 0")["gene"][:3]
    present, values = ~counts.var_names.isin(missing), reference.logged(counts.X)
    cells = with_matrix(counts, values)[:, present].copy()
    with pytest.warns(fd.FacetWarning, match=f"3 of the model's genes are missing.*{missing[0]}"):
        fd.tl.project(cells, expected, normalize=False)
    loadings = expected.varm["facet"][present]
    np.testing.assert_allclose(
        cells.obsm["X_facet"], reference.prepared(values)[:, present] @ loadings, atol=1e-4
    )
    np.testing.assert_allclose(cells.uns["facet"]["coverage"], (loadings**2).sum(axis=0))
    assert set(cells.uns["facet"]["missing_genes"]) == set(missing)


def test_too_few_genes_in_common_is_an_error(counts, expected):
    with pytest.raises(fd.FacetError, match="Too few genes in common"):
        scores_of(counts[:, :15], expected)


@pytest.mark.parametrize("column", ["unseen", None])
def test_an_unseen_batch_takes_the_training_mean(counts, column):
    counts.obs["batch"] = np.resize(["a", "b", "b"], 400)
    model = fitted(counts.copy(), batch_key="batch")
    counts.obs = counts.obs.assign(batch=column) if column else counts.obs.drop(columns="batch")
    with pytest.warns(fd.FacetWarning, match="training mean"):
        scores = scores_of(counts, model)
    np.testing.assert_allclose(
        scores, reference.prepared(reference.logged(counts.X)) @ model.varm["facet"], atol=1e-4
    )


def test_values_of_another_kind_need_a_word(counts, expected):
    logged = fitted(with_matrix(counts, reference.logged(counts.X)))
    for cells, model, normalize in ((logged, expected, False), (counts, logged, True)):
        with pytest.raises(fd.FacetError, match="normalize="):
            scores_of(cells, model)
        np.testing.assert_allclose(
            scores_of(cells, model, normalize=normalize), model.obsm["X_facet"], atol=1e-4
        )


@pytest.mark.parametrize("stages", list(permutations(STAGES, 2)), ids="-".join)
def test_no_stage_passes_for_another(counts, stages):
    model, cells = (at_stage(counts, stage) for stage in stages)
    with pytest.raises(fd.FacetError, match="fitted on {} .* are {}".format(*stages)):
        scores_of(cells, fitted(model, n_top_genes=None))


def test_counts_cannot_be_brought_to_a_scale_that_the_fit_did_not_make(counts):
    per_cell = with_matrix(counts, np.expm1(reference.logged(counts.X)))
    for model in (
        fitted(at_stage(counts, "scaled"), n_top_genes=None),
        fitted(per_cell, normalize=False),
    ):
        with pytest.raises(fd.FacetError, match="new ones are counts"):
            scores_of(counts, model)
        with pytest.raises(fd.FacetError, match="cannot repeat"):
            scores_of(counts, model, normalize=True)


@pytest.mark.parametrize("dose", [0.1, 0.3, 7.0])
def test_a_covariate_that_is_constant_in_the_fit_changes_no_score(counts, dose):
    chosen = np.arange(400) < 370
    counts.obs["dose"] = np.where(chosen, dose, 1.0)
    plain = fitted(counts.copy(), mask_obs=chosen)
    assert_same_fit(fitted(counts, mask_obs=chosen, covariates="dose"), plain, 1e-6)


def test_a_gene_without_a_name_is_no_obstacle(counts, expected):
    counts.var.index = pd.Index([None, *counts.var_names[1:]], dtype="string")
    cells = counts.copy()
    fd.tl.stability(fitted(counts))
    np.testing.assert_array_equal(scores_of(cells, counts), expected.obsm["X_facet"])


@pytest.mark.parametrize("label", ["feature_id", "feature_name"])
def test_row_numbers_do_not_pass_for_gene_names(counts, expected, label):
    def numbered(adata):
        var = pd.DataFrame({label: adata.var_names.to_numpy()}, np.arange(300).astype(str))
        return ad.AnnData(adata.X, adata.obs, var)

    scores = scores_of(numbered(counts[:, ::-1].copy()), fitted(numbered(counts)))
    np.testing.assert_allclose(scores, expected.obsm["X_facet"], atol=1e-5)


def test_what_shifts_the_scores_is_reported_and_stored(counts, expected):
    with pytest.warns(fd.FacetWarning, match="new ones are counts, and normalize=False"):
        scores_of(counts, expected, normalize=False)
    cells = counts[:, expected.uns["facet"]["genes"]].copy()
    model = fitted(counts, batch_key="cell_type")
    del cells.obs["cell_type"]
    with pytest.warns(fd.FacetWarning):
        fd.tl.project(cells, model, normalize=True)
    stored = " ".join(cells.uns["facet"]["warnings"].values())
    assert "totals count 100 genes here, and the fit had 300" in stored
    assert "no column 'cell_type'" in stored


def test_numeric_identifiers_beat_symbols_that_have_changed(counts, expected):
    counts.var["symbol"], counts.var_names = counts.var_names, [str(7 * n) for n in range(300)]
    cells = counts[:, ::-1].copy()
    cells.var["symbol"] = np.where(np.arange(300) % 3, cells.var["symbol"], "renamed")
    np.testing.assert_allclose(
        scores_of(cells, fitted(counts)), expected.obsm["X_facet"], atol=1e-5
    )


def test_genes_dropped_after_the_logarithm_do_not_lower_the_depth(counts):
    logged = at_stage(counts, "logged")
    model = fitted(logged[:, np.argsort(logged.X.sum(axis=0))[30:]].copy())
    np.testing.assert_allclose(scores_of(logged, model), model.obsm["X_facet"], atol=1e-5)
    scores = scores_of(counts, model, normalize=True)
    np.testing.assert_allclose(scores, model.obsm["X_facet"], atol=1e-4)


def test_batch_corrected_cells_go_with_their_logged_reference(counts, many_blocks):
    adata = at_stage(counts, "logged")
    adata.X[200:] += np.random.default_rng(0).normal(0, 0.1, 300)
    fitted(adata, n_top_genes=None)
    for cells in (slice(50), slice(350, None)):
        np.testing.assert_array_equal(scores_of(adata[cells], adata), adata.obsm["X_facet"][cells])


def test_scaled_cells_that_are_high_in_most_genes_are_still_scaled(counts, many_blocks):
    values = reference.logged(counts.X)
    values[:60, :250] += 6
    adata = fitted(with_matrix(counts, reference.prepared(values)), n_top_genes=None)
    assert adata.X[:5].min() < 0 < 1 < adata.X[:5].mean()
    np.testing.assert_array_equal(scores_of(adata[:5], adata), adata.obsm["X_facet"][:5])
