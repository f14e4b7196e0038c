"""Rows unlike the calibration rows are still covered, at a sane width, or else are named."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

from evenband import EvenbandError, IntervalRegressor, load

pytestmark = pytest.mark.slow

SEEDS = range(5)
TOWNS = {"Ayr": 0, "Bath": 10, "Cork": 15, "Derby": 100}


def make_homes(seed, n=2800):
    """`rooms` stands in for `area`. Nothing stands in for `town`, nor for `age`."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"area": rng.uniform(40, 200, n), "town": rng.choice([*TOWNS], n)})
    x = x.assign(rooms=x["area"] / 25 + rng.normal(0, 0.3, n), age=rng.uniform(0, 100, n))
    y = x["area"] + x["town"].map(TOWNS) + (x["age"] - 50) ** 2 / 40 + rng.normal(0, 4, n)
    return x[:800], y[:800], x[800:], y[800:]


def evaluate_model(model, x, y):
    """Return the coverage and the mean width."""
    lower, upper = model.predict_interval(x).to_numpy().T
    return np.mean((lower <= y) & (y <= upper)), np.mean(upper - lower)


def make_tree_model(**options):
    regressor = DecisionTreeRegressor(random_state=0)
    return IntervalRegressor("split", estimator=regressor, **options)


@pytest.fixture(scope="module")
def autos():
    return [IntervalRegressor(random_state=seed).fit(*make_homes(seed)[:2]) for seed in SEEDS]


@pytest.mark.parametrize(
    "change", [{"area": None}, {"age": None}, {"town": None}, {"town": "Ely"}], ids=str
)
def test_an_empty_column_or_new_labels_are_covered_as_if_the_column_were_left_out(autos, change):
    results = [
        evaluate_model(m, make_homes(s)[2].assign(**change), make_homes(s)[3])
        for s, m in enumerate(autos)
    ]
    coverage, width = np.mean(results, axis=0)
    x, y, x_new, y_new = make_homes(0)
    without = IntervalRegressor().fit(x.drop(columns=[*change]), y)
    assert coverage >= 0.87 and width < 2 * evaluate_model(without, x_new, y_new)[1]


def test_familiar_rows_keep_their_intervals_whatever_comes_with_them(autos):
    x = make_homes(0)[2][:40]
    novel = x.assign(area=None, town="Ely")
    mixed = autos[0].predict_interval(pd.concat([novel, x], ignore_index=True))
    np.testing.assert_allclose(mixed[40:], autos[0].predict_interval(x))
    np.testing.assert_allclose(mixed[3:4], autos[0].predict_interval(novel[3:4]))


def test_missing_values_scattered_over_many_columns_are_covered_from_few_patterns(rng):
    x = rng.normal(size=(6000, 30))
    y = x @ np.linspace(2, 0.2, 30) + rng.normal(size=len(x))
    model = IntervalRegressor("split", estimator=Ridge()).fit(x[:2000], y[:2000])
    x[rng.random(x.shape) < 0.15] = np.nan
    assert evaluate_model(model, x[2000:], y[2000:])[0] >= 0.88
    assert len(model.model_.adjuster._errors) < 30 + 2**5 * 4


def test_widened_intervals_nest_and_survive_saving(autos, tmp_path):
    x = make_homes(0)[2][:200].assign(town="Ely", age=108.0)
    autos[0].save(tmp_path / "model")
    results = load(tmp_path / "model").predict_interval(x, [0.05, 0.1, 0.5])
    assert results.equals(autos[0].predict_interval(x, [0.05, 0.1, 0.5]))
    assert (np.diff(results.to_numpy()[:, [0, 2, 4, 5, 3, 1]]) >= 0).all()
    assert (np.diff(autos[0].predict_quantiles(x, np.arange(1, 20) / 20)) >= 0).all()


@pytest.mark.parametrize("change", [{"area": np.nan}, {"town": "Ely"}], ids=str)
def test_a_frozen_pipeline_that_imputes_a_missing_value_or_a_new_label_is_widened_too(change):
    x, y, x_new, y_new = make_homes(0)
    steps = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["town"]), (SimpleImputer(), ["area"])
    )
    frozen = FrozenEstimator(make_pipeline(steps, Ridge()).fit(x, y))
    model = IntervalRegressor("split", estimator=frozen).calibrate(x_new[:1000], y_new[:1000])
    assert evaluate_model(model, x_new[1000:].assign(**change), y_new[1000:])[0] >= 0.87


@pytest.mark.parametrize("regressor", [None, RandomForestRegressor(10, random_state=0)])
def test_a_trend_is_covered_a_tenth_of_its_range_past_the_training_rows(regressor):
    results = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 10, (900, 2))
        x[400:, 0] = rng.choice([-1, 11], 500)
        y = 3 * x[:, 0] + rng.normal(size=900)
        model = IntervalRegressor("auto" if regressor is None else "split", estimator=regressor)
        results.append(evaluate_model(model.fit(x[:400], y[:400]), x[400:], y[400:]))
    coverage, width = np.mean(results, axis=0)
    assert coverage >= 0.87 and width < 3 * 3.3


def test_other_units_are_named_with_one_warning_for_the_column(autos):
    x = make_homes(0)[2][:50]
    in_feet = x.assign(area=x["area"] * np.where(np.arange(50) < 25, 10.76, 1))
    with pytest.warns(UserWarning, match="'area' is far outside its training range") as caught:
        bounds = autos[0].predict_interval(in_feet)
    assert len(caught) == 1 and np.ptp(bounds.to_numpy()) < 3 * np.ptp(make_homes(0)[1])
    notes = autos[0].unfamiliar(in_feet)
    assert notes[:25].str.startswith("area is far outside").all() and (notes[25:] == "").all()
    assert autos[0].unfamiliar(x[:1].assign(age=None, town="Ely")).tolist() == [
        "age is empty; town has a value that training seldom or never saw"
    ]


@pytest.mark.parametrize("format_person", [int, "person {}".format])
def test_new_people_are_covered_though_no_groups_were_named(format_person):
    results = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        people = rng.permutation(600).repeat(6)
        x = pd.DataFrame(
            {"person": [*map(format_person, people)], "year": np.tile(np.arange(6), 600)}
        )
        y = rng.normal(0, 3, 600)[people] + x["year"] / 10 + rng.normal(size=len(x))
        results.append(
            evaluate_model(make_tree_model().fit(x[:1800], y[:1800]), x[1800:], y[1800:])[0]
        )
    assert np.mean(results) >= 0.87


def test_a_measurement_between_its_known_values_is_familiar(rng):
    x = pd.DataFrame({"age": rng.integers(20, 70, 1000) * 2})
    model = IntervalRegressor("full").fit(x, x["age"] + rng.normal(0, 30, 1000))
    assert model.unfamiliar(pd.DataFrame({"age": [61]})).tolist() == [""]


def test_fresh_rows_are_covered_after_a_fit_on_rows_that_are_each_there_twice():
    results = []
    for seed in SEEDS:
        x, y, x_new, y_new = make_homes(seed)
        twice = np.tile(np.arange(400), 2)
        model = make_tree_model().fit(x.iloc[twice], y.iloc[twice])
        assert model.n_calibration_ == 99
        results.append(evaluate_model(model, x_new, y_new)[0])
    assert np.mean(results) >= 0.87


def test_rows_that_are_equal_by_chance_are_split_like_any_others(rng):
    x = rng.integers(3, size=(2000, 3))
    y = rng.poisson(1 + x[:, 0])
    model = make_tree_model().fit(x[:1000], y[:1000])
    assert model.n_calibration_ == 199 and model.model_.reference.weights is None
    assert model.calibrate(x[1000:], y[1000:]).n_calibration_ == 1000


def test_large_noisy_groups_are_covered_as_rows_and_as_groups():
    results = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        sizes = np.where(rng.random(1600) < 0.1, 30, 2)
        groups = np.arange(1600).repeat(sizes)
        x, y = rng.normal(size=(len(groups), 1)), rng.normal(0, sizes[groups])
        old = groups < 800
        model = IntervalRegressor("split", estimator=Ridge()).fit(
            x[old], y[old], groups=groups[old]
        )
        results.append(evaluate_model(model, x[~old], y[~old])[0])
    assert np.mean(results) >= 0.87


def test_training_rows_are_refused_as_calibration_rows():
    x, y, x_new, y_new = make_homes(0)
    model = IntervalRegressor("split", estimator=KNeighborsRegressor())
    with pytest.raises(EvenbandError, match="100% of the calibration rows are rows that the model"):
        model.fit(x, y, X_cal=x[:50], y_cal=y[:50])
    with pytest.raises(EvenbandError, match="75% of the calibration rows"):
        model.fit(x, y).calibrate(x, y)
    with pytest.warns(UserWarning, match="199 calibration rows with 15.*use update"):
        model.calibrate(x_new[:15], y_new[:15])


def test_full_gives_a_label_that_training_saw_once_a_width_like_an_unseen_ones():
    x, y, x_new, y_new = make_homes(0)
    x = x.assign(town=x["town"].mask(x.index == 0, "Ely"))
    model = IntervalRegressor("full").fit(x, y, X_cal=x_new[:200], y_cal=y_new[:200])
    once, never = (
        evaluate_model(model, x_new.assign(town=town), y_new)[1] for town in ("Ely", "Rye")
    )
    assert once < 1.5 * never


@pytest.mark.filterwarnings("error")
def test_a_column_that_a_pipeline_ignores_gets_no_warning():
    x, y, x_new, _ = make_homes(0)
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["area"])), Ridge())
    model = IntervalRegressor("split", estimator=pipeline).fit(x, y)
    assert model.predict_interval(x_new.assign(age=1e6)).equals(model.predict_interval(x_new))
