import os

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings

from evenband.benchmark.datasets.splits import SplitSettings, split_table
from evenband.benchmark.datasets.table import Table
from evenband.core.startup import configure_garbage_collection

os.environ["MLFLOW_DISABLE_TELEMETRY"] = os.environ["KEDRO_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Test processes run side by side, and would otherwise fight over the cores.
torch.set_num_threads(1)
configure_garbage_collection()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _local_tracking():
    """`mlflow.set_tracking_uri`, in an example, sets this for the whole process."""
    yield
    os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def table():
    """Noise that grows with the first feature."""
    rng = np.random.default_rng(1)
    x = rng.normal([0, 5, -3], [1, 2, 0.5], size=(1100, 3))
    return Table("toy", x, 3 + x[:, 1] + np.exp(0.6 * x[:, 0]) * rng.standard_normal(len(x)))


@pytest.fixture(scope="session")
def splits(table):
    return [split_table(table, seed, SplitSettings()) for seed in range(3)]


@pytest.fixture(scope="session")
def houses():
    """Every kind of column, with missing cells, and prices whose noise grows with the area."""
    rng, n = np.random.default_rng(2), 400
    frame = pd.DataFrame(
        {
            "area": rng.uniform(40, 2400, n).round(1),
            "rooms": rng.integers(1, 7, n),
            "region": rng.choice(["North", "South", "Côte"], n),
            "street": rng.choice([f"street {i}" for i in range(30)], n),
            "garden": rng.random(n) < 0.5,
            "sold": pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D"),
        }
    )
    price = 100 * frame["area"] + 30_000 * (frame["region"] == "North") + 2000 * frame["rooms"]
    frame["price"] = (price + rng.normal(0, 10 * frame["area"])).round(2)
    frame.loc[::17, "area"] = np.nan
    frame.loc[::23, "region"] = np.nan
    return frame
