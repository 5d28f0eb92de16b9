"""The simulated counts are what the stated truth says they are."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score

import facet_dask as fd

STUDY = {
    "n_activities": 3,
    "shared_genes": 0.2,
    "rare_share": 0.008,
    "depth_spread": 0.5,
    "n_donors": 12,
    "n_private": 2,
    "condition_effect": 2,
}


@pytest.fixture(scope="module")
def study():
    """It takes two blocks."""
    simulation = fd.Simulation(4_000, 4_000, 6, (15, 250), **STUDY)
    return simulation, simulation.to_anndata()


def totals(adata):
    return np.asarray(adata.X.sum(axis=1)).ravel()


def test_counts_regressed_on_the_true_activity_reveal_the_true_genes(study):
    simulation, adata = study
    shares = adata.X.multiply(1 / totals(adata)[:, None]).toarray()
    shares = shares[:, expressed := shares.any(axis=0)]
    design = np.column_stack([simulation.activity, np.ones(adata.n_obs)])
    effects = np.linalg.pinv(design) @ (shares / shares.std(axis=0))
    for name, effect in zip(simulation.names, effects[:-1], strict=True):
        assert average_precision_score(simulation.membership[name][expressed], effect) > 0.95, name


def test_the_true_genes_follow_the_true_activity_in_every_block(study):
    simulation, adata = study
    unshared = simulation.membership.sum(axis=1) == 1
    for name in simulation.names:
        genes = (simulation.membership[name] & unshared).to_numpy()
        share = totals(adata[:, genes]) / totals(adata)
        assert np.corrcoef(share, simulation.activity[name])[0, 1] > 0.8, name


def test_sizes_span_the_range_and_only_activities_share_genes(study):
    simulation, adata = study
    membership = simulation.membership
    sizes = membership.sum()
    assert (sizes.min(), sizes.max()) == (15, 250)
    assert sizes.tolist() == [len(genes) for genes in simulation.programmes]
    assert membership.filter(regex="type|private").sum(axis=1).max() == 1
    for index in (6, 7, 8):
        shared = membership.iloc[:, :index].any(axis=1) & membership.iloc[:, index]
        assert shared.sum() == round(0.2 * sizes.iloc[index])
    first = np.where(membership.any(axis=1), membership.to_numpy().argmax(axis=1), -1)
    np.testing.assert_array_equal(adata.var["programme"], first)


def test_each_kind_of_programme_runs_where_it_should(study):
    simulation, adata = study
    running = simulation.activity > 0
    by_type = running.groupby(adata.obs["cell_type"], observed=True).mean()
    np.testing.assert_array_equal(by_type.filter(like="type"), np.eye(6))
    assert (by_type.filter(like="activity") > 0).sum().tolist() == [3, 3, 3]
    assert by_type.filter(like="activity").iloc[:-1].max().between(0.25, 0.35).all()
    assert set(adata.obs["donor"][running["private0"]]) == {"donor0"}
    assert set(adata.obs["donor"][running["private1"]]) == {"donor1"}
    assert 0.004 < running["type5"].mean() < 0.012


def test_the_condition_holds_whole_donors_and_changes_the_first_activity_alone(study):
    simulation, adata = study
    assert (pd.crosstab(adata.obs["donor"], adata.obs["condition"]) > 0).sum().tolist() == [6, 6]
    unchanged = fd.Simulation(4_000, 4_000, 6, (15, 250), **STUDY | {"condition_effect": 1})
    expected = unchanged.activity.copy()
    expected.loc[adata.obs["condition"] == "treated", "activity0"] *= 2
    pd.testing.assert_frame_equal(simulation.activity, expected)


@pytest.mark.parametrize(("spread", "differ"), [(0, False), (0.3, True)])
def test_donors_differ_in_their_types_and_intensities(spread, differ):
    simulation = fd.Simulation(6_000, 500, 3, 20, n_donors=6, donor_spread=spread)
    obs, intensity = simulation.annotations().obs, simulation.activity["type0"]
    by_donor = intensity[intensity > 0].groupby(obs["donor"], observed=True)
    assert (stats.f_oneway(*(values for _, values in by_donor)).pvalue < 1e-3) == differ
    assert (stats.chi2_contingency(pd.crosstab(obs.donor, obs.cell_type)).pvalue < 1e-3) == differ


@pytest.mark.parametrize(("effect", "differ"), [(0, False), (0.5, True)])
def test_a_batch_effect_changes_genes_and_keeps_the_depth(effect, differ):
    adata = fd.Simulation(600, 300, 0, n_donors=2, batch_effect=effect).to_anndata()
    sums = np.vstack([adata.X[:300].sum(axis=0), adata.X[300:].sum(axis=0)])
    assert (stats.chi2_contingency(sums).pvalue < 1e-3) == differ
    assert np.median(totals(adata)) == pytest.approx(0.88 * 1_500, rel=0.06)


def test_pure_noise_varies_in_depth_and_in_nothing_else():
    simulation = fd.Simulation(500, 200, 0, depth=5_000, depth_spread=0.6)
    adata = simulation.to_anndata()
    assert np.log(totals(adata)).std() == pytest.approx(0.6, abs=0.05)
    assert stats.chi2_contingency(adata.X.toarray()).pvalue > 0.01
    assert simulation.activity.shape == (500, 0)
    assert (adata.var["programme"] == -1).all()


def test_types_can_differ_in_depth():
    adata = fd.Simulation(900, 1_000, 30, 10, depth_spread=0, type_depth_spread=0.4).to_anndata()
    means = pd.Series(np.log(totals(adata))).groupby(adata.obs["cell_type"].to_numpy()).mean()
    assert means.std() == pytest.approx(0.4, abs=0.12)


def test_strength_scales_the_planted_molecules():
    def added(strength):
        adata = fd.Simulation(500, 500, 2, 20, depth_spread=0, strength=strength).to_anndata()
        return totals(adata).mean() / 1_500 - 0.88

    assert [added(0.5), added(2)] == pytest.approx([0.06, 0.24], rel=0.1)


def test_recovery_judges_each_programme_at_its_own_size(study):
    simulation, _ = study
    loadings = simulation.membership.to_numpy(float)
    assert simulation.recovery(loadings).tolist() == [1] * 11
    assert simulation.recovery(loadings[:, 1:])[0] < 0.5


def test_a_written_store_holds_the_same_study(tmp_path):
    simulation = fd.Simulation(200, 2_000, 3, (15, 50), **STUDY)
    simulation.write(tmp_path / "study.zarr")
    stored, held = ad.read_zarr(tmp_path / "study.zarr"), simulation.to_anndata()
    assert (stored.X != held.X).nnz == 0
    assert stored.obs.to_dict("list") == held.obs.to_dict("list")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"n_programmes": -1}, "n_programmes"),
        ({"n_activities": 1.5}, "n_activities"),
        ({"genes_per_programme": (15, 30, 60)}, "genes_per_programme"),
        ({"genes_per_programme": (0, 60)}, "genes_per_programme"),
        ({"n_activities": 400}, "do not fit"),
        ({"rare_share": 1}, "rare_share"),
        ({"rare_share": 0.01, "n_programmes": 1}, "n_programmes"),
        ({"depth_spread": -0.1}, "depth_spread"),
        ({"strength": 0}, "strength"),
        ({"n_donors": 101}, "n_donors"),
        ({"n_private": 1}, "n_donors"),
        ({"n_donors": 4, "condition_effect": 2}, "n_activities"),
    ],
)
def test_an_impossible_design_is_refused(options, named):
    with pytest.raises(fd.FacetError, match=named):
        fd.Simulation(100, **options)


def test_a_seed_gives_the_counts_that_it_gave_in_release_0_2():
    """Recorded benchmarks, and users' own tests, rest on these draws."""
    counts = fd.Simulation(300, 500, 4, 20, 20_000, 3, seed=5).to_anndata().X.astype(np.int64)
    assert counts.nnz == 149_874
    assert np.arange(300) @ counts @ np.arange(500) == 1_055_430_167_751
