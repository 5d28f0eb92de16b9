"""Johnstone and Lu's adaptive sparse PCA as an estimator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from facet_dask._core.aspca import Rule, above_threshold, by_excess, sparse_axes
from facet_dask._core.components import signs
from facet_dask._core.selection import top
from facet_dask._core.types import Floats, Indices
from facet_dask._core.wavelets import WaveletBasis
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._options.docstrings import documented
from facet_dask._options.option import check_choice, check_positive
from facet_dask._sources.derived import Rotated
from facet_dask.errors import FacetError, warn
from facet_dask.estimators._base import SparseComponents, in_estimator_words

if TYPE_CHECKING:
    from distributed import Client


@documented
class ASPCA(SparseComponents):
    """Sparse PCA by coordinate-variance screening, on NumPy, sparse, pandas, Dask or Zarr input.

    Rows go to an orthonormal basis. PCA runs on the coordinates whose variance exceeds the noise,
    and its thresholded eigenvectors return to the signal domain.

    Parameters
    ----------
    n_components
        The number of components.
    basis
        An orthogonal wavelet of PyWavelets, such as `"sym8"`; or None for the columns as they are.
    rule
        `"excess"` keeps the fewest coordinates with `share` of the variance that noise does not
        explain. `"threshold"` keeps variances of at least σ²(1 + `gamma` √(log n / n)).
    denoise
        Whether to zero the entries that noise could explain.
    level
        The depth of the wavelet transform. The default is the deepest that fits.
    share, gamma
        The constants of the two rules.
    center
        Whether to subtract each column's mean.

    Attributes
    ----------
    components_
        Unit-norm components in the signal domain, of shape (n_components, n_features).
    support_
        A mask of the selected basis coordinates.
    variances_
        The variance of each basis coordinate.
    noise_variance_
        σ², the median of the variances.
    signal_norm_
        The estimate of ‖ρ‖: the root of the summed variances less σ² each.
    explained_variance_, explained_variance_ratio_
        What each component explains of the selected coordinates beyond those before it, and its
        share of the variance of all coordinates.
    mean_, n_components_
        The column means, and the number of components found.

    Examples
    --------
    >>> import facet_dask as fd, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 64)) + 3 * rng.normal(size=(500, 1)) * (np.arange(64) < 4)
    >>> np.flatnonzero(fd.ASPCA(1).fit(X).components_).tolist()
    [0, 1, 2, 3]
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        basis: str | None = None,
        rule: Rule = "excess",
        denoise: bool = True,
        level: int | None = None,
        share: float = 0.995,
        gamma: float = 12**0.5,
        center: bool = True,
        client: Client | None = None,
        memory_limit: str | float | None = None,
    ) -> None:
        self.n_components = n_components
        self.basis = basis
        self.rule = rule
        self.denoise = denoise
        self.level = level
        self.share = share
        self.gamma = gamma
        self.center = center
        self.client = client
        self.memory_limit = memory_limit

    def fit(self, X: Any, y: None = None) -> Self:
        """Fit to the rows of `X`."""
        check_choice("rule", self.rule, Rule)
        check_positive("gamma", self.gamma)
        check_positive("share", self.share)
        if self.share > 1:
            raise FacetError(f"`share` must be at most 1, not {self.share}.")
        source = self._source(X, reset=True)
        n_rows, n_columns = source.shape
        with in_estimator_words():
            count = self._count(n_rows, n_columns)
        basis = (
            None
            if self.basis is None
            else WaveletBasis.for_length(self.basis, n_columns, self.level)
        )
        source = Rotated(source, basis.forward) if basis else source

        with self._prepare(source, MemoryEstimate.of_gram, n_genes=count) as ready:
            mean, variances = ready.statistics.moments.mean[0], ready.statistics.moments.variance()
            if not self.center:
                mean, variances = 0 * mean, variances + mean**2 * n_rows / (n_rows - 1)
            noise = float(np.median(variances))
            selected = self._select(variances, noise, n_rows, count)
            covariance = ready.covariance(selected).materialise()
            found = sparse_axes(covariance, count, noise * self.denoise, n_rows)

        components = np.zeros((len(found.variance), n_columns))
        components[:, selected] = found.loadings.T
        if basis:
            components, mean = basis.inverse(components), basis.inverse(mean[None])[0]
        self._keep(found, float(variances.sum()))
        self.components_, self.mean_ = components * signs(components.T)[:, None], mean
        self._mixing = np.linalg.pinv(self.components_.T)
        self.support_ = np.isin(np.arange(n_columns), selected)
        self.variances_, self.noise_variance_ = variances, noise
        self.signal_norm_ = float(np.sqrt(max((variances - noise).sum(), 0)))
        return self

    def _select(self, variances: Floats, noise: float, n_rows: int, count: int) -> Indices:
        if self.rule == "threshold":
            selected = above_threshold(variances, noise, n_rows, self.gamma)
        else:
            selected = by_excess(variances, noise, n_rows, self.share)
        if len(selected) >= count:
            return selected
        warn(
            f"Only {len(selected)} coordinates stand out from the noise, so the {count} largest "
            "are used. Lower `n_components`, or choose a `basis` in which the signal is sparse."
        )
        return top(count, np.ones(len(variances), dtype=bool), variances)
