"""Count tables in CSV or TSV, with genes in rows or in columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from facet_dask._core.types import Floats
from facet_dask._storage.location import Location
from facet_dask._storage.text import Row, open_rows
from facet_dask.errors import FacetError
from facet_dask.io._table_names import (
    annotated,
    describes_genes,
    names_rows,
    orientation,
    refuse_totals,
)

MAX_TABLE_BYTES = 10_000_000_000
_SAMPLE_ROWS = 50


def read_counts_table(location: Location, genes_in: str | None) -> ad.AnnData:
    if genes_in not in {None, "rows", "columns"}:
        raise FacetError(f"`genes_in` must be 'rows' or 'columns', not {genes_in!r}.")
    if (size := location.size()) > MAX_TABLE_BYTES:
        raise FacetError(
            f"{location} has {size / 1e9:.0f} GB, and the limit for a text table is "
            f"{MAX_TABLE_BYTES / 1e9:.0f} GB. Use h5ad, Zarr or 10x files."
        )
    with open_rows(location, or_spaces=True) as rows:
        header, first_rows = _split_header(location, list(islice(rows, _SAMPLE_ROWS)))
        n_labels = _count_label_columns(location, header, first_rows)
        labels, counts = _parse(location, header, n_labels, chain(first_rows, rows))
    if n_labels > 1 and _numbers_rows(header, labels):
        # pandas and R number the rows, and the names come second.
        header, labels, n_labels = header[1:], [row[1:] for row in labels], n_labels - 1
    names = [row[0] for row in labels] if n_labels else list(map(str, range(len(labels))))
    _refuse_thousands_points(location, counts.data)
    refuse_totals(location, names, header[n_labels:])
    by_row = pd.DataFrame([row[1:] for row in labels], names, header[1:n_labels])
    by_row = by_row.loc[:, (by_row.columns != "") & ~by_row.columns.duplicated()]
    by_column = pd.DataFrame(index=header[n_labels:])
    corner = header[0] if n_labels else ""
    in_rows = (genes_in or orientation(location, corner, names, header[n_labels:])) == "rows"
    return annotated(location, counts, by_row, by_column, genes_in_rows=in_rows)


def _numbers_rows(header: list[str], labels: list[list[str]]) -> bool:
    first = [row[0] for row in labels[:_SAMPLE_ROWS]]
    filtered = not header[0] and names_rows(header[1]) and all(map(str.isdigit, first))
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
        len(set(header)) < len(header) or not names_rows(header[0])
    ):
        raise FacetError(
            f"Line {sample[at].line} of {location} holds numbers, not names. Add a header line."
        )
    return header, sample[at + 1 :]


def _count_label_columns(location: Location, header: list[str], rows: list[Row]) -> int:
    """How many leading columns name or describe the rows."""
    columns = list(
        zip(*(row.fields for row in rows if len(row.fields) >= len(header)), strict=False)
    )
    if not columns:
        return 1
    if all(map(_is_number, columns[0])) and not names_rows(header[0]):
        if len(set(columns[0])) < len(columns[0]):
            return 0
        raise FacetError(
            f"The first column of {location}, {header[0]!r}, could hold names or counts. If it "
            "holds names, leave its heading empty; if counts, add a column of names before it."
        )
    count = 1
    while count < len(header) - 1 and (
        not (any(map(_is_number, columns[count])) or (header[count] and _is_blank(columns[count])))
        or describes_genes(header[count])
    ):
        count += 1
    return count


def _is_blank(fields: Sequence[str]) -> bool:
    return set(fields) <= {"", "NA"}


def _parse(
    location: Location, header: list[str], n_labels: int, rows: Iterable[Row]
) -> tuple[list[list[str]], sparse.csr_matrix]:
    labels, columns, values = [], [], []
    for row in rows:
        fields = row.fields
        if len(fields) < len(header) or any(field.strip() for field in fields[len(header) :]):
            raise FacetError(
                f"Line {row.line} of {location} has {_filled_width(row)} fields, and the header "
                f"has {len(header)}. Remove notes, or copy the file again if it is cut short."
            )
        numbers = fields[n_labels : len(header)]
        try:
            dense = np.array(numbers, dtype=np.float64)
        except ValueError:
            raise _not_a_number(location, row.line, header[n_labels:], numbers) from None
        labels.append([field.strip() for field in fields[:n_labels]])
        columns.append(np.flatnonzero(dense).astype(np.int32))
        values.append(dense[columns[-1]])
    arrays = np.concatenate(values), np.concatenate(columns), np.cumsum([0, *map(len, columns)])
    return labels, sparse.csr_matrix(arrays, shape=(len(labels), len(header) - n_labels))


def _not_a_number(location: Location, line: int, names: list[str], fields: list[str]) -> FacetError:
    name, field = next(
        (n, f) for n, f in zip(names, fields, strict=True) if "," in f or not _is_number(f)
    )
    return FacetError(
        f"Line {line} of {location} has {field!r} in column {name!r}, which is not a number. Write "
        "numbers with a decimal point and no separators, and zeros as 0."
    )
