import numpy as np
import pandas as pd
import pytest
import reference
from support import SMALL, at_stage, fitted, simulated

import facet_dask as fd
from facet_dask._annotated.request import Request
from facet_dask._engine.engine import Engine
from facet_dask._pipeline import resample


@pytest.fixture
def passes(monkeypatch):
    seen, run = [], Engine.run
    monkeypatch.setattr(
        Engine, "run", lambda self, sweep: seen.append(sweep.name) or run(self, sweep)
    )
    return seen


@pytest.mark.parametrize("truth", [6, 12, 20])
def test_tune_recommends_the_planted_number(truth, passes):
    adata = fd.Simulation(6000, 4000, truth, 30, seed=truth).to_anndata()
    table = fd.tl.tune(adata, range(truth - 3, truth + 5), [10, 30], n_splits=1)
    (best,) = table.query("recommended").itertuples()
    assert abs(best.n_comps - truth) <= 1
    assert best.genes_per_comp == 30
    assert passes == ["statistics", *["gram"] * 8]  # One for each fold, over its own cells.
    assert not adata.uns


def test_tune_agrees_with_the_automatic_number_and_recommends_nothing_on_noise():
    adata = fd.Simulation(2000, 3000, 7, (20, 80)).to_anndata()
    best = fd.tl.tune(adata, n_splits=1).query("recommended").iloc[0]
    fd.tl.facet(adata, genes_per_comp=best["genes_per_comp"])
    assert best["n_comps"] == adata.varm["facet"].shape[1] == 7
    noise = fd.Simulation(3000, 3000, 0, depth_spread=0.6).to_anndata()
    assert not fd.tl.tune(noise, [1, 2, 5], [100])["recommended"].any()


def test_planted_programmes_are_stable_and_surplus_ones_are_not(passes):
    simulation = fd.Simulation(6000, 4000, 6, 30)
    adata = simulation.to_anndata()
    fd.tl.facet(adata, 10, genes_per_comp=30)
    fd.tl.stability(adata)
    assert passes[3:] == ["statistics", *["gram"] * 20]
    stability = adata.uns["facet"]["stability"]
    planted = np.isin(
        range(10),
        [(adata.varm["facet"][g] ** 2).sum(axis=0).argmax() for g in simulation.programmes],
    )
    assert planted.sum() == 6
    assert stability[planted].min() > 0.9
    assert stability[~planted].max() < 0.6
    frequency = fd.get.genes(adata).groupby("component")["frequency"].mean()
    assert frequency[planted].min() > 0.9 > frequency[~planted].max()


def test_a_half_has_the_genes_and_covariance_of_a_fit_to_its_cells(counts, many_blocks):
    counts.obs["batch"] = np.resize(list("abc"), 400)
    options = SMALL | {"batch_key": "batch", "max_value": None}
    request, rng = Request.of(counts, options), np.random.default_rng(0)
    folds = resample.striped_folds(request.data, rng)
    settings = request.data, request.preprocessing, request.resources
    with resample.split_in_halves(*settings, folds=folds, n_splits=1, rng=rng) as split:
        union = split.genes
        (pair,) = split.map(
            lambda half, _: (np.isin(folds, half.folds), half.genes, half.covariance().matrix)
        )
    assert (pair[0][0] != pair[1][0]).all()
    for cells, genes, covariance in pair:
        alone = fitted(counts[cells].copy(), **options)
        assert list(counts.var_names[union[genes]]) == list(alone.uns["facet"]["genes"])
        matrix = reference.prepared(
            reference.logged(alone.X)[:, union[genes]], max_value=None, obs=alone.obs[["batch"]]
        )
        np.testing.assert_allclose(covariance, np.cov(matrix.T), atol=1e-5)


def test_a_programme_of_one_donor_is_stable_across_cells_but_not_across_donors():
    adata = simulated(2000)
    adata.obs["donor"] = np.where(adata.obs["cell_type"] == "type3", 0, np.arange(2000) % 4).astype(
        str
    )
    own = (fitted(adata).varm["facet"][adata.var["programme"] == 3] ** 2).sum(axis=0).argmax()
    fd.tl.stability(adata)
    assert adata.uns["facet"]["stability"][own] > 0.8
    fd.tl.stability(adata, groupby="donor")
    assert adata.uns["facet"]["stability"][own] < 0.5
    assert adata.uns["facet"]["n_refits"] == 6


def test_stability_refuses_other_cells(counts, expected):
    with pytest.raises(fd.FacetError, match="changed since the fit"):
        fd.tl.stability(expected[:200].copy())
    with pytest.raises(fd.FacetError, match="itself"):
        fd.tl.stability(fd.tl.project(counts, expected, copy=True))


@pytest.mark.parametrize("marked_at_the_fit", [False, True])
def test_stability_ignores_genes_that_were_marked_after_the_fit(marked_at_the_fit):
    adata = simulated(n_genes=1_200)
    if marked_at_the_fit:
        adata.var["highly_variable"] = adata.var["programme"] >= 0
    fitted(adata, n_top_genes="auto", mask_var="highly_variable" if marked_at_the_fit else None)
    later = adata.copy()
    later.var["highly_variable"] = np.arange(1_200) < 100
    fd.tl.stability(adata), fd.tl.stability(later)
    assert adata.uns["facet"]["stability"].max() > 0.9
    np.testing.assert_array_equal(later.uns["facet"]["stability"], adata.uns["facet"]["stability"])


def test_stability_refuses_a_gene_mask_that_has_changed(counts):
    counts.var["allowed"] = np.arange(300) < 250
    fitted(counts, mask_var="allowed").var["allowed"] = np.arange(300) < 150
    with pytest.raises(fd.FacetError, match="changed since the fit"):
        fd.tl.stability(counts)


def test_scores_that_were_restored_still_allow_stability(counts):
    scores = fitted(counts).obsm.pop("X_facet")
    fd.tl.project(counts, counts)
    fd.tl.stability(counts)
    np.testing.assert_array_equal(counts.obsm["X_facet"], scores)
    assert counts.uns["facet"]["stability"].max() > 0.9


def test_stability_and_correlations_follow_the_steps_of_scanpy(counts):
    fd.tl.stability(fitted(counts))
    stability, correlations = counts.uns["facet"]["stability"], fd.tl.correlate(counts)
    logged = reference.logged(counts.X)
    for values in (np.expm1(logged), logged):
        counts.X = values
        fd.tl.stability(counts)
        np.testing.assert_allclose(counts.uns["facet"]["stability"], stability, atol=1e-3)
        pd.testing.assert_frame_equal(fd.tl.correlate(counts), correlations, atol=1e-5)
    counts.X = reference.prepared(counts.X, max_value=None)
    with pytest.raises(fd.FacetError, match="changed since the fit"):
        fd.tl.stability(counts)
    scaled = fd.tl.correlate(counts)
    assert scaled["detection_rate"].isna().all()
    np.testing.assert_allclose(scaled.iloc[:, 3:], correlations.iloc[:, 3:], atol=1e-5)


def test_stability_refuses_a_mask_on_cells_that_were_sorted_since(counts):
    fitted(counts, mask_obs=np.arange(400) < 250)
    with pytest.raises(fd.FacetError, match="changed since the fit"):
        fd.tl.stability(counts[::-1].copy())


def test_stability_refuses_other_batches_and_values_with_the_same_means(counts):
    adata = fitted(at_stage(counts, "logged"), batch_key="cell_type")
    relabelled, shrunk = adata.copy(), adata.copy()
    relabelled.obs["cell_type"] = np.resize(list("abcd"), 400)
    shrunk.X = (shrunk.X + shrunk.X.mean(axis=0)) / 2
    for changed in (relabelled, shrunk):
        with pytest.raises(fd.FacetError, match="changed since the fit"):
            fd.tl.stability(changed)


def test_lopsided_halves_are_reported(counts):
    counts.obs["donor"] = np.where(np.arange(400) < 30, "a", "b")
    with pytest.warns(fd.FacetWarning, match="holds 92% of the cells"):
        fd.tl.stability(fitted(counts), groupby="donor")


def test_correlations_log_counts_that_were_put_back_and_report_a_gene_subset(counts):
    adata = fitted(at_stage(counts, "logged"))
    expected = fd.tl.correlate(adata)
    adata.X = counts.X
    pd.testing.assert_frame_equal(fd.tl.correlate(adata), expected, atol=1e-5)
    with pytest.raises(fd.FacetError, match="totals count 100 genes here"):
        fd.tl.correlate(adata[:, :100])
