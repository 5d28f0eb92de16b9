"""Programmes as text files for spreadsheets and other tools."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from anndata import AnnData

from facet_dask import get
from facet_dask._annotated.gene_labels import GeneLabels
from facet_dask._annotated.genes import require_names
from facet_dask._annotated.results import Result
from facet_dask._options.docstrings import documented
from facet_dask._options.option import check_choice
from facet_dask._storage.atomic import staged
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError

Layout = Literal["auto", "starcat"]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"\s*[=+\-@]")


@documented
def export(
    data: AnnData | pd.DataFrame,
    path: str | os.PathLike[str],
    *,
    layout: Layout = "auto",
    key: str = "facet",
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write programmes, or any table of :mod:`facet_dask.get`, as CSV, TSV or GMT.

    In a table, text that a spreadsheet would run, such as `=1+1`, gets a leading apostrophe.

    Parameters
    ----------
    data
        Data with a result, for its table of genes or its gene sets; or a table.
    path
        A path or an fsspec URL that ends in `.csv`, `.tsv` or `.gmt`.
    layout
        `"starcat"` writes the programmes as a reference for starCAT, to a `.tsv` or `.txt` file:
        programmes × symbols, with the positive loadings alone, as starCAT allows no others.

    Returns
    -------
    Nothing. It writes the file.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.export(adata, "programmes.gmt")
    >>> fd.export(adata, "reference.tsv", layout="starcat")
    >>> fd.export(fd.get.scores(adata), "scores.csv")
    """
    check_choice("layout", layout, Layout)
    target = Location.of(path, storage_options)
    if layout == "starcat":
        if isinstance(data, pd.DataFrame) or not target.name.endswith((".tsv", ".txt")):
            raise FacetError(
                "A reference for starCAT is made from data with a result, and its name must end in "
                ".tsv or .txt."
            )
        write_text(target, _delimited(_spectra(Result.of(data, key)), "\t"))
        return
    if not isinstance(data, pd.DataFrame):
        if target.name.lower().endswith(".gmt"):
            write_text(target, _gmt(data, key))
            return
        table = get.genes(data, key=key)
        data = table.assign(programme=Result.of(data, key).names[table["component"]])
    write_text(target, _delimited(data, delimiter_of(target)))


def delimiter_of(target: Location) -> str:
    if delimiter := _DELIMITERS.get(Path(target.name).suffix.lower()):
        return delimiter
    raise FacetError(f"The output {target} must end in .csv or .tsv, or, for gene sets, in .gmt.")


def _delimited(table: pd.DataFrame, delimiter: str) -> str:
    def as_text(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    if not pd.api.types.is_integer_dtype(table.index) or table.index.name:
        table = table.reset_index(allow_duplicates=True)
    columns = [
        c if c.dtype.kind in "biuf" else c.astype(object).map(as_text) for _, c in table.items()
    ]
    safe = pd.concat(columns, axis=1).rename(columns=as_text)
    return safe.to_csv(sep=delimiter, index=False, lineterminator="\n")


def write_text(target: Location, text: str) -> None:
    with staged(target) as draft:
        Path(draft.url).write_text(text, encoding="utf-8")


def _gmt(adata: AnnData, key: str) -> str:
    names, lines = Result.of(adata, key).names, []
    for component, genes in get.genes(adata, key=key).groupby("component")["symbol"]:
        fields = [names[component], f"component {component}", *genes]
        lines.append("\t".join(re.sub(r"[\t\r\n]", " ", field) for field in fields) + "\n")
    return "".join(lines)


def _spectra(result: Result) -> pd.DataFrame:
    """Programmes × genes. Spectra weigh genes of unit variance, as a scaled fit's loadings do."""
    model = result.model
    require_names(GeneLabels.of_model(model), "the programmes")
    weights = model.loadings if model.scale else model.loadings / model.deviation[:, None]
    spectra = pd.DataFrame(weights.clip(min=0), model.symbols, pd.Index(result.names, name="GEP"))
    spectra = spectra.groupby(level=0, sort=False).max()
    return spectra.loc[spectra.any(axis=1), spectra.any()].T
