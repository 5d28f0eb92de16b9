"""Plots, with scanpy's conventions.

Each function shows its figure, unless `show=False`, in which case it returns the axes. `save`
is a path to write the figure to, and those that draw one panel take an `ax`.
"""

from facet_dask.pl._diagnostics import convergence, stability, tuning, variance
from facet_dask.pl._enrichment import enrichment
from facet_dask.pl._programmes import correlations, embedding, heatmap, loadings
from facet_dask.pl._studies import effects, recurrence, samples

__all__ = [
    "convergence",
    "correlations",
    "effects",
    "embedding",
    "enrichment",
    "heatmap",
    "loadings",
    "recurrence",
    "samples",
    "stability",
    "tuning",
    "variance",
]
