import pandas as pd
import pytest

pytestmark = pytest.mark.slow

REPORTED = {"concrete/results", "concrete/plots"}
SHARED = {"concrete/table", "concrete/splits", "concrete/bins"}


def list_method_results(*methods):
    steps = ("concrete/{}", "concrete/intervals/{}", "concrete/packages/{}", "concrete/metrics/{}")
    return {step.format(method) for method in methods for step in steps}


def test_exactly_the_affected_nodes_rerun(project):
    project.run(datasets="concrete+skewed", methods="cqr", seeds=1)
    first = project.numbers()
    project.run(datasets="concrete+skewed", methods="cqr", seeds=1, workers=2)
    assert project.computed == set()
    assert len(project.mlflow()[0].search_model_versions()) == 2

    project.run(methods="cqr+q_ctr", seeds=1)
    assert project.computed == list_method_results("q_ctr") | REPORTED

    project.run(methods="cqr", seeds=1, **{"training.dropout": 0.2})
    assert project.computed == list_method_results("cqr") | REPORTED

    project.write_concrete(seed=1)
    project.run(datasets="concrete+skewed", methods="cqr", seeds=1)
    assert project.computed == SHARED | list_method_results("cqr") | REPORTED

    project.write_concrete(seed=0)
    project.run(methods="cqr", seeds=1, fresh="true")
    assert project.computed == SHARED | list_method_results("cqr") | REPORTED
    pd.testing.assert_frame_equal(project.numbers(), first.query("dataset == 'concrete'"))


def test_a_killed_run_resumes_with_the_same_results(project):
    process, params = project.start_held(workers=2), project.HELD
    process.kill()
    # The output closes only once the workers, which share it, have exited too.
    process.communicate(timeout=60)
    assert not project.output("results.csv").exists()

    (project.path / "hold").unlink()
    project.run(**params)
    assert project.computed == list_method_results("held") | REPORTED
    assert [run.info.status for run in project.mlflow_parents()] == ["FINISHED", "KILLED"]
    resumed = project.numbers()
    project.run(fresh="true", **params)
    pd.testing.assert_frame_equal(resumed, project.numbers(), check_exact=True)

    loss = project.path / "src" / "slow.py"
    loss.write_text(loss.read_text().replace("return ", "return 2 * "))
    project.run(**params)
    assert project.computed == list_method_results("held") | REPORTED
