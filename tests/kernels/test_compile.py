"""Kernels need no place to be cached in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import facet_dask

SCRIPT = """
import logging, numpy as np, facet_dask as fd
logging.basicConfig(level="INFO")
values = np.outer(np.arange(20) % 7, [0, 1, 0])
print(fd.__file__, fd.Facet(1, n_nonzero=1).fit(values).components_.tolist())
"""


def test_a_read_only_install_works_and_says_how_to_keep_its_kernels(tmp_path):
    """Permissions do not bind root, so a file stands where each cache folder would go."""
    package = tmp_path / "facet_dask"
    shutil.copytree(
        Path(facet_dask.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    settings = {"PYTHONPATH": tmp_path, "HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=os.environ | settings | {"NUMBA_OPT": "0"},  # Only to compile sooner.
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout.strip() == f"{package / '__init__.py'} [[0.0, 1.0, 0.0]]", done.stderr
    assert done.stderr.count("Compiling kernels for this machine. Set NUMBA_CACHE_DIR") == 1
    assert not list(tmp_path.rglob("*.nbi"))
