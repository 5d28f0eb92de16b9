"""What the estimators share: checking input, scoring rows, and scikit-learn's conventions."""

from __future__ import annotations

from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from facet_dask._core.components import Components
from facet_dask._core.types import Floats
from facet_dask._engine.design import Design
from facet_dask._engine.job import Cells
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._kernels.expression import Expression, Transform
from facet_dask._options.table import Resources
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.fit import count_components
from facet_dask._pipeline.model import Model
from facet_dask._pipeline.prepare import Needs, Prepared, prepare
from facet_dask._pipeline.statistics import CENTRE_ONLY
from facet_dask._sources.dispatch import as_source
from facet_dask._sources.source import Source
from facet_dask.errors import FacetError, respell, reworded

if TYPE_CHECKING:
    from distributed import Client

#: scikit-learn's names for our options.
SPELLINGS = {"n_comps": "n_components", "genes_per_comp": "n_nonzero", "rng": "random_state"}


def in_estimator_words() -> AbstractContextManager[None]:
    """Name options in messages as the estimators do."""

    def spell(name: str, value: str | None) -> str | None:
        return f"`{SPELLINGS[name]}`" if name in SPELLINGS else None

    return reworded(lambda message: respell(message, spell))


class SparseComponents(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A linear transform `(X - mean_) @ components_.T`, computed by block."""

    n_components: int | None
    center: bool
    client: Client | None
    memory_limit: str | float | None
    components_: Floats
    mean_: Floats
    _mixing: Floats

    def transform(self, X: Any) -> Floats:
        """The scores of the rows of `X`, as an array of rows × components."""
        check_is_fitted(self)
        return self._project(X, self.components_.T)

    def inverse_transform(self, X: Any) -> Floats:
        """Rows rebuilt from their scores `X`, as an array of rows × columns."""
        check_is_fitted(self)
        scores = check_array(X)
        if scores.shape[1] != len(self.components_):
            raise FacetError(
                f"X has {scores.shape[1]} columns for {len(self.components_)} components."
            )
        return scores @ self._mixing + self.mean_

    def __sklearn_clone__(self) -> Self:
        """A clone shares the client, which is a connection and cannot be copied."""
        detached = copy(self).set_params(client=None)
        return BaseEstimator.__sklearn_clone__(detached).set_params(client=self.client)

    def __getstate__(self) -> dict[str, Any]:
        """A connection cannot be pickled, so an unpickled estimator uses the active client."""
        return {**super().__getstate__(), "client": None}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = dict(self.__dict__)
        return twin

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _source(self, X: Any, *, reset: bool) -> Source:
        on_disk = hasattr(X, "chunks") and hasattr(X, "shape") and not hasattr(X, "dims")
        if on_disk:  # Dask, Zarr or h5py: scikit-learn's check would load it.
            validate_data(self, X, reset=reset, skip_check_array=True)
            return as_source(X)
        # Values are checked by block, where the error can name the row and the column.
        checks = {"accept_sparse": ("csr", "csc"), "ensure_all_finite": False}
        return as_source(validate_data(self, X, reset=reset, **checks))

    def _count(self, n_rows: int, n_columns: int) -> int:
        n_rows += not self.center and n_rows > 1  # Centring takes one from the rank.
        return count_components(self.n_components, n_rows, n_columns)

    @property
    def _resources(self) -> Resources:
        return Resources(client=self.client, memory_limit=self.memory_limit)

    def _prepare(
        self, source: Source, needs: Needs, n_genes: int
    ) -> AbstractContextManager[Prepared]:
        data = Dataset.whole(source, Cells(design=Design(center=self.center)))
        return prepare(data, CENTRE_ONLY, needs, self._resources, n_genes=n_genes)

    def _keep(self, found: Components, total_variance: float) -> None:
        self.n_components_ = len(found.variance)
        self.explained_variance_ = found.variance
        self.explained_variance_ratio_ = found.variance / total_variance

    def _project(self, X: Any, directions: Floats) -> Floats:
        source = self._source(X, reset=False)
        used = np.flatnonzero(directions.any(axis=1))
        # With no mean and no deviation, nothing is shifted: the baseline centres in float64.
        identity = Transform(Expression(), source.shape[1], used, *np.zeros((2, len(used))))
        model = Model(identity, directions[used], self.mean_[None, used])
        needs = replace(
            MemoryEstimate.of_scores(source.shape[0], 2 * directions.shape[1]), once=True
        )
        with Dataset.whole(source).engine(needs, self._resources) as engine:
            return model.multiply(engine, np.float64).take()[0]
