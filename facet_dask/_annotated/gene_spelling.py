"""One column of gene names, in each of the spellings that tools give the same name."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum, IntEnum, auto
from functools import cached_property

import numpy as np
import pandas as pd

from facet_dask._core.types import Mask

_PLACEHOLDERS = ["", "-", ".", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "None", "none"]
_PLACEHOLDERS += ["NULL", "null", "unknown", "Unknown"]
# Cell Ranger puts these before every name of a reference with several genomes.
_ASSEMBLIES = (
    r"(?:GRC[a-z]\d+|hg\d\d|mm9|mm10|mm39|rn\d|dm6|danRer\d+|human|mouse)"
    r"(?:[-._]\d{4}[-._]A)?(?:[-._]premrna)?"
)
# Only accessions have versions. AL627309.1 and AL627309.3 are the symbols of different genes.
_VERSION = re.compile(r"^(ENS[A-Z]*\d+|[NX][MR][-_]\d+|FBgn\d+|WBGene\d+)\.\d+(?:_\d+)?", re.M)
# R turns these into dots, Seurat some of them into dashes, and R puts an X before a digit.
_PUNCTUATION = str.maketrans(dict.fromkeys("-_|:;,/ ()[]+@'", "."))
_LEADING_X = re.compile(r"^X(?=\d)", re.M)
# A number, or the name that R, Seurat or pandas gives to a row without one.
_NUMBER = re.compile(r"^(?:V|X|Feature[-_ ]?|Unnamed: )?(\d{1,18})(?:\.0)?$", re.M)
_DIGITS = re.compile(r"\d{1,18}$", re.M)
# No table of genes is this long, but many Entrez identifiers are larger.
_MOST_ROWS = 100_000


class Spelling(IntEnum):
    """Each ignores what those before it ignore, and one thing more."""

    WRITTEN = 0
    BARE = 1  # Without the genome and the version.
    UNPUNCTUATED = 2
    ANY_CASE = 3


class Numbering(Enum):
    NONE = auto()
    ROWS = auto()  # 0, 1, 2
    UNCLEAR = auto()  # 3, 17, 20: the rows that a filter left, or identifiers.
    SERIAL = auto()  # gene1, gene2, gene3


def is_placeholder(names: pd.Index) -> Mask:
    """Which entries stand for a missing name. One `nan` may be the fly's gene of that name."""
    return np.asarray(names.isin(_PLACEHOLDERS + ["nan"] * int((names == "nan").sum() > 1)))


def is_number(names: Iterable[str]) -> Mask:
    return np.array([_NUMBER.match(name) is not None for name in names], dtype=bool)


class Labelling:
    """A name for each gene, or "" where it has none. `genomes` may stand before the names."""

    def __init__(self, names: Iterable[str], genomes: Iterable[str] = ()) -> None:
        listed = names.tolist() if isinstance(names, pd.Index) else names  # Far quicker to iterate.
        written = pd.Index([name.replace("\n", " ").strip() for name in listed], dtype=object)
        self.names = written.where(~is_placeholder(written), "")
        known = "|".join([*map(re.escape, sorted(genomes, key=len, reverse=True)), _ASSEMBLIES])
        self._prefix = re.compile(rf"^({known})[-._]+(?=.)", re.M | re.I)
        self._spelled = {Spelling.WRITTEN: self.names}

    def spelled(self, spelling: Spelling) -> pd.Index:
        if spelling not in self._spelled:
            # As one text, the names take a tenth of the time that they take one by one.
            lines = "\n".join(self.spelled(Spelling(spelling - 1)).tolist())
            if spelling == Spelling.BARE:
                lines = _VERSION.sub(r"\1", self._prefix.sub("", lines))
            elif spelling == Spelling.UNPUNCTUATED:
                lines = _LEADING_X.sub("", lines).translate(_PUNCTUATION)
            else:
                lines = lines.casefold()
            self._spelled[spelling] = pd.Index(lines.split("\n")[: len(self.names)], dtype=object)
        return self._spelled[spelling]

    @cached_property
    def genomes(self) -> pd.Index:
        """The genome before each name, or ""."""
        if not self._prefix.search("\n".join(self.names.tolist())):
            return pd.Index([""] * len(self.names), dtype=object)
        found = map(self._prefix.match, self.names)
        return pd.Index([prefix[1].casefold() if prefix else "" for prefix in found], dtype=object)

    @cached_property
    def has_both_cases(self) -> bool:
        """Whether the names are written like the mouse's or the fly's, and not in one case."""
        names = self.spelled(Spelling.BARE).tolist()
        return 2 * sum(map(str.isupper, names)) < len(names) and not "".join(names).islower()

    @cached_property
    def numbering(self) -> Numbering:
        """Whether the names only count the rows."""
        given = self.names[self.names != ""]
        lines = "\n".join(given.tolist())
        if 2 * len(found := _NUMBER.findall(lines)) > len(given):
            numbers = pd.Index(list(map(int, found)))
            if _are_consecutive(numbers) and numbers.min() < _MOST_ROWS:
                return Numbering.ROWS
            in_order = numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing
            return Numbering.UNCLEAR if in_order and numbers.max() < _MOST_ROWS else Numbering.NONE
        stems = {_DIGITS.sub("", name) for name in given[:100]}
        if len(stems) == 1 and not stems.pop().startswith("ENS"):
            numbers = pd.Index(list(map(int, _DIGITS.findall(lines))))
            if len(numbers) == len(given) and _are_consecutive(numbers):
                return Numbering.SERIAL
        return Numbering.NONE

    @property
    def may_be_rows(self) -> bool:
        return self.numbering in (Numbering.ROWS, Numbering.UNCLEAR)


def _are_consecutive(numbers: pd.Index) -> bool:
    """Whether they fill at least half of their range."""
    return bool(numbers.max() - numbers.min() < 2 * len(numbers))
