"""Histories with intermittent demand, peaks, shocks and data errors, through the public methods."""

from copy import copy

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from evenband import IntervalRegressor, load
from evenband.errors import EvenbandError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_base_model")]


def make_tables(values, history_length, freq="D", start="2023-01-01"):
    """Return the history and the later rows of `values`, of shape (periods, series)."""
    dates, count = pd.date_range(start, periods=len(values), freq=freq), values.shape[1]
    names = [f"s{index:03}" for index in range(count)]
    table = pd.DataFrame({"date": dates.repeat(count), "sku": names * len(dates)})
    table = table.assign(y=values.ravel().astype(float)).dropna()
    is_history = table["date"] < dates[history_length]
    return table[is_history].copy(), table[~is_history].copy()


def fit_model(table, **options):
    return IntervalRegressor(**options).fit(table.drop(columns="y"), table["y"])


def evaluate_model(model, table):
    """Return the coverage and the mean width."""
    lower, upper = model.predict_interval(table).to_numpy().T
    return table["y"].between(lower, upper).mean(), np.mean(upper - lower)


def get_summary(model):
    return " ".join(model.model_.forecast.summary_lines)


def test_means_totals_and_samples_of_intermittent_demand_agree_with_the_truth(rng):
    rates = np.logspace(-1.5, 0.5, 20)
    rare = (rng.random((150, 40)) < 0.02) * rng.poisson(50, (150, 40))
    for values, expected in ((rare, 1200), (rng.poisson(rates, (150, 20)), 30 * rates.sum())):
        history, later = make_tables(values, 120)
        model = fit_model(history)
        total = model.predict_total(later, quantiles=[0.5, 0.95]).iloc[0]
        assert total["prediction"] == pytest.approx(expected, rel=0.2 if values is rare else 0.08)
        assert total["lower"] < expected < total["upper"] == total["q0.95"]
        assert model.predict_mean(later).sum() == pytest.approx(total["prediction"])
        samples = model.sample(later, 300, random_state=0)
        assert samples.sum(axis=0).mean() == pytest.approx(total["prediction"], rel=0.06)
        quantiles = model.predict_quantiles(later, [0.5, 0.95, 0.999]).to_numpy()
        assert not (quantiles % 1).any() and not (samples % 1).any() and not total["q0.5"] % 1
    assert total["upper"] - total["lower"] < 200


@pytest.fixture(scope="module")
def sales():
    """Ten series that peak on each month's last business day, a data error, and four of zeros."""
    dates = pd.date_range("2023-01-01", periods=320)
    is_peak = dates.isin(pd.date_range("2023", periods=12, freq="BME"))
    rates = np.outer(
        (1 + is_peak) * (1 + 0.3 * (dates.day_of_week >= 5)), np.r_[50:200:10j, [0] * 4]
    )
    history, later = make_tables(np.random.default_rng(0).poisson(rates), 200)
    history.loc[14 * 150, "y"] = 99999
    later = later.assign(rate=rates[200:].ravel(), is_peak=is_peak[200:].repeat(14))
    return fit_model(history), later


def test_neither_zero_series_nor_a_data_error_bias_the_others(sales):
    model, later = sales[0], sales[1][: 14 * 30]
    assert model.predict(later).sum() == pytest.approx(later["rate"].sum(), rel=0.03)
    totals = model.predict_total(later, by="sku")["prediction"]
    np.testing.assert_allclose(totals, later.groupby("sku")["rate"].sum(), rtol=0.05, atol=0.5)


def test_peak_on_the_last_business_day_is_covered(sales):
    model, later = sales
    assert evaluate_model(model, later[later["is_peak"] & (later["rate"] > 0)])[0] >= 0.85


def test_summary_names_seasons_weights_and_seasonal_naive(sales):
    summary = get_summary(sales[0])
    assert "Seasons: weekday (7 periods), month end" in summary and "time of year" not in summary
    assert "Lead 1: " in summary and "(seasonal naive: " in summary and "weights: " in summary


def test_series_that_turns_volatile_recovers_also_after_loading(sales, rng, tmp_path):
    sales[0].save(tmp_path / "model")
    model, later = load(tmp_path / "model"), sales[1].copy()
    assert model.predict_interval(later[:99]).equals(sales[0].predict_interval(later[:99]))
    is_volatile = later["sku"] == "s009"
    later.loc[is_volatile, "y"] = rng.poisson(
        later["rate"][is_volatile] * rng.lognormal(0, 0.7, 120)
    )
    is_covered = []
    for start in range(0, len(later), 28):
        batch = later[start : start + 28]
        is_covered.append(batch["y"].between(*model.predict_interval(batch).to_numpy().T))
        model.update(batch, batch["y"])
    coverages = pd.concat(is_covered)[14 * 40 :].groupby(later["sku"]).mean()
    assert coverages.min() >= 0.8 and coverages[:9].mean() <= 0.95


def test_annual_peak_that_was_seen_once_is_covered(rng):
    peaks = np.where(np.arange(104)[:, None] % 52 == 46, rng.choice([1, 2, 4], 30), 1)
    values = rng.lognormal(6, 1, 30) * peaks * rng.lognormal(0, 0.08, (104, 30))
    history, later = make_tables(values, 92, "7D")
    assert evaluate_model(fit_model(history), later[6 * 30 : 7 * 30])[0] >= 0.75


def test_random_walks_are_covered_at_every_lead_from_their_own_ends_and_in_total(rng):
    values = 1000 + (rng.normal(size=(240, 16)) + rng.normal(size=(240, 1))).cumsum(axis=0) / 2**0.5
    history, later = make_tables(values, 150)
    history = history[(history["sku"] >= "s008") | (history.index < 120 * 16)]
    model, rows = fit_model(history), make_tables(values, 120)[1]
    bounds = model.predict_interval(rows).to_numpy().reshape(120, 16, 2)
    leads = np.array([1, 7, 30, 90])[:, None, None]
    for start, series in ((0, slice(8)), (30, slice(8, 16))):
        errors = bounds[start + leads.ravel() - 1, series] - values[119 + start, series, None]
        coverages = np.diff(stats.norm.cdf(errors / np.sqrt(leads))).mean(axis=(1, 2))
        assert coverages.min() > 0.84 and coverages.max() < 0.97
    total = model.predict_total(later[later["sku"] >= "s008"][: 8 * 10]).iloc[0]
    # Eight series with a correlation of 1/2, over ten leads.
    expected_width = 3.29 * np.sqrt(36 * np.sum(np.arange(1, 11) ** 2))
    assert 0.7 < (total["upper"] - total["lower"]) / expected_width < 1.4


@pytest.fixture(scope="module")
def monthly():
    rng, months = np.random.default_rng(0), np.arange(108) % 12
    values = 200 + rng.normal(1.5, 2, (108, 4)).cumsum(axis=0) + rng.normal(0, 25, (12, 4))[months]
    history, later = make_tables(values + rng.normal(0, 4, (108, 4)), 96, "MS", "2012")
    return history, later, fit_model(history)


@pytest.mark.parametrize(
    ("months", "factor", "message"),
    [(range(80, 84), 0.2, "Seasons: time of year"), ([95], 1 / 3, "discounted as incomplete")],
    ids=["past shock", "partial last period"],
)
def test_anomalous_periods_do_not_widen_the_forecast(months, factor, message, monthly):
    history, later, clean_model = monthly
    factors = np.where(np.isin(history.index // 4, months), factor, 1)
    model = fit_model(history.assign(y=history["y"] * factors))
    (coverage, width), clean = evaluate_model(model, later), evaluate_model(clean_model, later)
    assert coverage >= min(clean[0], 0.9) - 0.1 and width < 1.5 * clean[1]
    assert message in get_summary(model) and "incomplete" not in get_summary(clean_model)


@pytest.mark.parametrize("date", ["2051-05-01", "2021-05-01"])
def test_mistyped_year_is_listed_by_fit_and_refused_by_update(date, monthly):
    history, later, clean_model = monthly
    model = fit_model(history.assign(date=history["date"].mask(history.index == 160, date)))
    assert "rows 160, because" in get_summary(model) and date in get_summary(model)
    np.testing.assert_allclose(model.predict(later), clean_model.predict(later), rtol=0.03)
    batch = later[:8].assign(date=later["date"][:8].mask(later.index[:8] == 385, date))
    with pytest.raises(EvenbandError, match=f"{date}.* in row 385"):
        copy(model).update(batch, batch["y"])


def test_covariate_that_future_rows_lack_does_no_harm(rng):
    history, later = make_tables(200 + rng.normal(0, 2, (215, 3)).cumsum(axis=0), 200, "B")
    expected = evaluate_model(fit_model(history), later)
    model = fit_model(history.assign(open=history["y"] + rng.normal(size=600)))
    coverage, width = evaluate_model(model, later.assign(open=np.nan))
    assert coverage >= min(expected[0], 0.9) - 0.1 and width < 1.2 * expected[1]
    assert evaluate_model(model, later.assign(open=later["y"]))[1] < expected[1] / 2
    with pytest.warns(UserWarning, match="'open'"):
        assert evaluate_model(model, later) == (coverage, width)
    with pytest.raises(EvenbandError, match="open"):
        model.predict(history)


def test_short_lived_falling_products_are_series_whose_intervals_reach_zero(rng):
    ages = np.arange(230)[:, None] - rng.integers(0, 198, 60)
    values = rng.uniform(80, 900, 60) * (1 - ages / 32 + rng.normal(0, 0.005, ages.shape))
    history, later = make_tables(np.where((ages >= 0) & (ages < 30), values.clip(0.1), np.nan), 190)
    model, later = fit_model(history), later[later["sku"].isin(history["sku"])]
    coverage, width = evaluate_model(model, later)
    assert (
        "for each sku" in get_summary(model) and coverage >= 0.8 and width < later["y"].mean() / 2
    )
    bounds = model.predict_interval(later.assign(date=later["date"] + pd.Timedelta(days=40)))
    assert bounds["lower"].median() == 0 and (bounds >= 0).all(axis=None)


def test_smooth_noise_is_not_extrapolated_far_beyond_the_backtested_leads(rng):
    noise = pd.Series(rng.normal(size=2400)).ewm(alpha=0.01).mean().to_numpy()
    history, later = make_tables((50 + 100 * noise + rng.normal(size=2400))[:, None], 1200, "4h")
    coverage, width = evaluate_model(fit_model(history), later[600:])
    assert coverage >= 0.7 and width < 60
