"""Inputs that trip conformal libraries, each with its right answer."""

import threading

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

from evenband import EvenbandError, IntervalRegressor
from evenband.conformal.families import Additive, Scaled, compute_closed_interval
from evenband.conformal.splitting import split_holdout
from evenband.training.losses import compute_quantile_loss

ROW = np.zeros((1, 1))


def constant(value=0.0):
    return FrozenEstimator(DummyRegressor(strategy="constant", constant=value).fit(ROW, [0]))


def f(n, **options):
    """`split` around a model that predicts 0, calibrated on the targets 1…n."""
    model = IntervalRegressor("split", estimator=constant(), **options)
    return model.calibrate(np.zeros((n, 1)), np.arange(1, n + 1))


def ends(model, rows=ROW, **options):
    return model.predict_interval(rows, **options).to_numpy().tolist()


@pytest.mark.parametrize(
    ("n", "alpha", "radius"), [(19, 0.1, 18), (9, 0.1, 9), (6, 0.2, 6), (149, 0.18, 123)]
)
def test_rank(n, alpha, radius):
    assert ends(f(n, alpha=alpha)) == [[-radius, radius]]


def test_too_few_rows():
    with pytest.raises(EvenbandError, match="at least 9 calibration rows"):
        f(8)
    with pytest.raises(EvenbandError, match="at least 99 calibration rows"):
        ends(f(19), alpha=0.01)


def test_several_levels():
    model = f(19)
    assert ends(model) + ends(model, alpha=0.2) == [[-18, 18], [-16, 16]]


def test_crossing():
    bounds = compute_closed_interval(
        Additive(), torch.tensor([[0.0], [1.0]]).double(), np.array(-2.0)
    )
    np.testing.assert_allclose(bounds, [[0.5], [0.5]])


def test_non_positive_scale():
    outputs = torch.tensor([[0.0, 0.0, 0.0], [-0.1, 0.0, 1.0]]).double()
    lower, upper = compute_closed_interval(Scaled(), outputs, np.array(2.0))
    assert np.isfinite([lower, upper]).all() and (lower < upper).all()


def test_known_range():
    model = IntervalRegressor("split", estimator=constant(2), bounds=(0, None))
    assert ends(model.calibrate(np.zeros((19, 1)), 2 + np.arange(1, 20))) == [[0, 20]]
    with pytest.raises(EvenbandError, match="1 of 19 targets lie outside"):
        model.calibrate(np.zeros((19, 1)), np.arange(-1, 18))


@pytest.fixture
def by_group():
    rows = pd.DataFrame({"g": ["a"] * 9 + ["b"] * 9 + ["tiny"] * 2})
    y = np.r_[1:10, 10:100:10, 1, 1]
    return IntervalRegressor("split", estimator=constant(), coverage_by="g").calibrate(rows, y)


def test_per_group_guarantee(by_group):
    assert ends(by_group, pd.DataFrame({"g": ["b", "a", " A"]})) == [[-90, 90], [-9, 9], [-9, 9]]


@pytest.mark.parametrize("name", ["c", "tiny"])
def test_unseen_or_tiny_group(by_group, name):
    rows = pd.DataFrame({"g": [name, "a"]})
    with pytest.warns(UserWarning, match=f"Group '{name}' of 'g'"):
        assert ends(by_group, rows) == [[-np.inf, np.inf], [-9, 9]]
    assert by_group.predict(rows).tolist() == [0, 0]


class Spy(RegressorMixin, BaseEstimator):
    """Records whether it is ever asked about a group that it was fitted on."""

    overlaps = []  # noqa: RUF012

    def fit(self, X, y):
        self.seen_ = set(X[:, 0])
        return self

    def predict(self, X):
        self.overlaps.append(len(self.seen_ & set(X[:, 0])))
        return np.zeros(len(X))


@pytest.mark.parametrize("method", ["auto", "lacp"])
def test_related_rows(method, rng, monkeypatch):
    groups, cuts = rng.integers(100, size=900), []

    def record_split(order, size, among):
        kept, held = split_holdout(order, size, among)
        cuts.append((len(set(among)), set(among[kept]) & set(among[held])))
        return kept, held

    for module in ("training.replicas", "methods.auto.fitting.folds"):
        monkeypatch.setattr(f"evenband.{module}.split_holdout", record_split)
    x, y = np.c_[groups, rng.normal(size=900)], rng.normal(size=900)
    options = {} if method == "auto" else {"training": {"max_epochs": 2}}
    assert IntervalRegressor(method, **options).fit(x, y, groups=groups).n_calibration_ == 29
    assert len(cuts) > 5 and all(count <= 71 and not shared for count, shared in cuts)


def test_related_rows_around_an_estimator(rng):
    groups = rng.integers(100, size=900)
    model = IntervalRegressor("q_ctr", estimator=Spy(), training={"max_epochs": 2})
    model.fit(groups[:, None], rng.normal(size=900), groups=groups)
    assert Spy.overlaps == [0] * 6
    with pytest.raises(EvenbandError, match="fitted with groups"):
        model.calibrate(groups[:, None], groups)
    with pytest.raises(EvenbandError, match="at least 9 calibration rows"):
        model.fit(groups[:, None], groups, groups=groups % 8)
    with pytest.raises(EvenbandError, match="must be disjoint"):
        model.fit(
            ROW.repeat(900, 0),
            groups,
            groups=groups,
            X_cal=groups[:, None],
            y_cal=groups,
            groups_cal=groups,
        )


def test_seen_rows(rng):
    x, y = rng.normal(size=(50, 1)), rng.normal(size=50)
    with pytest.raises(EvenbandError, match="X_cal and y_cal: rows that it has not seen"):
        IntervalRegressor("split", estimator=constant()).fit(x, y)
    with pytest.raises(EvenbandError, match="100% of the calibration rows"):
        IntervalRegressor("split", estimator=Ridge()).fit(x, y, X_cal=x.copy(), y_cal=y)


def test_missing_target(houses):
    y = houses["price"].mask(houses.index < 3)
    with pytest.raises(EvenbandError, match="in 3 of 400 rows"):
        IntervalRegressor().fit(houses.drop(columns="price"), y)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"method": "chr", "estimator": Ridge()}, "cannot use estimator="),
        ({"training": {"max_epochs": 3}}, "no training settings"),
        (
            {"method": "split", "estimator": Ridge(), "training": {"dropout": 0}},
            "trains no network",
        ),
        ({"method": "cqr", "training": {"epochs": 3}}, "Valid keys: max_epochs"),
        ({"method": "mapie_cqr"}, "Unknown method"),
        ({"device": "cuda"}, "auto runs only on the CPU"),
        ({"method": "cqr", "device": "cuda:99"}, "Cannot use device 'cuda:99'"),
        ({"coverage_by": "county"}, "no column 'county'"),
        ({"bounds": (1, 0)}, "minimum, maximum"),
        ({"alpha": 90}, "between 0 and 1"),
    ],
)
def test_ignored_argument(houses, options, complaint):
    with pytest.raises(EvenbandError, match=complaint):
        IntervalRegressor(**options).fit(houses.drop(columns="price"), houses["price"])


def test_pinball_loss():
    loss = compute_quantile_loss(
        torch.tensor([1.0, 0.0]), torch.tensor([0.0, 2.0]), torch.tensor(0.9)
    )
    assert loss.mean().item() == pytest.approx(0.95)


@pytest.mark.slow
def test_memory(rng):
    x = rng.normal(size=(300_060, 20))
    model = IntervalRegressor().fit(x[:60], x[:60, 0] + x[:60, 1] ** 2)
    peak, before, done = [0], psutil.Process().memory_info().rss, threading.Event()

    def watch():
        while not done.wait(0.02):
            peak.append(psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    model.calibrate(x[60:150_060], x[60:150_060, 0])
    assert len(model.predict_interval(x[150_060:])) == 150_000
    done.set()
    assert len(peak) > 10 and max(peak) - before < 1e9 - x.nbytes


@given(st.floats(-1e9, 1e9), st.floats(-1e9, 1e9))
@pytest.mark.slow
def test_a_band_reaches_the_target_that_set_it(centre, y):
    model = IntervalRegressor("split", estimator=constant(centre))
    ((lower, upper),) = ends(model.calibrate(np.zeros((9, 1)), np.full(9, y)))
    assert lower <= y <= upper
