"""What a report measures first, while the matrix is still at hand."""

from __future__ import annotations

from typing import Any

from anndata import AnnData

from facet_dask import tl
from facet_dask._annotated.record import Record
from facet_dask._annotated.results import Result
from facet_dask._annotated.storing import amend
from facet_dask.errors import FacetError, collected_warnings, warn

# By the name of the record's field, which is also that of the function in `tl`.
_FAILURES = {"stability": "Stability was not measured: ", "members": "Members were not measured: "}


def untried_measures(record: Record) -> list[str]:
    """Those that a result lacks, unless it says why."""
    return [
        name
        for name, failure in _FAILURES.items()
        if getattr(record, name) is None and not any(w.startswith(failure) for w in record.warnings)
    ]


def measure_for_report(adata: AnnData, key: str = "facet", **resources: Any) -> None:
    """Add stability and members to a result. One that fails becomes a warning of the result."""
    for name in untried_measures(Result.of(adata, key)):
        try:
            by_sample = {"groupby": Result.of(adata, key).sample} if name == "stability" else {}
            getattr(tl, name)(adata, key=key, **by_sample, **resources)
        except Exception as error:  # Whatever went wrong, the fit is still worth writing.
            # Another library's message may hold a URL with its credentials.
            cause = (
                error if isinstance(error, FacetError) else f"{type(error).__name__} was raised."
            )
            result = Result.of(adata, key)
            with collected_warnings(result.warnings) as warnings:
                warn(f"{_FAILURES[name]}{cause}", routine=True)
            amend(result, warnings=warnings)
