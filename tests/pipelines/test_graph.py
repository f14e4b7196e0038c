"""The graph and the parameters, as Kedro sessions build them."""

import subprocess
import sys
from pathlib import Path

import pytest
from kedro.framework.project import pipelines
from kedro.framework.session import KedroSession
from kedro.framework.startup import bootstrap_project

from evenband.benchmark.parameters import get_current_parameters
from evenband.errors import EvenbandError

ROOT = Path(__file__).parents[2]
STAGES = [
    "ingestion",
    "preprocessing",
    "training",
    "calibration",
    "forecasting",
    "evaluation",
    "reporting",
]


def load_parameters(env="base", **params):
    bootstrap_project(ROOT)
    with KedroSession.create(ROOT, env=env, runtime_params=params) as session:
        session.load_context()
        return get_current_parameters()


def get_training_namespaces():
    return {node.namespace for node in pipelines["training"].nodes}


def test_each_session_in_a_process_gets_its_own_graph():
    load_parameters(datasets="bike+bio", methods="cqr")
    assert get_training_namespaces() == {"bike.cqr", "bio.cqr"}
    load_parameters("example")
    assert get_training_namespaces() == {"skewed.q_ctr", "skewed.q_ctr_cautious"}


def test_a_time_ordered_table_is_backtested_and_peers_run_only_on_supported_tables():
    load_parameters(datasets="co2+skewed", methods="cqr+aci+mapie_cqr")
    assert get_training_namespaces() == {"skewed.cqr", "skewed.mapie_cqr"}
    assert {node.namespace for node in pipelines["forecasting"].nodes} == {"co2.cqr", "co2.aci"}


def test_a_panel_and_a_frame_peer_have_one_node_for_each_method():
    pytest.importorskip("skrub")
    load_parameters(datasets="carparts+ikea", methods="cqr+seasonal_naive+skrub_mapie_cqr")
    assert get_training_namespaces() == {"ikea.cqr", "ikea.skrub_mapie_cqr"}
    assert {node.namespace for node in pipelines["calibration"].nodes} == {"ikea.cqr"}
    names = {node.name for node in pipelines["forecasting"].nodes}
    assert names == {"carparts.cqr.forecast", "carparts.seasonal_naive.forecast"}


def test_only_the_report_leaves_a_datasets_group_in_the_graph():
    """Kedro-Viz draws an output that no node reads outside its namespace, and shrinks the rest."""
    load_parameters()
    assert pipelines["benchmark"].outputs() == {"results_table", "report_page", "report_images"}


def test_a_method_is_logged_with_only_the_settings_that_it_reads():
    parameters = load_parameters()
    assert "training.max_epochs" in parameters.describe_protocol("cqr")
    for method in ("auto", "full", "mapie_cqr", "aci"):
        assert not [
            key for key in parameters.describe_protocol(method) if key.startswith("training.")
        ]
    assert "split.train" not in parameters.describe_protocol("cqr", time_ordered=True)


def test_a_session_finds_relative_tables_in_its_project(project, tmp_path_factory, monkeypatch):
    (project.path / "mine.csv").write_text("x,y\n1,2\n3,4\n")
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    bootstrap_project(ROOT)
    params = {"datasets": "mine", "tables": {"mine": {"path": "mine.csv", "target": "y"}}}
    with KedroSession.create(project.path, runtime_params=params) as session:
        source = session.load_context().catalog.load("mine.source")
    assert source.load_table().y.tolist() == [2, 4]


def test_the_benchmark_chains_the_registered_stages():
    load_parameters()
    stages = [node.name for stage in STAGES for node in pipelines[stage].nodes]
    assert sorted(stages) == sorted(node.name for node in pipelines["benchmark"].nodes)
    assert pipelines["__default__"] is pipelines["benchmark"]


def test_the_thesis_environment_is_the_thesis_protocol():
    thesis = load_parameters("thesis", training={"dropout": 0.1})
    assert (thesis.alpha, thesis.seeds, len(thesis.datasets)) == (0.1, 30, 11)
    assert thesis.split.model_dump() == {
        "train": 0.4,
        "calibration": 0.4,
        "centre_target": False,
        "rule": "random",
    }
    assert thesis.training.model_dump() == {
        "max_epochs": 2000,
        "patience": None,
        "refit": True,
        "validation_share": 0.2,
        "batch_size": 128,
        "learning_rate": 5e-4,
        "weight_decay": 1e-6,
        "hidden": (64, 64),
        "dropout": 0.1,
    }


def test_names_are_normalized_and_deduplicated():
    assert load_parameters(methods="CQR + q_ctr+cqr").methods == ["cqr", "q_ctr"]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"seed": 3}, "Unknown parameter 'seed'. Valid keys: datasets, methods, seeds"),
        ({"training": {"epochs": 3}}, "'training.epochs'. Valid keys: max_epochs"),
        ({"methods": "cqr+qctr"}, "Unknown method 'qctr'. Valid methods: .*q_ctr"),
        ({"datasets": "boston"}, "Unknown dataset 'boston'. Valid datasets: synthetic"),
        ({"datasets": "co2", "methods": "mapie_cqr"}, "co2 is in time order, so none of these"),
        ({"datasets": "carparts", "methods": "aci"}, "carparts is a panel"),
        ({"tables": {"t": {"path": "a.csv", "target": "y", "horizon": 3}}}, "needs time, series"),
        ({"coverage_by": {"co2": "time"}}, "coverage_by.co2 needs a table that is split at random"),
        ({"coverage_by": {"bikes": "hr"}}, "Unknown dataset 'bikes'"),
        ({"methods": "aci"}, "synthetic is not in time order"),
        ({"split": {"rule": "clear", "train": 0.5}}, "must sum to 0.8"),
        ({"alpha": 90}, "alpha is 90: Input should be less than 1"),
        ({"seeds": 0}, "seeds is 0"),
        ({"split": {"train": 0.6}}, "leave test rows"),
        ({"device": "cuda:99"}, "Cannot use device 'cuda:99'"),
        ({"tables": {"bike": {"path": "a.csv", "target": "y"}}}, "bike is built in"),
        ({"tables": {"mine": {"path": "a.csv", "label": "y"}}}, "'tables.mine.label'. Valid keys"),
        ({"device": "abacus"}, "Cannot use device 'abacus'"),
        ({"recipes": {"cqr": {"base": "q_ctr"}}}, "cqr is built in"),
        ({"recipes": {"My/own": {"base": "q_ctr"}}}, "lower-case letters"),
        (
            {"methods": "x", "recipes": {"x": {"base": "cqr", "loss": "no.such"}}},
            "cannot load loss",
        ),
    ],
)
@pytest.mark.slow
def test_a_bad_parameter_is_an_error_that_gives_the_remedy(params, message):
    with pytest.raises(EvenbandError, match=message):
        load_parameters(**params)


@pytest.mark.slow
def test_the_registry_lists_without_a_session():
    command = [sys.executable, "-m", "kedro", "registry", "list"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).replace("-", "").split()
    assert set(names) == {"__default__", "benchmark", "figures", *STAGES}


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, evenband; print(*{'numpy', 'torch', 'kedro', 'mlflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
