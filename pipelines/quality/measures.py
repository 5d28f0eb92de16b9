"""How good programmes are. Scores are cells × components, as an array or a data frame."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import average_precision_score
from sklearn.neighbors import NearestNeighbors

import facet_dask as fd

FEWEST_CELLS = 8
RARE = 0.015


def precision_by_type(scores, labels, *, either_sign=False):
    """The best average precision of any one score, for each type of 8 cells or more.

    Cells without a label are left out.
    """
    labels = pd.Series(np.asarray(labels, object)).dropna()
    scores = np.asarray(scores)[labels.index]
    if either_sign:
        scores = np.hstack([scores, -scores])
    sizes = labels.value_counts()
    best = {
        name: max(average_precision_score(is_of_type, score) for score in scores.T)
        for name in sizes.index[sizes >= FEWEST_CELLS]
        for is_of_type in [(labels == name).to_numpy()]
    }
    return pd.Series(best, dtype=float)


def resolved(scores, labels, *, either_sign=False):
    """The mean of `precision_by_type`."""
    return precision_by_type(scores, labels, either_sign=either_sign).mean()


def rare_types(labels):
    """The types of 8 cells or more that hold less than 1.5% of the labelled cells."""
    sizes = pd.Series(labels).value_counts()
    return list(sizes.index[(sizes >= FEWEST_CELLS) & (sizes < RARE * sizes.sum())])


def resolved_rare(scores, labels, *, either_sign=False):
    """`resolved` over the `rare_types`, or NaN if there are none."""
    return precision_by_type(scores, labels, either_sign=either_sign)[rare_types(labels)].mean()


def neighbour_correlation(scores):
    """The median, over scores, of the largest absolute correlation with another score."""
    correlations = np.abs(_correlations(scores, scores))
    np.fill_diagonal(correlations, 0)
    return np.median(correlations.max(axis=0))


def thinned(adata, share=0.5, seed=0):
    """The same cells, with each molecule kept at random with the chance `share`."""
    counts = sparse.csr_matrix(adata.X, copy=True)
    counts.data[:] = np.random.default_rng(seed).binomial(counts.data.astype(np.int64), share)
    counts.eliminate_zeros()
    return ad.AnnData(counts, obs=adata.obs.copy(), var=adata.var.copy())


def shift(before, after, labels):
    """How far each score's mean moves, in its pooled standard deviation within types."""
    before, after = (pd.DataFrame(np.asarray(scores, float)) for scores in (before, after))
    types = before.groupby(np.asarray(labels, object))
    variance = ((before - types.transform("mean")) ** 2).sum() / (types.size() - 1).sum()
    return ((after - before).mean().abs() / np.sqrt(variance)).to_numpy()


def half_depth_shift(fitted, labels, seed=0):
    """Each programme's `shift` when the fitted cells are thinned to half and projected."""
    fd.tl.project(shallow := thinned(fitted, seed=seed), fitted)
    return shift(fd.get.scores(fitted), fd.get.scores(shallow), labels)


def unequal_split(pbmc3k, seed=0):
    """The labelled cells, dealt at random into an `obs["batch"]` of 48% or 6% monocytes."""
    adata = pbmc3k[pbmc3k.obs["cell_type"].notna()].copy()
    chances = np.where(adata.obs["cell_type"].str.contains("Mono"), 0.85, 0.3)
    is_first = np.random.default_rng(seed).random(adata.n_obs) < chances
    adata.obs["batch"] = pd.Categorical(np.where(is_first, "rich", "poor"))
    return adata


def same_batch_share(embedding, batches, n_neighbours=15):
    """The share of the cells' nearest neighbours that come from their own batch."""
    search = NearestNeighbors(n_neighbors=n_neighbours).fit(np.asarray(embedding))
    codes = pd.factorize(np.asarray(batches))[0]
    return (codes[search.kneighbors(return_distance=False)] == codes[:, None]).mean()


def ideal_same_batch_share(labels, batches):
    """`same_batch_share` if a cell's neighbours were any cells of its type."""
    sizes = pd.crosstab(np.asarray(labels), np.asarray(batches)).to_numpy()
    return (sizes**2 / sizes.sum(axis=1, keepdims=True)).sum() / sizes.sum()


def planted_recovery(simulation, scores, weights, *, either_sign=False):
    """Judge each planted programme by the component whose score follows it most closely.

    `weights` are genes × components, over all genes. Returns a row per planted programme: the
    `component`, its `correlation` with the true activity, and the average precision with which
    it ranks the `cells` that run the programme and the `genes` that belong to it.
    """
    scores, weights, rows = np.asarray(scores), np.asarray(weights), {}
    correlations = _correlations(simulation.activity, scores)
    for name, found in zip(simulation.names, correlations, strict=True):
        best = (np.abs(found) if either_sign else found).argmax()
        sign = -1 if either_sign and found[best] < 0 else 1
        rows[name] = {
            "component": best,
            "correlation": sign * found[best],
            "cells": average_precision_score(simulation.activity[name] > 0, sign * scores[:, best]),
            "genes": average_precision_score(simulation.membership[name], sign * weights[:, best]),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def as_weights(table, genes, n_comps):
    """A table of `component`, `rank` and `gene` as genes × components: 1 / rank, or 0."""
    weights = np.zeros((len(genes), n_comps))
    weights[genes.get_indexer(table["gene"]), table["component"]] = 1 / table["rank"]
    return weights


def precision_and_recall(simulation, scores, table):
    """How right and how complete the lists of `fd.get.genes` or `fd.get.members` are.

    Precision is the share of all rows whose gene belongs to the planted programme that their
    component follows most closely, so the genes of a surplus component count against it. Recall
    is the share of all planted genes that the component closest to their programme lists.
    """
    truth, correlations = simulation.membership, _correlations(simulation.activity, scores)
    listed = as_weights(table, truth.index, correlations.shape[1]) > 0
    hits = truth.to_numpy(int).T @ listed
    right = np.take_along_axis(hits, correlations.argmax(axis=0, keepdims=True), axis=0)
    found = np.take_along_axis(hits, correlations.argmax(axis=1, keepdims=True), axis=1)
    return right.sum() / max(listed.sum(), 1), found.sum() / truth.to_numpy().sum()


def _correlations(first, second):
    """Of each column of one with each of the other. A constant column correlates 0."""
    first, second = (np.asarray(x, float) - np.asarray(x, float).mean(0) for x in (first, second))
    norms = np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0))
    return first.T @ second / np.where(norms > 0, norms, np.inf)
