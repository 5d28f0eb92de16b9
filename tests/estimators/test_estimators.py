import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import pywt
import reference
import zarr
from scipy import sparse, stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import any_concerns

import facet_dask as fd
from facet_dask._engine.engine import Engine

INPUTS = {
    "csr": sparse.csr_array,
    "csc": sparse.csc_matrix,
    "coo": sparse.coo_array,
    "pandas": pd.DataFrame,
    "dask": lambda x: da.from_array(x, chunks=(30, 20)),
    "zarr": lambda x: zarr.array(x, chunks=(30, 20)),
}


@parametrize_with_checks([fd.Facet(), fd.ASPCA()])
def test_scikit_learn_conventions(estimator, check):
    with any_concerns():
        check(estimator)


@pytest.mark.parametrize(
    "estimator", [fd.Facet(3, n_nonzero=6), fd.ASPCA(2, basis="haar")], ids=["facet", "aspca"]
)
@pytest.mark.parametrize("kind", INPUTS)
def test_every_input_gives_the_same_result(kind, estimator, block_values):
    data = reference.planted(0, p=128) + 3
    components = estimator.fit(data).components_
    block_values(500)
    scores = estimator.fit_transform(INPUTS[kind](data))
    np.testing.assert_allclose(estimator.components_, components, atol=1e-8)
    np.testing.assert_allclose(scores, (data - data.mean(axis=0)) @ components.T, atol=1e-7)


def test_grid_search_in_a_pipeline():
    data = reference.planted(0, n=200)
    pipeline = make_pipeline(fd.Facet(n_nonzero=6), Ridge())
    search = GridSearchCV(pipeline, {"facet__n_components": [1, 3]}).fit(
        data, data[:, 12:18].sum(axis=1)
    )
    assert search.best_params_ == {"facet__n_components": 3}


def test_feature_names():
    table = pd.DataFrame(reference.planted(0)).add_prefix("x")
    found = fd.Facet(2, n_nonzero=6).set_output(transform="pandas").fit(table)
    assert list(found.transform(table).columns) == ["facet0", "facet1"]
    with pytest.raises(ValueError, match="feature names"):
        found.transform(table.iloc[:, ::-1])


@pytest.mark.parametrize("center", [True, False])
def test_fit_covariance_equals_fit(center):
    data = reference.planted(0) + 0.5
    moved = data - center * data.mean(axis=0)
    direct = fd.Facet(3, gamma=0.3, center=center).fit(data)
    given = fd.Facet(3, gamma=0.3).fit_covariance(moved.T @ moved / 79)
    np.testing.assert_allclose(given.components_, direct.components_, atol=1e-8)
    np.testing.assert_allclose(direct.transform(data), moved @ direct.components_.T, atol=1e-9)


def test_inverse_transform_leaves_the_unexplained_variance():
    data = reference.planted(0) + 5
    found = fd.Facet(3, n_nonzero=6).fit(data)
    error = ((found.inverse_transform(found.transform(data)) - data) ** 2).sum() / 79
    assert 1 - error / data.var(axis=0, ddof=1).sum() == pytest.approx(
        found.explained_variance_ratio_.sum()
    )


def test_a_wide_matrix_never_forms_its_gram_matrix():
    data, estimator = reference.planted(0, n=30, p=4000), fd.Facet(2, n_nonzero=6)
    estimator.fit(data)  # Compiling allocates too.
    tracemalloc.start()
    estimator.fit(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 4000**2 / 8


@pytest.mark.parametrize(
    ("estimator", "named"),
    [
        (fd.Facet(2, gamma=-1), "gamma"),
        (fd.Facet(2, gamma=np.nan), "gamma"),
        (fd.Facet(2, gamma=[0.1] * 3), "gamma"),
        (fd.Facet(2, n_nonzero=[1]), "n_nonzero"),
        (fd.Facet(2, n_nonzero=2.5), "n_nonzero"),
        (fd.Facet(2, n_nonzero=3, gamma=0.1), "n_nonzero"),
        (fd.Facet(2, weights=[1, 0]), "weights"),
        (fd.Facet(2, model="sq"), "gamma"),
        (fd.Facet(2, model="ht", gamma=0.1), "gamma"),
        (fd.Facet(2, solver="adam"), "solver"),
        (fd.Facet(2, tol=0), "tol"),
        (fd.Facet(2, n_init=0), "n_init"),
        (fd.Facet(41), "n_components"),
        (fd.Facet(0), "n_components"),
        (fd.Facet(2, memory_limit="plenty"), "memory_limit"),
        (fd.ASPCA(rule="best"), "rule"),
        (fd.ASPCA(share=2), "share"),
        (fd.ASPCA(basis="bior2.2"), "basis"),
        (fd.ASPCA(basis="haar", level=4), "level"),
    ],
)
def test_a_bad_parameter_is_named_before_any_pass(estimator, named, monkeypatch):
    monkeypatch.delattr(Engine, "run")
    with pytest.raises(fd.FacetError, match=named):
        estimator.fit(reference.planted(0))


@pytest.mark.parametrize(
    ("matrix", "problem"), [([[1, 0.5], [0, 1]], "symmetric"), ([[1, 2], [2, 1]], "semi-definite")]
)
def test_a_bad_covariance_is_refused(matrix, problem):
    with pytest.raises(fd.FacetError, match=problem):
        fd.Facet(1).fit_covariance(matrix)


@pytest.fixture(scope="module")
def three_peaks():
    t, rng = np.arange(1, 2049) / 2048, np.random.default_rng(0)
    peaks = [(0.7, 1500, 3000), (0.5, 1200, 900), (0.5, 600, 160)]
    signal = sum(height * stats.beta.pdf(t, a, b) for height, a, b in peaks)
    signal *= 10 / np.linalg.norm(signal)
    return signal, np.outer(rng.standard_normal(1024), signal) + rng.standard_normal((1024, 2048))


def test_aspca_has_a_fifth_of_the_error_of_pca(three_peaks):
    signal, data = three_peaks
    found = fd.ASPCA(1, basis="sym8").fit(data)
    plain = np.linalg.svd(data - data.mean(axis=0), full_matrices=False)[2][0]
    errors = [
        np.mean((10 * np.sign(v @ signal) * v - signal) ** 2) for v in (found.components_[0], plain)
    ]
    assert errors[0] < errors[1] / 5
    assert found.noise_variance_ == pytest.approx(1, rel=0.02)
    assert found.signal_norm_ == pytest.approx(10, rel=0.06)


@pytest.mark.parametrize("rule", ["threshold", "excess"])
def test_aspca_equals_the_five_steps_done_densely(three_peaks, rule, monkeypatch):
    _, data = three_peaks
    n, p = data.shape
    bands = pywt.wavedec(data, "sym8", "periodization")
    coefficients = np.hstack(bands)
    variances = coefficients.var(axis=0, ddof=1)
    noise = np.median(variances)
    if rule == "threshold":
        kept = variances >= noise * (1 + np.sqrt(12 * np.log(n) / n))
    else:
        falling = np.sort(variances)[::-1]
        excess = (
            falling - noise * stats.chi2.isf(np.arange(1, p + 1) / (p + 1), n - 1) / (n - 1)
        ).clip(0)
        kept = variances >= falling[np.argmax(excess.cumsum() >= 0.995 * excess.sum())]
    values, axes = np.linalg.eigh(np.cov(coefficients[:, kept].T))
    cut = np.sqrt(noise * values[-1] / n) / (values[-1] - noise) * np.sqrt(2 * np.log(kept.sum()))
    axis = np.zeros(p)
    axis[kept] = np.where(np.abs(axes[:, -1]) > cut, axes[:, -1], 0)
    back = pywt.waverec(
        np.split(axis, np.cumsum([b.shape[1] for b in bands])[:-1]), "sym8", "periodization"
    )

    widths, run = [], Engine.run
    monkeypatch.setattr(
        Engine, "run", lambda self, sweep: widths.append(sweep.n_genes) or run(self, sweep)
    )
    found = fd.ASPCA(1, basis="sym8", rule=rule).fit(data)
    np.testing.assert_array_equal(found.support_, kept)
    assert abs(found.components_[0] @ back) == pytest.approx(np.linalg.norm(back), rel=1e-10)
    assert widths == [p, kept.sum()]
