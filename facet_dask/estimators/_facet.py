"""FACET block sparse PCA as an estimator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted, validate_data

from facet_dask._core.covariance import Covariance, DenseCovariance
from facet_dask._core.decompose import decompose
from facet_dask._core.local import observed_rate, predicted_rate
from facet_dask._core.method import Method, Singular
from facet_dask._core.types import Floats
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._kernels.compile import kernel_scope
from facet_dask._options.docstrings import documented
from facet_dask._options.table import Model, Route, Solver
from facet_dask._pipeline.covariance import StreamedCovariance
from facet_dask._pipeline.fit import count_components
from facet_dask._pipeline.sparsity_path import path_table, path_values
from facet_dask._sources.source import Source
from facet_dask.errors import FacetError
from facet_dask.estimators._base import SPELLINGS, SparseComponents, in_estimator_words

if TYPE_CHECKING:
    from distributed import Client

# With this many times more columns than rows, the matrix is far smaller than its Gram matrix.
_WIDE = 4


@documented
class Facet(SparseComponents):
    """FACET block sparse PCA, on NumPy, SciPy sparse, pandas, Dask or Zarr input.

    Parameters
    ----------
    n_components
        The default is 20, or as many as the shape allows.
    model
        `"ht"` (the default), `"nonneg"`, `"sq"` (the default with `gamma`) or `"sum"`.
    n_nonzero
        Loadings per component for `"ht"` and `"nonneg"`: one number (100 by default), or one each.
    gamma
        The threshold of `"sq"` and `"sum"`, in units of a column's standard deviation: one
        number, or one each.
    route
        As in :func:`facet_dask.tl.facet`, but `"auto"` streams a matrix with four times more
        columns than rows.
    center
        Whether to subtract each column's mean.
    init
        Coefficients W, of shape (n_components, n_features), to start from the frame nearest to
        AW and not from the rotated principal components. `frame_coef_` has this form.
    singular
        Whether a singular polar step is completed from the previous frame (`"complete"`), or is
        an error (`"raise"`).
    local_analysis
        Whether to set `predicted_rate_`, which costs an eigenproblem on the supports.
    random_state
        Seeds the further starts, and the start of the streamed routes.

    Attributes
    ----------
    components_
        Unit-norm loadings, of shape (n_components, n_features), by falling explained variance.
    explained_variance_, explained_variance_ratio_
        What each component explains beyond those before it. It is not the variance of its scores.
    mean_
        The column means; zero without centring, and after `fit_covariance`.
    objective_, refit_objective_
        F before any refit; and the refit's objective, or None.
    order_
        For each component, its place in per-component parameters.
    frame_coef_
        Coefficients of the orthonormal frame; see :meth:`frame`.
    trace_
        A row per iteration: `objective`, `residual`, `step` and `support_changes`.
    identified_at_
        The row of the trace from which the supports no longer changed.
    margins_
        Each component's distance from a change of support. Zero marks a tie at the threshold.
    observed_rate_, predicted_rate_
        The linear rate of the last steps, and the spectral radius of the step's Jacobian at the
        solution. They agree for `"polar"` and `"safeguarded"`; `"lbfgs"` beats the polar rate.
    n_components_, n_iter_, converged_, genes_per_pass_
        As in `uns["facet"]`.

    Examples
    --------
    >>> import facet_dask as fd, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 64)) + 3 * rng.normal(size=(500, 1)) * (np.arange(64) < 4)
    >>> np.flatnonzero(fd.Facet(1, n_nonzero=4).fit(X).components_).tolist()
    [0, 1, 2, 3]
    """

    n_samples_: int | None

    def __init__(
        self,
        n_components: int | None = None,
        *,
        model: Model | None = None,
        n_nonzero: int | Sequence[int] | None = None,
        gamma: float | Sequence[float] | None = None,
        weights: Sequence[float] | None = None,
        solver: Solver = "lbfgs",
        refit: bool = False,
        center: bool = True,
        n_init: int = 1,
        init: ArrayLike | None = None,
        route: Route = "auto",
        screening: bool = True,
        singular: Singular = "complete",
        local_analysis: bool = False,
        tol: float = 1e-6,
        max_iter: int = 2_000,
        random_state: int | np.random.RandomState | np.random.Generator | None = 0,
        client: Client | None = None,
        memory_limit: str | float | None = None,
    ) -> None:
        self.n_components = n_components
        self.model = model
        self.n_nonzero = n_nonzero
        self.gamma = gamma
        self.weights = weights
        self.solver = solver
        self.refit = refit
        self.center = center
        self.n_init = n_init
        self.init = init
        self.route = route
        self.screening = screening
        self.singular = singular
        self.local_analysis = local_analysis
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.client = client
        self.memory_limit = memory_limit

    def fit(self, X: Any, y: None = None) -> Self:
        """Fit to the rows of `X`."""
        source = self._source(X, reset=True)
        with in_estimator_words():
            method = self._method_for(source)
            with self._covariance(source, method) as covariance:
                self._solve(covariance, method)
        self.mean_, self.n_samples_ = covariance.transform.mean, source.shape[0]
        self.genes_per_pass_ = np.array(covariance.engine.genes_per_pass)
        return self

    def fit_covariance(self, S: ArrayLike) -> Self:
        """Fit to a covariance or correlation matrix."""
        matrix = _checked_covariance(validate_data(self, S, dtype=np.float64))
        with in_estimator_words(), kernel_scope():
            count = count_components(self.n_components, len(matrix) + 1, len(matrix))
            self._solve(DenseCovariance(matrix), self._method(count, self.route))
        self.mean_, self.n_samples_ = np.zeros(len(matrix)), None
        self.genes_per_pass_ = np.array([], dtype=int)
        return self

    def frame(self, X: Any) -> Floats:
        """The paper's X, of shape (n_samples, n_components): orthonormal for the training rows."""
        check_is_fitted(self)
        scores = self._project(X, self.frame_coef_.T)
        return scores / np.sqrt((self.n_samples_ or len(scores)) - 1)

    def path(
        self,
        X: Any,
        *,
        gamma: Sequence[float] | None = None,
        n_nonzero: Sequence[int] | None = None,
    ) -> pd.DataFrame:
        """Variance against sparsity, as :func:`facet_dask.tl.path`. It changes nothing."""
        name, values = path_values(gamma=gamma, n_nonzero=n_nonzero)
        variants = [copy(self).set_params(**{name: value}) for value in values]
        source = variants[0]._source(X, reset=True)
        with in_estimator_words():
            methods = [variant._method_for(source) for variant in variants]
            with self._covariance(source, methods[0]) as covariance:
                return path_table(covariance, methods, name, values)

    def _method_for(self, source: Source) -> Method:
        n_rows, n_columns = source.shape
        is_wide = self.route == "auto" and n_columns >= _WIDE * n_rows
        return self._method(self._count(n_rows, n_columns), "stream" if is_wide else self.route)

    def _method(self, count: int, route: Route) -> Method:
        options = {name: getattr(self, SPELLINGS.get(name, name)) for name in Method.table()}
        model = self.model or ("ht" if self.gamma is None else "sq")
        settled = {"n_comps": count, "model": model, "route": route}
        return Method.among(options | settled, singular=self.singular)

    @contextmanager
    def _covariance(self, source: Source, method: Method) -> Iterator[StreamedCovariance]:
        needs = partial(MemoryEstimate.of_solver, method=method)
        with self._prepare(source, needs, source.shape[1]) as ready:
            yield ready.covariance(np.arange(source.shape[1]))

    def _solve(self, covariance: Covariance, method: Method) -> None:
        start = None if self.init is None else np.asarray(self.init, dtype=np.float64).T
        if start is not None and start.shape != (covariance.n_genes, method.n_comps):
            raise FacetError(f"`init` must have shape {method.n_comps, covariance.n_genes}.")
        result = decompose(covariance, method, start)
        result.warn_about_defects()
        found = result.components
        self._keep(found, found.total_variance)
        self.components_, self.frame_coef_ = found.loadings.T, result.frame_coef.T
        # Regression on the scores, whose error is the variance that is reported as unexplained.
        self._mixing = np.linalg.pinv(found.score_covariance, hermitian=True) @ found.image.T
        self.objective_, self.refit_objective_ = result.objective, result.refit_objective
        self.order_, self.margins_ = found.order, result.margins
        self.n_iter_, self.converged_ = result.n_iter, result.converged
        self.trace_, self.identified_at_ = pd.DataFrame(result.trace), result.identified_at
        self.observed_rate_ = observed_rate(result)
        self.predicted_rate_ = predicted_rate(result) if self.local_analysis else None


def _checked_covariance(matrix: Floats) -> Floats:
    tolerance = 1e-6 * np.abs(matrix).max()
    if matrix.shape[0] != matrix.shape[1] or np.abs(matrix - matrix.T).max() > tolerance:
        raise FacetError("The covariance `S` must be square and symmetric. For data, use `fit`.")
    matrix = (matrix + matrix.T) / 2
    try:  # Printed correlation matrices are rounded, so a little slack is allowed.
        np.linalg.cholesky(matrix + (1e3 * tolerance or 1) * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        raise FacetError("The covariance `S` must be positive semi-definite, and is not.") from None
    return matrix
