"""R's vectors, tables and matrices as NumPy's, pandas' and SciPy's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from facet_dask._storage.location import Location
from facet_dask.io._annotations import optional

_LATIN1 = 1 << 2


class RValue:
    """A parsed R object. Only the parts that are asked for are converted.

    `rdata`'s own conversion takes in the whole object, and fails on parts that nothing here needs.
    A part that is absent is an `RValue` too, and is false.
    """

    def __init__(self, parsed: Any = None) -> None:
        while parsed is not None and parsed.referenced_object is not None:
            parsed = parsed.referenced_object
        # An empty slot holds a symbol.
        is_null = parsed is None or parsed.info.type.name in {"NILVALUE", "SYM"}
        self._parsed: Any = None if is_null else parsed
        self.kind = "NULL" if is_null else parsed.info.type.name

    def __bool__(self) -> bool:
        return self._parsed is not None

    @cached_property
    def _attributes(self) -> dict[str, RValue]:
        return dict(_pairs(self._parsed.attributes)) if self else {}

    def __getitem__(self, path: str) -> RValue:
        """An attribute or a slot; `a@b` is slot b of slot a."""
        first, _, rest = path.partition("@")
        found = self._attributes.get(first, RValue())
        return found[rest] if rest else found

    @property
    def r_class(self) -> str:
        return next(iter(self["class"].strings()), None) or self.kind.lower()

    def strings(self) -> list[Any]:
        return [_text(item) for item in self._parsed.value] if self.kind == "STR" else []

    def numbers(self) -> Any:
        """The values of a vector of numbers. Missing ones become NaN."""
        values = self._parsed.value
        return (
            values.astype(float).filled(np.nan) if np.ma.is_masked(values) else np.asarray(values)
        )

    def items(self) -> list[RValue]:
        return [RValue(item) for item in self._parsed.value] if self.kind == "VEC" else []

    def entries(self) -> dict[str, RValue]:
        """The members of a list or an environment, by name or else by number."""
        if self.kind == "S4":
            return (self["listData"] or self[".xData"]).entries()
        if self.kind == "LIST":
            return dict(_pairs(self._parsed))
        if self.kind == "ENV":
            table = self._parsed.value.hash_table.value or []
            return {k: v for part in (self._parsed.value.frame, *table) for k, v in _pairs(part)}
        names = self["names"].strings()
        return {(names and names[n]) or str(n + 1): item for n, item in enumerate(self.items())}

    def dimnames(self) -> tuple[list[str], list[str]]:
        rows, columns = (self["Dimnames"] or self["dimnames"]).items() or (RValue(), RValue())
        return rows.strings(), columns.strings()

    def transposed(self) -> Any:
        """A matrix's transpose, which shares R's memory: CSR if it is sparse. Otherwise None."""
        if self["dim"] and self.kind in {"INT", "REAL", "LGL"}:
            return self.numbers().reshape(self["dim"].numbers()[::-1])
        if self.r_class not in {"dgCMatrix", "dgRMatrix", "dgTMatrix", "dgeMatrix"}:
            return None
        shape, values = tuple(self["Dim"].numbers()[::-1]), self["x"].numbers()
        if self.r_class == "dgeMatrix":
            return values.reshape(shape)
        if self.r_class == "dgTMatrix":
            return sparse.csr_matrix((values, (self["j"].numbers(), self["i"].numbers())), shape)
        kind = sparse.csr_matrix if self["i"] else sparse.csc_matrix
        matrix = kind((values, (self["i"] or self["j"]).numbers(), self["p"].numbers()), shape)
        matrix.check_format()
        return matrix.tocsr()

    def column(self) -> Any:
        """A vector as a column of a table."""
        if self.r_class == "Rle":
            values = self["values"].column()
            return values[np.repeat(np.arange(len(values)), self["lengths"].numbers())]
        if self.kind == "STR":
            return np.array(self.strings(), dtype=object)
        if self.kind not in {"INT", "REAL", "LGL"}:
            raise TypeError(f"it is of R's class {self.r_class}, and no plain vector")
        values, missing = np.ma.getdata(self._parsed.value), np.ma.getmaskarray(self._parsed.value)
        classes = self["class"].strings()
        if "factor" in classes:
            levels = ["NA" if level is None else level for level in self["levels"].strings()]
            codes = np.where(missing, 0, values) - 1
            return pd.Categorical.from_codes(codes, levels, ordered="ordered" in classes)
        if "Date" in classes or "POSIXct" in classes:
            times = pd.to_datetime(self.numbers(), unit="D" if "Date" in classes else "s")
            return times.astype(str).where(times.notna(), None).to_numpy(object)
        if missing.any():
            nullable = pd.arrays.BooleanArray if self.kind == "LGL" else pd.arrays.IntegerArray
            return nullable(values, missing)
        # R's own NaN for a missing number would raise floating-point warnings.
        return np.where(np.isnan(values), np.nan, values) if self.kind == "REAL" else values

    def frame(self, location: Location, names: list[str]) -> pd.DataFrame:
        """A `data.frame` or Bioconductor's `DataFrame`, whose rows have these names."""
        index, columns = pd.Index(names, dtype=object), {}
        for name, values in self.entries().items():
            with optional(location, f"the column {name!r}"):
                columns[name] = pd.Series(values.column(), index)
        return pd.DataFrame(columns, index)


def _pairs(node: Any) -> Iterator[tuple[str, RValue]]:
    while node is not None and node.info.type.name == "LIST":
        symbol = node.tag.referenced_object or node.tag
        value, node = node.value
        yield str(_text(symbol.value)), RValue(value)


def _text(string: Any) -> str | None:
    encoding = "latin-1" if string.info.gp & _LATIN1 else "utf-8"
    return None if string.value is None else string.value.decode(encoding, "replace")
