"""A warning reaches the terminal, `uns`, the report and a batch's summary."""

import anndata as ad
import pytest
from support import SMALL, SMALL_FLAGS, cli, write_h5ad

import facet_dask as fd


@pytest.mark.parametrize("joint", [[], ["--joint"]])
def test_a_warning_is_said_once_in_every_place(counts, tmp_path, joint):
    counts.var["feature_types"] = ["Gene Expression"] * 299 + ["Antibody Capture"]
    path, out = write_h5ad(counts, tmp_path / "a.h5ad"), tmp_path / "out"
    flags = ["--exclude-genes", "TYPO", "--stability", "--report", *joint]
    printed = cli("batch", path, "-o", out, *SMALL_FLAGS, *flags)
    stored = ad.read_h5ad(out / "a.facet.h5ad").uns["facet"]["warnings"]
    for said in ("lack: TYPO", "Using genes only"):
        assert sum(said in line for line in printed.splitlines() if line.startswith("Warn")) == 1
        assert sum(said in message for message in stored.values()) == 1
        assert said in (out / "summary.csv").read_text()
        assert said in (out / "a.facet.html").read_text(encoding="utf-8")


def test_a_path_warns_where_a_fit_does(counts):
    with pytest.warns(fd.FacetWarning, match="did not converge"):
        fd.tl.path(counts, **SMALL | {"genes_per_comp": [12]}, max_iter=1)


def test_an_estimator_names_its_own_parameters(counts):
    with pytest.raises(fd.FacetError, match="`n_nonzero` has 3 values"):
        fd.Facet(2, n_nonzero=[1, 2, 3]).fit(counts.X)
