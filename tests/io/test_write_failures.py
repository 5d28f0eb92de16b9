"""Disks that are full or read-only, as the system itself reports them."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import anndata as ad
import h5py
import numpy as np
import pytest
from support import SMALL_FLAGS, assert_same_fit, cli, fitted, write_h5ad, write_zarr

import facet_dask as fd


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_disk_that_fills_at_any_point_leaves_an_h5ad_as_it_was(
    counts, expected, inplace, tmp_path
):
    """Left to itself, HDF5 crashes in a later call."""
    path, old = tmp_path / "a.h5ad", fitted(counts, n_comps=2)
    (write_h5ad if inplace else fd.write)(old, path)
    before = path.read_bytes()
    fd.write(expected, path, inplace=inplace)
    sizes = np.linspace(len(before) * inplace, path.stat().st_size - 1, 8).astype(int).tolist()
    path.write_bytes(before)
    for size in sizes:
        with pytest.raises(fd.FacetError, match=r"too large.*free space"), files_of_at_most(size):
            fd.write(expected, path, inplace=inplace)
        assert path.read_bytes() == before
        assert os.listdir(tmp_path) == ["a.h5ad"]
    fd.write(expected, path, inplace=inplace)
    assert_same_fit(ad.read_h5ad(path), expected, 0)


def test_a_read_only_target_is_refused_before_the_fit(counts, tmp_path):
    """Permissions do not bind root, so each target is mounted read-only, in a private namespace."""
    if subprocess.run("unshare -rm true", shell=True, check=False).returncode:
        pytest.skip("This system has no mount namespaces.")
    write_h5ad(counts, tmp_path / "a.h5ad")
    write_zarr(counts, tmp_path / "a.zarr")
    (tmp_path / "out").mkdir()
    script = """
import os
from click.testing import CliRunner
from facet_dask.cli import main
for path in ("a.h5ad", "a.zarr/varm", "out"):
    assert os.system(f"mount --bind -o ro {path} {path}") == 0
for arguments in ("a.h5ad --inplace", "a.zarr --inplace", "a.h5ad -o out/a.h5ad"):
    print(CliRunner().invoke(main, f"run {arguments}").output, end="")
"""
    command = ["unshare", "-rm", sys.executable, "-c", script]
    said = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert len(said) == 3
    assert all(line.startswith("Error: Cannot write") for line in said)


def test_a_target_in_use_or_of_other_cells_is_refused_before_the_fit(counts, tmp_path):
    source, other = (
        write_h5ad(c, tmp_path / f"{len(c)}.h5ad") for c in (counts, counts[:9].copy())
    )
    with h5py.File(source):
        said = cli("run", source, "--inplace", *SMALL_FLAGS, ok=False)
    assert "Close it" in said
    said += cli("run", source, "-o", other, "--inplace", *SMALL_FLAGS, ok=False)
    assert "other obs_names" in said
    assert "Fitting" not in said
