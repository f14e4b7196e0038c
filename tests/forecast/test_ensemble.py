"""The ensemble and its parts, on arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evenband.forecasting import network, state_space
from evenband.forecasting.calendar import Calendar, Season
from evenband.forecasting.calibration import LeadCalibration
from evenband.forecasting.dependence import ErrorDependence
from evenband.forecasting.distribution import (
    LEVELS,
    NORMAL_QUANTILES,
    compute_gamma_quantiles,
    compute_pinball_losses,
    integrate_quantiles,
    interpolate_quantiles,
)
from evenband.forecasting.ensemble import fit_ensemble
from evenband.forecasting.history import SeriesHistory
from evenband.forecasting.request import ForecastRequest
from evenband.forecasting.weighting import ExpertWeights

CALENDAR = Calendar("number", 0.0, 1.0, [Season.from_cycle("period", 12)])


def make_history(values, calendar=CALENDAR):
    """`values` has the shape (series, periods)."""
    series, periods = np.nonzero(~np.isnan(values))
    return SeriesHistory.from_rows(calendar, series, periods, values[series, periods])


def make_values(rng, shape=(8, 60)):
    return 100 + rng.normal(size=shape).cumsum(axis=1) + 5 * (np.arange(shape[1]) % 12 == 3)


def request_next(history, horizon):
    series = np.arange(history.series_count).repeat(horizon)
    leads = np.tile(np.arange(1, horizon + 1), history.series_count)
    return ForecastRequest(history, series, history.ends[series], leads)


@pytest.mark.slow
def test_no_backtest_sees_its_future(rng):
    values = make_values(rng)
    original = fit_ensemble(make_history(values), 0.1, 0)[1]
    origins = original.periods - original.leads
    for last_origin in np.unique(origins)[[0, 4]]:
        changed = values.copy()
        changed[:, last_origin + 1 :] *= rng.uniform(0.2, 5, changed[:, last_origin + 1 :].shape)
        backtest, is_earlier = (
            fit_ensemble(make_history(changed), 0.1, 0)[1],
            origins <= last_origin,
        )
        assert (backtest.actuals != original.actuals)[is_earlier].any()
        for name in ("bounds", "naive_bounds"):
            actual, expected = getattr(backtest, name), getattr(original, name)
            np.testing.assert_allclose(actual[is_earlier], expected[is_earlier], rtol=1e-9)
            assert (actual != expected)[~is_earlier].any()


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 90), st.floats(-9, 9)), min_size=2))
@pytest.mark.slow
def test_history_holds_the_last_value_of_each_cell_whatever_the_batches(rows):
    series, periods, y = map(np.array, zip(*rows, strict=True))
    history = SeriesHistory.from_rows(CALENDAR, series[:1], periods[:1], y[:1])
    for index in range(1, len(rows)):
        history = history.insert_rows(*(each[index : index + 1] for each in (series, periods, y)))
    expected = {(s, p): value for s, p, value in rows}
    assert set(zip(*history.list_observations(), strict=True)) == set(expected)
    np.testing.assert_array_equal(
        history.get_values(*np.array([*expected]).T), [*expected.values()]
    )


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_local_forecast_depends_on_neither_units_nor_other_series(scale, rng):
    values = make_values(rng, (4, 110))
    values[0, :40] = values[0, 70] = np.nan
    together = request_next(make_history(values), 5).local
    alone = request_next(make_history(scale * values[:1]), 5).local
    np.testing.assert_allclose(alone.means / scale, together.means[:5], rtol=1e-6)
    np.testing.assert_allclose(alone.scales / scale, together.scales[:5], rtol=1e-4)
    np.testing.assert_allclose(alone.features, together.features[:5], atol=1e-3)


def test_cycle_that_the_calendar_lacks_is_continued(rng):
    values = np.tile(rng.uniform(10, 50, 9), 20)[None] + rng.normal(0, 0.2, (1, 180))
    local = request_next(make_history(values[:, :160]), 20).local
    assert np.abs(local.means - values[0, 160:]).max() < 1.5 and local.scales.max() < 1


def test_filter_of_one_model_is_the_kalman_filter(monkeypatch, rng):
    monkeypatch.setattr(state_space, "_LEVEL_MODELS", [(0.25, 0.5, 0.0, 0.0)])
    monkeypatch.setattr(state_space, "_SLOPE_MODELS", [(0.0, 0.0, 1.0)])
    monkeypatch.setattr(state_space, "_tabulate_models", state_space._tabulate_models.__wrapped__)
    y, zero = rng.normal(size=(1, 12)).cumsum(axis=1), np.zeros(1, np.int64)
    level, variance = y[0, 0], 0.5
    for value in y[0, 1:]:
        gain = (variance + 0.25) / (variance + 0.75)
        level, variance = level + gain * (value - level), (1 - gain) * (variance + 0.25)
    output = state_space.run_filters(y, 0 * y, np.zeros(y.shape, np.int64), 1, zero, zero + 1, zero)
    assert output.means[0] == pytest.approx(level, abs=1e-5)


def test_network_gradient_matches_finite_differences(rng):
    layers = [0.3 * rng.normal(size=shape) for shape in ((4, 6), (7, 7))]
    features, offsets, targets = (rng.normal(size=(40, count)) for count in (3, 2, 1))
    gradients = [np.empty_like(layer) for layer in layers]
    network._compute_gradients(layers, features, offsets, targets, targets - np.inf, gradients)
    row_weights = 1 / network._forward(layers, features, offsets)[1].mean(axis=1)
    directions = [rng.normal(size=layer.shape) for layer in layers]

    def compute_loss(step):
        moved = [layer + step * each for layer, each in zip(layers, directions, strict=True)]
        quantiles = network._forward(moved, features, offsets)[0]
        return (
            row_weights @ compute_pinball_losses(quantiles, targets[:, 0]) @ network._LEVEL_WEIGHTS
        )

    expected = (compute_loss(1e-7) - compute_loss(-1e-7)) / 2e-7
    assert sum(map(np.vdot, gradients, directions)) == pytest.approx(expected, rel=1e-4)


def test_quantile_functions_match_their_distributions():
    gamma = compute_gamma_quantiles(np.array([6.0]), np.array([3.0]))
    np.testing.assert_allclose(gamma[0], stats.gamma.ppf(LEVELS, 4, scale=1.5), rtol=2e-3)
    assert integrate_quantiles(gamma)[0] == pytest.approx(6, rel=0.01)
    levels = np.array([0.001, 0.2, 0.5, 0.93])
    logistic = interpolate_quantiles(stats.logistic.ppf(LEVELS)[None], levels)
    np.testing.assert_allclose(logistic[0], stats.logistic.ppf(levels), atol=1e-12)


def test_weights_select_the_expert_that_is_right_at_each_lead_and_follow_actuals(rng):
    leads, y = rng.choice([1, 30], 2000), rng.normal(size=2000)
    quantiles = 3.0 * np.array([leads > 1, leads == 1])[..., None] + NORMAL_QUANTILES
    weights = ExpertWeights.fit(["near", "far"], quantiles, y, leads, 2000)
    assert (np.abs(weights.blend(quantiles, leads)[:, 5]) < 0.2).all()

    weights = ExpertWeights.fit(["near", "far"], quantiles[:, :0], y[:0], leads[:0], 0)
    for row in np.flatnonzero(leads == 1)[:60, None]:
        is_above = weights.blend(quantiles[:, row], leads[row]) > y[row, None]
        weights = weights.update(quantiles[:, row], leads[row], y[row], is_above)
    assert weights.compute_weights(quantiles[:, row], leads[row])[0] > 0.8


def test_calibration_corrects_each_lead_on_any_scale_and_extends_the_last(rng):
    leads, scales = rng.choice([1, 8], 20_000), rng.lognormal(0, 3, 20_000)
    y = scales * np.where(leads == 1, 0.6, 2) * rng.normal(size=20_000)
    quantiles, periods = scales[:, None] * NORMAL_QUANTILES, np.arange(20_000) * 4
    calibration = LeadCalibration.fit(quantiles, y, periods % 7, periods, leads, -np.inf)
    lower, upper = calibration.apply(quantiles, leads)[:, [2, 8]].T
    for lead in (1, 8):
        assert np.mean(((lower <= y) & (y <= upper))[leads == lead]) == pytest.approx(
            0.9, abs=0.015
        )
    np.testing.assert_allclose(
        *(calibration.apply(quantiles, 0 * leads + each) for each in (8, 99))
    )


def test_dependence_recovers_the_copula_that_it_samples(rng):
    expected = ErrorDependence(0.5, 0.1, 0.2, 0.5)
    series, leads = np.arange(20).repeat(8), np.tile(np.arange(1, 9), 20)
    ((rows, scores),) = expected.sample_scores(series, leads, leads, 300, rng)
    columns = series[rows].repeat(300), np.tile(np.arange(300), 160), leads[rows].repeat(300)
    fitted = ErrorDependence.fit(scores.ravel(), np.ones(scores.size), *columns)
    assert vars(fitted) == pytest.approx(vars(expected), abs=0.04)


def test_random_walk_of_just_over_one_cycle_is_not_taken_for_a_season(rng):
    calendar = Calendar("number", 0.0, 1.0, [Season.from_cycle("period", 52)])
    values = rng.normal(size=(200, 63)).cumsum(axis=1)
    local = request_next(make_history(values[:, :55], calendar), 8).local
    assert np.mean(np.abs(values[:, 55:].ravel() - local.means) < 1.645 * local.scales) > 0.8


@pytest.mark.slow
def test_long_slump_does_not_widen_the_forecast(rng):
    values, widths = 200 + rng.normal(0, 5, (3, 120)), []
    for factor in (1, 0.2):
        values[:, 85:102] *= factor
        ensemble = fit_ensemble(make_history(values), 0.1, 0)[0]
        quantiles = ensemble.predict(request_next(ensemble.history, 12)).quantiles
        widths.append(np.mean(quantiles[:, 8] - quantiles[:, 2]))
    assert widths[1] < 1.5 * widths[0]
