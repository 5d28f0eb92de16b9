"""The inverse of DᵀD, against NumPy's of the dense matrix."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from facet_dask._engine.design import Design, Term


def factor(codes, n_levels):
    return Term(codes.astype(np.int32), np.full(n_levels, 1 / n_levels))


@given(
    st.integers(0, 999),
    st.sets(st.sampled_from(["fine", "nested", "crossed", "number", "repeat", "unseen"])),
    st.booleans(),
)
def test_the_inverse_is_the_pseudo_inverse_of_the_scaled_matrix(seed, names, center):
    rng = np.random.default_rng(seed)
    fine = rng.integers(0, 12, 80)
    terms = {
        "fine": factor(fine, 14),  # Two levels are empty.
        "nested": factor(fine // 4, 3),
        "crossed": factor(rng.integers(0, 5, 80), 5),
        "number": Term(rng.normal(size=80)),
        "repeat": Term(fine * 1.0),
        "unseen": factor(rng.integers(-1, 20, 80), 20),
    }
    design, cells = Design(tuple(terms[name] for name in sorted(names)), center), np.arange(3, 80)
    rows = design.rows(cells).toarray()
    lengths = np.linalg.norm(rows, axis=0)
    lengths[lengths == 0] = np.inf
    half = np.linalg.pinv(rows / lengths, 1e-7) / lengths[:, None]
    inverse, identity = design.inverse_gram(cells), np.eye(design.width)
    np.testing.assert_allclose(inverse @ identity, half @ half.T, atol=1e-9)
    np.testing.assert_allclose(design.times(cells, half), rows @ half, atol=1e-9)
    np.testing.assert_allclose(identity @ inverse, half @ half.T, atol=1e-9)


@pytest.mark.parametrize("unseen", [False, True])
def test_one_factor_takes_nothing_of_the_size_of_its_levels_squared(unseen):
    rng = np.random.default_rng(0)
    levels, values = np.arange(10_000) // 2, rng.normal(size=(10_000, 3))
    design = Design((Term(rng.normal(size=10_000)), factor(levels, 5_000)))
    tracemalloc.start()
    shift = -design.regress(values, np.arange(10_000))
    applied = Design((design.terms[0], factor(np.full(10_000, -1), 5_000))) if unseen else design
    left = applied.transform(values.copy(), None, shift)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6  # Levels squared would take 200 MB.
    assert unseen or np.allclose(left[::2], -left[1::2])
