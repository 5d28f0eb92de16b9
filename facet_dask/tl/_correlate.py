"""Every gene's correlation with every programme."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.genes import gene_names, symbols
from facet_dask._annotated.rereading import every_gene, present_scale, scored_cells, scored_matrix
from facet_dask._annotated.results import Result
from facet_dask._engine.design import Design, Term
from facet_dask._engine.job import Cells
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._kernels.expression import Expression
from facet_dask._options.docstrings import documented
from facet_dask._options.table import Resources
from facet_dask._pipeline.sweeps import CorrelationSweep
from facet_dask._sources.derived import SomeRows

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
    """Correlate each gene, selected or not, with each programme's activity, in one pass.

    It uses all cells that `min_counts` kept, and the matrix that was scored as it is now. Counts
    are normalised and logged, logged values keep the fit's scale, and nothing is corrected.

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
    matrix = scored_matrix(result)
    source, scores = matrix.source, result.scores
    if (kept := scored_cells(result)) is not None:
        source, scores = SomeRows(source, kept), scores[kept]
    (n_cells, n_genes), scores = source.shape, scores.astype(np.float64)
    scores -= scores.mean(axis=0)
    design = Design(tuple(Term(values) for values in scores.T))
    sweep = CorrelationSweep(every_gene(Expression(), n_genes), design.width)
    needs = replace(
        MemoryEstimate.of_scores(n_cells, design.width), partial=sweep.nbytes, once=True
    )
    data = replace(matrix.dataset(adata, Cells(design=design)), source=source)
    with data.engine(needs, Resources(client=client, memory_limit=memory_limit)) as engine:
        applied, kind = present_scale(result, engine)
        sums = engine.run(replace(sweep, transform=every_gene(applied.expression, n_genes)))

    spread = sums["squares"] - sums["design"][:, 0] ** 2 / n_cells
    spread[spread <= 1e-12 * sums["squares"]] = np.inf
    norms = np.linalg.norm(scores, axis=0)
    scale = np.outer(np.sqrt(spread), np.where(norms > 0, norms, np.inf))
    index = pd.Index(matrix.var.index, name="gene")
    table = pd.DataFrame(sums["design"][:, 1 : design.width] / scale, index, list(result.names))
    selected = gene_names(matrix.var).isin(result.genes)
    if not selected.any():  # The genes have been renamed.
        selected = symbols(matrix.var).isin(result.symbols)
    detected = sums["detected"] / (np.nan if kind == "scaled" else n_cells)
    table.insert(0, "symbol", symbols(matrix.var).to_numpy(), allow_duplicates=True)
    table.insert(1, "selected", selected, allow_duplicates=True)
    table.insert(2, "detection_rate", detected, allow_duplicates=True)
    return table[matrix.is_gene]
