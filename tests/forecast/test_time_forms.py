"""Every ordinary form of time gets the forecast that a column of dates gets."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

from evenband import IntervalRegressor, load
from evenband.commands.app import app
from evenband.forecasting.model import get_forecast
from evenband.tracking.input_columns import describe_input_columns

pytestmark = pytest.mark.slow

MONTH_FORMS = {
    "index": lambda table: table.set_index("date"),
    "index levels": lambda table: (
        table.set_index("date").to_period("M").set_index("shop", append=True)
    ),
    "Jan-12": lambda table: table.assign(date=table["date"].dt.strftime("%b-%y")),
    "year and month": lambda table: pd.concat(
        {"year": table["date"].dt.year, "month": table["date"].dt.month}, axis=1
    ).join(table.drop(columns="date")),
}


def build_panel(seed=0, freq="MS", period_count=54, shops=("north", "south")):
    generator = np.random.default_rng(seed)
    dates = pd.date_range("2012-01-01", periods=period_count, freq=freq, unit="us")
    walks = 100 + generator.normal(2, 2, (period_count, len(shops))).cumsum(axis=0)
    values = walks + np.resize(generator.normal(0, 10, 12), period_count)[:, None]
    columns = {"date": dates.repeat(len(shops)), "shop": shops * period_count}
    return pd.DataFrame(columns | {"y": values.ravel().round()})


def fit_table(table, **options):
    return IntervalRegressor(**options).fit(table.drop(columns="y"), table["y"])


def predict_table(model, table):
    return model.predict_interval(table.drop(columns="y")).to_numpy()


@pytest.fixture(scope="module")
def expected():
    """The intervals from a column of dates, before and after an update."""
    table = build_panel()
    model = fit_table(table[:96])
    before = predict_table(model, table[96:])
    model.update(table[96:100].drop(columns="y"), table["y"][96:100])
    return before, predict_table(model, table[100:])


@pytest.mark.parametrize("form", MONTH_FORMS)
def test_form_gets_the_forecast_of_dates(form, expected, tmp_path):
    table = MONTH_FORMS[form](build_panel())
    X, y = table.drop(columns="y"), table["y"]
    fit_table(table[:96]).save(tmp_path / "model")
    model = load(tmp_path / "model")

    assert model.predict_interval(X[96:]).index.equals(X.index[96:])
    assert model.n_features_in_ == X.shape[1]
    np.testing.assert_allclose(predict_table(model, table[96:]), expected[0])
    future = model.make_future_frame(6)
    assert list(future) == list(X)
    np.testing.assert_allclose(np.sort(model.predict_interval(future), 0), np.sort(expected[0], 0))
    assert model.predict_total(X[96:], by="shop").index.tolist() == ["north", "south"]
    model.update(X[96:100], y[96:100])
    np.testing.assert_allclose(predict_table(model, table[100:]), expected[1])


@pytest.mark.parametrize(
    ("seed", "freq", "period", "pattern"), [(1, "W-MON", "W", "%G-W%V"), (2, "QS", "Q", "%Y%m")]
)
def test_panel_gets_one_forecast_in_any_order_and_as_transactions(seed, freq, period, pattern):
    table, generator = build_panel(seed, freq, 40), np.random.default_rng(seed)
    expected = fit_table(table).forecast(3)
    shuffled = table.sample(frac=1, random_state=seed)
    labelled = shuffled.assign(date=shuffled["date"].dt.strftime(pattern))
    # Each total is split into a sale on every day of its period.
    periods = table["date"].dt.to_period(period)
    day_counts = ((periods + 1).dt.start_time - table["date"]).dt.days
    sales = table.loc[table.index.repeat(day_counts)]
    amounts = [
        generator.multinomial(y, [1 / n] * n) for y, n in zip(table["y"], day_counts, strict=True)
    ]
    sales = sales.assign(
        date=sales["date"] + pd.to_timedelta(sales.groupby(level=0).cumcount(), "D"),
        y=np.concatenate(amounts),
    )

    by_label, by_sale = fit_table(labelled).forecast(3), fit_table(sales, freq=period).forecast(3)

    assert by_label["date"].tolist() == expected["date"].dt.strftime(pattern).tolist()
    pd.testing.assert_frame_equal(by_label.drop(columns="date"), expected.drop(columns="date"))
    pd.testing.assert_frame_equal(by_sale, expected)


def test_commands_read_year_and_month(expected, tmp_path):
    table, model = MONTH_FORMS["year and month"](build_panel()), tmp_path / "model"
    for name, rows in {"history": table[:96], "new": table[96:100], "next": table[100:]}.items():
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    for arguments in (
        ["fit", tmp_path / "history.csv", "--target", "y", "--out", model, "--time=year"],
        ["update", model, tmp_path / "new.csv"],
        ["total", model, tmp_path / "next.csv"],
        ["predict", model, tmp_path / "next.csv", "--out", tmp_path / "out.csv"],
    ):
        CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")[["lower", "upper"]], expected[1])
    assert list(describe_input_columns(load(model).model_.pipeline)) == list(table)[:-1]


@pytest.mark.parametrize("form", ["index", "year and month"])
def test_own_pipeline_sees_only_the_table(form):
    table = MONTH_FORMS[form](build_panel(shops=("north",))).drop(columns="shop").assign(offer=1.0)
    estimator = make_pipeline(StandardScaler(), Ridge())
    model = fit_table(table[:48], method="split", estimator=estimator)
    seen = model.model_.pipeline.estimator.feature_names_in_
    assert seen.tolist() == table.columns.drop("y").tolist()
    assert get_forecast(model.model_).time_column in ("date", "year-month")
    assert np.isfinite(predict_table(model, table[48:])).all()


def test_shuffled_years_do_not_change_the_intervals():
    generator = np.random.default_rng(0)
    years = generator.integers(1995, 2024, 200)
    table = pd.DataFrame({"year": years, "birth_year": generator.integers(1950, 2000, 200)})
    table["y"] = years - 1990 + generator.normal(size=200)
    models = [fit_table(table, method="split", estimator=Ridge(), time=t) for t in (None, False)]
    np.testing.assert_array_equal(*(predict_table(model, table) for model in models))


def test_daylight_saving_keeps_seasons_and_both_repeated_hours():
    times = pd.date_range("2023-10-01", "2023-11-02", freq="h", tz="Europe/Berlin")
    noise = np.random.default_rng(0).normal(0, 1, len(times))
    is_open = (times.hour >= 8) & (times.hour < 17)
    table = pd.DataFrame({"time": times.astype(str), "y": 50 + 30 * is_open + noise})
    model, later = fit_table(table[times < "2023-10-28"]), table[times >= "2023-10-28"]
    assert np.abs(model.predict(later[["time"]]) - later["y"]).max() < 10
    model.update(later[["time"]], later["y"])
    assert get_forecast(model.model_).update_counts.new == len(later)
