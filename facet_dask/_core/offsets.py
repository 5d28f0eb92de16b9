"""Each batch's offset in an embedding, judged from cells that are in the same state.

A batch's mean also reflects which cell types it has. So the cells are clustered, and the
embedding is regressed on cluster and batch together. The clusters start coarse and are split
step by step: fine ones would separate the batches before their offsets were known.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from facet_dask._core.types import Floats, Indices

_MOST_STATES, _CELLS_PER_STATE = 20, 25
_ROUNDS = 4
_SAMPLE, _CELLS_AT_ONCE = 10_000, 2**16


def batch_offsets(embedding: NDArray[Any], batches: NDArray[Any], n_batches: int) -> Floats:
    """A row for each batch. Averaged over the cells, the offsets are zero."""
    shuffled = np.random.default_rng(0).permutation(len(embedding))
    # Each batch gives its share of the sample, so that none is too small to be in it.
    by_batch = shuffled[np.argsort(batches[shuffled], kind="stable")]
    sample = by_batch[:: -(-len(embedding) // max(_SAMPLE, 20 * n_batches))]
    points, labels = embedding[sample].astype(np.float64), batches[sample]
    states = np.zeros(len(points), np.intp)
    centres, offsets = _regress(points, states, labels, n_batches)
    for _ in range(min(_MOST_STATES, len(points) // _CELLS_PER_STATE) - 1):
        centres = _split_widest(points - offsets[labels], states, centres)
        for _ in range(_ROUNDS):
            states = _nearest(points - offsets[labels], centres)
            centres, offsets = _regress(points, states, labels, n_batches)
    if len(sample) < len(embedding):
        parts = [slice(s, s + _CELLS_AT_ONCE) for s in range(0, len(embedding), _CELLS_AT_ONCE)]
        states = np.concatenate(
            [_nearest(embedding[p] - offsets[batches[p]], centres) for p in parts]
        )
        _, offsets = _regress(embedding, states, batches, n_batches)
    return offsets - np.bincount(batches, minlength=n_batches) @ offsets / len(batches)


def _nearest(points: Floats, centres: Floats) -> Indices:
    return ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)


def _split_widest(points: Floats, states: Indices, centres: Floats) -> Floats:
    """Replace the cluster with the most variance along one axis by two, apart along that axis."""
    deviations = [points[states == state] - centre for state, centre in enumerate(centres)]
    spectra = [np.linalg.eigh(rows.T @ rows) for rows in deviations]
    widest = int(np.argmax([values[-1] for values, _ in spectra]))
    values, axes = spectra[widest]
    step = axes[:, -1] * np.sqrt(max(values[-1], 0) / max(len(deviations[widest]), 1))
    return np.vstack([np.delete(centres, widest, 0), centres[widest] + np.outer([1, -1], step)])


def _regress(
    points: NDArray[Any], states: Indices, batches: NDArray[Any], n_batches: int
) -> tuple[Floats, Floats]:
    """Least squares for `points = centres[states] + offsets[batches]`, with the least offsets."""
    shape = int(states.max()) + 1, n_batches
    counts = sparse.coo_array((np.ones(len(states)), (states, batches)), shape).toarray()
    by_state, by_batch = (
        np.column_stack([np.bincount(labels, column, size) for column in points.T])
        for labels, size in zip((states, batches), shape, strict=True)
    )
    # One more cell of no offset in each batch: a batch that shares no state keeps its place.
    weights = counts / (counts.sum(axis=0) + 1)
    system = np.diag(counts.sum(axis=1)) - weights @ counts.T
    centres = np.linalg.pinv(system, hermitian=True) @ (by_state - weights @ by_batch)
    return centres, (by_batch - counts.T @ centres) / (counts.sum(axis=0) + 1)[:, None]
