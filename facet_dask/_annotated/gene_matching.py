"""Which gene of one table is which of another. Nothing is matched by its position."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import numpy as np

from facet_dask._annotated.gene_labels import GeneLabels
from facet_dask._annotated.gene_spelling import Labelling, Numbering, Spelling
from facet_dask._core.types import Indices, Mask

# The share of genes on which two labellings must agree to count as written alike.
_ALIKE = 0.95


@dataclass(frozen=True)
class Pairing:
    """For each of our genes, its row in their table or -1; and whether several would fit."""

    rows: Indices
    ambiguous: Mask

    @property
    def n_found(self) -> int:
        return int(((self.rows >= 0) | self.ambiguous).sum())

    def agreement(self, other: Pairing) -> float:
        """The share of the genes that both place on which they agree. Without any, NaN."""
        both = (self.rows >= 0) & (other.rows >= 0)
        return float((self.rows == other.rows)[both].mean()) if both.any() else np.nan


def pair(ours: GeneLabels, theirs: GeneLabels, loosest: Spelling = Spelling.ANY_CASE) -> Pairing:
    """Match genes one to one: by identifier where that is possible, then by name and by symbol."""
    ours, theirs = _in_one_genome(ours, theirs), _in_one_genome(theirs, ours)
    attempts = _trusted_attempts(ours, theirs, loosest)
    rows = np.full(len(ours), -1, dtype=np.intp)
    if not attempts:
        return Pairing(rows, rows >= 0)
    for attempt in attempts:
        rows = np.where((rows < 0) & ~np.isin(attempt.rows, rows), attempt.rows, rows)
    # If identifiers say that a gene is missing, it is no matter that its symbol repeats.
    most = max(attempt.n_found for attempt in attempts)
    leading = next(attempt for attempt in attempts if 2 * attempt.n_found >= most)
    return Pairing(rows, leading.ambiguous & (rows < 0))


def _trusted_attempts(ours: GeneLabels, theirs: GeneLabels, loosest: Spelling) -> list[Pairing]:
    """Each of our labellings against each of theirs, except those that only count rows."""
    attempts: list[tuple[Pairing, bool]] = []
    for own, other in product(ours.labellings, theirs.labellings):
        numberings = {own.numbering, other.numbering}
        if Numbering.ROWS in numberings or (
            Numbering.SERIAL in numberings and _has_better(ours, own) and _has_better(theirs, other)
        ):
            continue
        repeated = ours.repeated if own is ours.by_name else None
        if (attempt := _compare(own, other, repeated, loosest)).n_found:
            attempts.append((attempt, Numbering.UNCLEAR in numberings))
    worded = [attempt for attempt, is_unclear in attempts if not is_unclear]
    if not worded:
        return []
    # Identifiers that a script made up are found out by the symbols, which come last.
    most = max(attempt.n_found for attempt in worded)
    witness = next(attempt for attempt in reversed(worded) if 4 * attempt.n_found >= most)
    return [
        attempt
        for attempt, is_unclear in attempts
        if (
            attempt.agreement(witness) >= _ALIKE
            if is_unclear
            else not attempt.agreement(witness) < 0.5
        )
    ]


def _has_better(genes: GeneLabels, serial: Labelling) -> bool:
    return any(
        other is not serial and other.numbering == Numbering.NONE for other in genes.labellings
    )


def _compare(
    ours: Labelling, theirs: Labelling, repeated: Mask | None, loosest: Spelling
) -> Pairing:
    """Each gene is found in the closest spelling that finds it."""
    rows, ambiguous = np.full(len(ours.names), -1, np.intp), np.zeros(len(ours.names), bool)
    sought, free = np.asarray(ours.names != ""), np.asarray(theirs.names != "")
    for spelling in list(Spelling)[: loosest + 1]:
        if not sought.any():
            break
        own, other = np.flatnonzero(sought), np.flatnonzero(free)
        names, candidates = ours.spelled(spelling)[own], theirs.spelled(spelling)[other]
        is_first, is_shared = ~candidates.duplicated(), candidates.duplicated(keep=False)
        places = candidates[is_first].get_indexer(names)
        found = places >= 0
        if spelling == Spelling.ANY_CASE and _case_matters(ours, theirs, rows, found):
            break
        own, places = own[found], np.flatnonzero(is_first)[places[found]]
        clashes = is_shared[places] | names[found].duplicated(keep=False)
        if repeated is not None:
            clashes |= repeated[own]
        rows[own[~clashes]], ambiguous[own[clashes]] = other[places[~clashes]], True
        sought[own], free[other[candidates.isin(names[found])]] = False, False
    return Pairing(rows, ambiguous)


def _case_matters(ours: Labelling, theirs: Labelling, rows: Indices, in_other_case: Mask) -> bool:
    """In two tables that use both cases alike, as the fly's do, `dl` and `Dl` are two genes."""
    same = (rows >= 0).sum()
    are_alike = same >= _ALIKE * (same + in_other_case.sum())
    return bool(are_alike and ours.has_both_cases and theirs.has_both_cases)


def _in_one_genome(genes: GeneLabels, others: GeneLabels) -> GeneLabels:
    """Of genes from several genomes, keep those of the genome that `others` are from."""
    genomes = _genomes(genes)
    if len(set(genomes) - {""}) < 2 or len(set(_genomes(others)) - {""}) > 1:
        return genes
    names = [name for labelling in others.labellings for name in labelling.names]
    for loosest in (Spelling.BARE, Spelling.ANY_CASE):
        if len(found := genes.look_up(names, loosest=loosest)[1]):
            candidates, counts = np.unique(genomes[found], return_counts=True)
            return genes.only(np.isin(genomes, ["", candidates[counts.argmax()]]))
    return genes


def _genomes(genes: GeneLabels) -> np.ndarray:
    return np.max([labelling.genomes.to_numpy() for labelling in genes.labellings], axis=0)
