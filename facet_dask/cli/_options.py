"""The commands' options. Those that are not given take the library's defaults."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

import click

from facet_dask._options.option import Option
from facet_dask._options.table import OPTIONS, DataOptions, MethodOptions, ReadOptions
from facet_dask.errors import respell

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


class WordOr(_Type):
    """A value of another type, or a word that stands for one."""

    def __init__(self, other: Any, words: dict[str, Any]) -> None:
        self._other, self._words, self.name = other, words, "|".join([other.name, *words])

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        word = str(value).lower()
        return self._words[word] if word in self._words else self._other.convert(value, param, ctx)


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

_TYPES: dict[str, Any] = {
    "count": click.INT,
    "seed": click.INT,
    "positive": click.FLOAT,
    "flag": click.BOOL,
}
_TYPES |= {"text": click.STRING, "names": NAMES, "counts": _COUNTS, "numbers": _NUMBERS}


def from_table(*names: str) -> list[click.Option]:
    """The flags of some of the library's options."""
    return [_flag(name, OPTIONS[name]) for name in names]


def _flag(name: str, declared: Option) -> click.Option:
    word, sentence = (
        declared.flag or name.replace("_", "-"),
        re.split(r"(?<=\.) ", declared.help)[0],
    )
    text = respell(sentence, lambda name, _: f"--{name.replace('_', '-')}" * (name in OPTIONS))
    text = re.sub('[`"]', "", text)
    if declared.kind == "flag" and not declared.words:
        return option(f"--{word}" + f"/--no-{word}" * declared.default, text, bool)
    words = {word: word for word in declared.words}
    words |= {} if declared.none_means is None else {"none": declared.none_means}
    kind = list(words) if declared.kind == "choice" else _TYPES[declared.kind]
    if words and declared.kind != "choice":
        kind = WordOr(kind, words)
    if declared.default is not None and "by default" not in text:
        text += f"  [default: {declared.default}]"
    return option(f"{declared.short} --{word}", text, kind)


_KEYWORDS = {o.flag.replace("-", "_"): name for name, o in OPTIONS.items() if o.flag}
_SIZE, _MATRIX = ("n_comps", "genes_per_comp"), ("layer", "use_raw", "normalize")
SIZE, MATRIX, READING = from_table(*_SIZE), from_table(*_MATRIX), from_table(*ReadOptions.table())
DATA = from_table(*(name for name in DataOptions.table() if name not in _MATRIX))
METHOD = from_table(*(name for name in MethodOptions.table() if name not in _SIZE))
SCAN = [
    option(
        "-n --n-comps",
        "Numbers of programmes; by default, a range around the automatic one.",
        _COUNTS,
    ),
    option(
        "-k --genes-per-comp",
        "Numbers of genes in a programme; by default, the data choose.",
        _COUNTS,
    ),
    option("--groupby", "An obs column, such as the donor, whose groups are never split."),
]
MACHINE = [
    *from_table("memory_limit"),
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
    """The values of those options that the user has set, by the library's keywords."""
    names = [o.name for o in options if o.name and values.get(o.name) is not None]
    return {_KEYWORDS.get(name, name): values[name] for name in names}
