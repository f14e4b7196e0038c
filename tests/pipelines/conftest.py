import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from forked_kedro import kedro_run
from mlflow import MlflowClient

ROOT = Path(__file__).parents[2]
SMALL_PARAMS = {
    "datasets": "concrete",
    "methods": "cqr+q_ctr",
    "seeds": 2,
    "training.max_epochs": 3,
}
# Each further worker would spend longer on its imports than on these runs.
SMALL_PARAMS |= {"workers": 1}
FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(
    [
        "torch",
        "numba",
        "lightgbm",
        "seaborn",
        "sklearn.cluster",
        "sklearn.ensemble",
        "skops.io",
        "mlflow.pyfunc",
        "mlflow.store.tracking.sqlalchemy_store",
        "mlflow.store.model_registry.sqlalchemy_store",
    ]
)
SLOW_LOSS = """
import os, pathlib, time
from evenband.training.losses import pinball

PROJECT = pathlib.Path(__file__).parents[1]

def loss(*arguments):
    if (PROJECT / "hold").exists():
        (PROJECT / "pid").write_text(str(os.getpid()))
        (PROJECT / "pid").replace(PROJECT / "holding")
    while (PROJECT / "hold").exists():
        time.sleep(0.05)
    return pinball(*arguments)
"""


@dataclass
class Project:
    """A copy of the configuration in an empty directory, with a synthetic file for `concrete`."""

    path: Path
    environment: dict = field(default_factory=dict)

    HELD: ClassVar = {
        "methods": "cqr+held",
        "recipes.held.base": "q_ctr",
        "recipes.held.loss": "slow.loss",
    }

    def __post_init__(self):
        shutil.copytree(ROOT / "conf", self.path / "conf", ignore=shutil.ignore_patterns("local"))
        for name in ("pyproject.toml", ".telemetry"):
            shutil.copy(ROOT / name, self.path)
        for name in ("src", "downloads", "conf/local"):
            (self.path / name).mkdir()
        self.write_concrete()

    def write_concrete(self, seed=0, rows=1030):
        x = np.random.default_rng(seed).random((rows, 8))
        y = 1 + x[:, 0] + x[:, 1] * np.random.default_rng(99).random(rows)
        frame = pd.DataFrame(x).assign(strength=y * 36892.5 / y.sum())
        frame.to_csv(self.path / "downloads" / "Concrete_Data.csv", index=False)

    def _build_command(self, options, params):
        """Return the environment and the arguments."""
        joined_params = ",".join(f"{key}={value}" for key, value in (SMALL_PARAMS | params).items())
        environment = os.environ | {"EVENBAND_DATA": "downloads", "COLUMNS": "400"}
        return environment | self.environment, [*options, "--params", joined_params]

    def start(self, *options, **params):
        """`kedro run` just as a user starts it."""
        environment, arguments = self._build_command(options, params)
        return subprocess.Popen(
            [sys.executable, "-m", "kedro", "run", *arguments],
            cwd=self.path,
            env=environment,
            start_new_session=True,
            # A shell's background job ignores Ctrl-C, and its children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def start_held(self, *options, **params):
        """A run in which `cqr` has finished, and `held` trains until the file `hold` is deleted."""
        (self.path / "src" / "slow.py").write_text(SLOW_LOSS)
        (self.path / "hold").touch()
        process, deadline = self.start(*options, **self.HELD, **params), time.monotonic() + 600
        patterns = ["holding", "data/07_model_output/concrete/metrics/cqr/*.result"]
        while not all(any(self.path.glob(pattern)) for pattern in patterns):
            assert process.poll() is None and time.monotonic() < deadline, (
                process.kill() or process.stdout.read()
            )
            time.sleep(0.05)
        return process

    def run(self, *options, status=0, **params):
        """The log of a forked run. `self.computed` then names the results that it stored."""
        before, log_path = self.stored(), self.path / "log"
        process = FORK_CONTEXT.Process(
            target=kedro_run, args=(self.path, *self._build_command(options, params), log_path)
        )
        process.start()
        process.join(400)
        process.kill()
        log = log_path.read_text(encoding="utf-8")
        assert process.exitcode == status, log
        directories = {path.parent for path, _ in self.stored() - before}
        self.computed = {"/".join(f.relative_to(self.path / "data").parts[1:]) for f in directories}
        return log

    def stored(self):
        return {(path, path.stat().st_mtime_ns) for path in self.path.glob("data/**/*.result")}

    def output(self, name):
        return self.path / "data" / "08_reporting" / name

    def results(self):
        return pd.read_csv(self.output("results.csv"))

    def numbers(self):
        return self.results().drop(columns=["fit_seconds", "calibrate_seconds"])

    def mlflow_parents(self):
        runs = self.mlflow()[0].search_runs(["1"])
        return [run for run in runs if "mlflow.parentRunId" not in run.data.tags]

    def mlflow(self):
        """A client, the latest parent run, and its children by name."""
        client = MlflowClient(f"sqlite:///{self.path}/data/mlflow.db")
        runs = client.search_runs([client.get_experiment_by_name("evenband").experiment_id])
        parent_of = {run.info.run_id: run.data.tags.get("mlflow.parentRunId") for run in runs}
        parent = next(run for run in runs if parent_of[run.info.run_id] is None)
        children = [run for run in runs if parent_of[run.info.run_id] == parent.info.run_id]
        return (
            client,
            parent,
            {run.info.run_name.removesuffix(" (champion)"): run for run in children},
        )


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"))
