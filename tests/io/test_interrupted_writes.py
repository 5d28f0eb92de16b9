"""Every writer, stopped at every step of its write, leaves the old output or the new one."""

import errno
import os
import shutil
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from support import write_h5ad, write_zarr

import facet_dask as fd
from facet_dask._storage import atomic, drafts, hdf5_output
from facet_dask._storage.zarr_update import SLOTS
from facet_dask.io import _inplace

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.truncate", "os.chmod"}
listeners = []
sys.addaudithook(lambda event, arguments: listeners and listeners[0](event, arguments))


def small_result(value):
    """A real record has a hundred arrays, which would only make more steps of the same kind."""
    scores = {key: np.full((3, 2), value) for key in ("X_facet", "facet_activity")}
    record = {"format_version": 1, "model": {"loadings": np.full((4, 2), value)}}
    loadings = {"facet": np.full((4, 2), value)}
    return ad.AnnData(np.ones((3, 4)), obsm=scores, varm=loadings, uns={"facet": record})


@pytest.fixture
def fits(monkeypatch):
    """An old and a new result, of the same shapes, so that only values tell their parts apart."""

    def result_of(adata, _):
        return SimpleNamespace(slots=lambda: {s: dict(getattr(adata, s)) for s in SLOTS})

    monkeypatch.setattr(_inplace, "Result", SimpleNamespace(of=result_of))
    return small_result(1.0), small_result(2.0)


@contextmanager
def before_each_step(action, monkeypatch):
    """Call `action(paths)` before anything, in any thread, changes a file or a folder."""
    local, lock, write_at = threading.local(), threading.Lock(), hdf5_output._write_at

    def listen(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (event in CHANGES or is_write) and not getattr(local, "busy", False):
            local.busy = True
            try:
                with lock:
                    action(" ".join(map(str, [event, *arguments[:2]])))
            finally:
                local.busy = False

    def announced_write(file, offset, data):
        if data:
            listen("os.truncate", [file.name])
        write_at(file, offset, data)

    with monkeypatch.context() as patch:
        patch.setattr(hdf5_output, "_write_at", announced_write)
        listeners.append(listen)
        try:
            yield
        finally:
            listeners.clear()


def in_place(adata, path):
    fd.write(adata, path, inplace=True)


def convert(adata, path):
    fd.convert(adata, path, overwrite=True)


def export(adata, path):
    fd.export(pd.DataFrame(adata.obsm["X_facet"]), path)


#: The output's name, how the old output is made, and the writer.
WRITERS = {
    "result h5ad": ("a.h5ad", fd.write, fd.write),
    "result zarr": ("a.zarr", fd.write, fd.write),
    "result zarr, as on NFS": ("a.zarr", fd.write, fd.write),
    "convert": ("a.zarr", convert, convert),
    "in place h5ad": ("a.h5ad", write_h5ad, in_place),
    "in place zarr 2": ("a.zarr", lambda a, path: write_zarr(a, path, zarr_format=2), in_place),
    "in place zarr 3": ("a.zarr", convert, in_place),
    "export": ("a.csv", export, export),
}


def contents(path, read=None):
    """A text file's bytes, or those of each part of a result that is there."""
    if path.suffix == ".csv":
        return {"text": path.read_bytes()}
    adata = (read or (ad.read_zarr if path.suffix == ".zarr" else ad.read_h5ad))(path)
    parts = {f"{s}/{k}": v for s in ("obsm", "varm") for k, v in getattr(adata, s).items()}
    if "facet" in adata.uns:
        parts["uns"] = adata.uns["facet"]["model"]["loadings"]
    return {name: np.asarray(values).tobytes() for name, values in parts.items()}


class Scene:
    """An old output in a folder of its own, and the steps of the write that replaces it."""

    def __init__(self, kind, fits, folder, monkeypatch):
        name, make_old, self._write = WRITERS[kind]
        if "NFS" in kind:
            monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
        self._pristine, self._fit, self.name = folder / "old", fits[1], name
        self._pristine.mkdir()
        make_old(fits[0], self._pristine / name)
        self.path, self.old = folder / "work" / name, contents(self._pristine / name)
        self.reset()
        paths = []
        with before_each_step(paths.append, monkeypatch):
            self.write()
        self.new = contents(self.path)
        assert all(self.old[part] != self.new[part] for part in self.old)
        # Every step that touches the output, and a seeded sample of the many inside the draft.
        touching = {n for n, p in enumerate(paths) if str(self.path) in p or "lock" in p}
        others = np.random.default_rng(0).permutation(len(paths))[:4].tolist()
        self.steps = sorted({*touching, *others})
        self.reset()

    def reset(self):
        shutil.rmtree(self.path.parent, ignore_errors=True)
        shutil.copytree(self._pristine, self.path.parent)

    def write(self, path=None):
        self._write(self._fit, path or self.path)


@pytest.fixture(params=WRITERS)
def scene(request, fits, tmp_path, monkeypatch):
    return Scene(request.param, fits, tmp_path, monkeypatch)


def test_a_kill_at_any_step_leaves_the_old_output_or_the_new(scene, tmp_path, monkeypatch):
    """A copy of the folder, taken before a step, is what SIGKILL would leave there."""
    numbers = count()

    def copy_folder(_):
        if (number := next(numbers)) in scene.steps:
            with suppress(shutil.Error):  # Another of zarr's threads has renamed a chunk.
                shutil.copytree(scene.path.parent, tmp_path / f"killed-{number}")

    with before_each_step(copy_folder, monkeypatch):
        scene.write()
    found = []
    for folder in tmp_path.glob("killed-*"):
        path = folder / scene.name
        if path.is_dir():  # Even a reader that completes nothing never sees parts of both.
            parts = contents(path).items()
            assert parts <= scene.old.items() or parts <= scene.new.items()
            assert "uns" not in dict(parts) or dict(parts) in (scene.old, scene.new)
        found.append(contents(path, fd.read))
        assert found[-1] in (scene.old, scene.new)
        drafts.recover(str(path))
        assert os.listdir(folder) == [scene.name]
    assert scene.old in found
    assert scene.new in found


@pytest.mark.parametrize("failure", ["full disk", "Ctrl-C"])
def test_a_failure_at_any_step_leaves_one_whole_output_and_no_draft(scene, failure, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Importing dask-jobqueue replaces it.
    explained = KeyboardInterrupt if failure == "Ctrl-C" else fd.FacetError
    for step in scene.steps:
        numbers, raised = count(), False

        def fail(paths):
            if next(numbers) != step:  # noqa: B023
                return
            if failure == "Ctrl-C":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            elif not paths.startswith(("os.remove", "os.rmdir")):
                raise OSError(errno.ENOSPC, "No space left on device")

        try:
            with before_each_step(fail, monkeypatch):
                scene.write()
        except explained:
            raised = True
        assert contents(scene.path) in ((scene.old, scene.new) if raised else (scene.new,))
        assert raised or failure != "Ctrl-C"
        assert not list(scene.path.parent.glob(".*-*.partial*")), step
        scene.reset()


def test_a_reader_that_a_commit_overtakes_reads_again(fits, tmp_path, monkeypatch):
    convert(fits[0], path := tmp_path / "a.zarr")
    read = fd.io._carried.Annotations.read

    def commit_before_uns(self, name):
        if name.startswith("uns/"):
            monkeypatch.setattr(fd.io._carried.Annotations, "read", read)
            in_place(fits[1], path)
        return read(self, name)

    monkeypatch.setattr(fd.io._carried.Annotations, "read", commit_before_uns)
    assert contents(path, fd.read) == contents(path)


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_an_abandoned_update_spares_a_file_that_was_written_anew(fits, name, tmp_path, monkeypatch):
    write = write_h5ad if name == "a.h5ad" else write_zarr
    path = write(fits[0], tmp_path / name)
    with monkeypatch.context() as killed:
        killed.setattr(drafts, "_settle", lambda *_: None)
        in_place(fits[1], path)
    write(other := small_result(3.0)[:2].copy(), path)
    np.testing.assert_array_equal(fd.read(path).obsm["X_facet"], other.obsm["X_facet"])


def test_writers_of_one_output_take_turns(fits, tmp_path):
    path = tmp_path / "a.h5ad"
    second = threading.Thread(target=fd.write, args=(fits[1], path))
    with atomic.staged(atomic.Location.of(path)) as draft:
        Path(draft.url).touch()
        second.start()
        second.join(0.5)
        assert second.is_alive()
    second.join()
    assert os.listdir(tmp_path) == ["a.h5ad"]
    np.testing.assert_array_equal(fd.read(path).obsm["X_facet"], fits[1].obsm["X_facet"])


def test_without_locks_a_writer_whose_draft_was_cleared_commits_nothing(
    fits, tmp_path, monkeypatch
):
    monkeypatch.setattr(drafts, "lock_file", lambda *_, **__: False)
    path = tmp_path / "a.zarr"
    first = atomic.staged(atomic.Location.of(path))
    draft = first.__enter__()
    fd.write(fits[1], path)
    Path(draft.url, "second half").mkdir(parents=True)
    with pytest.raises(fd.FacetError, match="Another run"):
        first.__exit__(None, None, None)
    np.testing.assert_array_equal(fd.read(path).obsm["X_facet"], fits[1].obsm["X_facet"])
