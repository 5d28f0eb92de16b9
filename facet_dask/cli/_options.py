"""Options, declared once for all commands. Those that are not given take the library's defaults."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable


_Type: Any = click.ParamType  # Generic in some of the versions that we support.


class Listed(_Type):
    """One value, or several with commas between them."""

    def __init__(self, item: Callable[[str], Any], name: str) -> None:
        self._item, self.name = item, name

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            items = [self._item(part.strip()) for part in str(value).split(",")]
        except ValueError:
            self.fail(
                f"{value!r} is not a number, or numbers with commas between them.", param, ctx
            )
        return items[0] if len(items) == 1 else items


class NumberOr(_Type):
    """A number, or a word that stands for a value."""

    def __init__(self, number: Callable[[str], Any], **words: Any) -> None:
        self._number, self._words, self.name = number, words, "|".join(["n", *words])

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        word = str(value).lower()
        try:
            return self._words[word] if word in self._words else self._number(word)
        except ValueError:
            self.fail(f"{value!r} is not a number or one of: {', '.join(self._words)}.", param, ctx)


class Normalize(_Type):
    name = "auto|true|false"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return "auto" if str(value).lower() == "auto" else click.BOOL.convert(value, param, ctx)


class StorageOptions(_Type):
    """JSON, or a file that holds it. The value is never echoed, as it may hold secrets."""

    name = "json|file"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            if not value.lstrip().startswith("{"):
                with open(value, encoding="utf-8-sig") as file:
                    value = file.read()
            return dict(json.loads(value))
        except (OSError, ValueError, TypeError):
            self.fail("it must be a JSON object, or a file that holds one.", param, ctx)


def option(name: str, text: str, kind: Any = None, **settings: Any) -> click.Option:
    """An option that is None unless it is given. `bool` makes a flag."""
    if kind is bool:
        return click.Option(name.split(), help=text, is_flag=True, default=None)
    kind = click.Choice(kind, case_sensitive=False) if isinstance(kind, list) else kind
    return click.Option(name.split(), help=text, type=kind, **settings)


NAMES, _COUNTS, _NUMBERS = Listed(str, "names"), Listed(int, "n[,n...]"), Listed(float, "x[,x...]")

READING = [
    option("--genome", "The genome to take from a 10x file that has several."),
    option("--genes-in", "Where a text table has its genes.", ["rows", "columns"]),
]
MATRIX = [
    option("--layer", "Read this layer, and not X."),
    option("--use-raw", "Read raw.X, and not X.", bool),
    option("--normalize", "Normalise totals and take log1p. auto does so for counts.", Normalize()),
]
SIZE = [
    option("-n --n-comps", "The number of programmes.  [default: 20]", int),
    option("-k --genes-per-comp", "Genes in each programme.  [default: 100]", _COUNTS),
]
SCAN = [
    option("-n --n-comps", "Numbers of programmes.  [default: 5,10,15,20,30]", _COUNTS),
    option("-k --genes-per-comp", "Numbers of genes in a programme.  [default: 100]", _COUNTS),
    option("--groupby", "An obs column, such as the donor, whose groups are never split."),
]
DATA = [
    option("--batch-key", "An obs column of batches to project out."),
    option("--covariates", "obs columns to regress out.", NAMES),
    option("--exclude-genes", "Genes to leave out, or mito, ribo, hemoglobin.", NAMES),
    option("--include-genes", "Genes that are always selected.", NAMES),
    option("--mask-obs", "A boolean obs column: the cells to fit."),
    option("--mask-var", "A boolean var column: the genes to choose from."),
    option(
        "--n-top-genes",
        "Genes to select.  [default: var's highly_variable, else 1000]",
        NumberOr(int, auto="auto", all="all", none="all"),
    ),
    option("--selection", "How genes are ranked.  [default: variance]", ["variance", "dispersion"]),
    option("--target-sum", "Each cell's total after normalising.  [default: 10000]", float),
    option("--scale/--no-scale", "Give each gene unit variance.  [default: scale]", bool),
    option("--max-value", "Clip scaled values.  [default: 10]", NumberOr(float, none=float("inf"))),
]
METHOD = [
    option("--model", "[default: nonneg, or sq with --gamma]", ["nonneg", "ht", "sq", "sum"]),
    option("--gamma", "The threshold of the models sq and sum.", _NUMBERS),
    option("--weights", "One weight per programme.", _NUMBERS),
    option("--refit", "Optimise the loadings again on the genes found.", bool),
    option("--solver", "[default: lbfgs]", ["lbfgs", "safeguarded", "polar"]),
    option("--route", "[default: auto]", ["auto", "gram", "working_set", "stream"]),
    option("--screening/--no-screening", "Drop provably inactive genes from passes.", bool),
    option("--n-init", "The number of starts.  [default: 1]", int),
    option("--tol", "The relative residual at which to stop.  [default: 1e-6]", float),
    option("--max-iter", "[default: 2000]", int),
    option("--rng", "The seed.  [default: 0]", int),
]
MACHINE = [
    option(
        "--memory-limit", "Such as 4GB; on a cluster, for each process.  [default: what is free]"
    ),
    option("--workers", "Start so many local worker processes.", click.IntRange(1), metavar="N"),
    option("--scheduler", "Join a Dask scheduler, by its address or its file.", metavar="ADDRESS"),
    option("--cluster", "Submit workers with this dask-jobqueue configuration.", metavar="FILE"),
    option("--wait", "How long to wait for a worker.  [default: 600]", float, metavar="SECONDS"),
]
STORAGE = option(
    "--storage-options",
    "fsspec options for URLs.",
    StorageOptions(),
    envvar="FACET_DASK_STORAGE_OPTIONS",
    show_envvar=True,
)
OVERWRITE = option("--overwrite", "Replace an output that is not an earlier result.", bool)
STABILITY = option("--stability", "Also refit on halves, to see which programmes come back.", bool)
KEY_ADDED = option("--key-added", "Store the results under this key.")
KEY = option("--key", "The key of the result.", default="facet", show_default=True)
FIT = [*SIZE, *MATRIX, *READING, *DATA, *METHOD]
TUNE = [*SCAN, *MATRIX, *DATA, *(o for o in METHOD if o.name != "gamma")]


def output(text: str, *, required: bool = True) -> click.Option:
    return option("-o --output", text, required=required, metavar="PATH")


def given(values: dict[str, Any], options: Iterable[click.Option]) -> dict[str, Any]:
    """The values of those options that the user has set."""
    return {o.name: values[o.name] for o in options if o.name and values.get(o.name) is not None}
