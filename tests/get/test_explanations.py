"""What `get.programmes` says explains each programme."""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import facet_dask as fd

EXPLANATION = ["explained_by", "top_group", "direction"]


def test_a_group_that_shuts_a_programme_down_is_its_top_group(expected):
    adata, rng = expected.copy(), np.random.default_rng(0)
    activity = fd.get.scores(adata).iloc[:, 0]
    adata = adata[activity > activity.quantile(0.68)].copy()  # Its own type, and a few others.
    activity = activity[adata.obs_names]
    is_off = activity < activity.quantile(0.12)
    adata.obs["guide"] = np.where(is_off, "knockout", rng.choice(list("abc"), adata.n_obs))
    row = fd.get.programmes(adata, "guide").loc[0]
    assert row[EXPLANATION].tolist() == ["guide", "knockout", "down"]
    assert row["auroc"] == roc_auc_score(is_off, activity)


def test_an_identity_is_named_by_the_type_that_has_it(expected):
    table = fd.get.programmes(expected, "cell_type")
    means = fd.get.scores(expected).groupby(expected.obs["cell_type"], observed=True).mean()
    assert table["top_group"].tolist() == means.idxmax().tolist()
    assert set(table["direction"]) == {"up"}


def test_a_numeric_column_has_a_direction_and_no_group(expected):
    adata = expected.copy()
    adata.obs["inverse"] = -fd.get.scores(adata).iloc[:, 1]
    row = fd.get.programmes(adata, ["cell_type", "inverse"]).loc[1]
    assert row[EXPLANATION].tolist() == ["inverse", "", "down"]


def test_columns_of_noise_explain_nothing_however_many_levels_they_have(expected):
    adata, rng = expected.copy(), np.random.default_rng(0)
    adata.obs = pd.DataFrame(
        {f"of_{n}": rng.integers(n, size=adata.n_obs).astype(str) for n in (1, 2, 20, 200)},
        index=adata.obs_names,
    ).assign(barcode=adata.obs_names, number=rng.normal(size=adata.n_obs))
    table = fd.get.programmes(adata, list(adata.obs))
    assert (table[EXPLANATION] == "").all(axis=None)
    assert table["auroc"].isna().all()
    assert table["r2_of_200"].min() > 0.3
