"""A model's genes in the matrix of new cells, and what is missing."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from facet_dask._annotated.gene_labels import GeneLabels
from facet_dask._annotated.gene_map import GeneMap
from facet_dask._annotated.gene_union import stable_names
from facet_dask._annotated.genes import find
from facet_dask._annotated.imported import IMPORTED, lacks_statistics
from facet_dask._annotated.matrix import Matrix
from facet_dask._annotated.record import ModelRecord, Names
from facet_dask._annotated.results import Result
from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._sources.derived import Remapped
from facet_dask.errors import FacetError, format_list, warn

_LOW_COVERAGE = 0.9
_TOO_LITTLE_COVERAGE = 0.25


@dataclass(frozen=True)
class Alignment:
    """`columns` places the genes of `model` in `matrix`, with -1 for those that take their mean.

    A cell's total counts `n_counted` genes. `coverage` is the share of each programme's squared
    loadings that is not on `missing` genes.
    """

    model: ModelRecord
    matrix: Matrix
    columns: Indices
    n_counted: int
    coverage: Floats
    missing: Names

    @classmethod
    def of(
        cls, result: Result, matrix: Matrix, gene_map: GeneMap | None, *, own: bool
    ) -> Alignment:
        """`own` says that the matrix is one of the data that hold the result."""
        model, labels = result.model, GeneLabels.of(matrix.var)
        wanted = GeneLabels.of_model(model)
        if own and gene_map is None and not wanted.are_named and matrix.var.index.is_unique:
            columns = pd.Index(labels.names).get_indexer(model.genes)
        else:
            among, strict = labels.only(matrix.is_gene), result.method != IMPORTED
            columns = find(wanted, among, gene_map, strict=strict)
        present, n_columns = columns >= 0, matrix.source.shape[1]
        coverage = _coverage(result, present, labels)
        if gene_map is not None:  # So that later steps on these cells find the genes without it.
            mapped = np.where(present, stable_names(matrix.var)[columns], model.identifiers)
            model = replace(model, identifiers=mapped)
        n_counted = n_columns if n_columns == model.n_columns else int(matrix.is_gene.sum())
        found = cls(model, matrix, columns, n_counted, coverage, model.genes[~present])
        if model.left_out is not None:
            return found._without(
                np.asarray(pd.Index(stable_names(matrix.var)).isin(model.left_out))
            )
        if model.zero_filled is not None:
            return found._with_zeros(~present & np.isin(model.genes, model.zero_filled))
        return found

    def _without(self, left_out: Mask) -> Alignment:
        """The genes that a joint fit dropped were not in its cells' totals."""
        left_out[self.columns[self.columns >= 0]] = False
        targets = np.where(left_out, -1, np.arange(len(left_out)))
        matrix = replace(self.matrix, source=Remapped(self.matrix.source, targets, len(targets)))
        return replace(self, matrix=matrix, n_counted=int((matrix.is_gene & ~left_out).sum()))

    def _with_zeros(self, filled: Mask) -> Alignment:
        """Genes that a joint fit took for zero where a file lacked them get empty columns."""
        width, count = self.matrix.source.shape[1], int(filled.sum())
        columns = self.columns.copy()
        columns[filled] = width + np.arange(count)
        source = Remapped(self.matrix.source, np.arange(width), width + count)
        is_gene = np.pad(self.matrix.is_gene, (0, count))
        matrix = replace(self.matrix, source=source, is_gene=is_gene)
        return replace(self, matrix=matrix, columns=columns)


def _coverage(result: Result, present: Mask, labels: GeneLabels) -> Floats:
    squares = result.model.loadings**2
    coverage = np.clip(1 - squares[~present].sum(axis=0), 0, 1)
    missing = result.model.symbols[~present][np.argsort(-squares[~present].max(axis=1))]
    if squares[present].sum() < _TOO_LITTLE_COVERAGE * squares.sum():
        raise FacetError(
            f"Too few genes in common: the new cells have {present.sum()} of the model's "
            f"{len(present)}, and lack {format_list(missing)}. They have names such as "
            f"{format_list(labels.symbols[:3])}. Check the species and the gene names, or pair the "
            "genes with `gene_map`."
        )
    summary = f"{len(missing)} of the model's genes are missing ({format_list(missing)})"
    if low := [
        f"{n} ({c:.0%})" for n, c in zip(result.names, coverage, strict=True) if c < _LOW_COVERAGE
    ]:
        warn(f"{summary}. Low coverage weakens the scores of {format_list(low, 10)}.")
    elif len(missing):
        fate = "they are left out" if lacks_statistics(result) else "they take the training mean"
        if result.model.zero_filled is not None:
            fate += ", or zero if the joint fit gave them zeros"
        warn(f"{summary}; {fate}.", routine=True)
    return coverage
