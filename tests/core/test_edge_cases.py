"""The policies of the paper's Table 2, and what is said when a fit is degenerate."""

import numpy as np
import pytest
import reference
from support import any_concerns, simulated

import facet_dask as fd
from facet_dask._core.components import signs
from facet_dask._core.geometry import Vectors, polar
from facet_dask._core.penalties import (
    FixedSupport,
    Objective,
    SoftThreshold,
    SummedSoftThreshold,
    TopK,
)


def explicit(matrix):
    """Vectors for Σ = I."""
    return Vectors(np.array(matrix, float), np.array(matrix, float))


def test_an_entry_at_the_threshold_is_inactive():
    shrunk = SoftThreshold(np.array([0.5])).shrink(np.array([[0.5], [-0.5], [-0.75]]))
    assert shrunk.ravel().tolist() == [0, 0, -0.25]


def test_a_vector_below_the_threshold_has_zero_loading_and_value():
    point = Objective(SummedSoftThreshold(np.array([2.0])), np.ones(1)).at(explicit([[1], [0]]))
    assert point.value == 0
    assert not point.gradient_coef.any()


def test_the_refit_masks_before_it_normalises():
    mask = FixedSupport(np.array([[True], [True], [False]]))
    point = Objective(mask, np.ones(1)).at(explicit([[3], [4], [12]]))
    np.testing.assert_allclose(point.gradient_coef.ravel(), [0.6, 0.8, 0])


def test_a_singular_direction_is_completed_from_the_previous_frame():
    frame = polar(
        explicit([[2, 0], [0, 0], [0, 0]]), explicit([[0.6, 0.48], [-0.8, 0.36], [0, 0.8]])
    )
    np.testing.assert_allclose(frame.coef[:, 0], [1, 0, 0], atol=1e-12)
    np.testing.assert_allclose(
        frame.coef[:, 1], np.array([0, 0.36, 0.8]) / np.hypot(0.36, 0.8), atol=1e-12
    )


def test_a_singular_direction_can_be_refused():
    with pytest.raises(fd.FacetError, match="rank 2 for 3"):
        fd.Facet(3, gamma=[0.2, 0.2, 50], singular="raise").fit(reference.planted(0))


@pytest.mark.parametrize("complete", [True, False])
def test_a_zero_direction_is_an_error_under_either_policy(complete):
    with pytest.raises(fd.FacetError, match="direction is zero"):
        polar(explicit(np.zeros((2, 1))), explicit([[1], [0]]), complete=complete)


def test_the_lower_index_wins_a_tie_and_the_margin_records_it():
    rule, tied = TopK(np.array([2])), np.array([[1.0], [3.0], [-1.0], [1.0]])
    assert rule.shrink(tied).ravel().tolist() == [1, 3, 0, 0]
    assert rule.margins(tied).tolist() == [0]
    assert signs(np.array([[-2.0, 2.0], [2.0, -2.0]])).tolist() == [-1, 1]


@pytest.mark.parametrize("route", ["gram", "stream", "working_set"])
@pytest.mark.parametrize("solver", ["lbfgs", "safeguarded", "polar"])
@pytest.mark.parametrize("refit", [False, True])
def test_an_empty_component_is_reported_and_stays_orthogonal(solver, refit, route):
    data = reference.planted(0)
    with pytest.warns(fd.FacetWarning, match="2 are empty.*gamma"):
        found = fd.Facet(3, gamma=[0.2, 0.2, 50], solver=solver, refit=refit, route=route).fit(data)
    assert not found.components_[2].any()
    assert found.explained_variance_[2] == 0
    assert found.converged_
    np.testing.assert_allclose(found.frame(data).T @ found.frame(data), np.eye(3), atol=1e-8)


@pytest.mark.parametrize("route", ["gram", "stream", "working_set"])
def test_a_low_rank_is_reported(route):
    with pytest.warns(fd.FacetWarning, match="rank 3.*n_components"):
        found = fd.Facet(5, n_nonzero=6, route=route).fit(reference.planted(0, noise=0))
    assert found.explained_variance_ratio_.sum() == pytest.approx(1)


def test_a_component_on_one_gene_is_reported():
    data = reference.planted(0)
    data[:, -1] *= 100
    with pytest.warns(fd.FacetWarning, match="0 each rest on one gene"):
        fd.Facet(2, n_nonzero=6).fit(data)


def test_running_out_of_iterations_is_reported():
    with pytest.warns(fd.FacetWarning, match="did not converge.*max_iter"):
        assert (
            not fd.Facet(3, n_nonzero=6, max_iter=2).fit(reference.planted(0, noise=2)).converged_
        )


def test_a_threshold_above_everything_gives_the_largest_useful_one():
    data = reference.planted(0)
    with pytest.raises(fd.FacetError, match="largest useful `gamma`") as caught:
        fd.Facet(2, gamma=100).fit(data)
    largest = float(str(caught.value).split("`gamma` is ")[1].split(",")[0])
    with pytest.warns(fd.FacetWarning):
        assert fd.Facet(2, gamma=0.999 * largest).fit(data).objective_ > 0
    with pytest.raises(fd.FacetError):
        fd.Facet(2, gamma=1.001 * largest).fit(data)


def test_the_objective_stays_below_its_bound_when_cells_are_few():
    """Σ is singular, and rounding makes it indefinite."""
    weights = np.geomspace(1, 0.02, 7)
    for seed in range(40):
        adata = simulated(8, seed)
        with any_concerns():
            fd.tl.facet(adata, 7, genes_per_comp=20, n_top_genes=30, weights=weights)
        result = adata.uns["facet"]
        genes = adata.var_names.get_indexer(result["genes"])
        counts = adata.X.toarray().astype(float)
        logged = np.log1p(counts / counts.sum(axis=1, keepdims=True) * 1e4)[:, genes]
        variances = np.linalg.eigvalsh(np.corrcoef(logged.T))[::-1][:7]
        assert result["objective"] <= weights**2 @ variances
