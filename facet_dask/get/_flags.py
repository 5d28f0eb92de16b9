"""Reasons to doubt a programme."""

from __future__ import annotations

import numpy as np
import pandas as pd

from facet_dask._annotated.genes import listed
from facet_dask._annotated.results import Result
from facet_dask._core.components import STABLE
from facet_dask._core.types import Mask

_MOSTLY = 0.5


def flags(result: Result, *, few_cells: Mask) -> list[str]:
    """Each programme's flags, with commas between them."""
    genes, squares = pd.DataFrame(index=result.model.symbols), result.model.loadings**2
    raised = {"not above noise": ~result.above_noise, "few cells": few_cells}
    if result.depth_share is not None:
        raised["follows depth"] = result.depth_share > _MOSTLY
    for flag, family in (("mitochondrial", "mito"), ("ribosomal", "ribo")):
        raised[flag] = squares[listed(genes, [family])[0]].sum(axis=0) > _MOSTLY
    if result.carried_by is not None:
        raised["one sample"] = result.carried_by != ""
    if result.stability is not None:
        raised["unstable"] = result.stability < STABLE
    return [
        ", ".join(np.compress(row, list(raised))) for row in np.transpose(list(raised.values()))
    ]
