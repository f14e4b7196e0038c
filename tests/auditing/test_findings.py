"""The audit leads with the most specific finding that the data support, and with only one."""

import re

import numpy as np
import pandas as pd
import pytest
from browser import inspect_page

from evenband import audit
from evenband.evaluation.auditing.diagnosis import diagnose_misses
from evenband.evaluation.auditing.periods import find_failures

TOWNS = ["Hull", "Leeds", "York"]


def draw_sides(rng, coverage):
    return (rng.random(len(coverage)) > coverage) * rng.choice([-1, 1], len(coverage))


def audit_sides(x, sides, half_width=1.0, center=0.0, **options):
    """Audit bounds that each row's target misses on the given side."""
    half_width = half_width * np.ones(len(x))
    y = center + 2 * sides * half_width
    return audit(x, y, center - half_width, center + half_width, **options)


def diagnose(frame, sides, times=None, seed=0):
    return diagnose_misses(frame, sides, 90, seed, list(frame), times=times)


def make_houses(rng, row_count):
    town, garden = rng.choice(TOWNS, row_count), rng.random(row_count) < 0.3
    columns = {"town": pd.Categorical(town), "garden": pd.Categorical(garden)}
    return pd.DataFrame(columns | {"area": rng.uniform(40, 200, row_count)})


def make_stores(rng, shifts, rows_per_day=1):
    """Return rows and sides for 122 days. `shifts` maps a store to its failure's date and side."""
    days = pd.date_range("2024-09-01", "2024-12-31").repeat(rows_per_day)
    x = pd.DataFrame(
        [(day, store) for day in days for store in ("north", "south", "<b>$harbour$")],
        columns=["day", "store"],
    )
    sides = draw_sides(rng, np.full(len(x), 0.93))
    for store, (start, side) in shifts.items():
        sides[(x["store"] == store) & (x["day"] >= start)] = side
    return x, sides


@pytest.mark.slow
def test_failing_label_leads_before_level_width_and_prediction(rng):
    x = make_houses(rng, 210)
    is_york = (x["town"] == "York").to_numpy()
    x["prediction"] = 100 * is_york + x["area"] / 10
    sides = draw_sides(rng, np.where(is_york, 0.55, 0.92))
    result = audit_sides(x, sides, np.where(is_york, 1, 3), x["prediction"].to_numpy())

    assert result.headline().startswith("Do not trust these intervals where town = York:")
    assert [each.description for each in result.segments] == ["town = York"]
    assert result.finding.columns == ("town",) and "made for" not in str(result)
    assert result.finding.steps[0].command == (
        "IntervalRegressor(coverage_by='town').fit(X.drop(columns=['prediction']), y)"
    )
    for town in TOWNS:
        hits = sides[x["town"] == town] == 0
        assert f"town = {town}: {hits.mean():.0%} of {len(hits)} rows" in str(result)
    assert audit_sides(x, sides, alpha=0.2).verdict == "do not trust"


def test_width_leads_when_no_column_explains_the_misses(rng):
    half_width = rng.uniform(1, 2, 900)
    sides = draw_sides(rng, np.where(half_width < 1.3, 0.5, 0.95))
    result = audit_sides(make_houses(rng, 900), sides, half_width, alpha=0.1)
    assert result.headline().startswith("Do not trust these intervals where interval width at most")


def test_finding_lists_each_failing_column_but_no_proxy(rng):
    x = make_houses(rng, 900)
    is_york = (x["town"] == "York").to_numpy()
    x["coastal"] = rng.random(900) < np.where(is_york, 0.7, 0.1)
    sides = draw_sides(rng, np.where(is_york, 0.5, np.where(x["garden"], 0.6, 0.95)))
    finding = audit_sides(x, sides, alpha=0.1).finding
    assert finding.columns == ("town", "garden")
    assert [each.description for each in finding.shortfalls] == ["town = York", "garden = True"]


@pytest.mark.parametrize(
    ("values", "failing", "expected"),
    [
        (np.arange(12.0), [7], {"code = 7"}),
        (pd.Categorical(["a", "b", None]), [2], {"code is missing"}),
        (pd.Categorical(["a", "b", "c"]), [0, 1], {"code = a", "code = b"}),
        (pd.Categorical([f"c{i}" for i in range(70)]), [69], {"code = c69"}),
    ],
)
def test_labels_of_each_kind_are_named(rng, values, failing, expected):
    codes = np.repeat(np.arange(len(values)), 80)
    sides = draw_sides(rng, np.where(np.isin(codes, failing), 0.55, 0.9))
    shortfalls = diagnose(pd.DataFrame({"code": values[codes]}), sides).ranking.shortfalls
    assert {each.description for each in shortfalls} == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("coverage", "other_coverage", "min_rate", "max_rate"),
    [(0.65, 0.9, 0.9, 1), (0.9, 0.9, 0, 0.05), (0.8, 0.8, 0, 0.1)],
)
def test_power_and_false_alarm_rate(rng, coverage, other_coverage, min_rate, max_rate):
    named_count = 0
    for seed in range(180):
        codes = rng.permutation(np.repeat(np.arange(3 + seed % 18), 60))
        frame = pd.DataFrame({"town": pd.Categorical(codes), "area": rng.random(len(codes))})
        sides = draw_sides(rng, np.where(codes == 0, coverage, other_coverage))
        ranking = diagnose(frame, sides, seed=seed).ranking
        if coverage == other_coverage:
            named_count += bool(ranking.shortfalls)
        elif ranking.severe_count:
            named_count += ranking.shortfalls[0].description == "town = 0"
    assert min_rate <= named_count / 180 <= max_rate


@pytest.mark.slow
@pytest.mark.parametrize("rows_per_day", [1, 2])
def test_each_series_has_its_date_side_and_panel(rng, rows_per_day, tmp_path):
    shifts = {"north": ("2024-10-15", 1), "south": ("2024-11-15", -1)}
    result = audit_sides(*make_stores(rng, shifts, rows_per_day), time="day")
    assert re.search(
        r"store = north: since 2024-10-15 [^.]* above the upper bound\. "
        r"Nor where store = south: since 2024-11-15 [^.]* below the lower bound\.",
        result.headline(),
    )
    assert "both sides" not in str(result) and not result.segments
    page = result.to_html()
    assert re.findall(r"<figcaption><b>store = (.*?)</b>", page) == [
        "north",
        "south",
        "&lt;b&gt;$harbour$",
    ]
    assert inspect_page(page, tmp_path) == {390: [], 1280: []}


def test_series_that_fail_together_have_one_start_date(rng):
    shifts = dict.fromkeys(["north", "south", "<b>$harbour$"], ("2024-11-01", 1))
    x, sides = make_stores(rng, shifts)
    result = audit_sides(x.assign(trend=np.arange(len(x)) / 7), sides, time="day")
    assert result.headline().startswith("Do not trust these intervals: since 2024-11-01")
    assert len(result.failures) == 1 and not result.segments
    assert str(result).count("fails above since 2024-11-01") == 3


def test_series_that_always_fails_is_a_label_finding(rng):
    x, sides = make_stores(rng, {"south": ("2024-09-01", 1)})
    finding = audit_sides(x, sides, time="day").finding
    assert "coverage_by='store'" in finding.steps[0].command and "since" not in finding.headline


def test_series_of_two_columns_are_named_by_both(rng):
    index = pd.MultiIndex.from_product([np.arange(100.0), ["a", "b", "c"], [1.0, 2.0, 3.0]])
    x = index.to_frame(index=False, name=["day", "store", "item"]).astype({"store": "category"})
    sides = draw_sides(rng, np.full(900, 0.95))
    sides[(x["store"] == "b") & (x["item"] == 2) & (x["day"] >= 60)] = -1
    diagnosis = diagnose(x[["store", "item"]], sides, x["day"].to_numpy())
    (failure,) = diagnosis.ranking.shortfalls
    assert (failure.series, failure.since, failure.until) == ("store = b and item = 2", 60, None)
    assert len(diagnosis.by_series) == 9


@pytest.mark.slow
def test_sound_series_rarely_raise_a_false_alarm(rng):
    times, frame = np.repeat(np.arange(100.0), 10), pd.DataFrame({"store": np.arange(1000.0) % 10})
    runs = [diagnose(frame, draw_sides(rng, np.full(1000, 0.9)), times) for _ in range(100)]
    assert sum(bool(each.ranking.shortfalls) for each in runs) <= 5


@pytest.mark.parametrize(
    ("later_sides", "until"),
    [([0], None), ([0] * 5, None), ([0, 0, 1, 0, 1] * 8, None), ([0] * 30, 119)],
)
def test_recovery_needs_enough_rows_that_are_on_target(later_sides, until):
    sides = np.r_[np.zeros(60, int), np.ones(60, int), later_sides]
    (candidate,), _ = find_failures(np.arange(float(len(sides))), sides, 90)
    ((failure, _),) = candidate.members
    assert (failure.since, failure.until) == (60, until)


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [200, 900])
@pytest.mark.parametrize(
    ("york_coverage", "other_coverage"), [(0.5, 0.92), (0.9, 0.9), (0.9, 1), (1, 1), (0.7, 0.7)]
)
def test_evenness_agrees_with_the_verdict(rng, row_count, york_coverage, other_coverage):
    x = make_houses(rng, row_count)
    sides = draw_sides(rng, np.where(x["town"] == "York", york_coverage, other_coverage))
    result = audit_sides(x, sides, alpha=0.1)
    text = result.describe_metrics().get("Evenness", "")
    assert text.startswith("uneven") == (york_coverage == 0.5)
    if text.startswith("uneven"):
        assert result.verdict == "do not trust"
    if text.startswith("as even"):
        assert result.verdict == "trust"
        assert result.metrics["mad"] <= 1.5 * result.metrics["mad_floor"]
