"""The package as it is installed, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from mlflow import MlflowClient

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, ROOT], check=True)
    environment = os.environ | {"PYTHONPATH": str(site), "COLUMNS": "200"}
    code = "from evenband.core import startup; print(startup.get_default_conf_directory())"
    assert str(site) in subprocess.check_output(
        [sys.executable, "-c", code], env=environment, text=True
    )

    def run(directory, *arguments):
        command = [sys.executable, site / "bin" / "evenband", *arguments]
        result = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0 and not result.stderr, result.stdout + result.stderr
        return result.stdout

    return run


def test_run_and_fit_work_in_a_directory_with_only_a_table(installed, houses, tmp_path):
    houses.to_csv(tmp_path / "houses.csv", index=False)
    (tmp_path / "conf" / "local").mkdir(parents=True)
    declared = "tables:\n  houses: {path: houses.csv, target: price, drop: garden}\n"
    (tmp_path / "conf" / "local" / "parameters.yml").write_text(declared)
    params = "datasets=houses,methods=full,seeds=2,workers=1"
    installed(tmp_path, "run", "--pipeline=benchmark", "--params", params)
    assert len(pd.read_csv(tmp_path / "data" / "08_reporting" / "results.csv")) == 2
    client = MlflowClient(f"sqlite:///{tmp_path}/data/mlflow.db")
    assert client.get_model_version_by_alias("evenband-houses", "champion").tags["method"] == "full"
    fit = "fit houses.csv --target price --out model --method full"
    assert "Saved in model" in installed(tmp_path, *fit.split())
