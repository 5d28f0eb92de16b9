"""Count tables in CSV or TSV, with genes in rows or in columns."""

from __future__ import annotations

from collections import Counter
from itertools import chain, islice

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from facet_dask._core.types import Floats
from facet_dask._storage.location import Location
from facet_dask._storage.text import Row, open_rows, open_text
from facet_dask.errors import FacetError
from facet_dask.io._table_names import (
    annotated,
    describes_genes,
    is_name_heading,
    orientation,
    refuse_totals,
)

MAX_TABLE_BYTES = 10_000_000_000
_SAMPLE_ROWS, _BLOCK_VALUES = 50, 2**20


def read_counts_table(location: Location, genes_in: str | None) -> ad.AnnData:
    if genes_in not in {None, "rows", "columns"}:
        raise FacetError(f"`genes_in` must be 'rows' or 'columns', not {genes_in!r}.")
    if (size := location.size()) > MAX_TABLE_BYTES:
        raise FacetError(
            f"{location} has {size / 1e9:.0f} GB, and the limit for a text table is "
            f"{MAX_TABLE_BYTES / 1e9:.0f} GB. Use h5ad, Zarr or 10x files."
        )
    with open_rows(location, or_spaces=True) as rows:
        header, sample = _split_header(location, list(islice(rows, _SAMPLE_ROWS)))
        # A table that was not pasted into a sheet's first column has an empty margin.
        margin = min(next(n for n, f in enumerate(row.fields) if f.strip()) for row in sample)
        n_labels = _count_label_columns(location, header, sample, margin)
        try:
            labels, counts = _parse(location, sample[0], n_labels, len(header) - n_labels)
        except ValueError:
            for row in chain(sample, rows):
                _check_row(location, row, header, n_labels)
            raise
    header, n_labels = header[margin:], n_labels - margin
    labels = [[field.strip() for field in row[margin:]] for row in labels]
    if n_labels > 1 and _has_row_numbers(header, labels):
        # pandas and R number the rows, and the names come second.
        header, labels, n_labels = header[1:], [row[1:] for row in labels], n_labels - 1
    names = [row[0] for row in labels] if n_labels else list(map(str, range(len(labels))))
    _refuse_thousands_points(location, counts.data)
    refuse_totals(location, names, header[n_labels:])
    by_row = pd.DataFrame([row[1:] for row in labels], names, header[1:n_labels])
    by_row = by_row.loc[:, (by_row.columns != "") & ~by_row.columns.duplicated()]
    by_column = pd.DataFrame(index=header[n_labels:])
    corner = header[0] if n_labels else ""
    genes_in = genes_in or orientation(location, corner, names, header[n_labels:])
    return annotated(location, counts, by_row, by_column, genes_in_rows=genes_in == "rows")


def _has_row_numbers(header: list[str], labels: list[list[str]]) -> bool:
    first = [row[0] for row in labels[:_SAMPLE_ROWS]]
    filtered = not header[0] and is_name_heading(header[1]) and all(map(str.isdigit, first))
    return filtered or first[:2] in (["0", "1"], ["1", "2"])


def _refuse_thousands_points(location: Location, values: Floats) -> None:
    """Among whole counts, a rare 1.234 may be a thousand times that."""
    odd = values[np.isfinite(values) & (values != np.rint(values))]
    if 0 < 10 * len(odd) < len(values) and odd.min() > 1 and (odd.round(3) == odd).all():
        raise FacetError(
            f"{location} has whole counts, but also {odd[0]:.3f}, which may have a thousands "
            "separator. Write numbers without separators."
        )


def _is_number(field: str) -> bool:
    try:
        float(field.replace(",", "."))
    except ValueError:
        return False
    return True


def _filled_width(row: Row) -> int:
    """The number of fields, without the empty ones that spreadsheets leave at the end."""
    return max(n for n, field in enumerate(row.fields, 1) if field.strip())


def _split_header(location: Location, sample: list[Row]) -> tuple[list[str], list[Row]]:
    """The column names, one for each field of the rows that follow."""
    widths = Counter(map(_filled_width, reversed(sample)))
    width = widths.most_common(1)[0][0] if sample else 0
    wide = [n for n, row in enumerate(sample[:-1]) if _filled_width(row) >= max(width - 1, 2)]
    if not wide:
        raise FacetError(f"{location} holds no table of counts with a header line.")
    at = wide[0]
    # Text that is followed by more text is a title.
    while at + 2 < len(sample) and not any(map(_is_number, sample[at + 1].fields[1:])):
        if _filled_width(sample[at]) >= width:
            raise FacetError(
                f"{location} has two header lines, from line {sample[at].line}. Keep one."
            )
        at += 1
    header = [field.strip() for field in sample[at].fields[: _filled_width(sample[at])]]
    if len(header) == width - 1:  # R leaves out the heading of the row names.
        header.insert(0, "")
    if all(map(_is_number, header[1:])) and (
        len(set(header)) < len(header) or not is_name_heading(header[0])
    ):
        raise FacetError(
            f"Line {sample[at].line} of {location} holds numbers, not names. Add a header line."
        )
    return header, sample[at + 1 :]


def _count_label_columns(location: Location, header: list[str], rows: list[Row], first: int) -> int:
    """The number of columns before the counts. Those from `first` on name or describe the rows."""
    columns = list(zip(*(r.fields for r in rows if len(r.fields) >= len(header)), strict=False))
    if columns and all(map(_is_number, columns[first])) and not is_name_heading(header[first]):
        if len(set(columns[first])) < len(columns[first]):
            return first
        raise FacetError(
            f"The first column of {location}, {header[first]!r}, could hold names or counts. If it "
            "holds names, leave its heading empty; if counts, add a column of names before it."
        )
    for n in range(first + 1, min(len(header), len(columns))):
        is_empty_cell = header[n] and set(columns[n]) <= {"", "NA"}
        if (any(map(_is_number, columns[n])) or is_empty_cell) and not describes_genes(header[n]):
            return n
    return len(header) - 1


def _parse(
    location: Location, first: Row, n_labels: int, n_counts: int
) -> tuple[list[list[str]], sparse.csr_matrix]:
    """The labels and the counts from a row on. Only a block of rows is ever dense."""
    dtype = np.dtype([("labels", object, (n_labels,)), ("counts", float, (n_counts,))])
    labels, blocks, mark = [], [], first.delimiter
    with open_text(location) as file:
        body = (line for line in islice(file, first.line - 1, None) if not line.startswith("# "))
        tidy = (line.replace(f'{mark} "', f'{mark}"').replace(f'{mark}""', mark) for line in body)
        lines = (line.rstrip(f"{mark} \t\n") for line in tidy if line.strip(f'{mark} "\t\n'))
        while block := list(islice(lines, 1 + _BLOCK_VALUES // n_counts)):
            rows = np.loadtxt(block, dtype, None, mark.strip(" ") or None, quotechar='"', ndmin=1)
            labels += rows["labels"].tolist()
            blocks.append(sparse.csr_matrix(rows["counts"]))
    return labels, sparse.vstack(blocks, format="csr")


def _check_row(location: Location, row: Row, header: list[str], n_labels: int) -> None:
    if len(row.fields) < len(header) or _filled_width(row) > len(header):
        raise FacetError(
            f"Line {row.line} of {location} has {_filled_width(row)} fields, and the header "
            f"has {len(header)}. Remove notes, or copy the file again if it is cut short."
        )
    for name, field in zip(header[n_labels:], row.fields[n_labels:], strict=False):
        if "," in field or not _is_number(field):
            raise FacetError(
                f"Line {row.line} of {location} has {field!r} in column {name!r}, which is not a "
                "number. Write numbers with a decimal point and no separators, and zeros as 0."
            )
