"""A user's tables in time order, in groups and as a panel, from the file to the registry."""

import mlflow
import numpy as np
import pandas as pd
import pytest

from evenband.commands.app import main

pytestmark = pytest.mark.slow

PARAMETERS = {
    "mlflow.model_prefix": "main.ml.",
    "tables.sales.path": "sales.csv",
    "tables.sales.target": "units",
    "tables.sales.time": "week",
    "tables.visits.path": "visits.csv",
    "tables.visits.target": "cost",
    "tables.visits.groups": "patient",
    "coverage_by.visits": "age+ward",
    "tables.stock.path": "stock.csv",
    "tables.stock.target": "units",
    "tables.stock.time": "quarter",
    "tables.stock.series": "part",
    "tables.stock.horizon": 3,
    "tables.stock.season": 4,
}


@pytest.fixture(scope="module")
def finished(shared_project):
    rng = np.random.default_rng(0)
    sales = pd.DataFrame({"week": np.arange(50).repeat(6), "price": rng.random(300)})
    sales["units"] = 5000 + 100 * sales["week"] - 900 * sales["price"] + rng.normal(0, 100, 300)
    sales.sample(frac=1, random_state=0).to_csv(shared_project.path / "sales.csv", index=False)
    visits = pd.DataFrame({"patient": rng.integers(200, size=600), "age": rng.random(600)})
    visits["cost"] = 1000 * (visits["age"] + rng.normal(size=200)[visits["patient"]])
    visits["ward"] = np.where(visits["patient"] % 2, "east", "west")
    visits.to_csv(shared_project.path / "visits.csv", index=False)
    quarters = pd.date_range("2010-01-01", periods=32, freq="QS")
    stock = pd.DataFrame({"part": np.repeat([*"abcdefghijkl"], 32), "quarter": [*quarters] * 12})
    sizes = np.geomspace(1, 10_000, 12).repeat(32)
    stock["units"] = sizes * (10 + np.arange(384) % 4 + rng.normal(0, 0.3, 384))
    stock.to_csv(shared_project.path / "stock.csv", index=False)
    shared_project.log = shared_project.run(
        datasets="sales+visits+stock",
        methods="split+lagged_aci+seasonal_naive",
        seeds=1,
        **PARAMETERS,
    )
    return shared_project


def test_each_table_is_split_by_its_roles_and_measured_in_target_units(finished):
    results = finished.results().query("dataset != 'stock'").set_index(["dataset", "method"])
    assert list(results.index) == [("sales", "split"), ("sales", "lagged_aci"), ("visits", "split")]
    assert (results["unit"] == 1).all() and (results["width"] > 200).all()
    # A model that could not follow the trend would cover none of the later rows.
    assert results["coverage"].between(78, 100).all()
    assert results["ahead_score"].notna().tolist() == [True, True, False]
    assert results["worst_group"].notna().tolist() == [False, False, True]
    assert results["pinball"].notna().tolist() == [False, False, True]


def test_the_report_describes_the_splits_and_cites_no_thesis(finished):
    page = finished.output("report.html").read_text(encoding="utf-8")
    assert "first 180 rows by week" in page and "groups at random" in page
    assert "are those of age, ward." in page and "Coverage of the worst group" in page
    assert "in the target's own units" in page and "thesis" not in page.lower()
    assert "On sales, use " in finished.log and "warn" not in finished.log.lower()


def test_a_panel_is_scored_on_the_scale_of_each_series(finished):
    results = finished.results().query("dataset == 'stock'").set_index("method")
    assert list(results.index) == ["split", "seasonal_naive"]
    # For normal seasonal differences, the width over their mean size is 2 × 1.645 × √(π/2).
    assert results["width"]["seasonal_naive"] == pytest.approx(4.12, rel=0.05)
    assert (results["coverage"] > 70).all() and (results["cpu_seconds"] > 0).all()
    assert results["total_ratio"]["split"] == pytest.approx(1, abs=0.1)
    page = finished.output("report.html").read_text(encoding="utf-8")
    ratio = results["interval_score"]["split"] / results["interval_score"]["seasonal_naive"]
    assert f"split</th><td>{ratio:.2f}</td>" in page.partition("Forecasts across panels")[2]
    assert "the last 3 periods of 12 series at once" in page
    client, _, children = finished.mlflow()
    logged = children["seasonal_naive on stock"].data.metrics["pinball"]
    assert logged == pytest.approx(results["pinball"]["seasonal_naive"])
    assert client.get_model_version_by_alias("main.ml.stock", "champion").tags["method"] == "split"


def test_compare_refuses_standard_input(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["compare", "-", "--target", "y"])
    assert exit_info.value.code == 1
    assert "needs a file" in capsys.readouterr().err


def test_the_champion_forecasts_from_the_last_actual(finished):
    client, _, children = finished.mlflow()
    assert set(children) == {
        f"{m} on {d}" for d, m in finished.results()[["dataset", "method"]].values
    }
    champion = client.get_model_version_by_alias("main.ml.sales", "champion")
    rows = pd.DataFrame({"week": [50], "price": [0.5]})
    answer = mlflow.pyfunc.load_model(champion.source).predict(rows).iloc[0]
    assert answer["lower"] < 9550 < answer["upper"] < answer["lower"] + 2000
