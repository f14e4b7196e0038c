"""Process, disk and network faults. None may lose a finished node or store a partial result."""

import json
import os
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pandas as pd
import pytest

pytestmark = pytest.mark.slow

POOL_RUNNER = "--runner=evenband.runner.PoolRunner"
FAULTS = """
import os, pathlib, resource, signal, torch
from evenband.training.losses import pinball

def control(*arguments):
    return pinball(*arguments)

def always(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)

def once(*arguments):
    if not pathlib.Path("died").exists():
        pathlib.Path("died").touch()
        always()
    return pinball(*arguments)

def diverges(*arguments):
    losses = pinball(*arguments)
    return torch.cat([losses[:1], losses[1:] / 0])

def fills_the_disk(*arguments):
    if pathlib.Path("full").exists():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return pinball(*arguments)
"""


def define_recipes(project, *names):
    """`control` replaces `cqr`, whose compiled gradient has different rounding errors."""
    (project.path / "src" / "faults.py").write_text(FAULTS)
    names = ["control", *names]
    parts = {
        f"recipes.{name}.{k}": v
        for name in names
        for k, v in (("base", "cqr"), ("loss", f"faults.{name}"))
    }
    return parts | {"methods": "+".join(names)}


def test_a_killed_worker_and_a_diverging_seed_fail_only_their_method(project):
    log = project.run(
        POOL_RUNNER, status=1, **define_recipes(project, "once", "always", "diverges")
    )
    page = project.output("report.html").read_text(encoding="utf-8")
    for message in (
        "always failed on concrete: each worker that ran concrete.always.train died",
        "diverges failed on concrete: Training diverged on seed 1",
    ):
        assert message in log and message in page
    scores = project.results().pivot(index="seed", columns="method", values="interval_score")
    assert list(scores) == ["control", "once"] and scores["control"].equals(scores["once"])


def test_ctrl_c_keeps_finished_work_for_a_second_run_that_was_waiting(project):
    first = project.start_held(workers=2)
    second = project.start(**project.HELD)
    assert "Another run is using this folder" in second.stdout.readline()
    before = project.stored()
    os.killpg(first.pid, signal.SIGINT)
    log, _ = first.communicate(timeout=60)
    assert first.returncode != 0 and "Traceback" not in log
    assert not project.output("results.csv").exists()

    (project.path / "hold").unlink()
    log, _ = second.communicate(timeout=600)
    assert second.returncode == 0, log
    assert before < project.stored() and set(project.results()["method"]) == {"cqr", "held"}
    assert [run.info.status for run in project.mlflow_parents()] == ["FINISHED", "KILLED"]


def test_a_full_disk_then_a_truncated_result(project):
    params = define_recipes(project, "fills_the_disk")
    (project.path / "full").touch()
    log = project.run(POOL_RUNNER, status=1, **params)
    assert "File too large" in log.splitlines()[-1] and "Traceback" not in log
    assert not list(project.path.glob("data/**/*.part")) and "concrete/control" in project.computed
    assert not project.output("results.csv").exists()

    (project.path / "full").unlink()
    (splits,) = project.path.glob("data/*/concrete/splits/*.result")
    splits.write_bytes(splits.read_bytes()[:-100])
    project.run(**params)
    assert "concrete/splits" in project.computed and "concrete/control" not in project.computed
    assert project.results().groupby("seed")["interval_score"].nunique().tolist() == [1, 1]


class TrackingHandler(BaseHTTPRequestHandler):
    """Handles the three requests that start a run."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        info = {"run_id": "a" * 32, "experiment_id": "1", "lifecycle_stage": "active"}
        self.send_response(200)
        self.end_headers()
        answer = {"experiment": {"experiment_id": "1"}, "run": {"info": info}}
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET


def test_an_mlflow_outage_loses_no_result(project):
    server = HTTPServer(("127.0.0.1", 0), TrackingHandler)

    def serve():
        with server:
            for _ in range(3):
                server.handle_request()

    threading.Thread(target=serve, daemon=True).start()
    uri = f"http://127.0.0.1:{server.server_port}"
    project.environment = {
        "MLFLOW_TRACKING_URI": uri.replace("//", "//user:secret@"),
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "NO_PROXY": "127.0.0.1",
    }
    log = project.run(status=1, methods="cqr")
    assert "The run goes on" not in log and "secret" not in log and "Traceback" not in log
    assert log.splitlines()[-1].startswith(f"Error: Cannot write to MLflow at {uri}")
    first = project.results()

    with socket.socket() as probe:
        assert probe.connect_ex(server.server_address) != 0
    log = project.run(status=1)
    assert "The run goes on" in log and "run again to track them" in log.splitlines()[-1]
    assert "concrete/cqr" not in project.computed
    pd.testing.assert_frame_equal(project.results()[:2], first)
