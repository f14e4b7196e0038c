import pytest

pytestmark = pytest.mark.slow

FLAKY_LOSS = """
import pathlib
from evenband.training.losses import pinball

def loss(*arguments):
    if pathlib.Path("broken").exists():
        raise RuntimeError("<b>no licence</b>")
    return pinball(*arguments)
"""


def test_a_failed_method_is_named_the_rest_finish_and_it_is_retried(project):
    (project.path / "src" / "flaky.py").write_text(FLAKY_LOSS)
    params = {"methods": "mine+cqr", "recipes.mine.base": "cqr", "recipes.mine.loss": "flaky.loss"}
    (project.path / "broken").touch()
    log = project.run(status=1, **params)
    assert log.splitlines()[-1] == "Error: mine failed on concrete: RuntimeError: <b>no licence</b>"
    assert set(project.results()["method"]) == {"cqr"}
    page = project.output("report.html").read_text(encoding="utf-8")
    assert "mine failed on concrete: RuntimeError: &lt;b&gt;no licence" in page
    _, parent, children = project.mlflow()
    assert parent.info.status == children["mine on concrete"].info.status == "FAILED"
    assert children["cqr on concrete"].info.status == "FINISHED"

    (project.path / "broken").unlink()
    project.run(**params)
    assert "concrete/cqr" not in project.computed
    assert set(project.results()["method"]) == {"cqr", "mine"}


def test_a_remote_output_leaves_no_local_file_and_is_tracked(project):
    entry = "results_table: {type: pandas.CSVDataset, filepath: 'memory://bucket/results.csv'}"
    (project.path / "conf" / "local" / "catalog.yml").write_text(entry)
    project.run(methods="full", seeds=1)
    client, parent, _ = project.mlflow()
    assert "results.csv" in [file.path for file in client.list_artifacts(parent.info.run_id)]
    assert not list(project.path.glob("memory*")) and not project.output("results.csv").exists()


def test_corrupt_data_stops_the_run_before_any_training(project):
    project.write_concrete(rows=1000)
    log = project.run(status=1, datasets="synthetic+concrete")
    assert "Concrete_Data.csv is not the published concrete data: it gives 1,000 rows" in log
    assert f"into {project.path / 'downloads'}" in log and "Traceback" not in log
    assert project.computed <= {"synthetic/table"}
    assert project.mlflow()[1].info.status == "FAILED"


def test_missing_data_stops_the_run_before_any_work(project):
    log = project.run(status=1, datasets="synthetic+meps_19")
    assert f"needs h181ssp.zip, which is not in {project.path / 'data' / '01_raw'}" in log
    assert project.computed == set() and "Traceback" not in log
    assert project.mlflow()[1].info.status == "FAILED"


def test_a_stage_runs_alone_on_stored_inputs(project):
    assert "is not stored for these parameters" in project.run("--pipeline=calibration", status=1)
    project.run("--pipelines=ingestion,preprocessing,training")
    project.run("--pipeline=calibration")
    kinds = ("intervals", "packages")
    assert project.computed == {f"concrete/{kind}/{m}" for kind in kinds for m in ("cqr", "q_ctr")}
    project.run("--nodes=concrete.read,concrete.split_rows")
    parents = project.mlflow_parents()
    assert parents[0].info.run_name == "2 of 12 nodes of benchmark"
    assert {run.data.tags["whole_benchmark"] for run in parents} == {"false"}


@pytest.mark.parametrize(
    ("option", "hint"),
    [
        ("--pipeline=benchmrk", "benchmark"),
        ("--env=thessis", "conf/thessis"),
        ("--nodes=concrete.raed", "concrete.raed"),
        ("--tags=trainng", "no nodes"),
        ("--runner=Fast", "Unknown runner"),
    ],
)
def test_a_mistyped_option_gets_a_message_and_no_traceback(project, option, hint):
    log = project.run(option, status=1)
    assert log.startswith("Error: ") and hint in log and "Traceback" not in log


def test_a_repeated_option_is_an_error(project):
    assert "--params takes one value" in project.run("--params=alpha=0.2", status=2)
