"""Matrix Market files with their lists of genes and cells, in any of the known layouts."""

from __future__ import annotations

import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from types import SimpleNamespace
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, format_list, logger
from facet_dask.io._choices import ALL_GENOMES, by_symbol, choose_features
from facet_dask.io._folders import Files, Folder, open_files
from facet_dask.io._layouts import (
    LAYOUTS,
    MATRIX_SUFFIX,
    SPLICED,
    SPLICING_SUMS,
    UNSPLICED,
    Layout,
)

MAX_MTX_VALUES = 2_000_000_000
_SPLICING = re.compile(rf"(|.*[/._-])({'|'.join(SPLICED + UNSPLICED + SPLICING_SUMS)})\.mtx(\.gz)?")
_USUAL_PATHS = [name for layout in LAYOUTS for name in layout.matrices]
_USUAL_PATHS += ["cells_x_genes.mtx", "alevin/quants_mat.mtx"]


@dataclass
class _Matrix:
    """A matrix file. Its lists and its values are read when they are first needed."""

    location: Location
    files: Files
    path: str

    def find(self, layout: Layout, names: tuple[str, ...]) -> str | None:
        return next((path for path in layout.paths(self.path, names) if path in self.files), None)

    @cached_property
    def layout(self) -> Layout:
        for layout in LAYOUTS:
            if self.find(layout, layout.genes):
                return layout
        known = (f"{layout.genes[0]} ({layout.tool})" for layout in LAYOUTS)
        raise FacetError(
            f"{self.location} lacks a list of genes beside its matrix, with the same prefix: "
            f"{', '.join(known)}. If its layout is another, export it as h5ad first."
        )

    def _table(self, names: tuple[str, ...], **options: Any) -> pd.DataFrame | None:
        if (path := self.find(self.layout, names)) is None:
            return None
        bare = {} if self.layout.has_headers else {"sep": "\t", "header": None}
        with self.files.open(path) as file:
            return pd.read_csv(file, **bare, **options)

    @cached_property
    def header(self) -> tuple[int, int, int]:
        """The numbers of cells, of columns for genes, and of values."""
        from scipy.io import mminfo

        with self.files.open(self.path) as file:
            rows, columns, n_values, *_ = mminfo(_forward_only(file))
        return (rows, columns, n_values) if self.layout.cells_in_rows else (columns, rows, n_values)

    @cached_property
    def obs(self) -> pd.DataFrame:
        if self.layout.has_headers:
            table = self._table(self.layout.cells, converters={0: str})
        else:
            table = self._table(self.layout.cells, usecols=[0], dtype=str, na_filter=False)
        if table is not None:
            return table.set_index(table.columns[0])
        if self.layout.cells_optional:
            return pd.DataFrame(index=np.arange(self.header[0]).astype(str))
        raise FacetError(
            f"{self.location} lacks {self.layout.cells[0]} beside its matrix, with the same prefix."
        )

    @cached_property
    def var(self) -> pd.DataFrame:
        var = self._table(self.layout.genes, dtype=str, na_filter=False)
        assert var is not None
        if self.layout.has_headers:
            return var.rename(columns={var.columns[0]: "gene_ids", "gene_name": "name"})
        unnamed = var.shape[1] == 2 and (var[1] == "Gene Expression").any()
        columns = ["gene_ids", *([] if unnamed else ["name"]), "feature_types"]
        var = var.iloc[:, :3].set_axis(columns[: var.shape[1]], axis=1)
        if self.layout.splits_genes and _lists_each_gene_thrice(var["gene_ids"].tolist()):
            var = var.iloc[: len(var) // 3]
        symbols = self._table(self.layout.symbols, dtype=str, na_filter=False)
        if symbols is not None and symbols.shape[1] > 1:
            by_id = dict(zip(symbols[0], symbols[1], strict=True))
            return var.assign(name=[by_id.get(gene, gene) for gene in var["gene_ids"]])
        return (
            var.assign(name=symbols[0]) if symbols is not None and len(symbols) == len(var) else var
        )

    @property
    def is_split(self) -> bool:
        return self.layout.splits_genes and self.header[1] == 3 * len(self.var)

    @property
    def fits_its_lists(self) -> bool:
        return self.header[0] == len(self.obs) and (
            self.is_split or self.header[1] == len(self.var)
        )

    def has_labels_of(self, other: _Matrix) -> bool:
        return self.obs.index.equals(other.obs.index) and self.var.equals(other.var)

    def counts(self) -> sparse.csr_matrix:
        from scipy.io import mmread

        n_cells, n_genes, n_values = self.header
        if n_values > MAX_MTX_VALUES:
            raise FacetError(
                f"{self.location} holds {n_values:,} values, and the limit for Matrix Market files "
                f"is {MAX_MTX_VALUES:,}. Use Cell Ranger's h5 file, or h5ad."
            )
        if not self.fits_its_lists:
            raise FacetError(
                f"The matrix in {self.location} has {n_genes:,} genes and {n_cells:,} cells in the "
                f"layout of {self.layout.tool}, but there are {len(self.var):,} genes and "
                f"{len(self.obs):,} barcodes. The files must belong together, have "
                f"{'one header line' if self.layout.has_headers else 'no header lines'}, and have "
                f"{'cells' if self.layout.cells_in_rows else 'genes'} in rows."
            )
        with self.files.open(self.path) as file:
            stored = mmread(_forward_only(file))
        return sparse.csr_matrix(stored if self.layout.cells_in_rows else stored.T)


def read_matrix_market(location: Location, genome: str | None, modality: str | None) -> ad.AnnData:
    """A matrix file, or the folder or archive that holds it."""
    if MATRIX_SUFFIX.search(location.name):
        location.size()  # Says so if it is missing.
        matrix = _Matrix(location, Folder(location.parent), location.name)
        return _assemble([matrix], [], genome, modality)
    with open_files(location) as files:
        paths = _matrix_paths(location, files)
        # Before Cell Ranger 3, each genome has a folder of its own.
        if of_genome := [path for path in paths if genome in path.split("/")[:-1]]:
            paths, genome = of_genome, ALL_GENOMES
        matrices = [_Matrix(location, files, path) for path in paths]
        return _assemble(*_choose(location, matrices), genome, modality)


def with_labels(location: Location) -> list[Location]:
    """The input, and for a Matrix Market file the lists of genes and cells beside it."""
    if MATRIX_SUFFIX.search(location.name):
        folder = Folder(location.parent)
        matrix = _Matrix(location, folder, location.name)
        with suppress(FacetError):  # Reading it will say what is missing.
            layout = matrix.layout
            lists = (matrix.find(layout, n) for n in (layout.cells, layout.genes, layout.symbols))
            return [location, *(folder / path for path in lists if path)]
    return [location]


def _matrix_paths(location: Location, files: Files) -> list[str]:
    found = files.paths(likely=[path + gz for path in _USUAL_PATHS for gz in ("", ".gz")])
    paths = [
        path
        for path in filter(MATRIX_SUFFIX.search, found)
        if not posixpath.basename(path).startswith("._") and f"{path}.gz" not in found
    ]
    if paths:
        return paths
    if location.remote and not found:
        location.head()  # Raises the true cause, such as an expired link.
    hint = " If it is a web page, give the address that downloads the file." * location.is_web
    raise FacetError(f"{location} is neither a Zarr store nor a folder with a matrix.mtx.{hint}")


def _choose(location: Location, matrices: list[_Matrix]) -> tuple[list[_Matrix], list[_Matrix]]:
    """The matrices whose sum is the counts, and those of unspliced counts."""
    if len(matrices) == 1:
        return matrices, []
    with suppress(FacetError):  # Some have no lists, which is no reason to take another.
        named = [(found, m) for m in matrices if (found := _SPLICING.fullmatch(m.path))]
        if len(named) == len(matrices) and len({found[1] for found, _ in named}) == 1:
            spliced = [m for found, m in named if found[2] in SPLICED]
            if spliced and all(m.has_labels_of(spliced[0]) for m in spliced):
                unspliced = [m for found, m in named if found[2] in UNSPLICED]
                logger.info("Reading %s of %s.", " + ".join(m.path for m in spliced), location)
                return spliced, [m for m in unspliced if m.has_labels_of(spliced[0])]
        # Beside one list of genes, a matrix of guides or antibodies has another width.
        if len({m.find(m.layout, m.layout.genes) for m in matrices}) == 1:
            of_genes = [m for m in matrices if m.header[1] == len(m.var)]
            if len(of_genes) == 1:
                return of_genes, []
    raise FacetError(
        f"{location} holds several matrices: {format_list([m.path for m in matrices], 20)}. "
        "Give the path of one, or name its folder with `genome`."
    )


def _assemble(
    matrices: list[_Matrix], unspliced: list[_Matrix], genome: str | None, modality: str | None
) -> ad.AnnData:
    first = matrices[0]
    keep = choose_features(first.location, first.var, genome, modality)
    counts = reduce(add, (matrix.counts() for matrix in matrices))
    extra = [matrix.counts() for matrix in unspliced]
    if first.is_split:
        n = len(first.var)
        counts, extra = counts[:, :n] + counts[:, 2 * n :], [counts[:, n : 2 * n]]
        logger.info("Reading the sum of the spliced and ambiguous counts of %s.", first.location)
    layers = {"with_unspliced": reduce(add, extra, counts)[:, keep]} if extra else None
    counts = counts if keep.all() else counts[:, keep]
    return by_symbol(counts, first.obs, first.var[keep], layers=layers)


def _lists_each_gene_thrice(names: list[str]) -> bool:
    """alevin-fry lists all genes, then all with -U, and then all with -A."""
    genes = names[: len(names) // 3]
    return names in (genes * 3, [gene + end for end in ("", "-U", "-A") for gene in genes])


def _forward_only(file: Any) -> Any:
    """SciPy's reader rewinds a file that can seek, and aborts the process if that fails."""
    return SimpleNamespace(read=file.read)
