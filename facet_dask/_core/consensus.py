"""Programmes that several samples found on their own, each averaged into one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from facet_dask._core.types import Floats, Indices

# A gene is kept if so many of the supporting samples have it, and at least two.
_SHARE_OF_SAMPLES = 1 / 3
_ROWS_AT_ONCE = 256


class Consensus(NamedTuple):
    """Unit loadings on some `genes`, and their cosines with each sample's own version, or 0."""

    genes: Indices
    loadings: Floats
    similarity: Floats


def clustering_bytes(n_programmes: int) -> int:
    """The distances between all pairs, and the copy that the linkage works on."""
    return 8 * n_programmes**2


def consensus(
    loadings: sparse.csr_array,
    samples: Indices,
    n_samples: int,
    min_samples: int,
    min_similarity: float,
    *,
    max_genes: int | None,
) -> Consensus:
    """Cluster the rows, which are unit loadings from `samples`, and average the common clusters."""
    averages, cosines = [], []
    for members in _clusters(loadings, min_similarity):
        supporting, places = np.unique(samples[members], return_inverse=True)
        if len(supporting) < min_samples:
            continue
        genes = np.unique(loadings[members].indices)
        # A sample that split the programme in two still has one vote.
        own = np.zeros((len(supporting), len(genes)))
        np.add.at(own, places, loadings[members][:, genes].toarray())
        own /= np.linalg.norm(own, axis=1, keepdims=True)
        votes = np.count_nonzero(own, axis=0)
        mean = own.mean(axis=0) * (votes >= max(2, _SHARE_OF_SAMPLES * len(own)))
        mean[np.argsort(-mean, kind="stable")[max_genes or len(mean) :]] = 0
        if np.count_nonzero(own @ mean) < min_samples:
            continue
        mean /= np.linalg.norm(mean)
        averages.append(np.bincount(genes, mean, loadings.shape[1]))
        cosines.append(np.bincount(supporting, own @ mean, n_samples))
    wide = np.reshape(averages, (-1, loadings.shape[1])).T
    used = np.flatnonzero(wide.any(axis=1))
    return Consensus(used, wide[used], np.reshape(cosines, (-1, n_samples)).T)


def _clusters(loadings: sparse.csr_array, min_similarity: float) -> list[Indices]:
    """Average linkage: clusters join while the mean cosine between their members is enough."""
    from scipy.cluster.hierarchy import fcluster, linkage

    if (count := loadings.shape[0]) < 2:
        return []
    distances, filled = np.empty(count * (count - 1) // 2), 0
    for start in range(0, count, _ROWS_AT_ONCE):
        cosines = (loadings[start : start + _ROWS_AT_ONCE] @ loadings[start:].T).toarray()
        above = cosines[np.triu_indices(len(cosines), 1, cosines.shape[1])]
        distances[filled : filled + len(above)] = np.maximum(1 - above, 0)
        filled += len(above)
    labels = fcluster(linkage(distances, "average"), 1 - min_similarity, "distance")
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]
