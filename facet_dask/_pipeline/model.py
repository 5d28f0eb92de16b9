"""The frozen model: all that is needed to score cells, and nothing of the training cells."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.types import Floats, Indices
from facet_dask._engine.design import Design
from facet_dask._engine.engine import Engine
from facet_dask._kernels.expression import Expression, Transform
from facet_dask._pipeline.covariance import StreamedCovariance
from facet_dask._pipeline.scoring import Scored, Scores, ScoreSweep

#: The activity clips standardised values on the linear scale here. A lower bound would make it
#: follow depth, and a higher one lets single counts stand out.
MAX_LINEAR_VALUE = 10.0


@dataclass(frozen=True)
class Model:
    """With z a cell's values under `transform`, b those under `linear`, and d its design:

        embedding = (z - d @ regression) @ loadings + d @ embedding_shift
        activity = b @ loadings @ unmixing + d @ activity_shift

    It holds only the genes that some component uses. Without `linear`, the activity unmixes the
    embedding.
    """

    transform: Transform
    loadings: Floats
    regression: Floats
    linear: Transform | None = None
    unmixing: Floats | None = None
    embedding_shift: Floats | None = None
    activity_shift: Floats | None = None

    @classmethod
    def freeze(cls, covariance: StreamedCovariance, linear: Transform, loadings: Floats) -> Model:
        regression = covariance.regression()
        regression[0] += covariance.transform.shift  # It belongs to the kernels, not to the model.
        return cls(covariance.transform, loadings, regression, linear).of_components(slice(None))

    def of_components(self, components: Indices | slice) -> Model:
        """Some components, before their shifts are known."""
        loadings = self.loadings[:, components]
        model = replace(self, loadings=loadings, unmixing=unmixing_of(loadings))
        return model._of_genes(np.flatnonzero(loadings.any(axis=1)))

    def aligned(
        self, columns: Indices, n_columns: int, expression: Expression, linear: Expression
    ) -> Model:
        """This model for a matrix that has its genes at `columns`, and needs these expressions.

        A missing gene (-1) is left out, which is to give it the training mean.
        """
        present = np.flatnonzero(columns >= 0)
        model = self._of_genes(present)
        places: dict[str, Any] = {"genes": columns[present], "n_columns": n_columns}
        return replace(
            model,
            transform=replace(model.transform, expression=expression, **places),
            linear=model.linear and replace(model.linear, expression=linear, **places),
        )

    def _of_genes(self, rows: Indices) -> Model:
        return replace(
            self,
            transform=self.transform.restrict(rows),
            loadings=self.loadings[rows],
            regression=self.regression[:, rows],
            linear=self.linear and self.linear.restrict(rows),
        )

    def wide_loadings(self) -> Floats:
        """Loadings with a row for every column of the matrix."""
        loadings = np.zeros((self.transform.n_columns, self.loadings.shape[1]))
        loadings[self.transform.genes] = self.loadings
        return loadings

    def multiply(
        self, engine: Engine, dtype: type[np.floating[Any]], *, judge_values: bool = False
    ) -> Scored:
        """One pass: the embedding before its shift and, with `linear`, b @ loadings."""
        transforms = (self.transform, self.linear) if self.linear else (self.transform,)
        regressions = self.regression, np.zeros_like(self.regression)
        baselines = tuple(regression @ self.loadings for regression in regressions)
        for transform, baseline in zip(transforms, baselines, strict=False):
            baseline[0] -= transform.shift @ self.loadings
        sweep = ScoreSweep(transforms, self.loadings, baselines, dtype, judge_values)
        return sweep.finish(engine.run(sweep))

    def finish(self, products: list[NDArray[Any]], design: Design) -> Scores:
        """The scores, in the memory of what `multiply` found."""
        embedding, activity = products if self.linear else (products[0], products[0].copy())
        design.transform(embedding, None, self.embedding_shift)
        design.transform(activity, self.unmixing, self.activity_shift)
        return Scores(embedding, activity)


def unmixing_of(loadings: Floats) -> Floats:
    """(ZᵀZ)⁺. Least squares gives a shared gene to the programme whose other genes are on too."""
    return np.linalg.pinv(loadings.T @ loadings, 1e-8, hermitian=True)
