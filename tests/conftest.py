import os
from functools import partial
from pathlib import Path

import anndata as ad
import matplotlib
import pytest
from hypothesis import HealthCheck, settings
from support import CONTAINERS, fitted, simulated

import facet_dask as fd
import facet_dask._engine.plan

matplotlib.use("Agg")
ad.settings.allow_write_nullable_strings = True
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets. With the variable set, a missing file fails its test."""
    if not os.environ.get("FACET_DASK_DATA"):
        pytest.skip("FACET_DASK_DATA does not point at the real data")
    return Path(os.environ["FACET_DASK_DATA"]).resolve()


@pytest.fixture
def counts():
    return simulated()


@pytest.fixture(scope="session")
def expected():
    """The fit of `counts`. Tests must not change it."""
    return fitted(simulated())


@pytest.fixture(params=CONTAINERS)
def container(request, tmp_path):
    """Runs a test once for each container and layout: a function from AnnData to AnnData."""
    return partial(lambda store, adata: store(adata, tmp_path), CONTAINERS[request.param])


@pytest.fixture
def fits(monkeypatch):
    """The number of cells given to each fit that this process makes."""
    seen, facet = [], fd.tl.facet
    monkeypatch.setattr(
        fd.tl, "facet", lambda adata, **k: seen.append(adata.n_obs) or facet(adata, **k)
    )
    return seen


@pytest.fixture
def block_values(monkeypatch):
    """Sets the size of blocks, so that small data have many."""
    return lambda values: monkeypatch.setattr(
        facet_dask._engine.plan, "block_values", lambda _: values
    )


@pytest.fixture
def many_blocks(block_values):
    block_values(3_000)
