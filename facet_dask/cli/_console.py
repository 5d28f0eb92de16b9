"""What the commands print: messages and tables."""

from __future__ import annotations

import logging
import re
import sys
import warnings
from contextlib import contextmanager
from typing import TYPE_CHECKING

from facet_dask.cli._options import FIT, MACHINE
from facet_dask.errors import FacetWarning, logger, respell

if TYPE_CHECKING:
    from collections.abc import Iterator

    import pandas as pd
    from anndata import AnnData

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FLAGS = {option.name: option.opts[-1] for option in (*FIT, *MACHINE)} | {
    name: f"--{name}" for name in ("inplace", "overwrite", "key", "groupby", "obs")
}


def in_flags(message: str) -> str:
    """Say a library message in the command line's words, without terminal control codes."""

    def flag(name: str, value: str | None) -> str | None:
        if name not in _FLAGS or value is None or name == "use_raw":
            return _FLAGS.get(name)
        return f"{_FLAGS[name]} {value if value.startswith(chr(39)) else value.lower()}"

    return printable(respell(message, flag))


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


class _Echo(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + in_flags(record.getMessage()), file=sys.stderr)


@contextmanager
def messages() -> Iterator[None]:
    handler, level = _Echo(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", FacetWarning)
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def print_table(table: pd.DataFrame) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name, values in table.items():
        shown.add_column(
            str(name), justify="right" if values.dtype.kind in "iuf" else "left", overflow="fold"
        )
    for row in table.itertuples(index=False):
        shown.add_row(
            *(Text(printable(f"{v:.3g}" if isinstance(v, float) else str(v))) for v in row)
        )
    Console(width=None if sys.stdout.isatty() else 1_000).print(shown)


def print_programmes(adata: AnnData, key: str) -> None:
    from facet_dask import get

    table = get.programmes(adata, n_genes=8, key=key).reset_index()
    table["variance"] = [f"{share:.2%}" for share in table["variance_ratio"]]
    table = table.rename(columns={"top_genes": "top genes", "best_match": "best match"})
    shown = table.filter(["component", "variance", "stability", "top genes", "best match", "flags"])
    print_table(shown.loc[:, (shown.notna() & (shown != "")).any()])
