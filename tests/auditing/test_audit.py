import re
from datetime import date

import numpy as np
import pandas as pd
import pytest
from browser import inspect_page
from scipy.stats import binomtest

from evenband import EvenbandError, audit
from evenband.commands.audit import audit_table
from evenband.evaluation.auditing.diagnosis import diagnose_misses
from evenband.evaluation.auditing.periods import find_failures
from evenband.features.schema import Schema

Z = 1.6448536


def make_people(rng, n):
    return pd.DataFrame(
        {
            "age": rng.integers(18, 90, n),
            "region": rng.choice(["North", "South", "East"], n),
            "income": np.where(rng.random(n) < 0.1, np.nan, rng.lognormal(10, 1, n)),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 366, n), "D"),
            "member": rng.random(n) < 0.3,
        }
    )


def find_shortfalls(x, hits, seed=0):
    frame = Schema.infer(x).parse_frame(x)
    return diagnose_misses(frame, 1 - hits.astype(int), 90, seed, list(frame)).ranking.shortfalls


@pytest.mark.slow
def test_planted_segment_is_found_and_escaped(rng, tmp_path):
    x = make_people(rng, 6000).rename(columns={"age": "<b>$age$</b>"})
    planted = (x["<b>$age$</b>"] > 71) & (x["region"] == "North")
    y, bound = rng.normal(0, np.where(planted, 2, 1)), np.full(6000, Z)
    result = audit(x, y, -bound, bound)

    (segment,) = result.segments
    assert segment.description in [
        f"<b>$age$</b> over {age} and region = North" for age in range(70, 76)
    ]
    assert segment.coverage_range[0] < 59 < segment.coverage_range[1]
    assert f"{segment.description}: {segment.coverage:.0f}% of {segment.rows} rows" in str(result)
    exact = binomtest(int((np.abs(y) <= Z).sum()), 6000).proportion_ci()
    assert result.coverage_range == pytest.approx((100 * exact.low, 100 * exact.high))
    assert result.metrics["mad"] > result.metrics["mad_floor"] and result.metrics["under_ert"] > 1
    assert result.metrics["width"] == pytest.approx(2 * Z)

    result.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;$age$&lt;/b&gt; over" in page and "<b>$" not in page


@pytest.mark.parametrize(
    ("rows", "description"),
    [
        (lambda x: x["income"].isna(), "income is missing"),
        (lambda x: x["seen"].dt.month == 3, "month of seen = March"),
        (lambda x: x["member"], "member = True"),
    ],
)
def test_segments_of_each_kind_of_column(rng, rows, description):
    x = make_people(rng, 6000)
    hits = rng.random(6000) < np.where(rows(x), 0.65, 0.92)
    assert [each.description for each in find_shortfalls(x, hits)] == [description]


@pytest.mark.slow
def test_even_intervals_get_a_segment_in_at_most_one_seed_in_twenty(rng):
    x = make_people(rng, 2000)
    assert sum(bool(find_shortfalls(x, rng.random(2000) < 0.9, seed)) for seed in range(200)) <= 10


def audit_misses(rows, above, below=0, **options):
    """Audit the band ±1, with the given numbers of misses `above` and `below` it."""
    rng = np.random.default_rng(0)
    y = rng.permutation(np.r_[np.full(above, 2.0), np.full(below, -2.0), np.zeros(rows)][:rows])
    bounds = {"lower": np.full(rows, -1.0), "upper": np.ones(rows)}
    return audit(rng.normal(size=(rows, 1)), y, **(bounds | options))


def extract_text(result):
    """Return the printed text and the page's visible text."""
    page = re.sub(r"<style>.*?</style>|<[^>]*>", " ", result.to_html(), flags=re.DOTALL)
    return f"{result} {page}"


@pytest.mark.parametrize(
    ("counts", "verdict", "headline", "step"),
    [
        ((900, 45, 45), "trust", "Trust these intervals: they cover 90.0%", "No action"),
        ((900, 0, 0), "trust", "they cover 100.0%", "could be narrower"),
        ((24, 3, 3), "too few rows", "Too few rows to tell: 18 of 24", "about 400 rows"),
        ((900, 220, 221), "do not trust", "cover 51%, not 90%, with misses on both", "calibrate"),
        ((900, 170, 10), "do not trust", "was above the upper bound", "calibrate"),
        ((900, 10, 170), "do not trust", "was below the lower bound", "calibrate"),
    ],
)
def test_each_verdict_and_its_next_step(counts, verdict, headline, step):
    result = audit_misses(*counts, alpha=0.1)
    assert (result.verdict, result.segments) == (verdict, [])
    assert headline in result.headline() and step in str(result).split("\n\n")[0]
    assert (result.count.above, result.count.below) == counts[1:]
    assert "assumed" not in str(result) and not re.search(r"\b(nan|inf)\b", str(result))


@pytest.mark.slow
def test_a_failing_segment_leads_even_when_the_whole_is_above_the_target(rng):
    x = make_people(rng, 3000)
    y = rng.normal(0, np.where(x["region"] == "North", 1.3, 0.3))
    result = audit(x, pd.Series(y, name="Price"), np.full(3000, -Z), np.full(3000, Z), 0.1)
    assert result.coverage_range[0] > 90 and result.verdict == "do not trust"
    assert result.headline().startswith("Do not trust these intervals where region = North")
    assert result.finding.steps[0].command == "IntervalRegressor(coverage_by='region').fit(X, y)"
    assert result.describe_source() == f"Audit of intervals for Price. Made on {date.today()}."


@pytest.mark.slow
def test_misses_that_no_segment_describes_are_still_found(rng):
    x = rng.uniform(size=(3000, 1))
    y = rng.random(3000) < np.where(np.sin(40 * x[:, 0]) > 0, 0.19, 0.01)
    result = audit(x, y, np.zeros(3000), np.full(3000, 0.5), 0.1)
    assert result.verdict == "do not trust" and "Evenness: uneven" in str(result)


@pytest.mark.slow
def test_an_assumed_level_is_named_and_a_near_miss_noticed():
    result = audit_misses(900, 92, 94)
    assert "The target of 90% is assumed" in str(result) and result.verdict == "do not trust"
    assert "as intervals made for 80% would" in result.headline()
    assert result.finding.steps[0].command == "audit(X, y, lower=lower, upper=upper, alpha=0.2)"
    assert audit_misses(900, 92, 94, alpha=0.2).verdict == "trust"
    assert "made for 95%" in audit_misses(900, 22, 22).headline()
    assert "made for" not in audit_misses(900, 150, 150).headline()


@pytest.mark.parametrize("missing_bound", [None, np.full(900, -np.inf)])
@pytest.mark.slow
def test_a_one_sided_bound_is_judged_by_itself(missing_bound):
    result = audit_misses(900, 45, 300, lower=missing_bound, alpha=0.05)
    assert result.headline() == "Trust these upper bounds: they cover 95.0%, for a target of 95%."
    assert not re.search(r"\b(nan|inf|width|unbounded)\b", extract_text(result))
    assert audit_misses(900, 45, 300, upper=None, alpha=0.05).verdict == "do not trust"


@pytest.mark.parametrize(("bounded", "output"), [(100, "The others cover 8%"), (0, "900 of 900")])
@pytest.mark.slow
def test_unbounded_intervals_do_not_pass_as_coverage(rng, bounded, output):
    bound = np.where(np.arange(900) < bounded, 1, np.inf)
    y = np.where(np.arange(900) < 8, 0, 2)
    result = audit(rng.normal(size=(900, 1)), y, -bound, bound, time=np.arange(900))
    assert result.coverage > 89 and result.verdict == "do not trust" and output in result.headline()
    assert not re.search(r"\b(nan|inf)\b", extract_text(result))


@pytest.mark.slow
def test_a_few_unbounded_intervals_do_not_hide_a_shortfall():
    result = audit_misses(
        4000, 230, 230, upper=np.where(np.arange(4000) < 190, np.inf, 1), alpha=0.1
    )
    assert result.unbounded > 170 and result.bounded.coverage < result.coverage
    assert f"{result.bounded.coverage:.1f}% of {4000 - result.unbounded:,} rows" in str(result)


def test_crossed_intervals_count_as_missed(rng):
    lower = np.r_[2.0, np.full(39, -1)]
    result = audit(rng.normal(size=(40, 2)), np.zeros(40), lower, np.ones(40))
    assert (result.coverage, result.crossed) == (97.5, 1) and "1 rows have crossed" in str(result)


def test_intervals_of_one_value_point_to_quantiles_and_totals(rng):
    y = np.where(np.arange(900) % 100 == 0, 5e4, 0)
    result = audit(rng.normal(size=(900, 1)), y, np.full(900, -1e-13), np.full(900, 1e-13))
    assert "nearly all are a single value" in result.headline()
    assert "such as [0, 0]" in str(result) and "predict_total" in str(result)
    assert (
        audit(
            np.zeros((30, 1)), y[:30] / 1e20, y[:30] / 1e20, np.full(30, 1e-15)
        ).single_value_notice
        is None
    )


def make_daily_sales(rng, shift):
    """Return three shuffled rows for each of 400 days, whose mean is `shift(day)`."""
    day = rng.permutation(np.repeat(np.arange(400), 3))
    x = pd.DataFrame({"Day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")})
    return x.assign(Sales=rng.normal(shift(day)), lower=-Z, upper=Z)


@pytest.mark.parametrize(
    ("shift", "since", "until", "side"),
    [
        (lambda day: 2.0 * (day >= 300), 300, None, "above"),
        (lambda day: -2.0 * (day >= 385), 385, None, "below"),
        (lambda day: 2.0 * (abs(day - 150) <= 20), 130, 170, "above"),
        (lambda day: 1.0 + 0 * day, 0, None, "above"),
    ],
)
@pytest.mark.slow
def test_failure_has_start_end_and_side(rng, shift, since, until, side):
    table = make_daily_sales(rng, shift)
    result = audit(table[["Day"]], table["Sales"], table["lower"], table["upper"], 0.1, time="day")
    failure, start = result.failure, pd.Timestamp("2024-01-01")
    assert abs((failure.since - start).days - since) <= 4
    assert (
        failure.until is None if until is None else abs((failure.until - start).days - until) <= 4
    )
    assert f"{failure.since:%Y-%m-%d}" in result.headline() and f"was {side}" in result.headline()
    assert result.finding.steps[0].command == "model.update(X, y)"
    periods = result.by_period
    assert np.average(periods["coverage"], weights=periods["rows"]) == pytest.approx(
        result.coverage
    )


@pytest.mark.parametrize("shared", [0, 0.5])
def test_correlated_misses_rarely_raise_a_false_alarm(rng, shared):
    times, alarms = np.repeat(np.arange(100.0), 24), 0
    for _ in range(100):
        y = np.sqrt(shared) * np.repeat(rng.normal(size=100), 24)
        y += np.sqrt(1 - shared) * rng.normal(size=2400)
        alarms += len(find_failures(times, np.sign(y) * (np.abs(y) > Z), 90)[0])
    assert alarms <= 10


@pytest.mark.slow
def test_the_command_names_its_file_and_checks(rng, tmp_path, capsys):
    table, file = make_daily_sales(rng, lambda day: 2.0 * (day >= 300)), tmp_path / "my sales.csv"
    table.rename(columns={"lower": "q0.05"}).assign(**{"q0.95": Z}).to_csv(file, index=False)
    reading, out = {"path": file, "target": "Sales"}, tmp_path / "audit.html"
    assert audit_table(reading, "q0.05", "upper", 0.1, 0, out, "Day", check=True) == 3
    assert f"evenband update MODEL '{file}'" in capsys.readouterr().out
    assert f"for Sales in {file}, from 2024-01-01 to 2025-02-03" in out.read_text(encoding="utf-8")
    assert audit_table(reading, None, "q0.95", None, 0, out) == 0
    assert audit_table(reading, "q0.05", None, None, 0, out, check=True) == 0
    output = capsys.readouterr().out
    assert (
        "Trust these lower bounds" in output
        and "target of 95%" in output
        and "assumed" not in output
    )


@pytest.mark.slow
def test_the_command_takes_the_bounds_that_predict_renamed_and_needs_no_other_column(
    rng, tmp_path, capsys
):
    table = pd.DataFrame({"y": rng.normal(size=500), "evenband_lower": -Z, "upper": Z})
    for each in (table, table.assign(lower=1.0)):
        each.to_csv(tmp_path / "out.csv", index=False)
        reading = {"path": tmp_path / "out.csv", "target": "y"}
        audit_table(reading, None, None, 0.1, 0, tmp_path / "audit.html")
        assert f"Coverage is {table['y'].between(-Z, Z).mean():.1%}" in capsys.readouterr().out


@pytest.mark.slow
def test_page_has_no_overflow_and_makes_no_request(rng, tmp_path):
    table = make_daily_sales(rng, lambda day: 0 * day)
    long_name = "a_name_with_no_break_points" * 4
    table[long_name] = rng.choice(["North", long_name], len(table))
    y = (table["Sales"] * np.where(table[long_name] == long_name, 1.4, 0.3)).rename(long_name)
    result = audit(table[["Day", long_name]], y, table["lower"], table["upper"], 0.1, time="Day")
    assert result.segments
    assert inspect_page(result.to_html(), tmp_path) == {390: [], 1280: []}


@pytest.mark.slow
def test_browser_check_detects_errors(tmp_path):
    page = '<html><head></head><p style="width: 600px"><img alt="a" src="http://127.0.0.1/a.png">'
    errors = inspect_page(page, tmp_path)
    assert errors[1280] == ["request to http://127.0.0.1/a.png", "broken image: a"]
    assert "overflow to 608 px" in errors[390]


@pytest.mark.parametrize(
    ("lower", "message"),
    [(np.ones(30), "swapped"), (np.full(30, np.nan), "30 of 30"), (np.zeros(29), "each of the 30")],
)
def test_bad_bounds_are_an_error(lower, message):
    with pytest.raises(EvenbandError, match=message):
        audit(np.zeros((30, 1)), np.zeros(30), lower, np.zeros(30))


@pytest.mark.parametrize(
    ("time", "message"),
    [
        ("town", "dates or numbers"),
        ("day", "no column"),
        ([np.nan, *range(29)], "empty in 1 of 30"),
    ],
)
def test_a_bad_time_is_an_error(time, message):
    with pytest.raises(EvenbandError, match=message):
        audit(pd.DataFrame({"town": ["a"] * 30}), np.zeros(30), upper=np.ones(30), time=time)
