"""Sparse gene programmes from single-cell counts of any size."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from facet_dask._version import __version__ as __version__

if TYPE_CHECKING:
    from facet_dask import get, pl, pp, tl
    from facet_dask._report import write_report
    from facet_dask._simulation import Simulation
    from facet_dask.errors import FacetError, FacetWarning
    from facet_dask.estimators import ASPCA, Facet
    from facet_dask.io import convert, export, read, read_joint, write

__all__ = [
    "ASPCA",
    "Facet",
    "FacetError",
    "FacetWarning",
    "Simulation",
    "convert",
    "export",
    "get",
    "pl",
    "pp",
    "read",
    "read_joint",
    "tl",
    "write",
    "write_report",
]

_HOMES = {
    "ASPCA": "estimators",
    "Facet": "estimators",
    "FacetError": "errors",
    "FacetWarning": "errors",
    "Simulation": "_simulation",
    "convert": "io",
    "export": "io",
    "read": "io",
    "read_joint": "io",
    "write": "io",
    "write_report": "_report",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that the command line starts at once."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
