"""Successive calls on the same data decode it once, and nothing stays behind for long."""

import gc
import os

import h5py
import numpy as np
import pandas as pd
import pytest
from support import assert_same_fit, cli, fitted, wait_until, with_matrix, write_h5ad

import facet_dask as fd
from facet_dask._engine import between_jobs, cache

pytestmark = pytest.mark.usefixtures("many_blocks")


def analysed(adata, **resources):
    fitted(adata, **resources)
    fd.tl.stability(adata, n_refits=2, **resources)
    fd.tl.members(adata, **resources)
    return adata


@pytest.mark.parametrize("limit", [None, "20GB"])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_an_analysis_decodes_once_and_finds_the_same(
    counts, tmp_path, reads, layout, limit, monkeypatch
):
    path = write_h5ad(with_matrix(counts, counts.X.asformat(layout)), tmp_path / "a.h5ad")
    shared = analysed(fd.read(path), memory_limit=limit)
    n_blocks = len(reads)
    assert n_blocks == len(set(reads)) > 1
    monkeypatch.setattr(between_jobs, "set_aside", lambda *_: None)
    alone = analysed(fd.read(path))
    assert len(reads) >= 4 * n_blocks
    np.testing.assert_array_equal(shared.uns["facet"]["stability"], alone.uns["facet"]["stability"])
    pd.testing.assert_frame_equal(fd.get.members(shared), fd.get.members(alone), check_exact=True)


def test_a_run_with_its_report_decodes_once(path, reads, tmp_path):
    cli("run", path, "-o", tmp_path / "b.h5ad", "--stability", "--report")
    assert len(reads) == len(set(reads)) > 1


def test_a_file_that_was_edited_is_read_again(path):
    adata = fitted(fd.read(path))
    before = adata.obsm["X_facet"]
    with h5py.File(path, "r+") as file:
        middle = len(file["X/data"]) // 2
        file["X/data"][middle : middle + 1_000] = 9
    assert not np.array_equal(fitted(adata).obsm["X_facet"], before)
    assert_same_fit(adata, fitted(fd.read(path)), 0)


def test_other_cells_of_the_same_matrix_get_their_own_blocks(path, counts):
    least = int(np.median(np.asarray(counts.X.sum(axis=1))))
    adata = fitted(fitted(fd.read(path)), min_counts=least)
    assert_same_fit(adata, fitted(fd.read(path), min_counts=least), 0)


def test_a_full_disk_costs_only_another_read(path, monkeypatch):
    adata = fitted(fd.read(path))
    before = adata.obsm["X_facet"]
    monkeypatch.setattr(cache.CountsCache, "_in_scratch", lambda *_: None)
    np.testing.assert_array_equal(fitted(adata, memory_limit="20GB").obsm["X_facet"], before)


def test_the_counts_go_with_their_data_or_for_other_data(path, counts):
    adata = fitted(fd.read(path))
    assert len(between_jobs._WAITING) == 1
    del adata
    gc.collect()
    assert not between_jobs._WAITING
    held = fitted(fd.read(path))
    fitted(counts)
    assert not between_jobs._WAITING
    del held


def test_the_counts_go_if_nobody_asks_for_them(path, reads, monkeypatch):
    monkeypatch.setattr(between_jobs, "PATIENCE_SECONDS", 0.05)
    adata = fitted(fd.read(path))
    wait_until(lambda: not between_jobs._WAITING)
    fd.tl.members(adata)
    assert len(reads) > len(set(reads))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system does not fork.")
def test_a_forked_child_does_not_share_the_scratch_files(path):
    adata = fitted(fd.read(path))
    if (child := os.fork()) == 0:
        os._exit(len(between_jobs._WAITING))
    assert os.waitpid(child, 0)[1] == 0
    assert len(between_jobs._WAITING) == 1
    del adata
