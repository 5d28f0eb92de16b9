"""How each tool names a Matrix Market file and the lists of genes and cells beside it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

MATRIX_SUFFIX = re.compile(r"\.mtx(\.gz)?$", re.I)


@dataclass(frozen=True)
class Layout:
    """Any of the files may be gzipped, and all of them may start with one prefix."""

    tool: str
    #: The usual names of the matrix.
    matrices: tuple[str, ...]
    #: The names of the list of genes, and of the list of cells.
    genes: tuple[str, ...]
    cells: tuple[str, ...]
    cells_in_rows: bool = True
    #: The names of an optional list of symbols: one for each gene, or an identifier and a symbol.
    symbols: tuple[str, ...] = ()
    #: Whether the lists are CSV with a header, in place of bare tab-separated lines.
    has_headers: bool = False
    #: Whether the cells are numbered if their list is absent.
    cells_optional: bool = False
    #: Whether each gene may have three columns: spliced, unspliced and ambiguous.
    splits_genes: bool = False

    def paths(self, matrix: str, names: tuple[str, ...]) -> Iterator[str]:
        """Where a list may be: for GSM1_counts.mtx, after GSM1_counts_, after GSM1_, or alone."""
        folder, slash, stem = MATRIX_SUFFIX.sub("", matrix).rpartition("/")
        usual = (MATRIX_SUFFIX.sub("", name).lower() for name in self.matrices)
        if name := next(filter(stem.lower().endswith, usual), None):
            prefixes = [stem[: -len(name)]]
        else:
            cuts = [stem[: found.end()] for found in re.finditer("[._-]", stem)]
            prefixes = [f"{stem}.", f"{stem}_", stem, *reversed(cuts), ""]
        for prefix in prefixes:
            yield from (f"{folder}{slash}{prefix}{n}{gz}" for n in names for gz in ("", ".gz"))


LAYOUTS = (
    Layout(
        "Cell Ranger or STARsolo",
        matrices=("matrix.mtx",),
        genes=("features.tsv", "genes.tsv"),
        cells=("barcodes.tsv",),
        cells_in_rows=False,
    ),
    Layout(
        "kallisto",
        matrices=(),  # They start with a name of the user's choice, as the lists do.
        genes=("genes.txt",),
        cells=("barcodes.txt",),
        symbols=("genes.names.txt",),
    ),
    Layout(
        "alevin-fry",
        matrices=("quants_mat.mtx",),
        genes=("quants_mat_cols.txt",),
        cells=("quants_mat_rows.txt",),
        symbols=("gene_id_to_name.tsv", "../gene_id_to_name.tsv"),
        splits_genes=True,
    ),
    Layout(
        "Parse",
        matrices=("count_matrix.mtx", "DGE.mtx"),
        genes=("all_genes.csv", "genes.csv"),
        cells=("cell_metadata.csv",),
        has_headers=True,
        cells_optional=True,
    ),
)

# kallisto and STARsolo can write one matrix for each state of splicing, and for sums of them.
SPLICED, UNSPLICED = ("spliced", "mature", "ambiguous"), ("unspliced", "nascent")
SPLICING_SUMS = ("cell", "nucleus", "total")
