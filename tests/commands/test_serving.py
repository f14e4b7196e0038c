import io
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import psutil
import pytest
import requests
from mlflow.pyfunc.scoring_server import predictions_to_json

from evenband import load
from evenband.tracking.serving import open_model

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(tmp_path):
    """Starts `mlflow models serve` on this machine, and gives a function that posts to it."""
    processes, session = [], requests.Session()
    session.trust_env = False

    def start(model):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = f"mlflow models serve -m {model} --env-manager local -h 127.0.0.1 -p {port}"
        environment = os.environ | {"PATH": path, "MLFLOW_TRACKING_URI": "sqlite:///data/mlflow.db"}
        processes.append(
            process := psutil.Popen(command.split(), env=environment, stdout=subprocess.DEVNULL)
        )
        for _ in range(1200):
            try:
                session.get(f"{url}/ping", timeout=60)
                return lambda body: session.post(f"{url}/invocations", json=body, timeout=120)
            except requests.ConnectionError:
                assert process.poll() is None
                time.sleep(0.1)
        raise TimeoutError

    yield start
    for process in processes:
        for each in [*process.children(recursive=True), process]:
            each.kill()


def test_the_champion_serves_the_bounds_that_it_gives_in_process(evenband, houses, serve, tmp_path):
    evenband("fit houses.csv --target price --out model --register houses --method full")
    result = evenband("fit houses.csv --target price --out model --register houses")
    assert "version 2 of houses" in result.out and result.err == ""
    post, model = serve("models:/houses@champion"), load("model")

    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/data/mlflow.db")
    version = client.get_model_version_by_alias("houses", "champion")
    assert client.get_run(version.run_id).data.metrics["calibration_rows"] == 99
    pyfunc = mlflow.pyfunc.load_model(version.source)
    assert pyfunc.metadata.signature.inputs.input_names() == list(houses)[:-1]
    np.testing.assert_array_equal(
        pyfunc.predict(houses)[["lower", "upper"]], model.predict_interval(houses)
    )

    first = {
        "area": 120,
        "rooms": 3,
        "region": "North",
        "street": "street 4",
        "garden": True,
        "sold": "2022-03-01",
    }
    rows = [
        first,
        dict.fromkeys(first),
        first | {"region": "Atlantis", "rooms": None, "area": 99.5},
    ]
    for records, alpha in ((rows, None), (rows[:1], 0.2), (rows[1:2], None)):
        body = {"dataframe_records": records, "params": {"alpha": alpha} if alpha else None}
        served = pd.DataFrame(post(body).json()["predictions"])
        assert list(served) == ["prediction", "lower", "upper"]
        expected = model.predict_interval(pd.DataFrame(records), alpha)
        np.testing.assert_array_equal(served[["lower", "upper"]], expected)

    error_response = post({"dataframe_records": [first | {"rooms": "many"}]})
    assert error_response.status_code == 400 and "'many' is not a number" in error_response.text

    def post_params(**params):
        return post({"dataframe_records": [first, first], "params": params}).json()["predictions"]

    frame = pd.DataFrame([first, first])
    added = post_params(quantiles="0.5,0.95", over=20000, mean=True, notes=True, explain=True)[0]
    assert {"q0.5", "q0.95", "p_over", "mean", "notes", "why"} < set(added)
    assert added["q0.95"] == model.predict_quantiles(frame, [0.95]).iat[0, 0]
    (total,), (by_region,) = post_params(total=True), post_params(by="region")
    assert total == model.predict_total(frame).iloc[0].to_dict()
    assert by_region == total | {"region": "North"}


def test_an_unbounded_end_is_served_as_null(evenband, houses):
    evenband("fit houses.csv --target price --out model --method full --coverage-by region")
    with pytest.warns(UserWarning, match="unbounded"):
        response = open_model("model", [])(houses[1:3].assign(region=["North", "Mars"]), {})
    body = io.StringIO()
    predictions_to_json(response, body)
    known, unknown = json.loads(body.getvalue())["predictions"]
    assert known["upper"] > 0 and unknown["lower"] is unknown["upper"] is None
