"""Plain dense float64 versions of the mathematics, which share no code with the package."""

import numpy as np
import pandas as pd
from scipy import sparse


def dense(matrix):
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix, dtype=np.float64)


def logged(counts, target_sum=1e4):
    counts = dense(counts)
    totals = counts.sum(axis=1, keepdims=True)
    return np.log1p(counts * target_sum / np.where(totals > 0, totals, 1))


def prepared(values, *, fitted=None, scale=True, max_value=10, obs=None):
    """Scale, clip and regress out the columns of `obs`, with the statistics of `fitted` cells."""
    values = dense(values)
    fitted = np.ones(len(values), bool) if fitted is None else fitted
    values = values - values[fitted].mean(axis=0)
    if scale:
        values = values / values[fitted].std(axis=0, ddof=1)
        if max_value is not None:
            values = values.clip(-max_value, max_value)
    design = np.ones((len(values), 1))
    if obs is not None and obs.shape[1]:
        design = np.hstack([design, pd.get_dummies(obs).to_numpy(float)])
    return values - design @ np.linalg.lstsq(design[fitted], values[fitted], rcond=None)[0]


def activity(linear, loadings, *, fitted=None, obs=None):
    """Least squares of each cell's standardised values on the loadings, less the covariates."""
    used = loadings.any(axis=1)
    standard = prepared(dense(linear)[:, used], fitted=fitted, max_value=10, obs=obs)
    return np.linalg.lstsq(loadings[used], standard.T, rcond=None)[0].T


def threshold(c, model, level):
    """S or H, column by column."""
    if model in {"sq", "sum"}:
        return np.sign(c) * np.maximum(np.abs(c) - level, 0)
    kept = np.zeros_like(c)
    for j, k in enumerate(np.broadcast_to(level, c.shape[1])):
        strength = c[:, j] if model == "nonneg" else np.abs(c[:, j])
        top = [i for i in np.argsort(-strength, kind="stable")[:k] if strength[i] > 0]
        kept[top, j] = c[top, j]
    return kept


def objective(a, x, model, level, weights=1):
    norms = np.linalg.norm(threshold(a.T @ x * weights, model, level), axis=0)
    return norms.sum() if model == "sum" else (norms**2).sum()


def polar(matrix):
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ right


def unit(columns):
    norms = np.linalg.norm(columns, axis=0)
    return columns / np.where(norms > 0, norms, 1)


def fixed_point(matrix, loadings, k, model="nonneg", iterations=300):
    """Where the paper's polar iteration goes from these unit loadings of a hard-threshold model."""
    a = matrix / np.sqrt(len(matrix) - 1)
    lengths = np.linalg.norm(a @ loadings, axis=0)
    for _ in range(iterations):  # Unit loadings do not say how long the thresholded vectors are.
        x = polar(a @ loadings * lengths)
        lengths = np.einsum("gj,gj->j", a.T @ x, loadings)
    return unit(threshold(a.T @ x, model, k)), objective(a, x, model, k)


def added_variance(matrix, loadings):
    """What regressing on each further score explains."""
    left = [(matrix**2).sum()]
    for count in range(1, loadings.shape[1] + 1):
        scores = matrix @ loadings[:, :count]
        left.append(((matrix - scores @ np.linalg.lstsq(scores, matrix, rcond=None)[0]) ** 2).sum())
    return -np.diff(left) / (len(matrix) - 1)


def pca_variance(matrix, count):
    return (np.linalg.svd(matrix, compute_uv=False)[:count] ** 2).sum() / (len(matrix) - 1)


def planted(seed, n=80, p=40, m=3, k=6, noise=0.5):
    """Rows with `m` sparse factors of falling strength."""
    rng = np.random.default_rng(seed)
    loadings = np.zeros((m, p))
    for j in range(m):
        loadings[j, j * k : (j + 1) * k] = rng.uniform(0.7, 1.3, k) * (1.6 - 0.8 * j / m)
    return rng.standard_normal((n, m)) @ loadings + noise * rng.standard_normal((n, p))
