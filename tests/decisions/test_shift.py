"""`detect_shift`: its false alarms, its power and the columns that it names."""

import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from evenband import EvenbandError, IntervalRegressor
from evenband.commands.app import main


def make_rows(rng, row_count):
    frame = pd.DataFrame(rng.normal(size=(row_count, 8)), columns=list("abcdefgh"))
    return frame.assign(
        a=frame["a"].mask(rng.random(row_count) < 0.05),
        town=[f"town {i}" for i in rng.zipf(1.5, row_count)],
        rooms=rng.integers(1, 5, row_count),
    )


def fit_model(rng):
    X = make_rows(rng, 1500)
    return IntervalRegressor("split", estimator=Ridge()).fit(X, X["b"] + rng.normal(size=1500))


# The best classifier has an AUC of about 0.7 for each.
SHIFTS = {
    "one column": lambda x: x.assign(b=x["b"] + 0.74),
    "spread over columns": lambda x: x.assign(**{name: x[name] + 0.28 for name in "bcdefgh"}),
    "correlation": lambda x: x.assign(c=0.7 * x["b"] + 0.714 * x["c"]),
}


@pytest.mark.slow
def test_false_alarms_and_power(rng):
    alarms = {name: [] for name in ("none", *SHIFTS)}
    for model in [fit_model(rng) for _ in range(10)] * 2:
        rows = make_rows(rng, 1000)
        for name, results in alarms.items():
            results.append(model.detect_shift(SHIFTS.get(name, lambda x: x)(rows)).is_shifted)
    # At a rate of 5%, more than three alarms in 20 has a probability under 2%.
    assert sum(alarms.pop("none")) <= 3
    assert all(sum(results) >= 19 for results in alarms.values()), alarms


def test_the_shifted_columns_are_named(rng):
    model, rows = fit_model(rng), make_rows(rng, 500)
    result = model.detect_shift(rows.assign(town="elsewhere", c=rows["c"] + 1))
    assert result.is_shifted and result.columns == ["town", "c"] and result.auc > 0.95
    with pytest.raises(EvenbandError, match="requires 20 rows or more; got 5"):
        model.detect_shift(rows[:5])


@pytest.mark.parametrize("offset", [0, 2])
@pytest.mark.slow
def test_the_predict_command_warns_only_of_a_clear_shift(offset, rng, tmp_path, capsys):
    fit_model(rng).save(tmp_path / "model")
    rows = make_rows(rng, 300)
    rows.assign(c=rows["c"] + offset).to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(SystemExit):
        main(["predict", str(tmp_path / "model"), str(tmp_path / "new.csv")])
    message = capsys.readouterr().err
    assert ("calibration rows in 'c'" in message and "evenband calibrate" in message) == bool(
        offset
    )
