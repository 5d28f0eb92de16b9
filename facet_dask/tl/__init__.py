"""Tools: fit programmes, choose their number, judge them and reuse them."""

from facet_dask.tl._compare import compare
from facet_dask.tl._correlate import correlate
from facet_dask.tl._fit import aspca, facet, path, plan, recurrent, tune
from facet_dask.tl._members import members
from facet_dask.tl._project import project
from facet_dask.tl._rename import rename
from facet_dask.tl._stability import stability

__all__ = [
    "aspca",
    "compare",
    "correlate",
    "facet",
    "members",
    "path",
    "plan",
    "project",
    "recurrent",
    "rename",
    "stability",
    "tune",
]
