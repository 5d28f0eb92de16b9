"""The frozen model: all that is needed to score cells, and nothing of the training cells."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from facet_dask._core.types import Floats, Indices
from facet_dask._engine.engine import Engine
from facet_dask._kernels.expression import Expression, Transform
from facet_dask._pipeline.covariance import StreamedCovariance
from facet_dask._pipeline.sweeps import Scored, ScoreSweep


@dataclass(frozen=True)
class Model:
    """Scores are `(z - D @ regression) @ loadings`, where z is the scaled, clipped expression.

    It holds only the genes that some component uses.
    """

    transform: Transform
    loadings: Floats
    regression: Floats

    @classmethod
    def freeze(cls, covariance: StreamedCovariance, loadings: Floats) -> Model:
        used = np.flatnonzero(loadings.any(axis=1))
        transform = covariance.transform.restrict(used)
        regression = covariance.regression()[:, used]
        regression[0] += transform.shift  # The shift belongs to the kernels, not to the model.
        return cls(transform, loadings[used], regression)

    def aligned(self, columns: Indices, n_columns: int, expression: Expression) -> Model:
        """This model for a matrix that has its genes at `columns`.

        A missing gene (-1) is left out, which is to give it the training mean.
        """
        present = np.flatnonzero(columns >= 0)
        transform = self.transform.restrict(present)
        transform = replace(
            transform, genes=columns[present], n_columns=n_columns, expression=expression
        )
        return Model(transform, self.loadings[present], self.regression[:, present])

    def wide_loadings(self) -> Floats:
        """Loadings with a row for every column of the matrix."""
        loadings = np.zeros((self.transform.n_columns, self.loadings.shape[1]))
        loadings[self.transform.genes] = self.loadings
        return loadings

    def score(
        self, engine: Engine, dtype: type[np.floating[Any]], *, judge_values: bool = False
    ) -> Scored:
        baseline = self.regression @ self.loadings
        baseline[0] -= self.transform.shift @ self.loadings
        sweep = ScoreSweep(self.transform, self.loadings, baseline, dtype, judge_values)
        return sweep.finish(engine.run(sweep), engine.job.source.shape[0])
