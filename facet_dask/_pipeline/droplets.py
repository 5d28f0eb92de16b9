"""Telling an unfiltered droplet matrix, and leaving its empty droplets out."""

from __future__ import annotations

import numpy as np

from facet_dask._core.types import Mask
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._options.table import Resources
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.totals import Totals, TotalsSweep
from facet_dask.errors import FacetError, logger

# An imaging panel has few counts in every cell, and so no deep cells to compare the others with.
_SHALLOWEST_CELLS = 300
# Pairs of a total, and the share of the rows below it that no filtered matrix reaches.
_TOO_MANY_BELOW = (100, 0.6), (300, 0.8)


def describe_empty_droplets(sizes: Totals) -> str | None:
    """What to tell the user, if most rows hold next to nothing beside the cells."""
    # Empty droplets can hold most of the counts between them, but hardly three quarters.
    of_cells, n_rows = sizes.holding(0.25), sizes.cells.sum()
    limits = [(min(of_cells / 10, total), share) for total, share in _TOO_MANY_BELOW]
    exceeded = [limit for limit, share in limits if sizes.below(limit) > share * n_rows]
    if of_cells < _SHALLOWEST_CELLS or not exceeded:
        return None
    limit, n_empty = exceeded[0], sizes.below(exceeded[0])
    return (
        f"This looks like an unfiltered droplet matrix: {n_empty:,.0f} of its {n_rows:,.0f} "
        f"barcodes have under {limit:.0f} counts or genes, and the cells about "
        f"{round(of_cells, -2):,.0f}. The programmes would be those of ambient RNA. Use the "
        "filtered matrix, or fit the counts with `min_counts` at about "
        f"{np.clip(round(of_cells / 10, -2), 100, 1_000):.0f}."
    )


def cells_with(min_counts: float, data: Dataset, resources: Resources) -> Mask:
    """One pass, which keeps a byte for each row."""
    sweep = TotalsSweep(data.shape[1], min_counts)
    with data.engine(MemoryEstimate(once=True), resources) as engine:
        kept = sweep.finish(engine.run(sweep))
    if kept.sum() < 2:
        raise FacetError(
            f"`min_counts` is {min_counts:g}, which leaves {kept.sum()} cells, and a fit needs "
            "two. Lower it, or choose the counts with `layer` or `use_raw`."
        )
    logger.info("%d of %d cells have at least %g counts.", kept.sum(), len(kept), min_counts)
    return kept
