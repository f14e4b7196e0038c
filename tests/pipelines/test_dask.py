import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

pytestmark = pytest.mark.slow

DASK = "--runner=evenband.runner.DaskRunner"


@pytest.fixture
def cluster(tmp_path_factory):
    """The address of a scheduler with two workers, which start in another directory."""
    directory = tmp_path_factory.mktemp("cluster")
    options = (
        "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0 --scheduler-file s.json"
    )
    commands = [f"scheduler --port 0 {options}", *[f"worker --nthreads 1 --no-nanny {options}"] * 2]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *each.split()], cwd=directory, stderr=subprocess.DEVNULL
        )
        for each in commands
    ]
    while not (
        (directory / "s.json").exists() and (directory / "s.json").read_text().endswith("}")
    ):
        assert processes[0].poll() is None
        time.sleep(0.05)
    yield json.loads((directory / "s.json").read_text())["address"]
    for process in processes:
        process.kill()
        process.wait()


def collect_results(project):
    _, parent, children = project.mlflow()
    metrics = {
        name: {k: v for k, v in run.data.metrics.items() if "seconds" not in k}
        for name, run in children.items()
    }
    return project.numbers(), parent.info.status, parent.data.params, metrics


def test_a_cluster_that_loses_a_worker_gives_the_local_results(project, cluster):
    run = project.start_held(DASK, f"--runner-params=address={cluster}")
    os.kill(int((project.path / "holding").read_text()), signal.SIGKILL)
    (project.path / "hold").unlink()
    log, _ = run.communicate(timeout=600)
    assert run.returncode == 0, log
    remote = collect_results(project)

    for runner in ("--runner=evenband.runner.PoolRunner", DASK):
        project.run(runner, fresh="true", **project.HELD)
        local = collect_results(project)
        pd.testing.assert_frame_equal(remote[0], local[0], check_exact=True)
        assert remote[1:] == local[1:] and len(local[3]) == 2
