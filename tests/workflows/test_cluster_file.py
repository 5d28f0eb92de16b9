from pathlib import Path

import pytest

import facet_dask as fd
from facet_dask._workflows.cluster_file import read_cluster_file


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


CONFIGURATION = (
    "type: slurm\njobs: 2\ncores: 4\nwalltime: 10:00:00\njob_extra_directives: [--qos=Fast]\n"
)


@pytest.mark.parametrize(
    "text",
    [
        CONFIGURATION,
        "\ufeff" + CONFIGURATION.replace("\n", "\r\n\r\n"),
        "# Our cluster\n"
        + CONFIGURATION.replace("type: slurm", "Type: SLURMCluster").replace(
            "job_extra_", "Job-Extra-"
        ),
        '{"type": "slurm", "jobs": 2, "cores": 4, "walltime": "10:00:00",'
        ' "job_extra_directives": ["--qos=Fast"]}',
        "jobs: 2\njobqueue:\n  slurm:\n    cores: 4\n    queue: null\n    walltime: 10:00:00\n"
        "    job-extra-directives:\n      - --qos=Fast\n",
    ],
)
def test_cluster_files_as_people_save_them(text):
    Path("cluster.yaml").write_bytes(text.encode())
    options = {"cores": 4, "walltime": "10:00:00", "job_extra_directives": ["--qos=Fast"]}
    assert read_cluster_file("cluster.yaml") == ("slurm", 2, options)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Our cluster\n" + CONFIGURATION, "not valid YAML"),
        ("cores: 4\n", "type: slurm"),
        ("jobqueue: slurm\n", "type: slurm"),
        ("", "must hold settings"),
        (CONFIGURATION.replace("2", "two"), "`jobs`"),
        (CONFIGURATION + "Cores: 8\n", "cores.*twice"),
    ],
)
def test_an_unclear_cluster_file_is_refused(text, cause):
    Path("cluster.yaml").write_text(text)
    with pytest.raises(fd.FacetError, match=cause):
        read_cluster_file("cluster.yaml")
