"""What the names in a count table say: where its genes are, and which numbers are no counts."""

from __future__ import annotations

import re
from collections.abc import Sequence

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from facet_dask._core.types import Mask
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, format_list, logger, warn

_GENE_HEADING = re.compile(r"(gene|feature|symbol|ensembl|entrez)s?[\W_]?(id|name|symbol)?s?", re.I)
_CELL_HEADING = re.compile(
    r"(cell|barcode|spot|bead|bin(?=.?id)|entity|object|nucleus)s?[\W_]?(id|name|barcode|index|label|number)?s?",
    re.I,
)
_NAME_HEADING = re.compile(r"|id|index|name|x|unnamed: 0|row.?names?", re.I)
_GENE_NAME = re.compile(r"ENS[A-Z]*G\d{6,}.*|RP[LS]\d+|MT-(CO|ND)\d|ACTB|GAPDH|B2M|MALAT1", re.I)
_BARCODE = re.compile(r".*[ACGT]{12}.*")
# Numbers that featureCounts and biomaRt write beside the counts.
_OF_A_GENE = re.compile(
    r"chr(om|omosome)?(.name)?|(start|end)(.position)?|strand|((gene|effective).?)?length"
    r"|entrez\w*|(percentage.gene.)?gc.content",
    re.I,
)
# Numbers that Seurat, scanpy and the vendors of imaging and plate methods write there.
_OF_A_CELL = re.compile(
    r"(seurat.|assigned.|neuron.)?cluster(s|.?id)?|cell.?(type|class)|leiden|louvain|\w+_snn_res.*"
    r"|(umap|t.?sne).?[123]|pc_\d+"
    r"|(batch|sample|donor|patient|replicate|plate|slide|section|region)(.?(id|tag|index))?"
    r"|n.?(umi|gene|count|feature)s?([._].+)?|(total|transcript).counts.*|(log1p|pct|percent)[._]\D.*"
    r"|(cell.|nucleus.)?(?-i:[Aa]rea|[Vv]olume)|fov(.?(id|index))?|in.tissue|unnamed: \d+"
    r"|(cent(er|re|roid)|coord|global|local|pos|position|spatial|min|max).?[xyz]([._].+)?"
    r"|[xyz].?(cent(er|re|roid)|coord(inate)?|global|local|location|pos|position)([._].+)?"
    r"|[xyz][._](px|um|pixel)|(array|image|pxl).?(row|col)([._].+)?",
    re.I,
)
# Alone, `y`, `z` and `row` are genes of the fly.
_AXES = (("x", "y", "z"), ("row", "col"), ("row", "column"))
# HTSeq and STAR list the reads that went to no gene, imaging panels have control probes, and BD
# Rhapsody marks antibodies.
_NO_GENE = re.compile(
    r"(__)?(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)"
    r"|N_(unmapped|multimapping|noFeature|ambiguous)|.*\|pAbO|NegControl.*"
    r"|(Blank|BLANK|NegPrb|Negative|FalseCode|SystemControl|(Unassigned|Deprecated)Codeword).?\d+"
)
_TOTAL = re.compile(r"(grand )?totals?:?|sum", re.I)
_COUNT_HEADING = re.compile(r"(mid|umi)?.?counts?|value", re.I)
_MAX_UNKNOWN_COLUMNS, _MIN_ROWS_TO_JUDGE = 10, 20


def is_name_heading(heading: str) -> bool:
    return any(p.fullmatch(heading) for p in (_NAME_HEADING, _GENE_HEADING, _CELL_HEADING))


def describes_genes(heading: str) -> bool:
    return any(pattern.fullmatch(heading) for pattern in (_GENE_HEADING, _OF_A_GENE))


def describes_cells(heading: str) -> bool:
    return any(pattern.fullmatch(heading) for pattern in (_CELL_HEADING, _OF_A_CELL))


def orientation(
    location: Location, headings: Sequence[str], rows: Sequence[str], columns: Sequence[str]
) -> str:
    """Where the genes are, if the names and the headings of the first columns leave no doubt."""

    def is_evident(genes: Sequence[str], cells: Sequence[str], heading: re.Pattern[str]) -> bool:
        n_genes = sum(1 for name in genes if _GENE_NAME.fullmatch(name))
        n_barcodes = sum(1 for name in cells if _BARCODE.fullmatch(name))
        return n_genes >= 2 or 2 * n_barcodes > len(cells) or any(map(heading.fullmatch, headings))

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
    labels: pd.DataFrame,
    column_names: list[str],
    genes_in: str | None,
) -> ad.AnnData:
    """Cells by genes, from a table's numbers and its columns of text."""
    by_row, heading = _name_rows(labels)
    rows, columns = by_row.index, pd.Index(column_names)
    _refuse_other_shapes(location, rows, columns)
    headings = [heading] if labels.shape[1] else column_names[:2]
    in_rows = (genes_in or orientation(location, headings, rows, columns)) == "rows"
    extra_columns = _extra_columns(counts, columns, heading, genes_in_rows=in_rows)
    extra_rows = _matching(rows, _OF_A_CELL) & in_rows
    by_column = pd.DataFrame(index=columns)
    for n in np.flatnonzero(extra_columns):
        by_row[columns[n]] = pd.to_numeric(counts[:, n].toarray().ravel(), downcast="integer")
    for n in np.flatnonzero(extra_rows):
        by_column[rows[n]] = counts[n].toarray().ravel()
    if in_rows:
        counts, obs, var = counts.T.tocsr(), by_column, by_row
        is_cell, is_gene = ~extra_columns, ~extra_rows
    else:
        obs, is_cell = _cosmx_cells(by_row, heading)
        var, is_gene = by_column, ~extra_columns
    is_gene &= ~_matching(var.index, _NO_GENE)
    if not (is_cell.any() and is_gene.any()):
        raise FacetError(f"{location} holds no counts of genes, only {format_list(columns)}.")
    if left_out := [*var.index[~is_gene], *obs.index[~is_cell]]:
        names = format_list(left_out, 10)
        warn(f"Not counting {names} of {location} as cells or genes.", routine=True)
        counts = counts[is_cell][:, is_gene]
    return ad.AnnData(counts, obs=obs[is_cell], var=var[is_gene])


def _name_rows(labels: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """The columns of text, with the one that names the rows as the index; and its heading."""
    labels = labels.loc[:, (labels != "").any().to_numpy()]
    if labels.columns.empty:
        return pd.DataFrame(index=labels.index.astype(str)), ""
    if _starts_with_row_numbers(labels):
        labels = labels.iloc[:, 1:]
    # The first column holds the names, unless it repeats itself and another is headed as names are.
    at = next((n for n, heading in enumerate(labels.columns) if is_name_heading(heading)), 0)
    if labels.iloc[:, 0].is_unique:
        at = 0
    keep = (labels.columns != "") & ~labels.columns.duplicated()
    keep[at] = False
    return labels.loc[:, keep].set_axis(labels.iloc[:, at].tolist()), labels.columns[at]


def _starts_with_row_numbers(labels: pd.DataFrame) -> bool:
    """pandas and R number the rows, and the names come second."""
    if labels.shape[1] < 2 or describes_cells(labels.columns[0]):
        return False
    first, (own, second) = labels.iloc[:, 0], labels.columns[:2]
    is_filtered = not own and is_name_heading(second) and first.str.isdigit().all()
    return bool(is_filtered or first.iloc[:2].tolist() in (["0", "1"], ["1", "2"]))


def _refuse_other_shapes(location: Location, rows: pd.Index, columns: pd.Index) -> None:
    if columns.empty:
        raise FacetError(f"{location} holds no numbers.")
    margins = ["All"] if rows[-1] == columns[-1] == "All" else []  # As pandas adds them.
    for name in [*filter(_TOTAL.fullmatch, (rows[0], rows[-1], columns[0], columns[-1])), *margins]:
        raise FacetError(f"{location} has a row or column of totals, {name!r}. Remove it.")
    if len(columns) <= _MAX_UNKNOWN_COLUMNS and rows.has_duplicates:
        for name in filter(_COUNT_HEADING.fullmatch, columns):
            raise FacetError(
                f"{location} has one line for each {name!r}. Pivot it to a table of genes by cells."
            )


def _matching(names: pd.Index, pattern: re.Pattern[str]) -> Mask:
    return np.array([bool(pattern.fullmatch(name)) for name in names], dtype=bool)


def _extra_columns(
    counts: sparse.csr_matrix, columns: pd.Index, heading: str, *, genes_in_rows: bool
) -> Mask:
    """The columns of numbers that describe the rows, by their headings or by their values."""
    describes = describes_genes if genes_in_rows else describes_cells
    extra = np.array([describes(name) or name.lower() in {"id", "index"} for name in columns])
    if genes_in_rows:
        return extra
    present = {heading.lower(), *columns.str.lower()}
    for axes in _AXES:
        if present.issuperset(axes[:2]) and not present.issubset({heading.lower(), *axes}):
            extra |= columns.str.lower().isin(axes)
    return extra | _unlike_counts(counts, ~extra)


def _unlike_counts(counts: sparse.csr_matrix, candidates: Mask) -> Mask:
    """A few columns beside whole counts that rise like an index, or vary like positions."""
    found, n_rows = np.zeros_like(candidates), counts.shape[0]
    filled = np.bincount(counts.indices, minlength=len(found)) >= 0.9 * n_rows
    edges = np.flatnonzero(candidates)
    edges = np.union1d(edges[:_MAX_UNKNOWN_COLUMNS], edges[-_MAX_UNKNOWN_COLUMNS:])
    fractional = np.zeros_like(found)
    fractional[counts.indices[counts.data != np.rint(counts.data)]] = True
    for n in edges[filled[edges]] if n_rows >= _MIN_ROWS_TO_JUDGE else ():
        values = counts[:, n].toarray().ravel()
        is_position = fractional[n] and len(np.unique(values)) >= 0.9 * n_rows
        found[n] = is_position or (np.diff(values) > 0).all()
    rest = candidates & ~found
    return found & (rest.sum() > 2 * found.sum() and not fractional[rest].any())


def _cosmx_cells(obs: pd.DataFrame, heading: str) -> tuple[pd.DataFrame, Mask]:
    """CosMx numbers the cells within each field of view, and its cell 0 is what lies between."""
    table = obs.assign(cell_ID=obs.index) if heading == "cell_ID" else obs
    if not {"fov", "cell_ID"} <= set(table.columns):
        return obs, np.ones(len(obs), dtype=bool)
    cells, fields = table["cell_ID"].astype(str), table["fov"].astype(str)
    return table.set_axis((cells + "_" + fields).tolist()), (cells != "0").to_numpy()
