import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import requests

from evenband import IntervalRegressor


@pytest.fixture(autouse=True)
def _restore_sys_path(monkeypatch):
    """Loading a registered model appends its source archive to `sys.path`."""
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture(scope="session")
def rows(houses):
    return houses[["area", "rooms", "region"]]


@pytest.fixture(scope="session")
def model(rows, houses):
    return IntervalRegressor("full").fit(rows, houses["price"])


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def tracking_server(free_port, tmp_path, monkeypatch):
    """The URI of an MLflow server on this machine, with its artifacts in `tmp_path/artifacts`."""
    uri = f"http://127.0.0.1:{free_port}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    options = (
        f"--host 127.0.0.1 --port {free_port} --workers 1 --backend-store-uri sqlite:///store.db "
        "--artifacts-destination=artifacts"
    )
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    server = psutil.Popen(
        [sys.executable, "-m", "mlflow", "server", *options.split()],
        cwd=tmp_path,
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        for _ in range(1500):
            try:
                requests.get(f"{uri}/health", timeout=120)
                break
            except requests.ConnectionError:
                assert server.poll() is None
                time.sleep(0.1)
        yield uri
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
