import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from evenband import IntervalRegressor
from evenband.commands.app import main


@pytest.fixture
def homes():
    """A clean table: the price follows the other three columns."""
    rng, n = np.random.default_rng(3), 120
    frame = pd.DataFrame(
        {
            "rooms": rng.integers(1, 7, n),
            "area": rng.uniform(40, 200, n).round(1),
            "town": rng.choice(["York", "Leeds", "Hull"], n),
        }
    )
    price = 20 * frame["rooms"] + 2 * frame["area"] + 50 * (frame["town"] == "York")
    return frame.assign(price=(price + rng.normal(0, 10, n)).round(2))


@pytest.fixture
def run(tmp_path, monkeypatch, capfdbinary):
    """Runs a command in an empty folder, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        capfdbinary.readouterr()
        with pytest.raises(SystemExit) as end:
            main(command.split())
        out, err = capfdbinary.readouterr()
        assert end.value.code == status, err
        return (out + err).decode(errors="replace")

    return run


@pytest.fixture
def model(homes, run):
    """A model of `homes`, saved as `model`."""
    fitted = IntervalRegressor("full").fit(homes.drop(columns="price"), homes["price"])
    fitted.save("model")
    return fitted


@pytest.fixture
def predict(run):
    """Returns the bounds that the command gives to a file's text."""

    def predict(text, options="", **reading):
        Path("new.csv").write_text(text)
        out = run(f"predict model new.csv {options}")
        return pd.read_csv(io.StringIO(out), **reading)[["lower", "upper"]].to_numpy()

    return predict
