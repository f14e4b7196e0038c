"""Quantiles, several levels at once, and CV+."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from evenband import EvenbandError, IntervalRegressor, load
from evenband.conformal.rank import compute_rank
from evenband.models.dataset import Dataset

QUICK = {"max_epochs": 10, "learning_rate": 0.02}
LEVELS = [0.05, 0.2, 0.45, 0.5, 0.8, 0.95]
MODELS = {
    "auto": IntervalRegressor(),
    "split": IntervalRegressor("split", training=QUICK),
    "band": IntervalRegressor("split", estimator=Ridge()),
    "lacp": IntervalRegressor("lacp", training=QUICK),
    "mondrian": IntervalRegressor("mondrian", training=QUICK),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_holding_out_each_row_in_turn_bounds_exactly_the_rank_on_each_side(name, table):
    model = MODELS[name].fit(table.x[:300], table.y[:300]).model_
    x, y = table.x[300:340].clip(table.x[:300].min(0), table.x[:300].max(0)), table.y[300:340]
    held = np.zeros(len(LEVELS), int)
    for i in range(40):
        others = model.calibrate(Dataset.parse(model.pipeline, np.delete(x, i, 0), np.delete(y, i)))
        # Widening for a row past the training range could only add to the count.
        (actual,) = others.base.predict(others.pipeline.parse_frame(x[i : i + 1])).quantiles(
            np.array(LEVELS)
        )
        held += np.where(np.array(LEVELS) >= 0.5, y[i] <= actual, y[i] >= actual)
    assert held.tolist() == [compute_rank(39, round(min(q, 1 - q), 9)) for q in LEVELS]


@pytest.mark.parametrize("name", ["auto", "band"])
def test_counts_and_zeros_stay_exact_and_quantiles_never_cross(name, rng):
    x = rng.normal(size=(5000, 2))
    y = rng.poisson(np.exp(x[:, 0]))
    model = MODELS[name].fit(x[:500], y[:500], X_cal=x[500:2500], y_cal=y[500:2500])
    actual = model.predict_quantiles(x[2500:].clip(-2.5, 2.5), LEVELS).to_numpy()
    assert (actual == actual.round()).all() and actual.min() == 0 and (np.diff(actual) >= 0).all()
    # Three standard errors.
    assert np.mean(y[2500:] <= actual[:, -1]) > 0.93 and np.mean(y[2500:] >= actual[:, 0]) > 0.93


def test_each_group_has_its_own_quantiles_and_a_small_one_has_none(rng):
    x = pd.DataFrame({"g": np.repeat(["quiet", "loud", "few"], [2000, 2000, 40])})
    y = rng.normal(0, np.where(x["g"] == "loud", 10, 1))
    model = IntervalRegressor("split", estimator=Ridge(), coverage_by="g").fit(x, y)
    with pytest.warns(UserWarning, match="Group 'few' of 'g' has fewer than 19"):
        actual = model.predict_quantiles(x.drop_duplicates(), 0.95)[0.95].tolist()
    assert actual == pytest.approx([1.64, 16.4, np.inf], rel=0.15)


def test_what_cannot_be_given_is_refused_with_the_remedy(table):
    with pytest.raises(EvenbandError, match="fit one of these: auto, split, lacp, mondrian"):
        IntervalRegressor("full").fit(table.x, table.y).predict_quantiles(table.x, 0.5)
    model = MODELS["band"].fit(table.x, table.y)
    with pytest.raises(EvenbandError, match=r"at 0\.999 requires at least 999 calibration rows"):
        model.predict_quantiles(table.x, [0.5, 0.999])
    with pytest.raises(EvenbandError, match=r"give levels such as 0\.5"):
        model.predict_quantiles(table.x, [5, 95])
    with pytest.warns(UserWarning, match=r"Did you mean alpha = 0\.1,"):
        model.predict_interval(table.x, 0.9)


def test_several_levels_equal_each_by_itself(table):
    model = MODELS["band"].fit(table.x, table.y)
    together = model.predict_interval(table.x, [0.2, 0.05])
    assert all(together[a].equals(model.predict_interval(table.x, a)) for a in (0.2, 0.05))


def test_cv_is_the_order_statistic_of_every_rows_own_bound(table):
    x, y, new = table.x[:150], table.y[:150], table.x[:150].mean(0) + table.x[150:160] / 100
    model = IntervalRegressor("split", estimator=Ridge(), cv=5).fit(x, y)
    assert model.n_calibration_ == 150
    centres, errors = [], []
    for fold in model.model_.folds:
        errors.append(fold.reference.y - fold.predict(fold.reference.frame).point)
        centres.append(np.tile(fold.predict(fold.pipeline.parse_frame(new)).point[:, None], 30))
    centres, errors, k = np.hstack(centres), np.concatenate(errors), compute_rank(150, 0.1)
    expected = [np.sort(centres - abs(errors))[:, -k], np.sort(centres + abs(errors))[:, k - 1]]
    np.testing.assert_allclose(model.predict_interval(new).T, expected)
    signed = np.sort(centres + errors)
    np.testing.assert_allclose(model.predict_quantiles(new, [0.1, 0.9]), signed[:, [-k, k - 1]])


@pytest.mark.parametrize("method", ["auto", "full", "chr", "q_ctr"])
@pytest.mark.slow
def test_cv_covers_nests_and_survives_saving_with_groups(method, table, tmp_path):
    training = None if method in ("auto", "full") else QUICK
    model = IntervalRegressor(method, cv=3, training=training)
    model.fit(table.x[:400], table.y[:400], groups=np.arange(400) // 2).save(tmp_path / "model")
    actual = load(tmp_path / "model").predict_interval(table.x[400:], [0.1, 0.3])
    assert actual.equals(model.predict_interval(table.x[400:], [0.1, 0.3]))
    assert (np.diff(actual.to_numpy()[:, [0, 2, 3, 1]]) >= -1e-9).all()
    # Three standard errors of 200 groups and 700 new rows.
    assert pd.Series(table.y[400:]).between(*actual[0.1].T.to_numpy()).mean() > 0.83


def test_cv_needs_enough_rows_in_each_fold_and_no_others(table):
    model = IntervalRegressor("full", cv=5)
    with pytest.raises(EvenbandError, match="at least 9 independent rows in each fold"):
        model.fit(table.x[:40], table.y[:40])
    with pytest.raises(EvenbandError, match="leave out X_cal"):
        model.fit(table.x[:99], table.y[:99], X_cal=table.x[99:], y_cal=table.y[99:])
