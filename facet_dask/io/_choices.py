"""Choosing among what a file holds: a modality, and the features of a genome."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd

from facet_dask._annotated.genes import expression_features
from facet_dask._core.types import Mask
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, format_list, logger, warn

ALL_GENOMES = "all"
# What tools call the modality that holds measured gene expression, the likeliest first.
_RNA_NAMES = (
    *("rna", "gex", "gene expression", "gene_expression", "originalexp", "table"),
    *("spatial", "xenium", "vizgen", "nanostring"),
)
# A virus or a construct has far fewer genes than this, and than its host.
_MAX_GUEST_GENES, _MAX_GUEST_SHARE = 1_000, 0.1
_MAX_GENOMES = 8


def choose_modality(location: Location, names: Collection[str], modality: str | None) -> str:
    """The modality that was asked for, in any letter case; by default RNA, or the only one."""
    if modality is not None and modality in names:
        return modality
    folded = {name.casefold(): name for name in names}
    means_rna = modality is None or modality.casefold() == "rna"
    for wanted in _RNA_NAMES if means_rna else [str(modality).casefold()]:
        if wanted in folded:
            if modality is None and len(names) > 1:
                logger.info("Reading %r of %s in %s.", folded[wanted], format_list(names), location)
            return folded[wanted]
    if modality is None and len(names) == 1:
        return next(iter(names))
    lacks = "" if modality is None else f", and no {modality!r}"
    raise FacetError(
        f"{location} holds {format_list(names, 20) or 'no counts'}{lacks}. "
        "Choose one with `modality`."
    )


def refuse_modality(location: Location, modality: str | None) -> None:
    """For a file that has one modality, and does not name it."""
    if modality is not None and modality.casefold() not in _RNA_NAMES:
        raise FacetError(f"{location} has no modalities to choose from. Leave out `modality`.")


def choose_features(
    location: Location, var: pd.DataFrame, genome: str | None, modality: str | None
) -> Mask:
    """Which rows of a list of features to read. It has `gene_ids`, and may have `name`."""
    if modality is not None and "feature_types" in var:
        chosen = choose_modality(location, list(var["feature_types"].unique()), modality)
        keep = (var["feature_types"] == chosen).to_numpy()
    else:
        refuse_modality(location, modality)
        is_gene = expression_features(var)
        keep = np.ones(len(var), dtype=bool) if is_gene is None else is_gene
    genomes = var["genome"][keep].fillna("") if "genome" in var else _prefixes(var[keep], genome)
    sizes = genomes[genomes != ""].value_counts().sort_index()
    if genome == ALL_GENOMES or (genome is None and _is_host_with_guests(sizes)):
        return keep
    if sizes.empty:
        warn(f"{location} names no genomes, so all of its genes are read.", routine=True)
        return keep
    if genome not in sizes:
        raise FacetError(
            f"{location} holds the genomes {format_list(sizes.index, 20)}. Choose one with "
            f"`genome`, or take every gene with {ALL_GENOMES!r}."
        )
    return keep & ~var.index.isin(genomes.index[~genomes.isin(["", genome])])


def _is_host_with_guests(sizes: pd.Series) -> bool:
    if len(sizes) <= 1:
        return True
    guests = sizes.sum() - sizes.max()
    return bool(guests <= min(_MAX_GUEST_GENES, _MAX_GUEST_SHARE * sizes.max()))


def _prefixes(var: pd.DataFrame, genome: str | None) -> pd.Series:
    """With several genomes, Cell Ranger starts each identifier and symbol with its genome."""
    ids, names = var["gene_ids"], var.get("name", var["gene_ids"])
    found = ids.str.extract(r"^([^_]+)_", expand=False)
    if genome:  # Its own name may have underscores.
        found = found.mask(ids.str.startswith(f"{genome}_"), genome)
    are_genomes = (
        found.notna().all()
        and found.nunique() <= _MAX_GENOMES
        and (bool(genome) or (ids != names).any())
        and all(name.startswith(f"{prefix}_") for name, prefix in zip(names, found, strict=True))
    )
    return found if are_genomes else pd.Series("", index=var.index)


def by_symbol(matrix: Any, obs: pd.DataFrame, var: pd.DataFrame, **slots: Any) -> ad.AnnData:
    """Genes go by their `name`, made unique, as scanpy reads them; else by their `gene_ids`."""
    names = var.get("name", var["gene_ids"])
    index = pd.Index(names.mask(names == "", var["gene_ids"])).rename(None)
    var = var.drop(columns="name", errors="ignore").set_axis(index)
    adata = ad.AnnData(matrix, obs=obs.rename_axis(None), var=var, **slots)
    adata.var_names_make_unique()
    return adata
