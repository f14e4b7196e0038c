"""Requests to registered models, through the scoring server's own request handler."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from evenband import IntervalRegressor
from evenband.tracking.user_model import register_model

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[1] / "estimator" / "stored"
LABELS = {"1.1": 0, "1.10": 100, "7": 200, "007": 300, "beta": 400}


def post(pyfunc, body, content_type="application/json"):
    text = body if isinstance(body, str) else json.dumps(body)
    result = invocations(text, content_type, pyfunc, pyfunc.metadata.get_input_schema())
    return pd.DataFrame(json.loads(result.response)["predictions"])


@pytest.fixture(scope="module", params=["features", "pipeline"])
def registered(request, tmp_path_factory):
    """A fitted model, its registered copy, and one row for each label that looks like a number."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"release": rng.choice(list(LABELS), 300), "size": rng.random(300)})
    frame["zone"] = pd.Categorical(rng.integers(1, 4, 300))
    y = frame["release"].map(LABELS) + rng.normal(size=300)
    estimator = Ridge()
    if request.param == "pipeline":
        estimator = make_pipeline(make_column_transformer((OneHotEncoder(), ["release"])), Ridge())
    model = IntervalRegressor("split", estimator=estimator)
    model.fit(frame.astype({"release": "category"}), y)
    register_model(model.model_, "releases", {}, project := tmp_path_factory.mktemp("project"))
    (path,) = project.glob("data/mlartifacts/*/artifacts/model")
    rows = frame[frame["release"] != "beta"].drop_duplicates("release").reset_index(drop=True)
    return model, mlflow.pyfunc.load_model(str(path)), rows


def test_csv_json_and_dataframe_requests_agree_on_numeric_labels(registered):
    model, pyfunc, rows = registered
    expected = model.predict(rows)
    np.testing.assert_allclose(expected, rows["release"].map(LABELS), atol=15)
    responses = [
        post(pyfunc, rows.to_csv(index=False), "text/csv"),
        post(pyfunc, {"dataframe_records": rows.to_dict("records")}),
        pyfunc.predict(rows),
    ]
    for response in responses:
        np.testing.assert_allclose(response["prediction"], expected)


@pytest.mark.parametrize("threshold", [250, 100.5, 0, "size"])
def test_over_takes_a_number_and_over_column_a_name(registered, threshold):
    model, pyfunc, rows = registered
    is_column = isinstance(threshold, str)
    params = {"over_column" if is_column else "over": threshold}
    response = post(pyfunc, {"dataframe_records": rows.to_dict("records"), "params": params})
    expected = model.predict_exceedance(rows, rows[threshold] if is_column else threshold)
    np.testing.assert_allclose(response["p_over"], expected)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"quantile": 0.95}, "Unknown key 'quantile'.*quantiles"),
        ({"quantile": "0.5,0.95"}, "Invalid parameters.*quantile"),
        ({"over": 1, "over_column": "size"}, "both over and over_column"),
        ({"total": True, "quantiles": "0.9"}, "cannot combine total or by with quantiles"),
    ],
)
def test_params_that_cannot_be_applied_are_errors(registered, params, message):
    _, pyfunc, rows = registered
    with pytest.raises(MlflowException, match=message) as error:
        post(pyfunc, {"dataframe_records": rows.to_dict("records"), "params": params})
    assert error.value.get_http_status_code() == 400


def test_a_registered_forecast_of_format_2_gives_its_stored_answers(tmp_path):
    shutil.unpack_archive(STORED / "registered_2.zip", tmp_path)
    pyfunc = mlflow.pyfunc.load_model(str(tmp_path))
    rows = json.loads(pd.read_csv(tmp_path / "rows.csv").to_json(orient="records"))
    params = {"alpha": 0.2, "quantiles": "0.5,0.9", "over": "80"}
    response = post(pyfunc, {"dataframe_records": rows, "params": params})
    pd.testing.assert_frame_equal(response, pd.read_csv(tmp_path / "answers.csv"), rtol=1e-9)


def test_loading_a_model_changes_no_mlflow_setting(tmp_path):
    shutil.unpack_archive(STORED / "registered_2.zip", tmp_path)
    code = """
import logging, os, mlflow.pyfunc

def get_settings():
    variables = {key: value for key, value in os.environ.items() if key.startswith("MLFLOW")}
    return variables, logging.getLogger("mlflow").level, mlflow.get_tracking_uri()

expected = get_settings()
mlflow.pyfunc.load_model(".")
assert get_settings() == expected, get_settings()
"""
    environment = {key: value for key, value in os.environ.items() if "MLFLOW" not in key}
    environment["DO_NOT_TRACK"] = "true"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


def test_registering_leaves_the_environment_unchanged(model, tmp_path):
    expected = {key: value for key, value in os.environ.items() if key.startswith("MLFLOW")}
    register_model(model.model_, "houses", {}, tmp_path)
    assert {key: value for key, value in os.environ.items() if key.startswith("MLFLOW")} == expected
    assert "MLFLOW_HTTP_REQUEST_TIMEOUT" not in expected
