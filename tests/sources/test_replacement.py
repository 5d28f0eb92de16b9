"""A file that changes under a job gives an error, and never another cell's values."""

import os

import numpy as np
import pytest
from support import CONTAINERS, fitted, with_matrix, write_h5ad

import facet_dask as fd
from facet_dask._sources import stored
from facet_dask._sources.dispatch import as_source


@pytest.mark.parametrize("name", ["h5ad", "h5ad-csc", "h5ad-dense", "zarr-sharded"])
def test_other_values_in_the_same_places_are_noticed(counts, name, tmp_path):
    lazy = CONTAINERS[name](counts, tmp_path)
    CONTAINERS[name](with_matrix(counts, counts.X.log1p()), tmp_path)
    with pytest.raises(fd.FacetError, match="written anew"):
        fitted(lazy)


@pytest.mark.parametrize("change", ["sorted", "shorter", "one value"])
def test_a_file_replaced_during_a_pass(counts, change, tmp_path, monkeypatch, many_blocks):
    paths = [write_h5ad(counts[n : n + 200], tmp_path / f"{n}.h5ad") for n in (0, 200)]
    other = counts[200:][
        {"sorted": np.s_[::-1], "shorter": np.s_[:150]}.get(change, np.s_[:])
    ].copy()
    other.X.data[other.X.nnz // 2] += 1
    replacements, original = [write_h5ad(other, tmp_path / "new.h5ad")], stored.from_csr
    joint = fd.read_joint(paths)

    def replacing(*arrays, **options):
        if options["first_row"] and replacements:
            os.replace(replacements.pop(), paths[1])
        return original(*arrays, **options)

    monkeypatch.setattr(stored, "from_csr", replacing)
    with pytest.raises(fd.FacetError, match=r"200\.h5ad has been written anew"):
        fitted(joint)


def test_a_file_that_is_only_touched_is_read_on(counts, tmp_path):
    source = as_source(fd.read(path := write_h5ad(counts, tmp_path / "a.h5ad")).X)
    with source.by_rows(1000, 1) as rows, rows.open() as read:
        os.utime(path, (0, 0))
        rows.verify()
        assert read(0, 400).to_scipy(300).sum() == counts.X.sum()
