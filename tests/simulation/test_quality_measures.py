"""The measures of the quality benchmark, on cases that can be worked out by hand."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import facet_dask as fd

measures = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "pipelines/quality/measures.py"))
)


def test_resolved_skips_tiny_types_and_unlabelled_cells():
    labels = pd.Series(["rare"] * 8 + ["common"] * 985 + ["tiny"] * 7 + [None] * 50)
    scores = np.column_stack([labels.isna() | (labels == "rare"), labels != "common"]).astype(float)
    # Neither score is high in the common type, so it is ranked no better than by chance.
    assert measures.resolved(scores, labels) == pytest.approx((1 + 0.985) / 2)
    assert measures.resolved(scores, labels, either_sign=True) == 1
    assert measures.rare_types(labels) == ["rare"]
    assert measures.resolved_rare(scores[:, 1:], labels) == pytest.approx(8 / 15)
    assert np.isnan(measures.resolved_rare(scores[8:], labels[8:]))


def test_neighbour_correlation_ignores_signs_and_constant_scores():
    first, second = np.array([[1, 1, -1, -1], [1, -1, 1, -1]])
    scores = np.column_stack([first, -3 * first + 4 * second, np.ones(4)])
    assert measures.neighbour_correlation(scores) == pytest.approx(0.6)


def test_shift_is_in_deviations_within_types():
    before = np.array([[-2, 0, 2, 98, 100, 102, 1_000]]).T
    labels = pd.Categorical([*"aaabbb", None])
    assert measures.shift(before, before - 1, labels) == pytest.approx([0.5])


def test_thinning_halves_the_molecules_of_a_copy():
    adata = fd.Simulation(100, 500, 2, 20).to_anndata()
    lost = adata.X - measures.thinned(adata).X
    assert lost.min() == 0
    assert lost.sum() / adata.X.sum() == pytest.approx(0.5, abs=0.01)


def test_the_share_of_neighbours_from_the_same_batch():
    pairs = np.array([[0, 1, 10, 11, 20, 21, 30, 31]]).T
    assert measures.same_batch_share(pairs, list("aaaabbab"), 1) == 0.75
    assert measures.ideal_same_batch_share(list("xxxxyyyy"), list("aaaaaabb")) == 0.75


def test_the_unequal_split_has_the_stated_shares_of_monocytes():
    types = ["CD14+ Mono"] * 4_800 + ["FCGR3A+ Mono"] * 1_620 + ["T"] * 19_960 + [None] * 620
    obs = pd.DataFrame({"cell_type": pd.Categorical(types)}).rename(index=str)
    obs = measures.unequal_split(ad.AnnData(obs=obs)).obs
    shares = (obs["cell_type"] != "T").groupby(obs["batch"], observed=True).mean()
    assert shares.to_dict() == pytest.approx({"rich": 0.48, "poor": 0.06}, abs=0.015)


@pytest.fixture(scope="module")
def simulation():
    return fd.Simulation(300, 500, 3, 10, n_activities=1)


def test_the_truth_is_recovered_in_any_order_but_only_with_its_sign(simulation):
    scores, weights = simulation.activity.iloc[:, ::-1], simulation.membership.iloc[:, ::-1] * 1.0
    found = measures.planted_recovery(simulation, scores, weights)
    assert found["component"].tolist() == [3, 2, 1, 0]
    np.testing.assert_allclose(found[["correlation", "cells", "genes"]], 1)
    flipped = measures.planted_recovery(simulation, -scores, -weights, either_sign=True)
    pd.testing.assert_frame_equal(flipped, found)
    assert measures.planted_recovery(simulation, -scores, -weights)["genes"].max() < 0.1


def test_wrong_genes_cost_precision_and_a_missed_programme_costs_recall(simulation):
    first, second, third, _ = simulation.programmes
    lists = [third, [*first[:8], *second[:2]], second[:5]]
    table = pd.DataFrame(
        {"component": component, "rank": rank, "gene": f"gene{gene}"}
        for component, genes in enumerate(lists)
        for rank, gene in enumerate(genes, 1)
    )
    scores = simulation.activity[["type2", "type0", "type1"]]
    assert measures.precision_and_recall(simulation, scores, table) == (23 / 25, 23 / 40)
