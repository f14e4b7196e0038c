import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from evenband import IntervalRegressor


@pytest.fixture(scope="session")
def shops():
    """`size` sets the mean, `Region` the noise, and `junk` nothing. There are 6,000 rows."""
    rng = np.random.default_rng(3)
    x = pd.DataFrame(
        {
            "size": rng.uniform(0, 10, 6000),
            "Region": rng.choice(["North", "South"], 6000),
            "junk": rng.normal(size=6000),
        }
    )
    noise = np.where(x["Region"] == "North", 3, 1) * rng.normal(size=6000)
    return x, 20 + 2 * x["size"].to_numpy() + noise


@pytest.fixture(scope="session")
def by_region(shops):
    x, y = shops
    model = IntervalRegressor("split", estimator=Ridge(), coverage_by="Region")
    return model.fit(x[:3000], y[:3000])


@pytest.fixture(scope="session")
def claims():
    """Nine targets in ten are 0, and the rest are heavy-tailed. The true means come too."""
    rng = np.random.default_rng(4)
    x = pd.DataFrame(rng.uniform(-1, 1, (9000, 3)), columns=["risk", "value", "junk"])
    chance, scale = 0.1 + 0.08 * x["risk"].to_numpy(), 1000 * np.exp(x["value"].to_numpy())
    y = (rng.random(9000) < chance) * scale * rng.lognormal(-0.5, 1, 9000)
    return x, y, chance * scale


@pytest.fixture(scope="session")
def insurer(claims):
    x, y, _ = claims
    return IntervalRegressor().fit(x[:5000], y[:5000])
