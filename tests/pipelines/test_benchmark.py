"""Whole runs of `kedro run`, at small sizes."""

import base64
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from browser import inspect_page
from kedro.framework.session import KedroSession
from kedro.framework.startup import bootstrap_project

from evenband.benchmark.datasets.splits import SplitSettings, split_table
from evenband.benchmark.datasets.table import Table
from evenband.pipelines.calibration import average_loss_curves

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
METHODS = ["cqr_romano", "q_ctr", "chr", "full", "q_ctr_cautious", "mapie_cqr", "crepes_mondrian"]
QUANTILES = ["pinball", "quantile_error"]
COLUMNS = (
    "dataset method seed coverage width interval_score mad mad_floor worst_bin worst_bin_floor"
)


@pytest.fixture(scope="module")
def finished(shared_project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], [*identity, "commit", "--allow-empty", "-m", "start"]):
        subprocess.run(["git", *command], cwd=shared_project.path, check=True, capture_output=True)
    process = shared_project.start(
        "--pipeline=benchmark",
        "--env=example",
        datasets="synthetic+concrete",
        methods="+".join(METHODS),
        first_seed=5,
    )
    shared_project.log, _ = process.communicate(timeout=400)
    assert process.returncode == 0, shared_project.log
    return shared_project


def compute_adjusted_scores(results):
    penalty = 1 + 0.05 * (results["mad"] - results["mad_floor"]).clip(0)
    return (results["interval_score"] * penalty).groupby(results["method"]).mean()


def test_results_have_a_valid_row_for_each_dataset_method_and_seed(finished):
    results = finished.results()
    assert list(results)[:12] == [*COLUMNS.split(), "fit_seconds", "train_steps"]
    keys = [(d, m, s) for d in ("synthetic", "concrete") for m in METHODS for s in (5, 6)]
    assert list(results[["dataset", "method", "seed"]].itertuples(index=False)) == keys
    assert np.isfinite(results.drop(columns=["dataset", "method", "true_mad", *QUANTILES])).all(
        axis=None
    )
    # Four standard errors, on the smaller dataset.
    assert (results["coverage"] - 90).abs().max() < 10
    assert (results["interval_score"] >= results["width"]).all()
    assert (results["true_mad"].notna() == (results["dataset"] == "synthetic")).all()


def test_the_log_is_quiet_and_ends_with_the_summary_and_the_report(finished):
    assert "warn" not in finished.log.lower()
    assert re.search(r"concrete +q_ctr_cautious +\d+\.\d\d", finished.log)
    assert finished.log.splitlines()[-1] == f"Report: {finished.output('report.html')}"


def test_the_report_is_one_file_that_opens_with_the_answer(finished):
    page, results = finished.output("report.html").read_text(encoding="utf-8"), finished.results()
    for dataset, rows in results.groupby("dataset"):
        row = page[page.index(f'href="#dataset-{dataset}"') :].partition("</tr>")[0]
        assert (
            f"</span>{compute_adjusted_scores(rows).idxmin()}</b>" in row
            and "ure: the adjusted score of" in row
        )
        score = re.search(r'"Adjusted score: ">([\d.]+)<', row)[1]
        assert float(score) == pytest.approx(compute_adjusted_scores(rows).min(), rel=2e-3)
    assert "cost" not in re.sub(r'"data:[^"]*"', "", page).replace("uneven_costs", "")
    assert not re.search(r"-0\.0+\b", page)
    assert page.count('<source media="(max-width: 700px)" srcset="data:') == 4
    mad = results.groupby(["dataset", "method"])["mad"].mean()
    assert f"{mad['concrete', 'chr']:.2f} <small>±" in page
    assert "uneven_costs.UnevenCosts(ratio=4)" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["#data"] * 2 + ["#meth"] + ["data:"] * 4
    figures = {path.stem for path in finished.output("figures").glob("*.png")}
    assert figures == {"overview", "synthetic_bands", "synthetic_bins", "concrete_bins"}


def test_the_report_fits_a_phone_and_makes_no_requests(finished, tmp_path):
    page = finished.output("report.html").read_text(encoding="utf-8")
    assert inspect_page(page, tmp_path) == {390: [], 1280: []}


def test_tables_figures_and_the_report_have_previews(finished, tmp_path):
    bootstrap_project(ROOT)
    with KedroSession.create(finished.path) as session:
        catalog = session.load_context().catalog
    assert catalog["concrete.table"].preview()["columns"][:2] == ["target", "x0"]
    scores = compute_adjusted_scores(finished.results().query("dataset == 'concrete'"))
    ranked_methods = [row[0] for row in catalog["concrete.results"].preview()["data"]]
    assert ranked_methods == list(scores.sort_values().index)
    assert catalog["figures_images"].load() == {} and len(catalog["report_images"].load()) == 4
    assert len(catalog["concrete.chr.metrics"].preview()["data"]) == 2
    for name in ("concrete.plots", "report_images"):
        assert base64.b64decode(catalog[name].preview()).startswith(b"\x89PNG")
    assert "<td>chr</td>" in catalog["results_table"].preview()
    page = catalog["report_page"].preview()
    assert "</style></div> <h1>Which method" in page
    # Kedro-Viz places a preview in this element, and adds none of the page's style.
    embedded = f'<head></head><div class="html-renderer" style="overflow: hidden">{page}</div>'
    assert inspect_page(embedded, tmp_path) == {390: [], 1280: []}


def test_mlflow_has_a_parent_and_a_child_for_each_dataset_and_method(finished):
    client, parent, children = finished.mlflow()
    assert parent.info.status == "FINISHED" and parent.data.params["training.max_epochs"] == "3"
    assert len(parent.data.tags["mlflow.source.git.commit"]) == 40
    assert len(parent.data.params["sha256.concrete"]) == 64
    assert {f.path for f in client.list_artifacts(parent.info.run_id)} == {
        "report.html",
        "results.csv",
    }
    assert set(children) == {f"{m} on {d}" for m in METHODS for d in ("synthetic", "concrete")}

    child = children["q_ctr_cautious on concrete"]
    rows = finished.results().query("dataset == 'concrete' and method == 'q_ctr_cautious'")
    assert child.data.metrics["mad"] == pytest.approx(rows["mad"].mean())
    assert [dataset_input.dataset.name for dataset_input in child.inputs.dataset_inputs] == [
        "concrete"
    ]
    assert "training.max_epochs" not in children["full on concrete"].data.params
    curve = client.get_metric_history(child.info.run_id, "training/q_ctr_cautious/validation_loss")
    assert sorted(point.step for point in curve) == [1, 2, 3]
    per_seed = pd.read_csv(client.download_artifacts(child.info.run_id, "per_seed.csv"))
    pd.testing.assert_frame_equal(per_seed, rows.reset_index(drop=True))


def test_mlflow_sorts_the_deciding_metrics_first(finished):
    _, _, children = finished.mlflow()
    names = sorted({name for run in children.values() for name in run.data.metrics})
    first = ["adjusted_score", "adjusted_score/interval_score", "adjusted_score/unevenness"]
    assert names[:3] == first
    assert not [name for name in names[: names.index("interval_score")] if name.endswith("_loss")]
    scores = compute_adjusted_scores(finished.results().query("dataset == 'concrete'"))
    logged = {m: children[f"{m} on concrete"].data.metrics["adjusted_score"] for m in METHODS}
    assert logged == pytest.approx(scores.to_dict())


def test_validation_loss_of_cqr_romano_is_its_training_objective(finished):
    client, _, children = finished.mlflow()
    run_id = children["cqr_romano on concrete"].info.run_id
    train, validation = (
        {p.step: p.value for p in client.get_metric_history(run_id, f"training/cqr_romano/{name}")}
        for name in ("train_loss", "validation_loss")
    )
    assert sorted(validation) == [1, 2, 3] and validation[3] < validation[1]
    assert validation == pytest.approx(train, rel=0.3)


def test_kedro_viz_shows_the_latest_run_after_returning_to_earlier_parameters(project):
    pytest.importorskip("kedro_viz")
    options = {"methods": "full", "seeds": 1}
    project.run(**options)
    expected_width = project.results()["width"][0]
    project.run(**options, alpha=0.5)
    project.run(**options)
    assert project.computed == set()
    command = [sys.executable, "-m", "kedro", "viz", "build", "--include-previews"]
    environment = os.environ | {"EVENBAND_LATEST_RUN": "1", "DO_NOT_TRACK": "1"}
    subprocess.run(command, cwd=project.path, env=environment, check=True, capture_output=True)

    def read_response(name):
        return json.loads((project.path / "build" / "api" / name).read_bytes())

    nodes, status = read_response("main")["nodes"], read_response("run-status")
    assert status["pipeline"]["status"] == "success"
    assert set(status["nodes"]) == {node["id"] for node in nodes if node["type"] == "task"}
    dataset_ids = {node["name"]: node["id"] for node in nodes if node["type"] == "data"}
    assert set(dataset_ids.values()) <= set(status["datasets"])
    assert max(node["duration"] for node in status["nodes"].values()) > 0
    preview = read_response(f"nodes/{dataset_ids['concrete.results']}")["preview"]
    width = preview["data"][0][preview["columns"].index("width")]
    assert float(width) == pytest.approx(expected_width, rel=1e-3)


def test_workflow_events_report_a_failed_method(project):
    project.run(status=1, methods="cqr", seeds=1, alpha=0.0001)
    events = json.loads((project.path / ".viz" / "kedro_pipeline_events.json").read_bytes())
    errors = [event["error"] for event in events if event["event"] == "on_node_error"]
    assert len(errors) == 3 and errors[0].startswith("cqr failed on concrete")
    assert (events[-1]["event"], events[-1]["error"]) == ("on_pipeline_error", errors[0])


def test_each_method_but_the_peers_is_a_version_and_the_winner_is_champion(finished):
    client, parent, children = finished.mlflow()
    versions = {
        v.tags["method"]: v for v in client.search_model_versions("name = 'evenband-concrete'")
    }
    assert set(versions) == set(METHODS[:5])
    assert versions["chr"].run_id == children["chr on concrete"].info.run_id
    results = finished.results().query("dataset == 'concrete' and method in @versions")
    scores = compute_adjusted_scores(results)
    champion = client.get_model_version_by_alias("evenband-concrete", "champion")
    assert champion.tags["method"] == scores.idxmin()
    marked = [run.data for run in children.values() if "champion" in run.data.tags]
    uri = f"models:/evenband-concrete/{champion.version}"
    assert len(marked) == 2 and uri in [data.tags["model"] for data in marked]
    assert (
        f"evenband-concrete/versions/{champion.version}" in parent.data.tags["mlflow.note.content"]
    )

    table = Table.from_frame(
        "", rows := pd.read_csv(finished.path / "downloads" / "Concrete_Data.csv")
    )
    split = split_table(table, 5, SplitSettings())
    served = mlflow.pyfunc.load_model(champion.source).predict(
        rows.add_prefix("x").iloc[split.test]
    )
    width = (served["upper"] - served["lower"]).mean() / split.scaling.mean_absolute_target
    assert width == pytest.approx(
        results.set_index(["method", "seed"])["width"][scores.idxmin(), 5]
    )


def test_a_seed_that_stops_does_not_move_the_mean_loss():
    losses = np.array([[2, 1, np.nan, np.nan], [9, 8, 7, np.nan]])
    assert average_loss_curves(losses).to_dict() == {1: 5.5, 2: 4.5, 3: 4}


def test_the_figures_pipeline_draws_both_papers(project, tmp_path):
    log = project.run(
        "--pipelines=figures", **{"ablation.dataset": "concrete", "ablation.epochs": 4}
    )
    figures = {path.stem for path in project.output("figures").glob("*.png")}
    assert figures == {"split_band", "lacp_band", "cqr_band", "calibration_rules", "adaptive_bands"}
    page = project.output("figures.html").read_text(encoding="utf-8")
    assert page.count("<td>split, doubled</td><td>256</td><td>8</td>") == 2
    assert "warn" not in log.lower()
    assert page.count("<picture>") == 5 and inspect_page(page, tmp_path) == {390: [], 1280: []}


@pytest.fixture
def _unload_user_module(monkeypatch):
    """Loading a registered model imports its copy of the user's module into this process."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("mine", None)


@pytest.mark.usefixtures("_unload_user_module")
def test_the_documented_network_family_and_phi_run(project):
    page = (ROOT / "docs" / "adding-a-method.md").read_text(encoding="utf-8")
    files = re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, flags=re.DOTALL)
    for name, content in files:
        (project.path / name).write_text(content, encoding="utf-8")
    project.run(methods="wide_stretched+colombo_cubic")
    coverage = project.results().groupby("method")["coverage"].mean().to_dict()
    assert coverage == pytest.approx({"wide_stretched": 90, "colombo_cubic": 90}, abs=7)
    for version in project.mlflow()[0].search_model_versions():
        rows = pd.DataFrame(np.full((1, 8), 0.5)).add_prefix("x")
        assert np.isfinite(mlflow.pyfunc.load_model(version.source).predict(rows)).all(axis=None)
