import os
import subprocess
import sys
from pathlib import Path

import anndata as ad
import kubernetes_validate
import pandas as pd
import pytest
import yaml

ROOT = Path(__file__).parents[2]


def test_the_kubernetes_manifests_follow_their_schema():
    manifests = list(yaml.safe_load_all((ROOT / "cluster/kubernetes.yaml").read_text()))
    assert len(manifests) == 5
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifests[0] | {"spec": {"port": 1}}, "1.32", strict=True)


def test_the_batch_example_and_the_snakemake_workflow(tmp_path):
    subprocess.run([sys.executable, ROOT / "pipelines/batch/example.py", tmp_path], check=True)
    for kind in ("separate", "joint"):
        assert pd.read_csv(tmp_path / kind / "summary.csv")["status"].tolist() == ["fitted"] * 3
    workflow = [
        "--snakefile",
        ROOT / "pipelines/batch/Snakefile",
        "--directory",
        tmp_path,
        "--cores",
        "2",
    ]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [
        sys.executable,
        "-m",
        "snakemake",
        "results/control.html",
        *workflow,
        "--config",
        "n_comps=6",
    ]
    subprocess.run(command, env=os.environ | {"PATH": path}, check=True)
    ours, theirs = (
        ad.read_h5ad(tmp_path / name)
        for name in ("results/control.h5ad", "separate/control.facet.h5ad")
    )
    assert (ours.varm["facet"] == theirs.varm["facet"]).all()
