"""What the page says of each programme: whether to trust it, what it goes with, and its genes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd

from facet_dask import get
from facet_dask._annotated.results import Result

_LOW_COVERAGE = 0.9
_DOUBTS = {
    "not above noise": "no stronger than noise",
    "few cells": "five cells carry {top5_share:.0%} of its variance",
    "unstable": "stability only {stability:.2f}",
    "one sample": "nearly all of its most active cells are from {carried_by}",
    "follows depth": "follows the counts per cell",
    "mitochondrial": "mostly mitochondrial genes",
    "ribosomal": "mostly ribosomal genes",
}


@dataclass(frozen=True)
class GeneList:
    """Genes to copy. Their ranks are among all `total` genes, or members, of the programme."""

    kind: str
    falls: bool
    symbols: list[str]
    identifiers: list[str]
    ranks: list[int]
    total: int


@dataclass(frozen=True, kw_only=True)
class Programme:
    """`verdict` is reliable, doubtful or unchecked. `leaders` has symbols and their loadings."""

    number: int
    name: str
    best_match: str
    verdict: str
    reason: str
    goes_with: str
    variance_ratio: float
    n_genes: int
    leaders: list[tuple[str, float]]
    lists: list[GeneList]


def programmes_of(result: Result, explained: pd.DataFrame, n_leaders: int = 10) -> list[Programme]:
    """`explained` has what `explain` says of each programme, or no rows."""
    adata, key = result.adata, result.key
    genes = get.genes(adata, key=key).rename(columns={"loading": "effect"})
    tables = {"gene": genes} | ({"member": get.members(adata, key=key)} if result.members else {})
    programmes = []
    for row in get.programmes(adata, key=key).join(explained).reset_index().to_dict("records"):
        number, (verdict, reason) = row["component"], _verdict(result, row)
        own = {kind: table[table["component"] == number] for kind, table in tables.items()}
        leaders = own["gene"][:n_leaders]
        programme = Programme(
            number=number,
            verdict=verdict,
            reason=reason,
            goes_with=_goes_with(row),
            leaders=list(zip(leaders["symbol"], leaders["effect"], strict=True)),
            lists=[found for kind, table in own.items() for found in _lists(kind, table)],
            best_match="" if row["best_match"] == row["name"] else row["best_match"],
            **{name: row[name] for name in ("name", "variance_ratio", "n_genes")},
        )
        programmes.append(programme)
    return programmes


def _verdict(result: Result, row: dict[str, Any]) -> tuple[str, str]:
    flags = filter(None, row["flags"].split(", "))
    doubts = [_DOUBTS.get(flag, flag).format(**row) for flag in flags]
    if not row["n_genes"]:
        return "doubtful", "has no genes"
    if result.coverage is not None and (share := result.coverage[row["component"]]) < _LOW_COVERAGE:
        doubts.append(f"these data hold only {share:.0%} of its genes’ weight")
    if doubts:
        return "doubtful", "; ".join(doubts)
    if result.recurrence:
        return (
            "reliable",
            f"found in {row['n_samples']} of {len(result.recurrence.samples)} samples",
        )
    if result.stability is not None:
        return "reliable", f"stability {row['stability']:.2f}"
    return "unchecked", "" if result.strength is None else "stronger than noise"


def _goes_with(row: dict[str, Any]) -> str:
    if not (name := row.get("explained_by")):
        return ""
    is_up, r2 = row["direction"] == "up", f"R²\N{NO-BREAK SPACE}{row[f'r2_{name}']:.2f}"
    if pd.isna(row["auroc"]):
        return f"{'Rises' if is_up else 'Falls'} with {name} ({r2})"
    # A small group can stand well apart, and still account for little of the variance.
    figure = r2 if row[f"r2_{name}"] >= 0.05 else f"AUROC {row['auroc']:.2f}"
    return f"{'High' if is_up else 'Low'} in {name} = {row['top_group']} ({figure})"


def _lists(kind: str, table: pd.DataFrame) -> list[GeneList]:
    """Genes that fall as the programme rises are listed apart, as enrichment tools need them."""
    return [
        GeneList(
            kind, falls, list(part["symbol"]), list(part["gene"]), list(part["rank"]), len(table)
        )
        for falls, part in table.groupby(table["effect"] < 0)
    ]
