"""A fit of each sample on its own genes, and the programmes that recur among the fits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from facet_dask._core.choosing import MAX_CANDIDATES
from facet_dask._core.components import Components
from facet_dask._core.consensus import Consensus, clustering_bytes, consensus
from facet_dask._core.geometry import Vectors
from facet_dask._core.method import Method
from facet_dask._core.noise import Evidence
from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._engine.cache import CacheBudget
from facet_dask._engine.design import Design
from facet_dask._engine.groups import GATHERED_BYTES, engine_within, for_each_group
from facet_dask._engine.job import Cells
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._engine.plan import Plan
from facet_dask._engine.sweep import Partial
from facet_dask._options.table import Resources
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.fit import Fit, solve_facet
from facet_dask._pipeline.prepare import Prepared, expected_genes, prepare
from facet_dask._pipeline.statistics import Preprocessing, Statistics
from facet_dask._sources.source import Source
from facet_dask.errors import FacetError, logger

# A sample's programmes are only clustered and averaged, for which a few digits are plenty.
_SAMPLE_TOL = 1e-4


class Recurring(NamedTuple):
    """What makes a programme recurrent."""

    min_samples: int
    min_similarity: float


def fit_recurrent(
    data: Dataset,
    preprocessing: Preprocessing,
    method: Method,
    resources: Resources,
    samples: Indices,
    rule: Recurring,
) -> tuple[Fit, Floats]:
    """The programmes with every cell's scores, and their cosines with each sample's versions.

    The passes gather statistics, fit the samples, measure the variance, and score the cells.
    """
    widest = replace(method, n_comps=MAX_CANDIDATES) if method.chooses_number else method
    solver = MemoryEstimate.of_solver(expected_genes(data, preprocessing), widest)
    in_a_task = solver.partial + solver.driver + 3 * GATHERED_BYTES
    scores = MemoryEstimate.of_scores(data.shape[0], 2 * method.n_comps)
    needs = replace(
        solver, per_thread=in_a_task, driver=scores.driver, n_scores=scores.n_scores, streams=False
    )
    with prepare(data, preprocessing, lambda _: needs, resources) as ready:
        selected = ready.select_genes()
        found = _recurring(ready, method, samples, rule)
        scores = MemoryEstimate.of_scores(data.shape[0], 2 * found.loadings.shape[1])
        ready.engine.require(data.whole_job(scores))
        genes = np.union1d(selected, found.genes)
        loadings = np.zeros((len(genes), found.loadings.shape[1]))
        loadings[np.searchsorted(genes, found.genes)] = found.loadings
        covariance = ready.covariance(genes)
        vectors = Vectors.from_coef(covariance, loadings)
        components = Components.arrange(vectors, float(covariance.diagonal().sum()))
        return Fit.score(ready, covariance, components), found.similarity[:, components.order]


def _recurring(ready: Prepared, method: Method, samples: Indices, rule: Recurring) -> Consensus:
    data, plan, statistics = ready.data, ready.engine.plan, ready.statistics
    nothing = statistics.moments[0:0, 0:0]  # Tasks need to know only how values are normalised.
    options = replace(statistics.options, mask_obs=None, for_activity=False)
    work = _SampleFit(
        Statistics(options, statistics.normaliser, nothing, nothing),
        replace(method, tol=_SAMPLE_TOL),
        data.eligible,
        data.forced,
        data.cells.design,
        replace(plan, client=None, threads=1, budget=CacheBudget()),
    )
    fits = for_each_group(ready.engine, "samples", samples, work)
    counts = [len(fit["offsets"]) - 1 for fit in fits]
    ready.engine.require(MemoryEstimate(driver=clustering_bytes(sum(counts))))
    parts = [
        sparse.csr_array((fit["values"], fit["genes"], fit["offsets"]), (count, data.shape[1]))
        for fit, count in zip(fits, counts, strict=True)
    ]
    found = consensus(
        sparse.vstack(parts, "csr"),
        np.repeat(range(len(fits)), counts),
        len(fits),
        *rule,
        max_genes=None if method.chooses_sizes else int(method.genes_per_comp),
    )
    if not found.genes.size:
        raise FacetError(
            f"No programme recurs in {rule.min_samples} samples: the {len(fits)} samples have "
            f"{sum(counts)} programmes in all. Lower `min_samples` or `min_similarity`, or fit the "
            "cells together with `fd.tl.facet`."
        )
    message = "%d samples have %d programmes in all, from which %d recur in %d samples or more."
    logger.info(message, len(fits), sum(counts), found.loadings.shape[1], rule.min_samples)
    return found


@dataclass(frozen=True, eq=False)
class _SampleFit:
    """The fit of one sample, within a task. It gives a sparse row for each programme."""

    statistics: Statistics
    method: Method
    eligible: Mask
    forced: Mask
    design: Design
    plan: Plan

    def __call__(self, source: Source, rows: Indices) -> Partial:
        terms = tuple(replace(term, values=term.values[rows]) for term in self.design.terms)
        data = Dataset(source, self.eligible, self.forced, Cells(design=Design(terms)))
        with engine_within(source, data.cells, self.plan) as engine:
            statistics = self.statistics.of_other_cells(engine)
            genes, loadings = statistics.select(data.eligible, data.forced), np.zeros((0, 0))
            if len(genes):
                ready = Prepared(data, engine, statistics, lambda _: MemoryEstimate())
                _, solution = solve_facet(ready, genes, self.method)
                loadings = solution.components.loadings
                if self.method.chooses_number:
                    loadings = loadings[:, Evidence.of(solution, data.n_cells).above_noise]
        found = sparse.csr_array(loadings.T[loadings.any(axis=0)])
        return {"values": found.data, "genes": genes[found.indices], "offsets": found.indptr}
