"""Every gene's correlation with every programme."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.genes import gene_names, symbols
from facet_dask._annotated.matrix import Matrix
from facet_dask._annotated.results import Result
from facet_dask._engine.design import Design, Term
from facet_dask._engine.job import Cells
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._kernels.expression import Expression, Transform
from facet_dask._options.docstrings import documented
from facet_dask._options.table import Resources
from facet_dask._pipeline.statistics import peek
from facet_dask._pipeline.sweeps import CorrelationSweep

if TYPE_CHECKING:
    from distributed import Client


@documented
def correlate(
    adata: AnnData,
    *,
    key: str = "facet",
    client: Client | None = None,
    memory_limit: str | float | None = None,
) -> pd.DataFrame:
    """Correlate each gene, selected or not, with each programme's scores, in one pass.

    It uses all cells, and the matrix that was scored as it is now. Counts are normalised and
    logged. Logged or scaled values are used as they are, and nothing is corrected.

    Parameters
    ----------
    adata
        Data with a result, and its matrix.

    Returns
    -------
    A row per gene: `symbol`, `selected`, `detection_rate`, and a column of Pearson correlations
    per programme. A constant gene has correlation zero. Scaled values have no detection rate.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.tl.correlate(adata).shape
    (2000, 7)
    """
    result = Result.of(adata, key)
    read = result.reading
    matrix = Matrix.choose(adata, read.get("layer"), bool(read["use_raw"]))
    n_cells, n_genes = matrix.source.shape
    scores = result.scores.astype(np.float64)
    scores -= scores.mean(axis=0)
    design = Design(tuple(Term(values) for values in scores.T))
    unscaled = Transform(
        Expression(), n_genes, np.arange(n_genes), np.zeros(n_genes), np.ones(n_genes)
    )
    sweep = CorrelationSweep(unscaled, design.width)
    needs = replace(
        MemoryEstimate.of_scores(n_cells, design.width), partial=sweep.nbytes, once=True
    )
    data = matrix.dataset(adata, Cells(design=design))
    with data.engine(needs, Resources(client=client, memory_limit=memory_limit)) as engine:
        # scanpy works in place, so the matrix may be at another stage than when it was scored.
        found, fitted = peek(engine, for_counts=bool(read["normalize"])), result.model.normaliser
        applied = fitted.for_same_cells(found.kind, read["normalize"])
        if applied.takes_counts:
            fitted.warn_about(found, n_genes, applied)
        expressed = replace(unscaled, expression=applied.expression)
        sums = engine.run(replace(sweep, transform=expressed))

    spread = sums["squares"] - sums["design"][:, 0] ** 2 / n_cells
    spread[spread <= 1e-12 * sums["squares"]] = np.inf
    norms = np.linalg.norm(scores, axis=0)
    scale = np.outer(np.sqrt(spread), np.where(norms > 0, norms, np.inf))
    index = pd.Index(matrix.var.index, name="gene")
    table = pd.DataFrame(sums["design"][:, 1 : design.width] / scale, index, list(result.names))
    selected = gene_names(matrix.var).isin(result.genes)
    if not selected.any():  # The genes have been renamed.
        selected = symbols(matrix.var).isin(result.symbols)
    detected = sums["detected"] / (np.nan if found.kind == "scaled" else n_cells)
    table.insert(0, "symbol", symbols(matrix.var).to_numpy(), allow_duplicates=True)
    table.insert(1, "selected", selected, allow_duplicates=True)
    table.insert(2, "detection_rate", detected, allow_duplicates=True)
    return table[matrix.is_gene]
