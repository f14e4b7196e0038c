"""Time-ordered tables: their splits, and the online peers."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenband.benchmark import online_peers
from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.sources import DeclaredTable, UserTable
from evenband.benchmark.datasets.splits import SplitSettings, split_table
from evenband.benchmark.datasets.table import Table, Timeline
from evenband.errors import EvenbandError
from evenband.evaluation.metrics import compute_hits


@pytest.fixture(scope="module")
def shops():
    """Four shops for 250 days, in no order, whose sales drift."""
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=250)
    frame = pd.DataFrame({"day": days.repeat(4), "shop": list("abcd") * 250})
    drift = rng.normal(0, 0.2, 250).cumsum().repeat(4)
    frame["sales"] = 20 + np.tile([0, 5, 10, 15], 250) + drift + rng.normal(size=1000)
    return frame.sample(frac=1, random_state=0)


def load_declared_table(frame, directory, **roles):
    frame.to_csv(directory / "shops.csv", index=False)
    return UserTable(
        "shops", DeclaredTable(path=directory / "shops.csv", target="sales", **roles)
    ).load_table()


@given(st.lists(st.integers(0, 2000), min_size=20, max_size=200))
def test_the_steps_cover_the_later_rows_and_split_no_timestamp(times):
    times = pd.Series(sorted(times))
    timeline = Timeline.from_times(times)
    steps = timeline.list_period_slices()
    assert [*np.r_[tuple(steps)]] == [*range(timeline.history_length, len(times))]
    assert timeline.history_length <= 0.6 * len(times)
    assert all(times[step.start] > times[step.start - 1] for step in steps if step.start)


def test_a_declared_time_sorts_the_rows_and_the_test_rows_come_last(shops, tmp_path):
    table = load_declared_table(shops, tmp_path, time="Day")
    split = split_table(table, 0, SplitSettings())
    assert (len(split.train), len(split.test), len(table.timeline.list_period_slices())) == (
        600,
        400,
        100,
    )
    assert table.frame["day"][split.train].max() < table.frame["day"][split.test].min()
    np.testing.assert_allclose(table.y, shops.sort_values("day", kind="stable")["sales"])


def test_groups_are_a_feature_only_if_they_recur_in_time(shops, tmp_path):
    assert load_declared_table(shops, tmp_path, groups="shop").columns == ("day",)
    table = load_declared_table(shops, tmp_path, groups="shop", time="day")
    assert table.frame.groupby(table.groups)["shop"].nunique().tolist() == [1] * 4


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"time": "shop"}, "must hold dates or numbers"),
        ({"time": "incomplete"}, "'incomplete' is empty in 1 rows"),
        ({"groups": "incomplete"}, "'incomplete' is empty in 1 rows"),
        ({"time": "same"}, "0 rows of history"),
        ({"groups": "shop"}, "add groups"),
        ({"time": "when"}, "when"),
    ],
)
def test_an_unusable_role_is_an_error(shops, tmp_path, roles, message):
    frame = shops.assign(incomplete=[np.nan, *range(999)], same=1)
    with pytest.raises(EvenbandError, match=message):
        split_table(load_declared_table(frame, tmp_path, **roles), 0, SplitSettings())


def test_the_embedded_series_arrives_by_quarter():
    table = DATASETS["co2"].load_table()
    assert (
        len(table.y) == DATASETS["co2"].row_count and len(table.timeline.list_period_slices()) == 69
    )


@pytest.mark.parametrize("name", online_peers.ONLINE_PEERS)
def test_a_peer_covers_and_no_actual_informs_its_own_bounds(name, shops, monkeypatch):
    # Selection from these grids is the only step in which a peer uses later actuals.
    for grid, value in {"ACI_STEPS": 0.05, "TRACKING_STEPS": 1, "SMOOTHING_RATES": 0.3}.items():
        monkeypatch.setattr(online_peers, f"_{grid}", [value])
    monkeypatch.setattr(online_peers, "_WINDOW_DIVISORS", [1])
    table = Table.from_columns(
        "shops", shops[["day", "shop"]], shops["sales"].to_numpy(), time="day"
    )
    peer = online_peers.ONLINE_PEERS[name]
    ahead, online = peer(table.frame, table.y, table.timeline, 0.1)
    assert compute_hits(*online, table.y[600:]).mean() == pytest.approx(0.9, abs=0.04)

    shifted = peer(table.frame, table.y + 50 * (np.arange(1000) >= 640), table.timeline, 0.1)
    np.testing.assert_array_equal(shifted[0], ahead)
    np.testing.assert_array_equal(shifted[1][:, :44], online[:, :44])
    assert (shifted[1][1, -4:] > online[1, -4:] + 10).all()
