"""Names with accents, under a locale that has none."""

import os
import subprocess
import sys

from support import write_h5ad

import facet_dask as fd

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_a_batch_keeps_its_names(counts, tmp_path):
    write_h5ad(counts, tmp_path / "café.h5ad")
    (tmp_path / "list.csv").write_bytes("input,name\ncafé.h5ad,Mu\u0308ller\n".encode())
    command = [sys.executable, "-m", "facet_dask", "batch", "list.csv", "-n", "3", "-o", "out"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | ASCII_LOCALE, check=True)
    assert fd.read(tmp_path / "out/Müller.facet.h5ad").uns["facet"]["input"].endswith("café.h5ad")
    assert "Müller" in (tmp_path / "out/summary.csv").read_text("utf-8")
