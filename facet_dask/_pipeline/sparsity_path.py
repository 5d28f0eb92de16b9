"""A warm-started path over the sparsity, as a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from facet_dask._core.covariance import Covariance
from facet_dask._core.decompose import path
from facet_dask._core.method import Method
from facet_dask.errors import FacetError


def path_values(**choices: Any) -> tuple[str, list[Any]]:
    """The one keyword that was given, and its values."""
    given = {name: values for name, values in choices.items() if values is not None}
    if len(given) != 1 or np.size(*given.values()) == 0:
        raise FacetError(
            f"A path needs a list of values for exactly one of {' and '.join(choices)}."
        )
    ((name, values),) = given.items()
    return name, np.atleast_1d(values).tolist()


def path_table(
    covariance: Covariance, methods: Sequence[Method], name: str, values: Sequence[Any]
) -> pd.DataFrame:
    rows = []
    for value, result in zip(values, path(covariance, methods), strict=True):
        result.warn_about_defects()
        rows.append(
            {
                name: value,
                "total_nonzero": np.count_nonzero(result.components.loadings),
                "variance_ratio": result.components.variance_ratio.sum(),
                "objective": result.objective,
                "n_iter": result.n_iter,
                "converged": result.converged,
            }
        )
    return pd.DataFrame(rows)
