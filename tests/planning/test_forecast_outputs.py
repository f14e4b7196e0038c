"""The command on a saved model, the plot, the page and the served model."""

import io
import json
import sys
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from browser import WIDTHS, inspect_page

from evenband import EvenbandError
from evenband.forecasting.future import build_future_rows
from evenband.forecasting.state import UpdateCounts
from evenband.reporting.forecast_verdict import get_backtest, judge_forecast

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:1 series had no actual")]

ANSWERS = ["prediction", "lower", "upper", "q0.95"]


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model")


@pytest.mark.usefixtures("saved")
def test_the_command_prints_the_forecast_and_the_totals(model, run_forecast, tmp_path):
    rows = model.make_future_frame(7).assign(offer=False)
    rows[["day", "store", "offer"]].to_csv(tmp_path / "offers.csv", index=False, sep=";")
    arguments = "model --horizon 7 --future offers.csv --quantiles 0.95"
    streams = run_forecast(arguments)
    expected = model.forecast(7, rows, [0.95])[ANSWERS]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(streams.out))[ANSWERS], expected)
    assert "not forecast: 'closed'" in streams.err and "known only in the past" not in streams.err
    totals = pd.read_csv(io.StringIO(run_forecast(f"{arguments} --total").out))
    expected = model.predict_total(rows, by="store", quantiles=[0.95])
    np.testing.assert_allclose(totals[ANSWERS], expected)


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target sold", "--target applies only to a table"),
        ("--quantiles 95", "give levels such as"),
        ("--out a.csv --report a.csv", "must name different paths"),
        ("--report model", "Give --report a file name"),
        ("--future absent.csv", "does not exist"),
    ],
)
def test_bad_options_name_their_cause(run_forecast, arguments, message):
    assert message in run_forecast(f"model --horizon 7 {arguments}", status=1).err


def test_labels_stay_text_in_the_workbook_and_the_page(sales, run_forecast, tmp_path):
    sales.replace({"north": "12"}).to_csv(tmp_path / "sales.csv", index=False)
    run_forecast("sales.csv --target sold --horizon 7 --out plan.xlsx --report plan.html --save m")
    cells = [row[0] for row in openpyxl.load_workbook(tmp_path / "plan.xlsx").active][1::7]
    assert [cell.value for cell in cells] == ["007", "12", "<b>$x^$</b>", "=1+1"]
    assert {cell.data_type for cell in cells} == {"s"} and (tmp_path / "m" / "model.json").exists()
    page = (tmp_path / "plan.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;$x^$&lt;/b&gt;" in page and "<b>$x" not in page
    headings = [
        "in a backtest",
        "seasonal naive",
        "The total",
        "The largest",
        "worst",
        "have ended",
    ]
    positions = [page.index(heading) for heading in headings]
    assert positions == sorted(positions)
    assert inspect_page(page, tmp_path) == {width: [] for width in WIDTHS}


def test_the_plot_shows_the_history_and_the_forecast(model, sales):
    figure = model.plot_forecast(7)
    titles = [axes.get_title("left") for axes in figure.axes]
    assert titles == ["Total of 4 series", "north", "007", "=1+1", "<b>$x^$</b>"]
    (axes,) = model.plot_forecast(7, series="north").axes
    history, point = (line.get_ydata() for line in axes.lines[:2])
    expected = model.forecast(7).query("store == 'north'")
    np.testing.assert_array_equal(history, sales.query("store == 'north'")["sold"][-len(history) :])
    np.testing.assert_array_equal(point, expected["prediction"])
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == expected["upper"].max()
    with pytest.raises(EvenbandError, match="'closed', which is unknown or has ended"):
        model.plot_forecast(7, series="closed")


@pytest.mark.parametrize(
    ("coverage", "naive_width", "horizon", "miss_count", "expected"),
    [
        (0.9, 100, 7, 0, "Trust this forecast."),
        (0.7, 100, 7, 0, "Do not trust"),
        (0.9, 0.1, 7, 0, "seasonal naive's scored better"),
        (0.9, 100, 500, 0, "Trust this forecast up to"),
        (0.9, 100, 7, 20, "Do not trust"),
    ],
)
def test_the_verdict_follows_the_evidence(
    model, coverage, naive_width, horizon, miss_count, expected
):
    fitted, future = model.model_, build_future_rows(model.model_, horizon)
    backtest = get_backtest(fitted, future)
    y, is_covered = backtest.actuals[:, None], np.arange(len(backtest.leads)) % 10 < 10 * coverage
    bounds = y + np.where(is_covered[:, None], [-1, 1], [0.01, 2])
    backtest = replace(backtest, bounds=bounds, naive_bounds=y + np.array([0, naive_width]))
    forecast = replace(
        fitted.forecast,
        forecaster=replace(fitted.forecast.forecaster, past_only_backtest=backtest),
        update_counts=UpdateCounts(evaluated=2 * miss_count, above=miss_count),
    )
    assert expected in judge_forecast(replace(fitted, forecast=forecast), future).headline


def test_a_served_model_takes_a_horizon(model, tmp_path, monkeypatch):
    import mlflow
    from mlflow.pyfunc.scoring_server import invocations

    from evenband.tracking.user_model import register_model

    monkeypatch.setattr(sys, "path", [*sys.path])
    register_model(model.model_, "sales", {}, tmp_path)
    pyfunc = mlflow.pyfunc.load_model(str(*tmp_path.glob("data/mlartifacts/*/artifacts/model")))

    def post(records, **params):
        body = json.dumps({"dataframe_records": records, "params": params})
        result = invocations(body, "application/json", pyfunc, pyfunc.metadata.get_input_schema())
        return pd.DataFrame(json.loads(result.response)["predictions"])

    result = post([], horizon=2, quantiles="0.95")
    np.testing.assert_allclose(result[ANSWERS], model.forecast(2, quantiles=[0.95])[ANSWERS])
    assert result["store"][0] == "007" and result["day"][0].startswith("2024-04-30")
    offers = [{"day": "2024-04-30", "offer": True}]
    np.testing.assert_allclose(post(offers, horizon=1)["upper"], model.forecast(1, offers)["upper"])
    assert len(post([], horizon=2, total=True)) == 4
    with pytest.raises(mlflow.MlflowException, match="cannot combine horizon with mean"):
        post([], horizon=2, mean=True)


def test_totals_accept_an_array_of_labels_for_shuffled_rows(model):
    rows = model.make_future_frame(3)[::-1]
    totals = model.predict_total(rows, by=rows["store"].to_numpy())
    np.testing.assert_array_equal(totals, model.predict_total(rows, by="store"))
