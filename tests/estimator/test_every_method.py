"""The estimator's contract, for every method, on a table with every kind of column."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from evenband import EvenbandError, IntervalRegressor, load
from evenband.methods.builtin import METHODS
from evenband.methods.interface import get_abilities

pytestmark = pytest.mark.slow

AROUND_A_MODEL = [name for name, method in METHODS.items() if get_abilities(method).estimator]
CASES = [*((name, False) for name in METHODS), *((name, True) for name in AROUND_A_MODEL)]


@pytest.fixture(scope="module")
def x(houses):
    return houses.drop(columns="price").set_axis(houses.index[::-1] + 1000)


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case[0] + " around" * case[1])
def model(request, x, houses):
    name, wraps = request.param
    trains = get_abilities(METHODS[name]).training and (name, wraps) != ("split", True)
    model = IntervalRegressor(
        name,
        estimator=Ridge() if wraps else None,
        training={"max_epochs": 6, "learning_rate": 0.02} if trains else None,
    )
    return model.fit(x[:250], houses["price"][:250])


def test_intervals_nest_and_keep_the_index(model, x, houses):
    wide, narrow = (model.predict_interval(x[250:], alpha) for alpha in (None, 0.2))
    assert list(wide) == ["lower", "upper"] and wide.index.equals(x.index[250:])
    assert (wide["lower"] <= narrow["lower"]).all() and (narrow["upper"] <= wide["upper"]).all()
    y = houses["price"][250:].to_numpy()
    assert np.isfinite(model.predict(x)).all()
    if model.estimator is not None:
        assert model.score(x[250:], y) > 0.7


def test_it_covers_the_share_of_its_calibration_rows_that_the_rank_sets(model):
    """With the exact rank, this leaves no room for chance. `full` refits on each row instead."""
    rows, y = model.model_.reference.frame, model.model_.reference.y
    # This is before any widening of the rows that are unfamiliar by chance.
    lower, upper = model.model_.split_models[0].predict(rows).interval(0.1)
    bounds = model.predict_interval(rows)
    assert (bounds["lower"] <= lower).all() and (upper <= bounds["upper"]).all()
    hits = np.count_nonzero((lower <= y) & (y <= upper))
    assert len(y) == 59 and hits >= 54
    # CHR's scores are whole levels, which can tie.
    assert hits == 54 or model.method in ("full", "chr")


def test_batch_dependence(model, x, rng):
    together, order = model.predict_interval(x), rng.permutation(len(x))
    alone = pd.concat([model.predict_interval(x[i : i + 1]) for i in (0, 17, 23)])
    for other in (alone, model.predict_interval(x.iloc[order])):
        np.testing.assert_allclose(other, together.loc[other.index], rtol=1e-12, atol=1e-9)


def test_categories(model, x):
    new = x[:5].assign(region=["Atlantis", None, "north ", "NORTH", "North"], area=np.nan, rooms=2)
    bounds = model.predict_interval(new)
    assert not bounds.isna().any(axis=None)
    other = new.iloc[:, ::-1].rename(columns=str.upper).assign(note="extra")
    pd.testing.assert_frame_equal(model.predict_interval(other), bounds)


def test_missing_column(model, x):
    with pytest.raises(EvenbandError, match="no column 'rooms'"):
        model.predict_interval(x.drop(columns="rooms"))


def test_persistence(model, x, tmp_path):
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    pd.testing.assert_frame_equal(
        loaded.predict_interval(x), model.predict_interval(x), check_exact=True
    )
    assert loaded.calibrate(x[:19], np.arange(19)).n_calibration_ == 19
