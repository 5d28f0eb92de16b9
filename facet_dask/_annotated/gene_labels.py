"""What a table's genes are called: their identifiers, their names in the index, their symbols."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from facet_dask._annotated.columns import column, text
from facet_dask._annotated.gene_spelling import (
    Labelling,
    Numbering,
    Spelling,
    is_number,
    is_placeholder,
)
from facet_dask._core.types import Indices, Mask

# Columns go by their letters alone, in lower case: gene_symbols, GeneSymbols and gene_symbols-0.
_SYMBOL_COLUMNS = [
    "featurename", "genesymbols", "genesymbol", "symbol", "symbols", "featuresymbol",
    "hgncsymbol", "mgisymbol", "hugosymbol", "genename", "genenames", "geneshortname",
    "externalgenename", "realgenename",
]  # fmt: skip
_ID_COLUMNS = [
    "geneids", "geneid", "featureid", "featureids", "ensemblid", "ensemblids", "ensembl",
    "ensemblgeneid", "ensemblgene", "geneensembl", "ensg", "ensid", "accession", "entrezid",
    "entrezgeneid", "entrezgene", "entrez",
]  # fmt: skip
# These may hold either, or something else.
_VAGUE_COLUMNS = [
    "gene", "genes", "name", "names", "feature", "features", "index", "varnames", "id", "ids",
]  # fmt: skip
_ACCESSION = re.compile(r"ENS[A-Z]*[GT]\d+|(FBgn|WBGene|AT\wG)\d{5,}")
_BEFORE_ACCESSION = re.compile(r"^(.+?)_+ENS[A-Z]*\d{11}", re.M)
_MADE_UNIQUE = re.compile(r"[-.]\d")
_SAMPLE = 200

Labels: TypeAlias = Sequence[str] | NDArray[np.object_] | pd.Index


def gene_names(var: Any) -> pd.Index:
    """The index as text. `astype(str)` would keep a missing name as NaN."""
    return pd.Index(text(var.index.tolist()), dtype=object)


def symbols(var: Any) -> pd.Index:
    """Names for people to read: a symbol column if there is one, else the index."""
    index = gene_names(var)
    is_opaque = _are_accessions(index) or Labelling(index[:_SAMPLE]).numbering != Numbering.NONE
    vague = is_opaque or _mostly(is_number(_sample(index)))
    for names in _columns(var, _SYMBOL_COLUMNS + _VAGUE_COLUMNS * vague):
        sample = _sample(names)
        is_prose = _mostly([" " in name for name in sample])
        if not (is_prose or _mostly(is_number(sample)) or _are_accessions(names)):
            return names.where(names != "", index)
    return index


def identifiers(var: Any) -> pd.Index:
    """Stable identifiers: a column of them if there is one, else the index."""
    index = gene_names(var)
    declared = [n for n in _columns(var, _ID_COLUMNS) if Labelling(n).numbering != Numbering.ROWS]
    candidates = [*declared, index, *_columns(var, _SYMBOL_COLUMNS + _VAGUE_COLUMNS)]
    best = next(filter(_are_accessions, candidates), candidates[0])
    return best.where(best != "", index)


def _columns(var: Any, wanted: list[str]) -> Iterator[pd.Index]:
    """The wanted columns that tell genes apart, as text, with "" for a missing entry."""
    letters = {name: re.sub("[^a-z]", "", str(name).lower()) for name in var.columns}
    present = [name for name in letters if letters[name] in wanted]
    for name in sorted(present, key=lambda name: wanted.index(letters[name])):
        values = column(var, name, "var")
        if values.dtype.kind == "b":
            continue
        names = pd.Index(
            text(values.astype(object).where(values.notna(), "").tolist()), dtype=object
        )
        names = names.where(~is_placeholder(names), "")
        given = names[names != ""]
        if 2 * given.nunique() > len(given):
            yield names


def _sample(names: pd.Index) -> pd.Index:
    given = names[names != ""]
    return given[:: len(given) // _SAMPLE + 1]


def _mostly(flags: Sequence[bool] | Mask) -> bool:
    return bool(2 * sum(flags) > len(flags))


def _are_accessions(names: pd.Index) -> bool:
    return _mostly([bool(_ACCESSION.search(name)) for name in _sample(names)])


@dataclass(frozen=True, eq=False)
class GeneLabels:
    """Each gene's three labels, which may be the same.

    Of a part of a table, `repeated` marks the names that the whole table had more than once.
    """

    identifiers: Labels
    names: Labels
    symbols: Labels
    repeated: Mask | None = None
    genomes: Sequence[str] = ()

    @classmethod
    def of(cls, var: Any) -> GeneLabels:
        stated = column(var, "genome", "var").dropna().unique() if "genome" in var.columns else []
        genomes = [str(genome) for genome in stated if genome != ""]
        ids, names, shown = (read(var).tolist() for read in (identifiers, gene_names, symbols))
        return cls(ids, names, shown, genomes=genomes)

    @classmethod
    def of_model(cls, model: Any) -> GeneLabels:
        return cls(model.identifiers, model.genes, model.symbols, model.repeated)

    def __len__(self) -> int:
        return len(self.names)

    def only(self, kept: Mask) -> GeneLabels:
        """These labels, with none for the genes that are not `kept`."""
        if kept.all():
            return self
        labels = self.identifiers, self.names, self.symbols
        ids, names, shown = (np.where(kept, text(label), "").tolist() for label in labels)
        return GeneLabels(ids, names, shown, self.repeated, self.genomes)

    @cached_property
    def by_name(self) -> Labelling:
        return Labelling(self.names, self._genomes)

    @cached_property
    def labellings(self) -> list[Labelling]:
        """The different ways to name the genes, the most stable first."""
        names = np.array(self.names, dtype=object)

        def from_column(labels: Labels) -> list[Labelling]:
            differs = np.array(labels, dtype=object) != names
            if not differs.any():
                return []
            # A gap in a column took the gene's name, which may be a row number.
            is_void = ~differs if self.by_name.may_be_rows else np.zeros_like(differs)
            # TBCE-1 is a second gene with the symbol TBCE, and must not be taken for the first.
            if labels is self.symbols:
                suffixes = map(str.removeprefix, names, labels)
                is_void |= [_MADE_UNIQUE.fullmatch(suffix) is not None for suffix in suffixes]
            return [Labelling(np.where(is_void, "", np.array(labels, object)), self._genomes)]

        return [*from_column(self.identifiers), self.by_name, *from_column(self.symbols)]

    @cached_property
    def _genomes(self) -> set[str]:
        """Those that are stated, and what stands before many Ensembl identifiers."""
        found = pd.Series(_BEFORE_ACCESSION.findall("\n".join(self.identifiers))).value_counts()
        return {*self.genomes, *found.index[found >= 3]}

    @property
    def are_named(self) -> bool:
        """Whether the genes have more than row numbers."""
        return not all(labelling.may_be_rows for labelling in self.labellings)

    def look_up(
        self,
        names: Iterable[str],
        *,
        row_numbers: bool = False,
        loosest: Spelling = Spelling.ANY_CASE,
    ) -> tuple[Indices, Indices]:
        """Pairs of a name's place in `names` and a gene that it names, in its closest spelling."""
        wanted = Labelling(names, self._genomes)
        usable = [found for found in self.labellings if row_numbers or not found.may_be_rows]
        pairs, left = [np.empty((0, 2), np.intp)], np.asarray(wanted.names != "")
        for spelling in list(Spelling)[: loosest + 1]:
            if not left.any():
                break
            keys, open_names = wanted.spelled(spelling), np.flatnonzero(left)
            asked = pd.DataFrame({"key": keys[open_names], "name": open_names})
            for labelling in usable:
                labels = labelling.spelled(spelling)
                genes = np.flatnonzero(labels.isin(asked["key"]))
                found = asked.merge(pd.DataFrame({"key": labels[genes], "gene": genes}))
                pairs.append(found[["name", "gene"]].to_numpy(np.intp))
                left[found["name"]] = False
        places, genes = np.unique(np.concatenate(pairs), axis=0).T
        return places, genes
