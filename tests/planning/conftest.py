import numpy as np
import pandas as pd
import pytest

from evenband import IntervalRegressor
from evenband.commands.app import main

STORES = {"north": 200, "007": 80, "=1+1": 50, "<b>$x^$</b>": 30, "closed": 60}


@pytest.fixture(scope="session")
def sales():
    """Daily sales to 2024-04-29, with a constant column, a covariate and a store that closed."""
    rng, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=120)
    frame = pd.DataFrame({"day": days.repeat(len(STORES)), "store": [*STORES] * len(days)})
    frame["region"] = np.where(frame["store"] == "north", "coast", "inland")
    frame["offer"] = rng.random(len(frame)) < 0.15
    weekend = frame["day"].dt.day_of_week >= 5
    frame["sold"] = rng.poisson(
        frame["store"].map(STORES) * (1 + weekend / 2) * (1 + frame["offer"])
    )
    return frame[(frame["store"] != "closed") | (frame["day"] < "2024-03")].reset_index(drop=True)


@pytest.fixture(scope="session")
def model(sales):
    return IntervalRegressor().fit(sales.drop(columns="sold"), sales["sold"])


@pytest.fixture
def run_forecast(tmp_path, monkeypatch, capfd):
    """Return a function that runs `evenband forecast`, and returns its output and error streams."""
    monkeypatch.chdir(tmp_path)

    def run_command(arguments, status=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(["forecast", *arguments.split()])
        streams = capfd.readouterr()
        assert exit_info.value.code == status, streams
        return streams

    return run_command
