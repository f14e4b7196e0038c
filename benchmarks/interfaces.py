"""Times methods through Python, the command line, a served model and Kedro.

    python benchmarks/interfaces.py [METHOD...]

Tables have 20 mixed columns. Python's times leave out imports, and the commands' include them.
"""

import json
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from copy import copy
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
import psutil
import requests
from pages import format_markdown_table
from workloads import (
    ENVIRONMENT,
    make_mixed_table,
    measure_resident_megabytes,
    run_command,
    write_mixed_table,
)

SIZES = (1000, 20_000)
# The default, the cheapest network, and the thesis's best.
METHODS = ["auto", "split", "q_ctr"]


def time_call(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_latency(function: Callable[[Any], Any], rows: list[Any]) -> float:
    """Return the median milliseconds over different rows."""
    return 1e3 * median(time_call(function, row) for row in rows)


def measure_python(method: str, rows: int) -> dict[str, float]:
    from evenband import IntervalRegressor
    from evenband.training.warm_up import compile_training_kernels

    compile_training_kernels()
    x, model = make_mixed_table(rows, 2), IntervalRegressor(method)
    y = x.pop("y")
    return {
        "Python fit, s": time_call(model.fit, x, y),
        "predict, s": time_call(model.predict_interval, x),
        "one row, ms": measure_latency(model.predict_interval, [x[i : i + 1] for i in range(21)]),
    }


def measure_calls(rows: int) -> dict[str, float]:
    """Return the milliseconds of each of `auto`'s other calls, on as many new rows as it fitted."""
    from evenband import IntervalRegressor

    x, x_new = make_mixed_table(rows, 2), make_mixed_table(rows, 2, seed=1)
    y, y_new = x.pop("y"), x_new.pop("y")
    model, levels = IntervalRegressor().fit(x, y), np.arange(1, 20) / 20
    calls = {
        "predict_interval": lambda: model.predict_interval(x_new),
        "the same, with an empty column": lambda: model.predict_interval(x_new.assign(x00=np.nan)),
        "predict_quantiles, 19 levels": lambda: model.predict_quantiles(x_new, levels),
        "predict_exceedance": lambda: model.predict_exceedance(x_new, 3.0),
        "predict_mean": lambda: model.predict_mean(x_new),
        "predict_total": lambda: model.predict_total(x_new),
        "sample, 100 each": lambda: model.sample(x_new, 100),
        "unfamiliar": lambda: model.unfamiliar(x_new),
        "explain, one row": lambda: model.explain(x_new[:1]),
        "update": lambda: copy(model).update(x_new, y_new),
    }
    # The first call also fills the model's caches.
    return {name: 1e3 * min(time_call(call), time_call(call)) for name, call in calls.items()}


def measure_commands(method: str, directory: Path) -> dict[str, float]:
    fit = run_command(
        f"evenband fit table.csv --target y --out {method} --method {method}", directory
    )
    predict = run_command(f"evenband predict {method} table.csv --out out.csv", directory)
    return {
        "Command fit, s": fit.seconds,
        "fit, MB": fit.megabytes,
        "command predict, s": predict.seconds,
        "predict, MB": predict.megabytes,
    }


def register_model(method: str, directory: Path) -> None:
    from evenband import load
    from evenband.tracking.user_model import register_model

    register_model(load(directory / method).model_, method, {}, directory)


def measure_server(method: str, rows: int, directory: Path) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
    command = f"mlflow models serve -m models:/{method}@champion --env-manager local -p {port}"
    environment = ENVIRONMENT | {"MLFLOW_TRACKING_URI": "sqlite:///data/mlflow.db"}
    null_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = psutil.Popen(
        [*command.split(), "-h", "127.0.0.1"], cwd=directory, env=environment, **null_output
    )
    session, x = requests.Session(), make_mixed_table(rows, 2).drop(columns="y")
    session.trust_env, session.headers["Content-Type"] = False, "application/json"
    *row_bodies, batch_body = (
        json.dumps({"dataframe_split": json.loads(part.to_json(orient="split", index=False))})
        for part in (*(x[i : i + 1] for i in range(21)), x)
    )

    def post(body: str) -> None:
        session.post(f"{url}/invocations", body).raise_for_status()

    try:
        while server.poll() is None:
            try:
                post(row_bodies[0])
                break
            except requests.ConnectionError:
                time.sleep(0.1)
        return {
            "Served, s": time_call(post, batch_body),
            "served row, ms": measure_latency(post, row_bodies),
            "server, MB": measure_resident_megabytes(server),
        }
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()


def measure_kedro(methods: list[str], directory: Path) -> pd.Series:
    """Run one seed for all methods. Each method's time is that of its nodes."""
    cost = run_command(
        f"evenband compare table.csv --target y --seeds 1 --methods {'+'.join(methods)}", directory
    )
    print(f"The Kedro run took {cost.seconds:.0f} s and {cost.megabytes:,.0f} MB.\n")
    results = pd.read_csv(directory / "data" / "08_reporting" / "results.csv", index_col="method")
    return results["fit_seconds"] + results["calibrate_seconds"]


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2g}" if value < 1 else f"{value:.1f}"


if __name__ == "__main__":
    methods = sys.argv[1:] or METHODS
    for rows in SIZES:
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as python,
        ):
            write_mixed_table((directory := Path(temporary_directory)) / "table.csv", rows, 2)
            print(f"\n{rows:,} rows. ", end="")
            kedro, metrics = measure_kedro(methods, directory), {}
            for method in methods:
                metrics[method] = python.submit(measure_python, method, rows).result()
                metrics[method] |= measure_commands(method, directory)
                python.submit(register_model, method, directory).result()
                metrics[method] |= measure_server(method, rows, directory) | {
                    "Kedro, s": kedro[method]
                }
        lines = [[f"`{name}`", *map(format_number, row.values())] for name, row in metrics.items()]
        print(format_markdown_table(["Method", *metrics[methods[0]]], lines), flush=True)
    calls = pd.DataFrame({f"{rows:,} rows, ms": measure_calls(rows) for rows in SIZES})
    lines = [[str(name), *map(format_number, row)] for name, row in calls.iterrows()]
    print("", format_markdown_table(["Call", *calls], lines), sep="\n")
