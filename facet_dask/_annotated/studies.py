"""What a result keeps about the samples of a study: comparisons, and where programmes recur."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from facet_dask._core.types import Floats, Indices, Mask

_CONFIDENCE = 0.95


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One call of `tl.compare`. Arrays have a row for each group and level.

    `reference` is empty for a numeric condition, and `within` if the cells were not grouped.
    `n_obs` is the number of cells that the data had.
    """

    condition: str
    sample: str
    reference: str
    within: str
    covariates: str
    n_obs: int
    groups: NDArray[np.object_]
    levels: NDArray[np.object_]
    n_samples: Indices
    n_cells: Indices
    paired: Mask
    effect: Floats
    error: Floats
    df: Floats

    @property
    def question(self) -> tuple[str, ...]:
        """A later comparison with the same question replaces this one."""
        return self.condition, self.sample, self.reference, self.within, self.covariates

    def table(self, names: NDArray[np.object_]) -> pd.DataFrame:
        """The table of `tl.compare`, for programmes that now have these names."""
        from scipy.stats import false_discovery_control

        components, rows = np.divmod(np.arange(self.effect.size), len(self.effect))
        effect, error, df = (array.T.ravel() for array in (self.effect, self.error, self.df))
        distinct, places = np.unique(df, return_inverse=True)  # The quantile is slow to compute.
        margin = special.stdtrit(distinct, (1 + _CONFIDENCE) / 2)[places] * error
        p_values = 2 * special.stdtr(df, -np.abs(effect / error))
        fdr, tested = p_values.copy(), np.isfinite(p_values)
        fdr[tested] = false_discovery_control(p_values[tested])
        table = pd.DataFrame(
            {
                "component": components,
                "name": names[components],
                "group": self.groups[rows],
                "level": self.levels[rows],
                "effect": effect,
                "ci_low": effect - margin,
                "ci_high": effect + margin,
                "p_value": p_values,
                "fdr": fdr,
                "n_samples": self.n_samples[rows],
                "n_cells": self.n_cells[rows],
            }
        )
        table.attrs = {"condition": self.condition, "reference": self.reference}
        return table


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """The samples that `tl.recurrent` fitted, and which of them support each programme.

    `similarity` is samples × programmes: the cosine between a programme and the sample's own
    version of it, or 0 if the sample has none.
    """

    sample: str
    samples: NDArray[np.object_]
    n_cells: Indices
    similarity: Floats

    @property
    def n_samples(self) -> Indices:
        return np.count_nonzero(self.similarity, axis=0)
