"""Several columns of `coverage_by`, and `sample_weight`, through the estimator and the commands."""

import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

from evenband import EvenbandError, IntervalRegressor, audit, load
from evenband.commands.app import app
from evenband.conformal.scores import Scores
from evenband.methods.builtin import METHODS

COLUMNS = ["sex", "region", "age"]


def make_people(rng, row_count):
    X = pd.DataFrame(
        {
            "sex": rng.choice(["f", "m"], row_count),
            "region": rng.choice(["north", "south", "east"], row_count),
            "age": rng.integers(18, 90, row_count),
        }
    )
    scales = 1 + 2 * (X["sex"] == "f") + 3 * (X["region"] == "north") + X["age"] / 30
    return X, rng.normal(0, scales)


def make_biased_sample(rng, row_count):
    """Return rows where x > 0.5 is a fifth as frequent as it is in the uniform population."""
    x = rng.random(row_count)
    x = x[rng.random(row_count) < np.where(x > 0.5, 0.2, 1)]
    return x[:, None], rng.exponential(np.where(x > 0.5, 5, 1)), np.where(x > 0.5, 5.0, 1.0)


def make_band(**parameters):
    zero = DummyRegressor(strategy="constant", constant=0).fit([[0]], [0])
    return IntervalRegressor("split", estimator=FrozenEstimator(zero), **parameters)


def build_linear_network(input_count, output_count):
    return torch.nn.Linear(input_count, output_count)


def find_covered(model, X, y):
    lower, upper = model.predict_interval(X).to_numpy().T
    return (lower <= y) & (y <= upper)


def run_command(arguments):
    result = CliRunner().invoke(app, shlex.split(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["holdout", "cv", "groups"])
def test_every_group_is_covered_and_a_saved_model_agrees(rng, tmp_path, kind):
    (X, y), (X_new, y_new) = make_people(rng, 9000), make_people(rng, 6000)
    model = IntervalRegressor(
        "split", estimator=Ridge(), coverage_by=COLUMNS, cv=3 if kind == "cv" else None
    ).fit(X, y, groups=np.arange(len(y)) // 2 if kind == "groups" else None)
    groups = model.model_.split_models[0].group_rows(X_new)
    is_covered = find_covered(model, X_new, y_new)
    assert len(groups) == 9 and groups.keys() < model.model_.calibration_sizes.keys()
    for rows in groups.values():
        assert is_covered[rows].mean() == pytest.approx(0.905, abs=0.045)
    model.save(tmp_path / "model")
    expected = model.answer(X_new[:20], quantiles=[0.1, 0.5, 0.9], mean=True, over=0)
    actual = load(tmp_path / "model").answer(
        X_new[:20], quantiles=[0.1, 0.5, 0.9], mean=True, over=0
    )
    pd.testing.assert_frame_equal(actual, expected)
    assert (expected["q0.1"] < expected["q0.5"]).all() and (
        expected["q0.5"] < expected["q0.9"]
    ).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "mondrian", "chr", "colombo_log", "full"])
def test_each_kind_of_method_covers_several_columns(rng, method):
    (X, y), (X_new, y_new) = make_people(rng, 2500), make_people(rng, 1500)
    training = None if method in ("auto", "full") else {"max_epochs": 2}
    model = IntervalRegressor(method, coverage_by=["sex", "region"], training=training)
    model.fit(X[:300], y[:300], X_cal=X[300:], y_cal=y[300:])
    is_covered = pd.Series(find_covered(model, X_new, y_new))
    assert all(is_covered.groupby(X_new[name]).mean().min() > 0.86 for name in ("sex", "region"))


@pytest.mark.slow
@pytest.mark.parametrize("network", [None, build_linear_network])
def test_training_by_group_differs_from_q_ctr_only_with_several_groups(rng, network):
    X, y = make_people(rng, 500)
    X["country"] = "uk"

    def predict_bounds(name, column):
        method = replace(METHODS[name], network=network)
        model = IntervalRegressor(method, coverage_by=column, training={"max_epochs": 3})
        return model.fit(X, y).predict_interval(X)

    for column, is_equal in (("country", True), (["sex", "region"], False)):
        bounds = [predict_bounds(name, column) for name in ("q_ctr", "q_ctr_mondrian")]
        assert np.allclose(*bounds, atol=1e-3) == is_equal


def test_a_numeric_column_is_cut_at_its_training_quartiles(rng):
    X, y = pd.DataFrame({"x": np.arange(401.0)}), rng.normal(size=401)
    model = IntervalRegressor("split", estimator=Ridge(), coverage_by="x")
    model.fit(X, y, X_cal=X[::2] + 0.5, y_cal=y[::2] + 1)
    expected = {"(-inf, 100]": 50, "(100, 200]": 50, "(200, 300]": 50, "(300, inf)": 51}
    assert model.model_.calibration_sizes == {None: 201, **expected}
    assert model.calibrate(X[:300] + 0.25, y[:300]).model_.calibration_sizes["(100, 200]"] == 100


def test_a_saved_model_with_a_group_for_each_number_keeps_them(rng, tmp_path, monkeypatch):
    X, y = pd.DataFrame({"store": np.arange(600) % 30}), rng.normal(size=600)
    with monkeypatch.context() as patch:
        patch.setattr("evenband.models.grouping._MAX_UNCUT_VALUES", np.inf)
        model = IntervalRegressor("split", estimator=Ridge(), coverage_by="store").fit(X, y)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.predict_interval(X), model.predict_interval(X))
    assert loaded.calibrate(X, y + 1).model_.calibration_sizes["29"] == 20


def test_update_tracks_each_overlapping_group(rng):
    X, y = make_people(rng, 4000)
    model = IntervalRegressor("split", estimator=Ridge(), coverage_by=COLUMNS)
    model.fit(X[:2000], y[:2000])
    y = np.where(X["region"] == "east", 3 * y, y)
    X_test, y_test = X[3000:].query("region == 'east'"), y[3000:][X["region"][3000:] == "east"]
    assert find_covered(model, X_test, y_test).mean() < 0.6
    for start in range(2000, 3000, 50):
        model.update(X[start : start + 50], y[start : start + 50])
    assert find_covered(model, X_test, y_test).mean() > 0.8


def test_a_small_group_or_an_undetermined_combination_is_unbounded(rng):
    X = pd.DataFrame(
        {"town": ["a"] * 50 + ["b"] * 50 + ["c"] * 3, "region": ["n"] * 50 + ["s"] * 53}
    )
    model = make_band(coverage_by=["town", "region"]).calibrate(X, rng.normal(size=103))
    with pytest.warns(UserWarning, match="Group 'town=c' has fewer than 9"):
        assert np.isinf(model.predict_interval(X[99:101])["upper"]).tolist() == [False, True]
    with pytest.warns(UserWarning, match="1 rows have a combination of 'town'"):
        assert np.isinf(model.predict_interval(X[:1].assign(region="s"))["upper"]).all()


def test_a_column_with_too_many_labels_is_rejected(rng):
    X, y = make_people(rng, 300)
    X["street"] = [f"s{i % 60}" for i in range(300)]
    for columns in ("street", ["sex", "street"]):
        with pytest.raises(EvenbandError, match="column with fewer values"):
            IntervalRegressor("split", estimator=Ridge(), coverage_by=columns).fit(X, y)


@pytest.mark.slow
def test_the_audit_advises_several_columns_and_the_command_runs(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = make_people(rng, 6000)
    X, y = (
        X.drop(columns="age"),
        rng.normal(0, np.where((X["sex"] == "f") | (X["region"] == "north"), 2, 1)),
    )
    X.assign(y=y, w=rng.uniform(1, 2, 6000), lower=-2.3, upper=2.3).to_csv("t.csv", index=False)
    assert (
        "coverage_by=['"
        in audit(X, y, np.full(6000, -2.3), np.full(6000, 2.3)).finding.steps[0].command
    )
    output = run_command("audit t.csv --target y --weight w")
    command = output[output.index("evenband fit") + 9 : output.index("--out MODEL") + 11]
    assert command.count("--coverage-by") == 2 and "--weight w" in command
    output = run_command(command)
    assert "weighted by w" in output and "region=north:" in output and "sex=f:" in output
    assert "w" not in load("MODEL").feature_names_in_
    X.assign(y=y + 0.01, w=np.r_[2, np.ones(5999)]).to_csv("new.csv", index=False)
    assert "Calibrated on 3,000 rows" in run_command("calibrate MODEL new.csv --weight w")


def test_the_test_row_has_the_maximum_weight():
    weights = np.r_[np.full(20, 0.5), np.ones(9)]
    scores = Scores(np.arange(1.0, 30), sample_weights=weights)
    assert [scores.compute_threshold(alpha) for alpha in (0.5, 0.1, 0.04)] == [20, 28, np.inf]


@pytest.mark.parametrize("group_weights", [None, np.full(58, 0.5)])
def test_scores_with_weights_of_one_equal_unweighted_ones(rng, group_weights):
    values, levels = rng.normal(size=58), np.linspace(0.01, 0.99, 99)
    np.testing.assert_array_equal(
        Scores(values, group_weights, np.ones(58)).compute_quantile(levels),
        Scores(values, group_weights).compute_quantile(levels),
    )


def test_weights_of_one_and_zero_select_rows(rng):
    X, y = make_people(rng, 400)
    model = IntervalRegressor("split", estimator=Ridge())
    expected = model.fit(X[:300], y[:300]).answer(X, mean=True)
    actual = model.fit(X, y, sample_weight=np.arange(400) < 300).answer(X, mean=True)
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize(
    "estimator", [DummyRegressor(), make_pipeline(StandardScaler(), DummyRegressor())]
)
def test_inverse_probability_weights_restore_coverage_and_the_mean(rng, estimator, cv):
    X, y, weights = make_biased_sample(rng, 60_000)
    X_new = rng.random((5000, 1))
    y_new = rng.exponential(np.where(X_new[:, 0] > 0.5, 5, 1))
    model = IntervalRegressor("split", estimator=estimator, cv=cv)
    assert find_covered(model.fit(X, y), X_new, y_new).mean() < 0.82
    model.fit(X, y, sample_weight=weights)
    assert find_covered(model, X_new, y_new).mean() == pytest.approx(0.9, abs=0.025)
    assert model.predict(X_new[:1])[0] == pytest.approx(3, rel=0.05)
    assert model.predict_total(X_new[:500])["prediction"].item() == pytest.approx(1500, rel=0.08)


def test_the_audit_measures_the_weighted_population(rng):
    X, y, weights = make_biased_sample(rng, 4000)
    upper = np.full(len(y), 3.6)
    assert audit(X, y, upper=upper, alpha=0.15).coverage > 87
    result = audit(X, y, upper=upper, alpha=0.15, sample_weight=weights)
    assert result.coverage == pytest.approx(100 * np.average(y <= 3.6, weights=weights), abs=0.05)
    assert result.count.dispersion == pytest.approx(np.mean(weights**2) / np.mean(weights) ** 2)
    assert result.verdict == "do not trust" and result.segments[0].description.startswith("x0 over")


@pytest.mark.parametrize(
    ("parameters", "weights", "message"),
    [
        ({}, np.r_[-1, np.ones(199)], "negative in 1 of 200"),
        ({}, np.r_[np.nan, np.ones(199)], "sample_weight is missing"),
        ({}, np.zeros(200), "zero in every row"),
        ({}, np.ones(5), "each of the 200 rows"),
        ({}, 2.0 ** np.arange(200), "cap the largest weights"),
        ({"estimator": KNeighborsRegressor()}, np.arange(200), "takes no sample_weight"),
        ({"method": "full", "estimator": None}, np.arange(200), "auto"),
        ({"time": "t"}, np.arange(200), "time=False"),
    ],
)
def test_unusable_weights_are_rejected(rng, parameters, weights, message):
    X, y = pd.DataFrame({"t": np.arange(200.0)}), rng.normal(size=200)
    with pytest.raises(EvenbandError, match=message):
        IntervalRegressor(**{"method": "split", "estimator": Ridge()} | parameters).fit(
            X, y, weights
        )
