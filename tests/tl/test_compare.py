"""`tl.compare` against statsmodels, under the null, on planted changes and on real studies."""

import logging
import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.multitest import multipletests
from support import any_concerns, fitted, simulated

import facet_dask as fd
from facet_dask._annotated.results import Result

COLUMNS = "component name group level effect ci_low ci_high p_value fdr n_samples n_cells"


@pytest.fixture(scope="module")
def cells():
    return fitted(simulated(2_400))


@pytest.fixture
def study(cells):
    """Twelve donors of unequal size, with labels that owe nothing to the counts."""
    adata, rng = cells.copy(), np.random.default_rng(0)
    donor = rng.choice(12, adata.n_obs, p=np.arange(4, 16) / 114)
    adata.obs = adata.obs.assign(
        donor=[f"d{number}" for number in donor],
        arm=np.array(["a", "b", "c"])[donor % 3],
        sex=np.where(donor % 5 < 2, "f", "m"),
        age=20.0 + donor**2 / 3,
        visit=rng.choice(["a", "b", "c"], adata.n_obs),
        dose=rng.choice([0, 1, 10], adata.n_obs),
        guide=rng.choice(list("abcdefghijklmnop"), adata.n_obs),
        replicate=rng.choice(["r1", "r2", "r3"], adata.n_obs),
        tissue=rng.choice(["blood", "marrow"], adata.n_obs),
    )
    return adata


def by_statsmodels(adata, component, units, formula, term, rows=slice(None)):
    activity = fd.get.scores(adata).iloc[:, component].astype(float)
    table = adata.obs.assign(y=activity / activity.std())[rows]
    means = table.groupby(units, observed=True)["y"].mean().reset_index()
    fit = smf.ols(f"y ~ {formula}", means).fit()
    return [fit.params[term], *fit.conf_int().loc[term], fit.pvalues[term]]


@pytest.mark.parametrize(
    ("condition", "sample", "covariates", "formula"),
    [
        ("arm", "donor", [], "arm"),
        ("arm", "donor", ["sex", "age"], "arm + sex + age"),
        ("visit", "donor", [], "visit + donor"),
        ("visit", "donor", ["sex"], "visit + donor"),
        ("guide", "replicate", [], "guide + replicate"),
        ("age", "donor", ["sex"], "age + sex"),
        ("dose", "donor", [], "dose + donor"),
    ],
)
@pytest.mark.parametrize("within", [None, "tissue"])
def test_unmoderated_figures_equal_statsmodels(
    study, condition, sample, covariates, formula, within
):
    study = study[~((study.obs["donor"] == "d3") & (study.obs["visit"] == "b"))]
    is_number = condition in ("age", "dose")
    options = {"within": within, "covariates": covariates, "min_cells": 1, "moderate": False}
    table = fd.tl.compare(
        study, condition, sample=sample, reference=None if is_number else "a", **options
    )
    assert list(table) == COLUMNS.split()
    np.testing.assert_allclose(table["fdr"], multipletests(table["p_value"], method="fdr_bh")[1])
    for row in table.sample(3, random_state=0).itertuples():
        term = condition if is_number else f"{condition}[T.{row.level}]"
        rows = (study.obs["tissue"] == row.group) | (within is None)
        units = [sample, condition, *covariates]
        expected = by_statsmodels(study, row.component, units, formula, term, rows)
        found = [row.effect, row.ci_low, row.ci_high, row.p_value]
        np.testing.assert_allclose(found, expected, rtol=1e-6)
        behind = study.obs[rows & (study.obs[condition].isin(["a", row.level]) | is_number)]
        assert (row.n_samples, row.n_cells) == (behind[sample].nunique(), len(behind))


def test_a_level_that_no_sample_shares_with_the_reference_is_compared_between_samples(study):
    obs = study.obs
    obs["stage"] = np.where(obs["arm"] == "c", "healthy", obs["tissue"])
    table = fd.tl.compare(study, "stage", sample="donor", reference="blood", moderate=False)
    rows = table[table["component"] == 0].set_index("level")
    units = ["donor", "stage"]
    paired = by_statsmodels(study, 0, units, "stage + donor", "stage[T.marrow]", obs["arm"] != "c")
    np.testing.assert_allclose(rows.loc["marrow", "p_value"], paired[3], rtol=1e-6)
    assert rows["n_samples"].to_dict() == {"marrow": 8, "healthy": 12}
    effect, low, _, _ = by_statsmodels(study, 0, units, "stage", "stage[T.healthy]")
    assert rows.loc["healthy", "effect"] == pytest.approx(effect)
    assert rows.loc["healthy", "ci_low"] < low  # A patient's two visits count as one sample.


def test_a_planted_change_is_found_and_no_other():
    simulation = fd.Simulation(
        6_000, 2_000, 4, n_activities=2, n_donors=12, donor_spread=0.1, condition_effect=3
    )
    adata = simulation.to_anndata()
    fd.tl.facet(adata)
    changed = fd.get.scores(adata).corrwith(simulation.activity["activity0"]).idxmax()
    hits = fd.tl.compare(adata, "condition", sample="donor").query("fdr < 0.05")
    assert hits[["name", "level"]].to_numpy().tolist() == [[changed, "treated"]]
    assert hits["ci_low"].item() > 0


def test_samples_of_few_cells_weigh_less(study):
    tiny = np.arange(60) // 5
    study.obs.loc[study.obs_names[:60], "donor"] = [f"tiny{number}" for number in tiny]
    study.obs.loc[study.obs_names[:60], "sex"] = np.where(tiny % 2, "f", "m")
    plain, weighted = (
        fd.tl.compare(study, "sex", sample="donor", moderate=choice).eval("ci_high - ci_low")
        for choice in (False, True)
    )
    assert weighted.mean() < 0.6 * plain.mean()


@pytest.mark.parametrize(
    ("values", "reference", "level"),
    [
        (["AML", "Healthy"], None, "AML"),
        ([True, False], None, "True"),
        ([0.0, 1.0], 1, "0"),
        ([0, 1], "0", "1"),
        (pd.Categorical(["post", "pre"], ["unused", "pre", "post"]), None, "post"),
    ],
)
def test_the_reference(study, values, reference, level):
    study.obs["state"] = pd.Series(values).take(study.obs["sex"] == "m").array
    table = fd.tl.compare(study, "state", sample="donor", reference=reference)
    assert set(table["level"]) == {level}


def test_cells_without_a_label_are_left_out(study):
    study.obs["arm"] = study.obs["arm"].replace({"c": None})
    study.obs.loc[study.obs["donor"] == "d0", "arm"] = ""
    table = fd.tl.compare(study, "arm", sample="donor")
    assert set(zip(table["level"], table["n_samples"], strict=True)) == {("b", 7)}


def test_a_level_with_one_sample_gets_an_effect_and_no_test(study, caplog):
    study.obs.loc[study.obs["donor"] == "d5", "arm"] = "lone"
    table = fd.tl.compare(study, "arm", sample="donor", reference="a")
    assert table["effect"].notna().all()
    assert (table["p_value"].isna() == (table["level"] == "lone")).all()
    assert "too few samples to be tested: lone" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": "arm"}, "no replicates"),
        ({"covariates": "site"}, "confounded with the covariates"),
        ({"covariates": "donor"}, "confounded with the covariates"),
        ({"condition": "age", "reference": None, "covariates": "months"}, "confounded"),
        ({"covariates": "gaps"}, "'gaps' is missing in"),
        ({"reference": "z"}, "has: 'a', 'b', 'c'"),
        ({"reference": None}, "Name the `reference`"),
        ({"condition": "noise", "reference": None}, "describes cells"),
        ({"condition": "same"}, "only 'x'"),
        ({"sample": "barcode"}, "must name the replicates"),
        ({"within": "site", "condition": "site2", "reference": None}, "No group of cells"),
        ({"sample": "patient"}, "the columns are"),
    ],
)
def test_a_design_that_cannot_answer_is_refused(study, options, message):
    obs = study.obs
    study.obs = obs.assign(
        site=obs["arm"] == "b",
        site2=obs["arm"] == "b",
        months=obs["age"] * 12,
        gaps=obs["age"].where(obs["donor"] != "d1"),
        noise=np.arange(len(obs)),
        same="x",
        barcode=obs.index,
    )
    with pytest.raises(fd.FacetError, match=message):
        fd.tl.compare(study, **{"condition": "arm", "sample": "donor", "reference": "a"} | options)
    assert "comparisons" not in study.uns["facet"]


def test_an_effect_that_the_fit_removed_is_not_reported_as_none(study):
    fitted(study, covariates="donor")
    with pytest.raises(fd.FacetError, match="regressed out 'donor'"):
        fd.tl.compare(study, "sex", sample="donor")
    assert fd.tl.compare(study, "tissue", sample="donor")["p_value"].notna().all()
    assert (
        fd.tl.compare(fitted(study, batch_key="donor"), "sex", sample="donor")["fdr"].count() == 4
    )


@pytest.mark.parametrize("name", ["out.h5ad", "out.zarr"])
def test_comparisons_are_kept_with_the_result_and_only_with_it(study, tmp_path, name):
    for _ in range(2):
        fd.tl.compare(study, "age", sample="donor")
        table = fd.tl.compare(study, "arm", sample="donor", reference="a", within="tissue")
    fd.write(study, tmp_path / name)
    saved = fd.read(tmp_path / name)
    result = Result.of(saved)
    assert [found.condition for found in result.comparisons] == ["age", "arm"]
    pd.testing.assert_frame_equal(result.comparisons[1].table(result.names), table)
    again = fd.tl.compare(saved, "arm", sample="donor", reference="a", within="tissue")
    pd.testing.assert_frame_equal(again, table)
    assert not Result.of(fd.tl.project(simulated(50), study, copy=True)).comparisons
    assert not Result.of(fitted(study)).comparisons


def test_memory_does_not_grow_with_the_square_of_the_levels(cells):
    adata = ad.AnnData(obsm={k: np.tile(v, (10, 1)) for k, v in cells.obsm.items()}, uns=cells.uns)
    adata = adata.copy()
    adata.obs["guide"], adata.obs["replicate"] = np.divmod(np.arange(adata.n_obs), 6)
    adata.obs["replicate"] %= 3
    tracemalloc.start()
    table = fd.tl.compare(adata, "guide", sample="replicate", reference=0, min_cells=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table["p_value"].count() == 3_999 * 4
    assert peak < 8 * 4_000**2 / 8


def real_fit(path):
    adata = ad.read_h5ad(path)
    with any_concerns():
        fd.tl.facet(adata)
    return adata


def test_random_splits_of_patients_give_few_small_p_values(real_data):
    adata, rng = real_fit(real_data / "vangalen_aml.h5ad"), np.random.default_rng(0)
    donors = adata.obs["donor"].astype(str)
    for size, within, n_splits in [(9, None, 40), (3, None, 60), (9, "cell_type", 8)]:
        p_values = []
        for _ in range(n_splits):
            arms = dict(zip(rng.permutation(donors.unique()), "ab" * size, strict=False))
            adata.obs["arm"] = donors.map(arms)
            p_values += [fd.tl.compare(adata, "arm", sample="donor", within=within)["p_value"]]
        assert 0.02 < (pd.concat(p_values).dropna() < 0.05).mean() < 0.07


def test_the_screen_finds_the_interferon_pathway(real_data):
    adata = real_fit(real_data / "papalexi_screen.h5ad")
    interferon = adata.varm["facet"][adata.var_names.get_loc("STAT1")].argmax()
    for sample in ("replicate", "guide"):
        table = fd.tl.compare(adata, "perturbation", sample=sample)
        strongest = table[table["component"] == interferon].nsmallest(4, "effect")
        assert set(strongest["level"]) == {"STAT1", "JAK2", "IFNGR1", "IFNGR2"}
        assert (strongest["fdr"] < 0.01).all()
    row = fd.get.programmes(adata, "perturbation").loc[interferon]
    assert row[["top_group", "direction"]].tolist() == ["STAT1", "down"]


def test_tumour_slices_are_paired_without_being_told(real_data, caplog):
    adata = real_fit(real_data / "zhao_glioblastoma.h5ad")
    with caplog.at_level(logging.INFO, "facet_dask"):
        table = fd.tl.compare(adata, "condition", sample="donor", moderate=False)
    assert "in 5 samples of 'donor': paired" in caplog.text
    term = "condition[T.panobinostat]"
    expected = by_statsmodels(adata, 0, ["donor", "condition"], "condition + donor", term)
    assert table["p_value"][0] == pytest.approx(expected[3])
