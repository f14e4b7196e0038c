"""The benchmark's registered versions: the champion, and what goes to a remote store."""

import subprocess
import sys

import pytest
import yaml
from mlflow import MlflowClient

from evenband.benchmark.packaging import build_package
from evenband.benchmark.parameters import parse_parameters
from evenband.benchmark.registration import register_models
from evenband.core.startup import get_default_conf_directory
from evenband.tracking.store import open_experiment

pytestmark = pytest.mark.slow

DEFAULTS = yaml.safe_load((get_default_conf_directory() / "base" / "parameters.yml").read_text())
TABLES = {"houses": {"path": "houses.csv", "target": "price"}}


@pytest.fixture
def register_scores(model, tmp_path):
    """Registers one version for each method in `scores`, as one run of the benchmark does."""

    def register(scores, dataset="houses", digest="table", **overrides):
        client, experiment_id = open_experiment(tmp_path)
        parameters = parse_parameters(DEFAULTS | {"tables": TABLES} | overrides)
        run_ids = {m: client.create_run(experiment_id, run_name=m).info.run_id for m in scores}
        packages = dict.fromkeys(scores, build_package(model.model_, dataset))
        register_models(client, parameters, dataset, digest, packages, run_ids, scores)
        return client

    return register


def assert_champion(client, method, run_count=1):
    champion = client.get_model_version_by_alias("evenband-houses", "champion")
    assert champion.tags["method"] == method
    runs = client.search_runs(["1"])
    tagged = [run for run in runs if "champion" in run.data.tags]
    assert tagged == [run for run in runs if "champion" in run.info.run_name]
    assert [run.info.run_name for run in tagged] == [f"{method} (champion)"] * run_count
    assert champion.run_id in [run.info.run_id for run in tagged]


def test_the_champion_is_the_best_comparable_version(register_scores, caplog):
    assert_champion(register_scores({"cqr": 2.0, "auto": 1.0}), "auto")
    assert_champion(register_scores({"doicr": 3.0, "wm_ctr": float("inf")}), "auto")
    assert_champion(register_scores({"auto": 1.0}), "auto", run_count=2)
    assert "moved" not in caplog.text

    assert_champion(register_scores({"chr": 0.5}), "chr")
    assert "moved from version 2 (auto) to version 5 (chr). Version 2 scores 1 " in caplog.text

    assert_champion(register_scores({"cqr": 9.0}, alpha=0.01), "cqr")
    assert "Version 5 is not comparable" in caplog.text
    assert_champion(register_scores({"doicr": 20.0}, digest="edited table", alpha=0.01), "doicr")
    assert_champion(register_scores({"cqr": 2.0}), "chr")


def test_a_model_of_a_users_table_is_uploaded_only_on_request(
    register_scores, tracking_server, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_server)
    register_scores({"full": 1.0})
    assert "mlflow.upload_models=true" in caplog.text
    assert not MlflowClient(tracking_server).search_registered_models()
    assert not list(tmp_path.glob("artifacts/**/*"))

    register_scores({"full": 1.0}, dataset="skewed")
    client = register_scores({"full": 1.0}, mlflow={"upload_models": True})
    names = {each.name for each in client.search_registered_models()}
    assert names == {"evenband-houses", "evenband-skewed"}


def test_compare_uploads_no_model_by_default(houses, tracking_server, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_server)
    monkeypatch.setenv("COLUMNS", "400")
    houses.to_csv(tmp_path / "houses.csv", index=False)
    arguments = "-m evenband compare houses.csv --target price --methods full --seeds 1"
    command, client = [sys.executable, *arguments.split()], MlflowClient(tracking_server)
    assert "--upload-models" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert not client.search_registered_models()
    assert not list(tmp_path.glob("artifacts/**/model"))

    subprocess.run([*command, "--upload-models"], cwd=tmp_path, check=True)
    assert client.get_model_version_by_alias("evenband-houses", "champion").tags["method"] == "full"
