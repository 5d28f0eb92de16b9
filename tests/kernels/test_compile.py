"""The cache of kernels is never stale, and a kernel runs whatever state the cache is in."""

import importlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import facet_dask
from facet_dask._kernels import compile, simd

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
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout.strip() == f"{package / '__init__.py'} [[0.0, 1.0, 0.0]]", done.stderr
    assert done.stderr.count("Compiling kernels for this machine. Set NUMBA_CACHE_DIR") == 1
    assert not list(tmp_path.rglob("*.nbc"))


KERNEL = """
import copied_simd as simd
from facet_dask._kernels.compile import kernel

@kernel
def double(values):
    simd.accumulate(values, 0, simd.load(values, 0, (0, 0)))
"""


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    """Imports a kernel and a copy of `simd.py` afresh, as a new process would."""
    shutil.copy(simd.__file__, tmp_path / "copied_simd.py")
    (tmp_path / "doubling.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def load():
        compile._digest_of_sources.cache_clear()
        for name in ("copied_simd", "doubling"):
            sys.modules.pop(name, None)
        return importlib.import_module("doubling").double

    return load


def applied(kernel, dtype=float):
    kernel(values := np.full(2, 3, dtype))
    return values[0], bool(kernel.stats.cache_hits)


def test_an_edit_to_simd_renews_the_kernels_that_use_it(new_kernel, tmp_path):
    assert applied(new_kernel()) == (6, False)
    assert applied(new_kernel()) == (6, True)
    source = tmp_path / "copied_simd.py"
    source.write_text(source.read_text().replace("fadd(old", "fmul(old"))
    assert applied(new_kernel()) == (9, False)


def test_two_first_runs_that_write_at_once_do_not_mix_their_kernels(new_kernel, monkeypatch):
    """The second run compiles for another type, and saves while the first is about to."""
    first, second, replace = new_kernel(), new_kernel(), os.replace

    def after_the_other_run(*paths):
        monkeypatch.setattr(os, "replace", replace)
        applied(second, np.float32)
        replace(*paths)

    monkeypatch.setattr(os, "replace", after_the_other_run)
    applied(first)
    assert [applied(new_kernel(), dtype) for dtype in (float, np.float32)] == [(6, True)] * 2


def test_a_cached_kernel_that_was_cut_short_is_replaced(new_kernel, tmp_path):
    applied(new_kernel())
    (cached,) = tmp_path.rglob("*.nbc")
    os.truncate(cached, 100)
    assert [applied(new_kernel()) for _ in range(2)] == [(6, False), (6, True)]


def test_a_kernel_runs_though_it_cannot_be_saved(new_kernel, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full_disk)
    assert applied(new_kernel()) == (6, False)
    assert not list(tmp_path.rglob("*.nbc*"))


def test_blas_gets_its_threads_back_when_the_first_fit_in_is_not_the_last_out():
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def set_from_a_passing_thread(limits):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(threadpool_limits, limits, "blas").result()

    compile._blas()
    before, first, second = blas_threads(), compile.kernel_scope(), compile.kernel_scope()
    set_from_a_passing_thread(2)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        during = other.submit(blas_threads).result()
        other.submit(second.__exit__, None, None, None).result()
        after = blas_threads()
    set_from_a_passing_thread(max(before))
    assert (during, after) == ({1}, {2})
