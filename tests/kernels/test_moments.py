import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from facet_dask._kernels.block import from_matrix
from facet_dask._kernels.expression import Curve, Expression, express
from facet_dask._kernels.moments import add_moments

LOGGED_AND_LINEAR = Expression(Curve.LOG1P, 1e4), Expression(Curve.IDENTITY, 1e4)


def moments_of(matrix, parts, expressions):
    block, n_before = from_matrix(matrix, first_row=0, name=""), 0
    out = np.zeros((len(expressions), 3, matrix.shape[1]))
    for rows in filter(len, parts):
        add_moments(block, rows, expressions, float(n_before), out)
        n_before += len(rows)
    return out


@given(st.integers(0, 999), st.sampled_from([0.3, 4, 200, 90_000]), st.sampled_from([1, 0.5]))
def test_moments_are_numpys_for_small_counts_large_counts_and_fractions(seed, typical, unit):
    rng = np.random.default_rng(seed)
    counts = unit * rng.poisson(typical, (40, 60)) * (rng.random((40, 60)) < 0.7)
    counts[3] = 0
    stored = sparse.csr_array(counts + (rng.random(counts.shape) < 0.1))
    stored.data = counts[stored.nonzero()]  # Some zeros are stored.
    labels = rng.integers(4, size=40)
    found = moments_of(stored, [np.flatnonzero(labels == n) for n in range(4)], LOGGED_AND_LINEAR)
    totals = counts.sum(axis=1, keepdims=True)
    linear = 1e4 * counts / np.where(totals > 0, totals, 1)
    for moments, values in zip(found, (np.log1p(linear), linear), strict=True):
        expected = np.count_nonzero(counts, axis=0), values.mean(axis=0), 40 * values.var(axis=0)
        np.testing.assert_allclose(moments, expected, rtol=1e-11)


@pytest.mark.parametrize("n_parts", [1, 7, 3_000])
def test_a_mean_far_above_its_deviation_loses_no_digits(n_parts):
    values = 1e8 + np.random.default_rng(0).standard_normal((3_000, 3)) * [0, 1, 1e7]
    values[:, 0] += 0.1
    parts = np.array_split(np.arange(3_000), n_parts)
    ((_, mean, squares),) = moments_of(values, parts, (Expression(),))
    assert (mean[0], squares[0]) == (1e8 + 0.1, 0)
    np.testing.assert_allclose(squares[1:], 3_000 * (values[:, 1:] - 1e8).var(axis=0), rtol=1e-7)


def test_the_exponential_is_numpys():
    values = np.concatenate([np.linspace(-30, 30, 10_001), [0, 1e-300, 1e-12, 600]])
    express(values, 1.0, Expression(Curve.EXPM1).settings, out := np.empty_like(values))
    np.testing.assert_allclose(out, np.expm1(values), rtol=1e-13)
