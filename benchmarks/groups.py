"""Measures `coverage_by` with several columns: coverage, interval score, speed and training.

    python benchmarks/groups.py [coverage] [score] [speed] [training]

Times are CPU time. bike's archive must be in the directory that EVENBAND_DATA names.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
from pages import format_markdown_table
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

from evenband import IntervalRegressor, load
from evenband.benchmark.datasets.readers import read_bike
from evenband.evaluation.metrics import compute_interval_score

CALIBRATION_ROWS, CALIBRATION_SETS, NEW_ROWS, SEED_COUNT = 2000, 200, 10_000, 5

Table = tuple[pd.DataFrame, np.ndarray, list[str]]


def make_synthetic(row_count: int = 12_000, seed: int = 0) -> Table:
    """Return 12 groups, whose noise levels multiply and so are not additive."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "sex": rng.integers(2, size=row_count),
            "smoker": rng.binomial(1, 0.2, row_count),
            "region": rng.choice(4, row_count, p=[0.5, 0.25, 0.15, 0.1]),
            "age": rng.uniform(18, 90, row_count),
            "income": rng.normal(size=row_count),
        }
    )
    scale = (1 + X["sex"] / 2) * (1 + X["smoker"]) * (1 + X["region"] / 3) * X["age"] / 50
    y = 3 * np.sin(2 * X["income"]) + X["age"] / 20 + scale * rng.standard_t(5, row_count)
    return X, y.to_numpy(), ["sex", "smoker", "region", "age"]


def load_bike() -> Table:
    """Return 14 groups: seasons, working days, quarters of the day and temperature quartiles."""
    with ZipFile(Path(os.environ["EVENBAND_DATA"]) / "bike+sharing+dataset.zip") as archive:
        X = read_bike(archive.open("hour.csv")).astype(float)
    X = X.assign(season=X.filter(like="season_").to_numpy().argmax(axis=1), period=X["hr"] // 6)
    return X, X.pop("target").to_numpy(), ["season", "workingday", "period", "temp"]


TABLES = {"bike": load_bike, "synthetic": make_synthetic}


def evaluate(model: IntervalRegressor, X: pd.DataFrame, y: np.ndarray) -> tuple[np.ndarray, float]:
    """Return which rows are covered, and the mean interval score."""
    lower, upper = model.predict_interval(X).to_numpy().T
    return (lower <= y) & (y <= upper), compute_interval_score(lower, upper, y, 0.1).mean()


def measure_coverage() -> str:
    """Calibrate a ridge regression on each random calibration set, and test on the other rows."""
    lines = []
    for name, make_table in TABLES.items():
        (X, y, columns), rng = make_table(), np.random.default_rng(0)
        training, pool = np.split(rng.permutation(len(y)), [2000])
        models = [
            IntervalRegressor("split", estimator=Ridge(), coverage_by=each).fit(
                X.iloc[training], y[training]
            )
            for each in (None, columns)
        ]
        coverages = []
        for _ in range(CALIBRATION_SETS):
            calibration, test = np.split(rng.permutation(pool), [CALIBRATION_ROWS])
            for model in models:
                model.calibrate(X.iloc[calibration], y[calibration])
            split_model = models[1].model_.split_models[0]
            groups = split_model.group_rows(split_model.pipeline.parse_frame(X.iloc[test]))
            masks = [evaluate(model, X.iloc[test], y[test])[0] for model in models]
            coverages.append([[mask[rows].mean() for rows in groups.values()] for mask in masks])
        ranges = [f"{each.min():.1%} to {each.max():.1%}" for each in np.mean(coverages, axis=0)]
        lines.append([name, str(len(groups)), *ranges])
    return format_markdown_table(["Table", "Groups", "Without", "With `coverage_by`"], lines)


def score_methods(
    table: Table, seed: int, row_count: int, cases: list[tuple[str, bool]]
) -> list[float]:
    """Return the test score of each (method, whether it has groups), on one random split."""
    X, y, columns = table
    training, test = np.split(np.random.default_rng(seed).permutation(len(y)), [row_count])
    scores = []
    for method, has_groups in cases:
        coverage_by = columns if has_groups else None
        model = IntervalRegressor(method, coverage_by=coverage_by, random_state=seed)
        if method != "auto":
            model.set_params(training={"max_epochs": 100, "patience": 20})
        scores.append(evaluate(model.fit(X.iloc[training], y[training]), X.iloc[test], y[test])[1])
    return scores


def compare_scores(row_count: int, cases: list[tuple[str, bool]], header: list[str]) -> str:
    """Tabulate two cases' mean scores, and their ratio with its standard error over the seeds."""
    lines = []
    for name, make_table in TABLES.items():
        table = make_table()
        scores = np.array([score_methods(table, s, row_count, cases) for s in range(SEED_COUNT)])
        ratios = scores[:, 1] / scores[:, 0]
        ratio = f"{ratios.mean():.3f} ± {ratios.std(ddof=1) / np.sqrt(SEED_COUNT):.3f}"
        lines.append([name, *(f"{score:.4g}" for score in scores.mean(axis=0)), ratio])
    return format_markdown_table(["Table", *header, "Ratio"], lines)


def measure_score() -> str:
    cases = [("auto", False), ("auto", True)]
    return compare_scores(8000, cases, ["Without", "With `coverage_by`"])


def measure_training() -> str:
    cases = [("q_ctr", True), ("q_ctr_mondrian", True)]
    return compare_scores(4000, cases, ["`q_ctr`", "`q_ctr_mondrian`"])


def time_batches(model: IntervalRegressor) -> list[float]:
    """Return the CPU seconds of the first batch, the first at another level, and a later one."""
    seconds = []
    for seed, alpha in enumerate([0.1, 0.05, 0.1], 1):
        X, start = make_synthetic(NEW_ROWS, seed)[0], time.process_time()
        model.predict_interval(X, alpha)
        seconds.append(time.process_time() - start)
    return seconds


def measure_speed() -> str:
    from mapie.conditional_conformal_prediction import ConditionalSplitConformalRegressor

    X, y, columns = make_synthetic(2 * CALIBRATION_ROWS)
    ridge = FrozenEstimator(Ridge().fit(X[:CALIBRATION_ROWS], y[:CALIBRATION_ROWS]))
    array_ridge = Ridge().fit(X[:CALIBRATION_ROWS].to_numpy(), y[:CALIBRATION_ROWS])
    X, y = X[CALIBRATION_ROWS:], y[CALIBRATION_ROWS:]
    model = IntervalRegressor("split", estimator=ridge, coverage_by=columns).calibrate(X, y)
    cuts = model.model_.split_models[0].cut_points["age"]

    def make_indicators(x: np.ndarray) -> np.ndarray:
        codes = np.column_stack([x[:, :3], cuts.searchsorted(x[:, 3])]).astype(int)
        return np.eye(12)[codes + np.array([0, 2, 4, 8])].sum(axis=1)

    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory) / "model")
        command = [sys.executable, __file__, "--time", str(path)]
        first, other_level, later = map(float, subprocess.check_output(command).split())
    X_new = make_synthetic(NEW_ROWS, 1)[0]
    peer = ConditionalSplitConformalRegressor(make_indicators, array_ridge)
    peer.conformalize(X.to_numpy(), y)
    start = time.process_time()
    peer_bounds = peer.predict_interval(X_new.to_numpy())[1][:, :, 0]
    peer_seconds = time.process_time() - start
    start = time.process_time()
    model.calibrate(X, y).predict_interval(X_new)
    recalibration = time.process_time() - start
    agreement = np.isclose(peer_bounds, model.predict_interval(X_new)).all(axis=1).mean()
    times = {
        "MAPIE": peer_seconds,
        "First batch of a loaded model, in a new process": first,
        "Then the first at α = 0.05, which loads the solver": other_level,
        "Later batch": later,
        "`calibrate` again, which solves each pattern, and a batch": recalibration,
    }
    lines = [[name, f"{s:.3f}", f"1/{peer_seconds / s:.0f}"] for name, s in times.items()]
    table = format_markdown_table([f"{NEW_ROWS:,} rows", "CPU s", "Over MAPIE's"], lines)
    return f"{table}\n\nThe intervals equal MAPIE's in {agreement:.1%} of the rows."


MEASUREMENTS = {
    "coverage": measure_coverage,
    "score": measure_score,
    "speed": measure_speed,
    "training": measure_training,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        print(*time_batches(load(sys.argv[2])))
    else:
        for measurement in sys.argv[1:] or MEASUREMENTS:
            print(MEASUREMENTS[measurement](), end="\n\n", flush=True)
