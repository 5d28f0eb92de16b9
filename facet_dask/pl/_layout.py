"""What the plots and the report agree on: orders, colour limits, samples and tissue sections."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from facet_dask._annotated.columns import column, is_numeric
from facet_dask._annotated.confounders import labels
from facet_dask._annotated.rereading import scored_cells
from facet_dask._annotated.results import Result
from facet_dask._core.types import Floats, Indices
from facet_dask.errors import FacetError

_CORRELATED_CELLS = 100_000
# The columns in which the usual tools keep a cell's tissue section, most specific first.
_SECTIONS = "library_id section slice slide region library sample sample_id file batch orig.ident"
_GAP = 1.12


def of_scored_cells(result: Result) -> Result:
    """Without the cells that `min_counts` left out, whose scores of zero mean nothing."""
    kept = scored_cells(result)
    return result if kept is None else replace(result, adata=result.adata[kept])


def some_cells(n_cells: int, most: int) -> Indices:
    """All cells, or a random sample of them that is the same every time."""
    if n_cells <= most:
        return np.arange(n_cells)
    return np.sort(np.random.default_rng(0).choice(n_cells, most, replace=False))


def correlations_of(scores: NDArray[Any]) -> Floats:
    """Between the columns, in a sample of the cells. A constant one correlates with nothing."""
    centred = scores[some_cells(len(scores), _CORRELATED_CELLS)].astype(np.float64)
    centred -= centred.mean(axis=0)
    products = centred.T @ centred
    lengths = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), np.inf))
    return products / np.outer(lengths, lengths)


def alike_together(profiles: Floats) -> Indices:
    """An order of the rows that puts those of like shape side by side."""
    from scipy.cluster.hierarchy import leaves_list, linkage  # Slow to import.
    from scipy.spatial.distance import pdist

    if len(profiles) < 3:
        return np.arange(len(profiles))
    lengths = np.linalg.norm(profiles, axis=1, keepdims=True)
    shapes = profiles / np.where(lengths > 0, lengths, 1)
    return leaves_list(linkage(pdist(shapes), "average", optimal_ordering=True))


def along_diagonal(values: Floats) -> Indices:
    """An order of the rows by the column in which each is highest."""
    return np.lexsort((-values.max(axis=1), values.argmax(axis=1)))


def has_own_order(values: pd.Series) -> bool:
    """Whether groups are doses, days or stages, which must not be rearranged."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return bool(values.cat.ordered) or is_numeric(values.cat.categories.to_series())
    return is_numeric(values)


def heat_limit(values: Floats) -> float:
    """Where colours end, for values in standard deviations.

    A rare group can be ten out, and would wash out the rest. Values below 1 are never cut off.
    """
    peaks = np.abs(np.nan_to_num(values)).max(axis=1)
    limit = max(np.quantile(peaks, 0.7, method="higher"), min(peaks.max(), 1)) or 1
    step = 10 ** (np.floor(np.log10(limit)) - 1)
    return float(f"{np.ceil(limit / step) * step:.2g}")


def activity_limits(scores: NDArray[Any]) -> Floats:
    """Where each programme's colours end: all but its few most extreme cells lie within."""
    limits = np.quantile(np.abs(scores), 0.997, axis=0)
    return np.where(limits > 0, limits, 1)


@dataclass(frozen=True)
class Sections:
    """Cells' positions with the sections side by side, and where each one's name belongs."""

    positions: Floats
    names: list[str]
    corners: Floats

    @classmethod
    def side_by_side(cls, positions: Floats, sections: pd.Series) -> Sections:
        """All keep one scale. As in an image, y runs downwards."""
        codes, names = labels(sections)
        grouped = pd.DataFrame(positions).groupby(codes)
        low, high = grouped.min().to_numpy(), grouped.max().to_numpy()
        size = np.nan_to_num(high - low).max(axis=0)
        size = np.where(size > 0, size, 1)
        # The margin above each section holds its name.
        step = size * _GAP + [0, 0.1 * size.max()]
        n_columns = int(np.clip(np.ceil(np.sqrt(len(names) * size[1] / size[0])), 1, len(names)))
        corners = np.column_stack(np.divmod(np.arange(len(names)), n_columns)[::-1]) * step
        return cls(positions + (corners - low)[codes], list(names), corners)


def embedding_slot(adata: AnnData, basis: str) -> str | None:
    return next((name for name in (f"X_{basis}", basis) if name in adata.obsm), None)


def positions_in(adata: AnnData, slot: str) -> Floats:
    """The first two coordinates. Infinite ones count as missing."""
    stored = adata.obsm[slot]
    stored = stored.to_memory() if hasattr(stored, "to_memory") else stored
    positions = pd.DataFrame(np.asarray(stored)).iloc[:, :2].apply(pd.to_numeric, errors="coerce")
    if positions.shape[1] < 2:
        raise FacetError(f"obsm[{slot!r}] has one column, and a picture needs two.")
    return positions.astype(np.float64).replace([np.inf, -np.inf], np.nan).to_numpy()


def is_spatial(slot: str) -> bool:
    return "spatial" in slot.lower()


def section_column(adata: AnnData) -> str | None:
    """The column that holds the keys of `uns["spatial"]`, or else one with a usual name."""
    libraries = adata.uns.get("spatial")
    if isinstance(libraries, dict) and len(libraries) > 1:
        for name in adata.obs.columns:
            values = column(adata.obs, name, "sections")
            if values.dropna().isin(list(libraries)).all() and values.nunique() > 1:
                return str(name)
    present = {str(name).lower(): name for name in adata.obs.columns}
    usual = (present[name] for name in _SECTIONS.split() if name in present)
    return next((name for name in usual if column(adata.obs, name, "sections").nunique() > 1), None)
