"""The spectra of cNMF and starCAT: a table of weights, programmes by genes."""

from __future__ import annotations

import numpy as np
import pandas as pd

from facet_dask._storage.location import Location
from facet_dask._storage.text import open_rows
from facet_dask.errors import FacetError, format_list, warn

# As many genes as cNMF fits, and as it lists for each programme.
_VARYING_GENES = 2_000
_MARKERS = 100
_LAYOUT = (
    "Give a .gmt file, or a table of programmes by genes with the names of both, such as cNMF's "
    "starcat_spectra file."
)


def read_spectra(location: Location) -> pd.DataFrame:
    """Genes × programmes, as weights for genes of unit variance."""
    if ".usages." in location.name:
        raise FacetError(f"{location} holds cNMF's usages, which are scores of cells. {_LAYOUT}")
    table = location.attempt(lambda: _read(location))
    if table.shape[0] < table.shape[1]:  # There are more genes than programmes.
        table = table.T
    if not (is_whole := np.isfinite(table).all(axis=1)).all():
        lacking = format_list(table.index[~is_whole])
        warn(f"Leaving out the genes that lack a weight in {location}: {lacking}.", routine=True)
        table = table[is_whole]
    if not table.any(axis=None):
        raise FacetError(f"{location} holds no weights. {_LAYOUT}")
    table = table.rename(columns=lambda name: f"GEP{name}" if name.isdigit() else name)
    if (table < 0).any(axis=None):
        return _markers(table) if np.count_nonzero(table) > table.size / 2 else table
    # Usages add up to one, so these spectra add up to about a million.
    is_tpm = "spectra_tpm" in location.name or table.sum().between(5e5, 2e6).all()
    return _from_tpm(table) if is_tpm else table


def _read(location: Location) -> pd.DataFrame:
    with open_rows(location) as lines:
        rows = [row.fields for row in lines]
    if len(rows) < 2 or len(rows[1]) < 2:
        raise FacetError(f"{location} is not a table of weights. {_LAYOUT}")
    header, *body = rows
    width = len(body[0]) - 1  # R leaves the corner out of the header.
    if len(header) - width not in (0, 1) or any(len(row) != width + 1 for row in body):
        raise FacetError(f"The lines of {location} differ in length. {_LAYOUT}")
    try:
        values = [["nan" if field in ("", "NA") else field for field in row[1:]] for row in body]
        weights = np.array(values, dtype=np.float64)
    except ValueError as error:
        raise FacetError(f"{location} is not a table of weights: {error}. {_LAYOUT}") from None
    return pd.DataFrame(weights, [row[0] for row in body], header[-width:])


def _markers(scores: pd.DataFrame) -> pd.DataFrame:
    """cNMF's scores cover every gene, and most of them are noise."""
    return scores.where(scores.rank(ascending=False, method="first") <= _MARKERS, 0).clip(lower=0)


def _from_tpm(spectra: pd.DataFrame) -> pd.DataFrame:
    """The file lacks the genes' deviations. Those of counts go with the root of their mean."""
    spectra = spectra[spectra.any(axis=1)]
    scaled = spectra.div(np.sqrt(spectra.mean(axis=1)), axis=0)
    spread = scaled.var(axis=1, ddof=0)
    return scaled[spread.rank(ascending=False, method="first") <= _VARYING_GENES]
