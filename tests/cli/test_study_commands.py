"""The commands of a study."""

import numpy as np
import pandas as pd
import pytest
from support import cli, write_h5ad

import facet_dask as fd

SIZE = ["-n", "4", "-k", "30", "--n-top-genes", "300"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def result(expected):
    adata = expected.copy()
    adata.obs["donor"] = np.arange(adata.n_obs) % 6
    adata.obs["dose"] = adata.obs["donor"] % 3
    fd.write(adata, "result.h5ad")
    return adata


def test_compare_writes_the_table_of_the_library_and_a_figure(result, tmp_path):
    flags = "--condition dose --sample donor --reference 0 --within cell_type --no-moderate"
    said = cli("compare", "result.h5ad", *flags.split(), "-o", "out.csv", "--figure", "out.pdf")
    table = fd.tl.compare(
        result, "dose", sample="donor", reference=0, within="cell_type", moderate=False
    )
    pd.testing.assert_frame_equal(pd.read_csv("out.csv", dtype={"level": str}), table)
    assert "unpaired" in said
    assert table["name"][table["p_value"].idxmin()] in said
    assert (tmp_path / "out.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sample patient", "--sample names the column 'patient'"),
        ("--sample donor --min-cells 500", "lower --min-cells"),
        ("--sample donor -o result.h5ad", "must end in .csv"),
        ("--sample donor --figure result.h5ad", "must end in .png"),
    ],
)
def test_mistakes_of_compare_are_told_in_its_flags(result, flags, message):
    assert message in cli("compare", "result.h5ad", "--condition", "dose", *flags.split(), ok=False)


@pytest.fixture(scope="module")
def study():
    return fd.Simulation(1_200, 1_000, 3, 30, n_donors=4, n_private=1).to_anndata()


@pytest.fixture
def sheet(study, tmp_path):
    lines = ["Input,Donor,condition,age,Remarks/notes"]
    for number, (donor, cells) in enumerate(study.obs.groupby("donor", observed=True)):
        part = study[cells.index].copy()
        part.obs["condition"] = "unknown"
        write_h5ad(part, f"{donor}.h5ad")
        remark = '"=late, thawed"' * (number == 2)
        lines.append(
            f"{donor}.h5ad,00{number},{['control', 'ill'][number % 2]},{30 + number},{remark}"
        )
    (tmp_path / "sheet.csv").write_text("\n".join(lines))
    return "sheet.csv"


def test_a_sheets_columns_annotate_a_joint_read(sheet):
    obs = fd.read_joint(sheet).obs
    by_file = obs.groupby("file", observed=True).first()
    assert by_file["Donor"].tolist() == ["000", "001", "002", "003"]
    assert by_file["condition"].tolist() == ["control", "ill"] * 2
    assert by_file["age"].tolist() == [30, 31, 32, 33]
    assert by_file["Remarks_notes"].dropna().to_dict() == {"donor2": "=late, thawed"}
    assert set(obs["own_condition"]) == {"unknown"}
    assert fd.read_joint("donor*.h5ad").n_obs == len(obs)


@pytest.mark.parametrize(
    "heading", ["ncomp", "N Components", "batchkey", "covariate", "max-values", "memory_limit"]
)
def test_a_near_miss_of_an_option_is_no_annotation(tmp_path, heading):
    (tmp_path / "sheet.csv").write_text(f"input,batch,sample,gene,{heading}\na.h5ad,1,a,wt,3\n")
    with pytest.raises(fd.FacetError, match=f"unknown column '{heading}'"):
        fd.read_joint("sheet.csv")


def test_a_batch_keeps_the_annotations_and_follows_changes_to_them(sheet, tmp_path):
    flags = [sheet, "-o", "out", *SIZE, "--sample", "Donor", "--groupby", "condition"]
    assert "one sample of 'Donor'" in cli("batch", *flags, "--stability")
    assert set(fd.read("out/donor1.facet.h5ad").obs["condition"]) == {"ill"}
    (tmp_path / sheet).write_text((tmp_path / sheet).read_text().replace("ill", "cured", 1))
    cli("batch", *flags, "--stability")
    assert pd.read_csv("out/summary.csv")["status"].tolist().count("fitted") == 1
    assert set(fd.read("out/donor1.facet.h5ad").obs["condition"]) == {"cured"}

    cli("batch", *flags, "--joint")
    carriers = fd.get.programmes(fd.read("out/donor3.facet.h5ad"))["carried_by"]
    assert sorted(carriers) == ["", "", "", "000"]


def test_run_splits_by_sample_and_describes_by_group(study, tmp_path):
    write_h5ad(study, "in.h5ad")
    flags = ["run", "in.h5ad", "-o", "out.h5ad", *SIZE, "--report"]
    assert "names the column 'patient'" in cli(*flags, "--sample", "patient", ok=False)
    assert "names the column 'type'" in cli(*flags, "--groupby", "type", ok=False)
    assert not (tmp_path / "out.h5ad").exists()
    said = cli(*flags, "--sample", "donor", "--groupby", "cell_type")
    assert said.count("one sample") == 1
    assert "r2_cell_type" in said
    table = fd.get.programmes(fd.read("out.h5ad"))
    assert table.loc[table["carried_by"] == "donor0", "stability"].item() < 0.3


def test_a_study_goes_from_its_sheet_to_a_comparison(sheet, tmp_path):
    flags = ["-o", "out.h5ad", "--n-top-genes", "300"]
    cli("recurrent", sheet, *flags, "--figure", "out.png")
    assert fd.get.programmes(fd.read("out.h5ad"), key="recurrent")["n_samples"].tolist() == [4] * 3
    assert (tmp_path / "out.png").exists()
    design = "--key recurrent --condition condition --sample Donor"
    assert "against 'control', in 4 samples" in cli("compare", "out.h5ad", *design.split())
    assert "--sample" in cli("recurrent", "donor0.h5ad", *flags, ok=False)
    assert "--min-samples must" in cli("recurrent", sheet, *flags, "--min-samples", "9", ok=False)
    before = (tmp_path / "donor0.h5ad").read_bytes()
    cli("recurrent", sheet, "-o", "donor0.h5ad", "--overwrite", ok=False)
    cli("recurrent", "donor*.h5ad", "-o", "donor0.h5ad", "--overwrite", ok=False)
    assert (tmp_path / "donor0.h5ad").read_bytes() == before
