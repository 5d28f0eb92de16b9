"""The plots of a study draw the numbers of its tables."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import facet_dask as fd


@pytest.fixture
def study(expected):
    adata, rng = expected.copy(), np.random.default_rng(0)
    adata.obs["donor"] = rng.choice(list("abcd"), adata.n_obs)
    adata.obs["visit"] = rng.choice(["control", "$1$", "late"], adata.n_obs)
    adata.obs["age"] = adata.obs["donor"].map(ord)
    adata.obs["site"] = rng.choice(["x", "y"], adata.n_obs)
    yield adata
    plt.close("all")


def texts(labels):
    return [label.get_text() for label in labels]


def test_samples_are_drawn_at_their_means_and_joined(study):
    (ax,) = fd.pl.samples(study, "visit", 1, sample="donor", levels="$1$", show=False)
    activity = fd.get.scores(study).iloc[:, 1]
    standard = (activity - activity.mean()) / activity.std()
    means = standard.groupby([study.obs["visit"], study.obs["donor"]]).mean()
    control, treated, lines, _ = ax.collections
    np.testing.assert_allclose(control.get_offsets()[:, 1], means["control"], atol=1e-5)
    np.testing.assert_allclose(treated.get_offsets()[:, 1], means["$1$"], atol=1e-5)
    assert len(lines.get_segments()) == 4
    assert texts(ax.get_xticklabels()) == ["control", r"\$1\$"]


def test_samples_within_groups_have_a_legend(study):
    axes = fd.pl.samples(study, "visit", sample="donor", within="site", show=False)
    assert texts(axes[0].figure.legends[0].texts) == ["control", r"\$1\$", "late"]
    (ax,) = fd.pl.samples(study, "age", 0, sample="donor", within="site", show=False)
    assert texts(ax.figure.legends[0].texts) == ["x", "y"]
    assert ax.collections[0].get_offsets()[:, 0].tolist() == [97, 98, 99, 100]
    with pytest.raises(fd.FacetError, match="'early', which the condition lacks"):
        fd.pl.samples(study, "visit", sample="donor", levels="early")


def test_effects_are_centred_on_the_reference_and_keep_the_strongest_columns(study):
    table = fd.tl.compare(study, "visit", sample="donor", within="site")
    table.loc[7, ["p_value", "fdr"]] = 1e-9  # The second programme, in the last column.
    ax = fd.pl.effects(table, show=False)
    mesh, dots = ax.collections
    np.testing.assert_allclose(mesh.get_array(), table["effect"].to_numpy().reshape(4, 4))
    assert mesh.norm(0) == 0.5
    assert dots.get_offsets().tolist() == [[3, 1]]
    table.loc[0, "p_value"] = 1e-6
    ax = fd.pl.effects(table, max_columns=2, show=False)
    assert texts(ax.get_xticklabels()) == [r"x, \$1\$", "y, late"]
    assert "the top 2 of 4" in ax.get_title()


def test_one_comparison_is_drawn_with_its_intervals(study):
    table = fd.tl.compare(study, "age", sample="donor")
    intervals = fd.pl.effects(table, show=False).collections[0].get_segments()
    np.testing.assert_allclose(
        np.array(intervals)[:, :, 0], table.sort_values("effect")[["ci_low", "ci_high"]]
    )
