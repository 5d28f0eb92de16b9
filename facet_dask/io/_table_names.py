"""What the names in a count table say: where its genes are, and which numbers are no counts."""

from __future__ import annotations

import re
from collections.abc import Sequence

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, format_list, logger

_GENE_HEADING = re.compile(r"(gene|feature|symbol|ensembl|entrez)s?[\W_]?(id|name|symbol)?s?", re.I)
_CELL_HEADING = re.compile(r"(cell|barcode)s?[\W_]?(id|name|barcode)?s?", re.I)
_NAME_HEADING = re.compile(r"|id|index|name|x|unnamed: 0", re.I)
_GENE_NAME = re.compile(r"ENS[A-Z]*G\d{6,}.*|RP[LS]\d+|MT-(CO|ND)\d|ACTB|GAPDH|B2M|MALAT1", re.I)
_BARCODE = re.compile(r".*[ACGT]{12}.*")
# Numbers that featureCounts, biomaRt, Seurat and scanpy write beside the counts.
_OF_A_GENE = re.compile(
    r"chr(om|omosome)?(.name)?|(start|end)(.position)?|strand|((gene|effective).?)?length"
    r"|entrez\w*|(percentage.gene.)?gc.content",
    re.I,
)
_OF_A_CELL = re.compile(
    r"(seurat.|assigned.)?clusters?|leiden|louvain|batch|n.?(umi|gene|count|feature)s?(.rna)?"
    r"|total.counts|percent.(mt|mito)",
    re.I,
)
# HTSeq and STAR list the reads that went to no gene.
_NO_GENE = re.compile(
    r"(__)?(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)"
    r"|N_(unmapped|multimapping|noFeature|ambiguous)"
)
_TOTAL = re.compile(r"(grand )?totals?:?|sum", re.I)


def is_name_heading(heading: str) -> bool:
    return any(p.fullmatch(heading) for p in (_NAME_HEADING, _GENE_HEADING, _CELL_HEADING))


def describes_genes(heading: str) -> bool:
    return any(pattern.fullmatch(heading) for pattern in (_GENE_HEADING, _OF_A_GENE))


def refuse_totals(location: Location, rows: Sequence[str], columns: Sequence[str]) -> None:
    margins = ["All"] if rows[-1] == columns[-1] == "All" else []  # As pandas adds them.
    for name in [*filter(_TOTAL.fullmatch, (rows[0], rows[-1], columns[0], columns[-1])), *margins]:
        raise FacetError(f"{location} has a row or column of totals, {name!r}. Remove it.")


def orientation(
    location: Location, corner: str, rows: Sequence[str], columns: Sequence[str]
) -> str:
    """Where the genes are, if the names leave no doubt."""

    def is_evident(genes: Sequence[str], cells: Sequence[str], heading: re.Pattern[str]) -> bool:
        n_genes = sum(1 for name in genes if _GENE_NAME.fullmatch(name))
        n_barcodes = sum(1 for name in cells if _BARCODE.fullmatch(name))
        return n_genes >= 2 or 2 * n_barcodes > len(cells) or bool(heading.fullmatch(corner))

    in_rows = is_evident(rows, columns, _GENE_HEADING)
    if in_rows == is_evident(columns, rows, _CELL_HEADING):
        raise FacetError(
            f"Cannot tell whether the genes of {location} are its rows "
            f"({format_list(rows, 3)}) or its columns ({format_list(columns, 3)}). "
            "Set `genes_in` to 'rows' or 'columns'."
        )
    logger.info("Reading genes from the %s of %s.", "rows" if in_rows else "columns", location)
    return "rows" if in_rows else "columns"


def annotated(
    location: Location,
    counts: sparse.csr_matrix,
    by_row: pd.DataFrame,
    by_column: pd.DataFrame,
    *,
    genes_in_rows: bool,
) -> ad.AnnData:
    """Cells by genes, without the rows and columns of numbers that are neither."""
    describes = by_column.index.str.fullmatch(_OF_A_GENE if genes_in_rows else _OF_A_CELL)
    for column in np.flatnonzero(describes):
        by_row[by_column.index[column]] = counts[:, column].toarray().ravel()
    cells, genes = (by_column, by_row) if genes_in_rows else (by_row, by_column)
    no_gene = genes.index.str.fullmatch(_NO_GENE)
    if left_out := [*by_column.index[describes], *genes.index[no_gene]]:
        logger.warning(
            "Not counting %s of %s as cells or genes.", format_list(left_out, 10), location
        )
    if genes_in_rows:
        counts, is_cell, is_gene = counts.T.tocsr(), ~describes, ~no_gene
    else:
        is_cell, is_gene = np.ones(len(cells), bool), ~describes & ~no_gene
    counts = counts[is_cell][:, is_gene] if left_out else counts
    return ad.AnnData(counts, obs=cells[is_cell], var=genes[is_gene])
