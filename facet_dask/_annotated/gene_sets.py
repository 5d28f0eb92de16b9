"""Gene sets: from a GMT file, from a dictionary, or those that ship with the package."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from importlib.resources import files
from typing import Any, TypeAlias

import pandas as pd

from facet_dask._options.option import as_names
from facet_dask._storage.location import Location
from facet_dask._storage.text import open_text
from facet_dask.errors import FacetError, format_list, warn

GeneSets: TypeAlias = str | os.PathLike[str] | Mapping[str, Iterable[str]]

#: The collections in the folder gene_set_files, whose LICENSES.txt gives credit and terms.
SHIPPED = ("hallmark", "3ca")
# As Enrichr and VISION write them: CD4,0.5
_WEIGHTED = re.compile(r"(.+?) *, *([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)", re.I)
_GMT = "Give each set a line: its name, a description, and its genes, all separated by tabs."


def read_gene_sets(
    source: GeneSets | None,
    storage_options: Mapping[str, Any] | None = None,
    known: Collection[str] = (),
) -> pd.DataFrame:
    """A row per `gene_set` and `gene`, with its `weight`. None gives all that are shipped.

    `known` genes help to notice a file that has no descriptions.
    """
    if source is None:
        return pd.concat(map(_shipped, SHIPPED), ignore_index=True)
    if isinstance(source, Mapping):
        return _from_mapping(source)
    if not isinstance(source, str | os.PathLike):
        raise FacetError(
            f"Gene sets are a GMT file or a dictionary of lists, not {type(source).__name__}."
        )
    if source in SHIPPED:
        return _shipped(str(source))
    location = Location.of(source, storage_options)

    def read() -> list[str]:
        with open_text(location) as lines:
            return list(lines)

    return _from_gmt(location.attempt(read), str(location), known)


@cache
def _shipped(name: str) -> pd.DataFrame:
    file = files("facet_dask._annotated") / "gene_set_files" / f"{name}.gmt"
    return _from_gmt(file.read_text(encoding="utf-8").splitlines(), name, ())


def _from_mapping(sets: Mapping[str, Iterable[str]]) -> pd.DataFrame:
    rows: list[tuple[str, str, float]] = []
    for name, genes in sets.items():
        if isinstance(genes, str) and re.search(r"[\s,;]", genes):
            raise FacetError(f"The gene set {name!r} is one text, {genes[:30]!r}. Give a list.")
        if isinstance(genes, Mapping):
            rows += [(str(name), str(gene), float(weight)) for gene, weight in genes.items()]
        else:
            # The columns of a table are padded to one length.
            listed = [genes] if isinstance(genes, str) else [g for g in genes if not pd.isna(g)]
            rows += [(str(name), *_weighted(gene)) for gene in as_names(listed) if gene]
    if not rows:
        raise FacetError("The gene sets are empty. Give a list of genes for the name of each set.")
    return _table(rows)


def _from_gmt(lines: Iterable[str], source: str, known: Collection[str]) -> pd.DataFrame:
    numbered = {
        number: [field.strip().strip('"') for field in line.split("\t")]
        for number, line in enumerate(lines, 1)
        if line.strip() and not line.startswith("#")
    }
    if not numbered:
        raise FacetError(f"{source} is empty. {_GMT}")
    for number, fields in numbered.items():
        # A set may be empty, but a line that is not split where it should be hides its genes.
        genes = list(filter(None, fields[2:]))
        last = _weighted(fields[-1] if len(fields) < 3 else "".join(genes))[0]
        if len(genes) < 2 and len(re.split(r"[,;]" if len(fields) == 2 else r"[ ,;]+", last)) > 2:
            raise FacetError(
                f"{source} is not a GMT file: line {number} does not have tabs between its "
                f"genes. {_GMT}"
            )
    sets = [fields for fields in numbered.values() if any(fields[2:])]
    if not sets:
        raise FacetError(f"{source} is not a GMT file: no line has three fields. {_GMT}")
    start = 1 if _lacks_descriptions(sets, source, known) else 2
    return _table([(s[0], *_weighted(gene)) for s in sets for gene in s[start:] if gene])


def _lacks_descriptions(sets: list[list[str]], source: str, known: Collection[str]) -> bool:
    genes = {gene.casefold() for gene in known} | {g.casefold() for s in sets for g in s[2:]}
    second = [s[1] for s in sets if s[1] not in ("", "na", "NA", s[0]) and s[1] not in s[2:]]
    misplaced = [text for text in second if text.casefold() in genes or _WEIGHTED.fullmatch(text)]
    if lacks := 2 * len(misplaced) > len(sets):
        warn(
            f"{source} has genes where a description belongs, and they are counted as genes: "
            f"{format_list(misplaced)}. {_GMT}"
        )
    return lacks


def _weighted(entry: str) -> tuple[str, float]:
    found = _WEIGHTED.fullmatch(entry) if "," in entry else None
    return (found[1], float(found[2])) if found else (entry, 1.0)


def _table(rows: list[tuple[str, str, float]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=["gene_set", "gene", "weight"])
    return table.drop_duplicates(["gene_set", "gene"], ignore_index=True)
