"""Boxes for several targets, through Python, the commands and the server."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from evenband import EvenbandError, IntervalRegressor, load
from evenband.commands.app import main

NAMES = ["heating", "cooling", "light"]


def make_data(row_count, correlation=0.9, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"a": rng.uniform(0, 1, row_count), "b": rng.integers(0, 3, row_count)})
    shared, separate = rng.normal(size=(row_count, 1)), rng.normal(size=(row_count, 3))
    noise = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * separate
    return X, pd.DataFrame((X[["a"]].to_numpy() + noise) * [1, 100, 0.01], columns=NAMES)


def make_model(**parameters):
    return IntervalRegressor("split", estimator=Ridge(), **parameters)


def is_inside(boxes, Y):
    return (
        boxes.xs("lower", axis=1, level="bound").le(Y)
        & boxes.xs("upper", axis=1, level="bound").ge(Y)
    ).all(axis=1)


@pytest.mark.parametrize("correlation", [0, 0.9])
@pytest.mark.slow
def test_leaving_out_each_row_in_turn_covers_at_least_the_level(correlation):
    X, Y = make_data(141, correlation)
    X = X.assign(a=X["a"].clip(0.1, 0.9))
    model, hit_count = make_model(alpha=0.2).fit(X[:100], Y[:100]), 0
    for index in range(100, 141):
        model.calibrate(X[100:].drop(index), Y[100:].drop(index))
        hit_count += is_inside(model.predict_interval(X.loc[[index]]), Y.loc[[index]]).item()
    assert 0.8 * 41 <= hit_count <= 0.9 * 41


def test_dependent_targets_get_a_narrower_box_than_bonferronis():
    X, Y = make_data(15_000)
    model = make_model().fit(X[:10_000], Y[:10_000])
    boxes = model.predict_interval(X[10_000:])
    assert boxes.columns.tolist() == [(name, end) for name in NAMES for end in ("lower", "upper")]
    assert 0.88 < is_inside(boxes, Y[10_000:]).mean() < 0.92
    for name, estimator in zip(NAMES, model.estimators_, strict=True):
        bonferroni = estimator.predict_interval(X[10_000:], 0.1 / 3)
        assert np.diff(boxes[name]).mean() < 0.92 * np.diff(bonferroni).mean()


@pytest.mark.parametrize("parameters", [{"cv": 3}, {"coverage_by": "b"}], ids=str)
def test_other_calibrations_use_bonferronis_level(parameters):
    X, Y = make_data(900)
    model = make_model(**parameters).fit(X, Y)
    expected = model.estimators_[1].predict_interval(X[:5], 0.1 / 3 + 1e-15)
    np.testing.assert_array_equal(model.predict_interval(X[:5])["cooling"], expected)


def test_each_result_has_a_level_of_targets_and_survives_saving(tmp_path):
    X, Y = make_data(600)
    model = make_model().fit(X[:400], Y[:400], X_cal=X[400:], y_cal=Y[400:][NAMES[::-1]])
    model.save(tmp_path / "model")
    loaded, single = load(tmp_path / "model"), make_model()
    single.fit(X[:400], Y["light"][:400], X_cal=X[400:], y_cal=Y["light"][400:])
    assert loaded.predict_interval(X, [0.1, 0.2]).equals(model.predict_interval(X, [0.1, 0.2]))
    np.testing.assert_array_equal(loaded.predict(X)[:, 2], single.predict(X))
    assert loaded.predict_quantiles(X, 0.9)["light"].equals(single.predict_quantiles(X, 0.9))
    assert loaded.predict_total(X)["light"].equals(single.predict_total(X))
    with pytest.raises(EvenbandError, match="one of estimators_"):
        loaded.sample(X)


def test_too_few_calibration_rows_and_a_wrong_shape_are_errors():
    X, Y = make_data(60)
    model = make_model().fit(X, Y)
    with pytest.raises(EvenbandError, match=r"3 targets at alpha=0\.1 require at least 29"):
        model.predict_interval(X)
    with pytest.raises(EvenbandError, match="y must have 3 columns"):
        model.update(X, Y.to_numpy()[:, :2])


@pytest.mark.slow
def test_commands_and_server_give_the_same_box(tmp_path, monkeypatch):
    from evenband.tracking.serving import open_model

    def run_command(line):
        with pytest.raises(SystemExit) as exit_info:
            main(line.split())
        assert exit_info.value.code == 0

    monkeypatch.chdir(tmp_path)
    X, Y = make_data(600)
    X[:400].join(Y[NAMES[:2]]).to_csv("train.csv", index=False, sep=";", decimal=",")
    X[400:].join(Y[NAMES[:2]]).to_csv("new.csv", index=False)
    run_command("fit train.csv --target heating --target cooling --out model")
    run_command("calibrate model new.csv")
    run_command("predict model new.csv --out boxes.csv")
    run_command("total model new.csv --out totals.csv")
    model = load("model")
    assert list(model.feature_names_in_) == ["a", "b"]
    expected = model.predict_interval(X[400:])["cooling", "upper"]
    served = open_model("model", [])(X[400:], {})
    np.testing.assert_allclose(pd.read_csv("boxes.csv")["cooling_upper"], expected)
    np.testing.assert_allclose(served["cooling_upper"], expected)
    assert "heating_lower" in pd.read_csv("totals.csv")
    run_command("update model new.csv")
    assert load("model").estimators_[1].model_.forecast.update_counts.new == 200
