"""Count tables in CSV or TSV, with genes in rows or in columns."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import compress, groupby, islice
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from facet_dask._core.types import Floats
from facet_dask._storage.location import Location
from facet_dask._storage.text import COMMENT_STARTS, open_rows, open_text
from facet_dask.errors import FacetError
from facet_dask.io._table_header import Header, filled_width, is_number
from facet_dask.io._table_names import annotated

MAX_TABLE_BYTES = 10_000_000_000
_SAMPLE_ROWS, _BLOCK_VALUES = 50, 2**20
_MAYBE_THOUSANDS = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")


def read_counts_table(location: Location, genes_in: str | None) -> ad.AnnData:
    if (size := location.size()) > MAX_TABLE_BYTES:
        raise FacetError(
            f"{location} has {size / 1e9:.0f} GB, and the limit for a text table is "
            f"{MAX_TABLE_BYTES / 1e9:.0f} GB. Use h5ad, Zarr or 10x files."
        )
    with open_rows(location, or_spaces=True) as rows:
        header = Header.of(location, list(islice(rows, _SAMPLE_ROWS)))
    try:
        labels, counts = _parse(location, header, decimal_comma=False)
    except ValueError:
        _refuse_bad_rows(location, header)  # It lets only decimal commas pass.
        labels, counts = _parse(location, header, decimal_comma=True)
    else:
        if header.first_row.delimiter == ";":
            _refuse_thousands_points(location, counts.data)
    columns = [name for name, text in zip(header.names, header.is_text, strict=True) if not text]
    return annotated(location, counts, labels, columns, genes_in)


def _parse(
    location: Location, header: Header, *, decimal_comma: bool
) -> tuple[pd.DataFrame, sparse.csr_matrix]:
    """The columns of text, and those of numbers. Only a block of rows is ever dense."""
    runs = [(is_text, len(list(run))) for is_text, run in groupby(header.is_text)]
    dtype = np.dtype([("", object if is_text else float, (n,)) for is_text, n in runs])
    numeric = np.flatnonzero(np.logical_not(header.is_text)).tolist()
    commas: Any = dict.fromkeys(numeric, lambda field: float(field.replace(",", ".")))
    labels, blocks, lines = [], [], _lines(location, header)
    while block := list(islice(lines, 1 + _BLOCK_VALUES // len(header.names))):
        rows = np.loadtxt(
            block,
            dtype,
            comments=None,
            delimiter=header.first_row.delimiter.strip(" ") or None,
            converters=commas if decimal_comma else None,
            quotechar='"',
            ndmin=1,
        )
        parts = [rows[field] for field in dtype.names or ()]
        nothing = np.empty((len(rows), 0))
        labels.append(np.hstack([nothing, *(part for part in parts if part.dtype == object)]))
        blocks.append(
            sparse.csr_matrix(np.hstack([nothing, *(p for p in parts if p.dtype == float)]))
        )
    text = pd.DataFrame(np.vstack(labels), columns=list(compress(header.names, header.is_text)))
    return text.map(str.strip), sparse.vstack(blocks, format="csr")


def _lines(location: Location, header: Header) -> Iterator[str]:
    """The lines from a row on, without the empty rows and columns that spreadsheets add."""
    mark = header.first_row.delimiter
    with open_text(location) as file:
        lines = islice(file, header.first_row.line - 1, None)
        for line in lines:
            while _ends_in_quotes(line, mark) and (more := next(lines, "")):
                line += more
            tidy = line.replace(f'{mark} "', f'{mark}"').replace(f'{mark}""', mark)
            if tidy.strip(f'{mark} "\t\n') and not line.startswith(COMMENT_STARTS):
                tidy = tidy.rstrip(f"{mark} \t\n")
                # A last column of text may have gaps.
                gaps = len(header.names) - 1 - tidy.count(mark) if header.is_text[-1] else 0
                yield tidy + mark * gaps


def _ends_in_quotes(line: str, mark: str) -> bool:
    """Whether a quoted field goes on in the next line. A quote within a field opens none."""
    return line.count('"') % 2 == 1 and line.rpartition('"')[0][-1:] in {"", mark}


def _refuse_bad_rows(location: Location, header: Header) -> None:
    """Name the first row or field that NumPy could not read, unless commas are decimal marks."""
    width, first_comma, has_decimal_comma, has_point = len(header.names), None, False, False
    with open_rows(location, or_spaces=True) as rows:
        for row in (row for row in rows if row.line >= header.first_row.line):
            if len(row.fields) < width or filled_width(row) > width:
                raise FacetError(
                    f"Line {row.line} of {location} has {filled_width(row)} fields, and the header "
                    f"has {width}. Remove notes, or copy the file again if it is cut short."
                )
            for name, is_text, field in zip(header.names, header.is_text, row.fields, strict=False):
                if is_text or field.isdecimal():
                    continue
                if not is_number(field):
                    raise _not_a_number(location, row.line, name, field)
                has_point |= "." in field
                if "," in field:
                    first_comma = first_comma or (row.line, name, field)
                    has_decimal_comma |= not _MAYBE_THOUSANDS.fullmatch(field)
    if first_comma and (has_point or not has_decimal_comma):
        raise _not_a_number(location, *first_comma)


def _not_a_number(location: Location, line: int, column: str, field: str) -> FacetError:
    return FacetError(
        f"Line {line} of {location} has {field!r} in column {column!r}, which is not plainly a "
        "number. Write numbers with a decimal point and no separators, and zeros as 0."
    )


def _refuse_thousands_points(location: Location, values: Floats) -> None:
    """Spreadsheets that write semicolons between fields may write 1.234 for 1234."""
    odd = values[np.isfinite(values) & (values != np.rint(values))]
    fits = 0 < 10 * len(odd) < len(values) and values.max() < 1000 and odd.min() > 1
    if fits and (odd.round(3) == odd).all():
        raise FacetError(
            f"{location} has semicolons and whole counts, but also {odd[0]:.3f}, which may have a "
            "thousands separator. Write numbers without separators, or commas between the fields."
        )
