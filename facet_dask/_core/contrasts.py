"""The effects of a condition on programmes, from their mean activity in each sample.

The moderation of variances follows Smyth 2004 (limma), and the weights Paule and Mandel 1982.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from facet_dask._core.linear_model import LinearModel, indicators
from facet_dask._core.types import Floats, Indices, Mask

# Pairing inverts a matrix with a row for each level or for each sample, whichever are fewer.
MAX_PAIRED = 1_000
# The variance among samples, as a share of that among cells: a first guess, and the bounds.
_FIRST_RATIO, _LOG_RATIOS = 0.05, (-16.0, 8.0)
_BISECTIONS = 20
_MAX_PRIOR_DF = 30
# Means of single-precision activities that differ by less than this are equal.
_ROUNDING = 1e-7


@dataclass(frozen=True, kw_only=True)
class SampleMeans:
    """A row for each sample at each level of the condition, within one group of cells.

    Samples and levels are numbered without gaps, and level 0 is the reference. A numeric
    condition gives each level's value in `numbers`.
    """

    samples: Indices
    levels: Indices
    n_cells: Indices
    activity: Floats
    covariates: Floats
    cell_variance: Floats  # Of each programme, among the cells of one row.
    numbers: Floats | None = None


class Effects(NamedTuple):
    """A row for each level but the reference, or one for a slope. What is unknown is NaN."""

    effect: Floats
    error: Floats
    df: Floats
    paired: Mask
    confounded: Mask


def estimate_effects(means: SampleMeans, *, moderate: bool) -> Effects:
    """Compare within samples where the design allows it, and otherwise between them."""
    paired = _is_paired(means)
    effect, error, df = np.full((3, len(paired), means.activity.shape[1]), np.nan)
    confounded = np.zeros_like(paired)
    for blocked in np.unique(paired):
        model = _model(means, blocked=blocked)
        confounded |= (paired == blocked) & ~model.estimable
        rows = (paired == blocked) & model.estimable
        # Without blocks, the rows of one sample are not independent evidence of the variance.
        free = model.df if blocked else model.df * (means.samples.max() + 1) / len(means.samples)
        estimates, errors, freedom = _fit(model, means, free, moderate=moderate)
        effect[rows], error[rows], df[rows] = estimates[rows], errors[rows], freedom
    if means.numbers is None:
        sizes = np.bincount(means.levels)
        error[np.minimum(sizes[1:], sizes[0]) < 2] = np.nan
    return Effects(effect, error, df, paired, confounded)


def _is_paired(means: SampleMeans) -> Mask:
    """Whether, for each level, most samples of the smaller side hold the other side too."""
    per_sample, sizes = np.bincount(means.samples), np.bincount(means.levels)
    if means.numbers is not None:
        return np.array([2 * (per_sample > 1).sum() > len(per_sample)])
    has_reference = np.bincount(means.samples, means.levels == 0)
    both = np.bincount(means.levels, has_reference[means.samples])[1:]
    is_feasible = min(len(per_sample), len(sizes)) <= MAX_PAIRED
    return (2 * both > np.minimum(sizes[1:], sizes[0])) & is_feasible


def _model(means: SampleMeans, *, blocked: bool) -> LinearModel:
    samples, levels = means.samples, means.levels
    n_samples, n_levels = int(samples.max()) + 1, int(levels.max()) + 1
    # The factor with more levels is the one that the model removes cheaply.
    if means.numbers is None and not (blocked and n_samples > n_levels):
        blocks = [indicators(samples, n_samples)] if blocked else []
        columns = sparse.hstack([*blocks, sparse.csr_array(means.covariates)], "csr")
        others = np.arange(1, n_levels)
        differences = indicators(others, n_levels) - indicators(others * 0, n_levels)
        return LinearModel(levels, columns, differences, np.zeros((len(others), columns.shape[1])))
    if means.numbers is None:
        tested, unit = indicators(levels, n_levels)[:, 1:], 1.0
    else:
        values = means.numbers[levels]
        unit = values.std()
        tested = sparse.csr_array((values - values.mean())[:, None] / unit)
    columns = sparse.hstack([tested, sparse.csr_array(means.covariates)], "csr")
    factor, count = samples if blocked else samples * 0, tested.shape[1]
    no_means = sparse.csr_array((count, factor.max() + 1))
    return LinearModel(factor, columns, no_means, np.eye(count, columns.shape[1]) / unit)


def _fit(
    model: LinearModel, means: SampleMeans, df: float, *, moderate: bool
) -> tuple[Floats, Floats, float]:
    """Estimates, their standard errors, and the degrees of freedom of those."""
    if moderate and model.df:
        weights = _weights(model, means)
        fits = [model.solve(means.activity[:, [j]], own) for j, own in enumerate(weights.T)]
        estimates, unscaled, residuals = map(np.column_stack, zip(*fits, strict=True))
    else:
        weights = np.ones((len(means.samples), 1))
        estimates, unscaled, residuals = model.solve(means.activity, weights[:, 0])
        unscaled = unscaled[:, None]
    if not model.df:
        return estimates, estimates * np.nan, np.nan
    variances = (weights * residuals**2).sum(axis=0) / model.df
    varies = variances > _ROUNDING**2
    if moderate:
        # A programme varies most where it is active, so only ratios to the cells' are alike.
        usable = varies & (means.cell_variance > _ROUNDING**2)
        ratios, prior_df = _shrunk(variances[usable] / means.cell_variance[usable], df)
        variances[usable], df = ratios * means.cell_variance[usable], df + prior_df
    return estimates, np.sqrt(unscaled * np.where(varies, variances, np.nan)), df


def _weights(model: LinearModel, means: SampleMeans) -> Floats:
    """A mean of n cells has a variance in proportion to ratio + 1 / n, for each programme.

    The ratio is that at which the weighted residuals are as large as expected.
    """
    sampling = 1 / means.n_cells[:, None]
    squares = model.solve(means.activity, 1 / (_FIRST_RATIO + sampling[:, 0])).residuals ** 2
    low, high = (np.full(squares.shape[1], bound) for bound in _LOG_RATIOS)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        excess = (squares / (np.exp(middle) + sampling)).sum(
            axis=0
        ) > model.df * means.cell_variance
        low, high = np.where(excess, middle, low), np.where(excess, high, middle)
    weights = 1 / (np.exp(high) + sampling)
    return weights / weights.mean(axis=0)


def _shrunk(variances: Floats, df: float) -> tuple[Floats, float]:
    """Variances drawn towards each other, and the degrees of freedom that this adds."""
    from scipy.optimize import brentq

    if len(variances) < 3:
        return variances, 0
    logs = np.log(variances) - _log_bias(df)
    spread = logs.var(ddof=1) - special.polygamma(1, df / 2)
    prior_df = min(_MAX_PRIOR_DF, df * (len(variances) - 1))
    if spread > special.polygamma(1, prior_df / 2):
        prior_df = brentq(lambda d: special.polygamma(1, d / 2) - spread, 1e-3, prior_df)
    prior = np.exp(logs.mean() + _log_bias(prior_df))
    return (prior_df * prior + df * variances) / (prior_df + df), prior_df


def _log_bias(df: float) -> float:
    """The mean logarithm of a variance estimate whose true value is one."""
    return float(special.digamma(df / 2) - np.log(df / 2))
