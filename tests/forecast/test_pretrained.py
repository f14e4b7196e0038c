"""`pretrained`, with the smallest Chronos model."""

import sys

import numpy as np
import pandas as pd
import pytest

from evenband import IntervalRegressor, load
from evenband.errors import EvenbandError

pytestmark = pytest.mark.usefixtures("small_base_model")

SMALLEST_MODEL = "amazon/chronos-bolt-tiny"
X = pd.DataFrame(
    {"month": pd.date_range("2020", periods=54, freq="MS").repeat(3), "sku": [*"abc"] * 54}
)
Y = 50 + 9 * np.sin(np.arange(162) // 3 * np.pi / 6) + np.random.default_rng(0).normal(size=162)


@pytest.mark.slow
def test_pretrained_expert_is_weighted_updated_and_saved_by_name(tmp_path):
    pytest.importorskip("chronos")
    model = IntervalRegressor(pretrained=SMALLEST_MODEL).fit(X[:144], Y[:144])
    assert model.model_.forecast.forecaster.ensemble.mean_weights["pretrained"] > 0.01
    bounds = model.update(X[144:147], Y[144:147]).predict_interval(X[147:])
    assert np.mean((bounds["lower"] <= Y[147:]) & (Y[147:] <= bounds["upper"])) >= 0.8

    model.save(tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 3e6
    assert "chronos-forecasting" in (tmp_path / "requirements.txt").read_text()
    loaded = load(tmp_path)
    assert loaded.pretrained == SMALLEST_MODEL
    np.testing.assert_allclose(loaded.predict_interval(X[-1:]), bounds[-1:], rtol=1e-5)


@pytest.mark.slow
def test_directory_without_weights_is_named(tmp_path):
    pytest.importorskip("chronos")
    with pytest.raises(EvenbandError, match="could not be loaded"):
        IntervalRegressor(pretrained=str(tmp_path)).fit(X, Y)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "chronos", None)
    with pytest.raises(EvenbandError, match=r"evenband\[pretrained\]"):
        IntervalRegressor(pretrained=True).fit(X, Y)


def test_table_without_regular_series_is_rejected():
    with pytest.raises(EvenbandError, match="irregular or repeated"):
        IntervalRegressor(pretrained=True).fit(X[["month"]], Y)
    with pytest.raises(EvenbandError, match="pretrained needs a time"):
        IntervalRegressor(pretrained=True).fit(X[["sku"]], Y)
