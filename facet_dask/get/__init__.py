"""Results as tables."""

from facet_dask.get._associations import associations
from facet_dask.get._enrichment import enrichment
from facet_dask.get._matching import match, network
from facet_dask.get._tables import genes, members, programmes, scores

__all__ = [
    "associations",
    "enrichment",
    "genes",
    "match",
    "members",
    "network",
    "programmes",
    "scores",
]
