"""Streamed products, safe screening and the working set."""

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from support import any_concerns

import facet_dask as fd
from facet_dask._core import screening, subsets
from facet_dask._core.geometry import Vectors

MODELS = {
    "ht": {"n_nonzero": 6},
    "nonneg": {"n_nonzero": 6},
    "sq": {"gamma": 0.4},
    "sum": {"gamma": 0.4},
}


@pytest.fixture
def audited(monkeypatch):
    """Check every evaluation against an all-gene product. Counts drops and readmissions."""
    guard, seen = screening.Screen.guard, {"dropped": 0, "readmitted": 0}

    def checked(self, trial, current, in_use):
        before = self._kept.copy()
        guard(self, trial, current, in_use)
        if not self._kept.all():
            truth = Vectors.from_coef(self._covariance, trial.coef)
            assert not self._objective.at(truth).support[~self._kept].any()
            np.testing.assert_allclose(trial.image[self._kept], truth.image[self._kept], atol=1e-9)
            seen["dropped"] += 1
        seen["readmitted"] += (self._kept & ~before).any()

    monkeypatch.setattr(screening.Screen, "guard", checked)
    return seen


def assert_screening_changes_nothing(data, count, **options):
    with any_concerns():
        on, off = (
            fd.Facet(count, route="stream", screening=s, **options).fit(data) for s in (True, False)
        )
    np.testing.assert_array_equal(on.components_ != 0, off.components_ != 0)
    assert on.objective_ == pytest.approx(off.objective_, rel=1e-10)


def test_screening_is_safe(audited):
    @settings(max_examples=50)
    @given(
        st.integers(0, 10_000),
        st.sampled_from(list(MODELS)),
        st.sampled_from(["lbfgs", "safeguarded", "polar"]),
        st.sampled_from([None, (1.0, 0.7, 1.4)]),
        st.sampled_from([0.4, 1.0]),
        st.sampled_from([1e-7, 1e-3]),
    )
    def check(seed, model, solver, weights, noise, gap):
        data = reference.planted(seed, p=120, noise=noise)
        data[:, -18:] = data[:, :18] * (1 - gap)  # Near-ties with the planted genes.
        assert_screening_changes_nothing(
            data, 3, model=model, solver=solver, weights=weights, **MODELS[model]
        )

    check()
    assert audited["dropped"] > 100


@pytest.mark.parametrize("model", MODELS)
def test_screening_is_safe_even_if_it_prunes_recklessly(model, audited, monkeypatch):
    start = screening.Screen.__init__

    def without_room(self, *arguments, **options):
        start(self, *arguments, **options)
        self._room = 1e-3

    monkeypatch.setattr(screening.Screen, "__init__", without_room)
    for seed in range(8):
        data = reference.planted(seed, p=400, m=2, noise=1.2)
        assert_screening_changes_nothing(data, 3, model=model, **MODELS[model])
    assert audited["readmitted"] > 0


def test_screening_shrinks_the_passes():
    found = fd.Facet(3, gamma=0.4, route="stream").fit(reference.planted(0, n=300, p=500))
    assert found.genes_per_pass_.min() < 30


def test_many_genes_of_few_cells_are_not_screened(monkeypatch):
    monkeypatch.delattr(screening.Screen, "guard")
    found = fd.Facet(3, gamma=0.4, route="stream").fit(reference.planted(0, n=100, p=6_000))
    assert found.converged_


@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("route", ["stream", "working_set"])
def test_routes_agree(route, model, refit, many_blocks):
    data, options = (
        reference.planted(0, n=200, p=150),
        {"model": model, "refit": refit, **MODELS[model]},
    )
    gram, other = (fd.Facet(3, route=r, **options).fit(data) for r in ("gram", route))
    np.testing.assert_allclose(other.components_, gram.components_, atol=1e-4)
    np.testing.assert_allclose(
        other.explained_variance_ratio_, gram.explained_variance_ratio_, rtol=1e-4
    )


@pytest.mark.parametrize("dense_limit", [5_000, 10])
def test_a_tight_working_set_ends_stationary_over_all_genes(dense_limit, monkeypatch):
    monkeypatch.setattr(subsets, "working_set_size", lambda active: active)
    monkeypatch.setattr(subsets, "MAX_DENSE_GENES", dense_limit)
    data = reference.planted(0, n=100, p=300, noise=2)
    found = fd.Facet(4, n_nonzero=10, route="working_set").fit(data)
    assert len(found.genes_per_pass_) > 7  # More than one round.
    loadings, value = reference.fixed_point(data - data.mean(0), found.components_.T, 10, "ht")
    np.testing.assert_allclose(loadings, found.components_.T, atol=1e-4)
    assert found.objective_ == pytest.approx(value)
