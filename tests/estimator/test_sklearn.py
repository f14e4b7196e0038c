"""The estimator among scikit-learn's tools."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

from evenband import EvenbandError, IntervalRegressor
from evenband.conformal.splitting import split_train_calibration

QUICK = {"max_epochs": 30, "learning_rate": 0.02}


@parametrize_with_checks(
    [IntervalRegressor(alpha=0.5), IntervalRegressor("split", 0.5, estimator=Ridge())],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": (
            "A weight is not a repeat count: a weighted row is one calibration score, the test "
            "row has the maximum weight, and the random holdout depends on the number of rows."
        )
    },
)
@pytest.mark.slow
def test_estimator_checks(estimator, check):
    check(estimator)


def coverage(model, x, y):
    bounds = model.predict_interval(x)
    return np.mean((bounds["lower"] <= y) & (y <= bounds["upper"]))


@pytest.mark.slow
def test_it_is_cloned_and_cross_validated(houses):
    model = clone(IntervalRegressor("split", estimator=Ridge(), bounds=(-1e6, None)))
    scores = cross_val_score(model, houses.drop(columns="price"), houses["price"], scoring=coverage)
    assert scores.mean() == pytest.approx(0.9, abs=0.07)
    with pytest.raises(NotFittedError):
        model.predict(houses)


@pytest.mark.parametrize("method", ["q_ctr", "lacp"])
def test_the_targets_units_change_nothing_else(table, method):
    def bounds(y):
        model = IntervalRegressor(method, training={"max_epochs": 5}).fit(table.x, y)
        return model.predict_interval(table.x).to_numpy()

    np.testing.assert_allclose(
        (bounds(1e9 + 1e4 * table.y) - 1e9) / 1e4, bounds(table.y), atol=1e-3
    )


@pytest.mark.slow
def test_a_supervised_preprocessor_sees_no_calibration_row(rng):
    x, y = rng.normal(size=(3000, 1500)), rng.normal(size=3000)
    best = SelectKBest(f_regression, k=40)
    model = IntervalRegressor("split", estimator=Ridge(), preprocessor=best).fit(x[:400], y[:400])
    changed = y[:400].copy()
    changed[split_train_calibration(400, None, [], 0.1, 0)[1]] += 5
    again = clone(model).fit(x[:400], changed)
    np.testing.assert_array_equal(again.predict(x), model.predict(x))
    assert coverage(model, x[400:], y[400:]) > 0.82 and not hasattr(best, "scores_")


@pytest.mark.slow
def test_a_pipeline_or_a_frozen_model_gets_the_rows_as_they_are(houses):
    steps = make_column_transformer((OneHotEncoder(), ["region"]), ("passthrough", ["rooms"]))
    pipeline, x, y = make_pipeline(steps, Ridge()), houses.drop(columns="price"), houses["price"]
    assert np.isfinite(IntervalRegressor("split", estimator=pipeline).fit(x, y).predict(x)).all()
    frozen = FrozenEstimator(pipeline.fit(x[:200], y[:200]))
    model = IntervalRegressor("colombo", estimator=frozen, training=QUICK)
    model.fit(x[:200], y[:200], X_cal=x[200:], y_cal=y[200:])
    np.testing.assert_array_equal(model.predict(x.iloc[:, ::-1]), pipeline.predict(x))


@pytest.mark.parametrize("method", ["lacp", "q_ctr"])
def test_widths_around_an_overfitting_model_follow_the_noise(table, method):
    forest = RandomForestRegressor(10, random_state=0)
    model = IntervalRegressor(method, estimator=forest, training=QUICK).fit(table.x, table.y)
    widths = np.diff(model.predict_interval([[-1.5, 5, -3], [1.5, 5, -3]]))
    assert widths[1] > 2 * widths[0]


def test_each_group_gets_its_guarantee_though_one_is_rare(rng):
    x = pd.DataFrame({"kind": np.where(np.arange(4000) % 25, "common", "rare")})
    y = rng.normal(0, np.where(x["kind"] == "rare", 20, 1))
    model = IntervalRegressor("split", estimator=Ridge(), coverage_by="kind").fit(x, y)
    assert model.model_.calibration_sizes["rare"] == 39
    assert coverage(model, x[:1].loc[[0] * 5000], rng.normal(0, 20, 5000)) > 0.78


def test_recalibrating_follows_a_shift_without_training(table):
    model = IntervalRegressor("cqr", training=QUICK).fit(table.x[:500], table.y[:500])
    predictor = model.model_.split_models[0].predictor
    model.calibrate(table.x[500:800], table.y[500:800] + 30)
    assert model.model_.split_models[0].predictor is predictor
    assert coverage(model, table.x[800:], table.y[800:] + 30) > 0.82


@pytest.mark.slow
def test_one_text_cell_among_numbers_is_noted_at_fit_and_named_at_prediction(houses):
    x = houses.drop(columns="price").astype({"rooms": str})
    x.loc[7, "rooms"] = "3 or 4"
    model = IntervalRegressor("full").fit(x, houses["price"])
    # The note is saved with the model, so it does not quote a rare cell.
    assert model.columns_.loc["rooms"].tolist() == [
        "number",
        "text with or without a value is a label",
    ]
    with pytest.raises(EvenbandError, match="Column 'rooms', row 7: '3 or 4' is not a number"):
        model.fit(houses.drop(columns="price"), houses["price"]).predict(x)
