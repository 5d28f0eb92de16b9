"""Properties of the ascent, against a reference that holds the frame X explicitly."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from support import any_concerns

import facet_dask as fd
from facet_dask._core.geometry import Vectors
from facet_dask._core.method import Method

seeds = st.integers(0, 10_000)
models = st.sampled_from(["ht", "nonneg", "sq", "sum"])
solvers = st.sampled_from(["lbfgs", "safeguarded", "polar"])
weightings = st.sampled_from([None, (1.0, 0.8, 0.5)])


def sparsity(model, scale=1):
    return {"gamma": 0.3 * scale} if model in {"sq", "sum"} else {"n_nonzero": 6}


def fit(data, model, scale=1, **options):
    with any_concerns():
        return fd.Facet(3, model=model, **sparsity(model, scale), **options).fit(data)


def scaled(data):
    return (data - data.mean(axis=0)) / np.sqrt(len(data) - 1)


@given(seeds, models, weightings)
def test_gradient_matches_finite_differences(seed, model, weights):
    a, rng = scaled(reference.planted(seed)), np.random.default_rng(seed)
    x = reference.polar(a @ rng.standard_normal((40, 3)))
    move, (level,) = rng.standard_normal(x.shape), sparsity(model).values()
    sizes = {name.replace("n_nonzero", "genes_per_comp"): v for name, v in sparsity(model).items()}
    objective = Method(n_comps=3, model=model, weights=weights, **sizes).objective(3)
    point = objective.at(Vectors(np.linalg.pinv(a) @ x, a.T @ x))

    def value(step):
        return reference.objective(a, x + step * move, model, level, np.array(weights or 1))

    assert point.value == pytest.approx(value(0))
    slope = np.vdot(a @ point.gradient_coef, move)
    assert slope == pytest.approx((value(1e-7) - value(-1e-7)) / 2e-7, rel=1e-5, abs=1e-6)


@given(seeds, models, solvers, weightings)
def test_solution_is_an_orthonormal_fixed_point(seed, model, solver, weights):
    data = reference.planted(seed)
    found = fit(data, model, solver=solver, weights=weights)
    a, x, (level,) = scaled(data), found.frame(data), sparsity(model).values()
    mu = np.array(weights or (1, 1, 1))[found.order_]
    assert found.converged_
    np.testing.assert_allclose(x.T @ x, np.eye(3), atol=1e-9)
    assert found.objective_ == pytest.approx(reference.objective(a, x, model, level, mu))
    shrunk = reference.threshold(a.T @ x * mu, model, level)
    np.testing.assert_allclose(found.components_.T, reference.unit(shrunk), atol=1e-8)
    gradient = a @ (reference.unit(shrunk) if model == "sum" else shrunk) * mu
    np.testing.assert_allclose(reference.polar(gradient), x, atol=1e-4)


@given(seeds, models, solvers, weightings)
def test_ascent_is_monotone(seed, model, solver, weights):
    data = reference.planted(seed, noise=2)
    values = fit(data, model, solver=solver, weights=weights).trace_["objective"]
    assert len(values) > 2
    assert (np.diff(values) >= -1e-13 * values.max()).all()


@given(seeds, models, weightings)
def test_refit_keeps_supports_and_never_lowers_its_objective(seed, model, weights):
    data = reference.planted(seed, noise=1)
    values, supports = [], []
    for refit in (False, True):
        found = fit(data, model, weights=weights, refit=refit)
        mu = np.array(weights or (1, 1, 1))[found.order_]
        values.append(
            np.einsum("nj,nj,j", found.frame(data), scaled(data) @ found.components_.T, mu)
        )
        supports.append(found.components_[np.argsort(found.order_)] != 0)
    assert values[1] >= values[0] - 1e-9
    assert found.refit_objective_ == pytest.approx(values[1])
    np.testing.assert_array_equal(*supports)


def test_refit_of_one_component_is_the_leading_singular_vector():
    data = reference.planted(0)
    found = fd.Facet(1, gamma=0.6, refit=True, tol=1e-8).fit(data)
    support = found.components_[0] != 0
    _, values, axes = np.linalg.svd(scaled(data)[:, support])
    assert found.refit_objective_ == pytest.approx(values[0])
    np.testing.assert_allclose(np.abs(found.components_[0, support]), np.abs(axes[0]), atol=1e-6)


@given(seeds, models)
def test_order_of_rows_and_columns_does_not_matter(seed, model):
    data, rng = reference.planted(seed), np.random.default_rng(seed)
    rows, columns = rng.permutation(80), rng.permutation(40)
    shuffled = fit(data[rows][:, columns], model)
    np.testing.assert_allclose(
        shuffled.components_, fit(data, model).components_[:, columns], atol=1e-5
    )


@given(seeds, models, solvers, st.sampled_from([1e-6, 1e6]), st.sampled_from(["gram", "stream"]))
def test_units_do_not_matter(seed, model, solver, factor, route):
    data, options = reference.planted(seed), {"solver": solver, "route": route}
    plain, rescaled = fit(data, model, **options), fit(data * factor, model, factor, **options)
    np.testing.assert_array_equal(rescaled.components_ != 0, plain.components_ != 0)
    np.testing.assert_allclose(rescaled.components_, plain.components_, atol=1e-4)


@pytest.mark.parametrize(("model", "best"), [("sum", 2.40392), ("sq", 4.46132)])
def test_two_dimensional_example_of_the_paper(model, best):
    a = np.array(
        [
            [
                1.42993853,
                -0.15647532,
                -0.67375915,
                -0.6390601,
                -0.06136133,
                -0.39278492,
                2.28990995,
            ],
            [-0.71818115, 0.03260774, 0.0280499, 0.02827212, 0.05534586, -0.48156286, -0.5834075],
        ]
    )
    estimator = fd.Facet(2, model=model, gamma=(0.6845716431159987, 0.5315438759871329), n_init=10)
    with any_concerns():
        # The figures are the best of a grid, so the true maxima lie a little above.
        assert best <= estimator.fit_covariance(a.T @ a).objective_ < best + 5e-5


@pytest.mark.parametrize("off", [{"gamma": 0}, {"n_nonzero": 40}, {"gamma": 0, "model": "sum"}])
def test_without_sparsity_it_is_pca(off):
    data = reference.planted(1)
    found, axes = fd.Facet(3, **off).fit(data), np.linalg.svd(scaled(data))[2][:3]
    np.testing.assert_allclose(found.components_ @ axes.T @ axes, found.components_, atol=1e-6)
    assert found.explained_variance_.sum() == pytest.approx(
        reference.pca_variance(data - data.mean(0), 3)
    )


def test_variance_of_correlated_components_has_no_overlap():
    rng = np.random.default_rng(0)
    factors = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 500)
    data = np.repeat(factors, 5, axis=1) + 0.3 * rng.standard_normal((500, 10))
    data -= data.mean(axis=0)
    found = fd.Facet(2, n_nonzero=5).fit(data)
    np.testing.assert_allclose(
        found.explained_variance_, reference.added_variance(data, found.components_.T)
    )
    assert found.explained_variance_.sum() <= reference.pca_variance(data, 2)
    assert found.explained_variance_[1] < 0.6 * found.transform(data)[:, 1].var()


def test_per_component_values_follow_the_start_by_falling_variance():
    found = fd.Facet(3, n_nonzero=[6, 4, 2]).fit(reference.planted(0, n=2000))
    assert np.count_nonzero(found.components_, axis=1).tolist() == [
        [6, 4, 2][j] for j in found.order_
    ]
    assert np.flatnonzero(found.components_[0]).tolist() == list(range(6))


def test_more_starts_cost_no_pass_and_find_better_optima():
    gains = []
    for seed in range(4):
        data = reference.planted(seed, noise=3)
        one, many = fit(data, "ht"), fit(data, "ht", n_init=8)
        assert len(one.genes_per_pass_) == len(many.genes_per_pass_) == 2
        gains.append(many.objective_ - one.objective_)
    assert min(gains) > -1e-8
    assert max(gains) > 1e-2


def test_trace_says_when_the_supports_settled():
    found = fit(reference.planted(2, noise=2), "sq", solver="polar")
    changes = found.trace_["support_changes"]
    assert changes[found.identified_at_] > 0
    assert not changes[found.identified_at_ + 1 :].any()
    assert found.trace_["residual"].iloc[-1] < found.tol


@pytest.mark.parametrize("solver", ["polar", "safeguarded"])
@pytest.mark.parametrize("model", ["ht", "sq", "sum"])
def test_observed_rate_is_the_predicted_one(model, solver):
    found = fit(
        reference.planted(3, noise=1.5), model, solver=solver, tol=1e-8, local_analysis=True
    )
    assert 0.1 < found.predicted_rate_ < 1
    assert found.observed_rate_ == pytest.approx(found.predicted_rate_, rel=0.05)


def test_margin_is_the_distance_to_the_nearest_threshold():
    data = reference.planted(0)
    found = fit(data, "sq")
    distance = np.abs(np.abs(scaled(data).T @ found.frame(data)) - 0.3).min(axis=0)
    np.testing.assert_allclose(found.margins_, distance, atol=1e-9)


def test_path_trades_variance_for_sparsity():
    data, gammas = reference.planted(0), [0.01, 0.1, 0.4, 0.8]
    table = fd.Facet(3).path(data, gamma=gammas)
    assert table["total_nonzero"].is_monotonic_decreasing
    assert table["variance_ratio"].is_monotonic_decreasing
    cold = [fd.Facet(3, gamma=gamma).fit(data).objective_ for gamma in gammas]
    np.testing.assert_allclose(table["objective"], cold, rtol=1e-8)
    assert fd.Facet(3).path(data, n_nonzero=[2, 6])["total_nonzero"].tolist() == [6, 18]
