"""The registry in moved directories, beside other programs' stores, and behind servers."""

import shutil
import sqlite3
import time
import tomllib
import zipfile
from contextlib import closing
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient

from evenband import EvenbandError, IntervalRegressor
from evenband.commands.relocate import relocate_store
from evenband.methods.builtin import METHODS
from evenband.persistence.directory import get_required_trust, to_files
from evenband.tracking import registry
from evenband.tracking.relocation import OWNER_TAG, relocate_artifacts
from evenband.tracking.store import get_database_path, get_local_uri, open_experiment
from evenband.tracking.user_model import register_model

pytestmark = pytest.mark.slow


@pytest.fixture
def predict_with_champion(monkeypatch, rows):
    """Returns the upper bounds from the champion in the store at a URI."""

    def predict_upper(uri):
        with monkeypatch.context() as patch:
            patch.setenv("MLFLOW_TRACKING_URI", uri)
            champion = mlflow.pyfunc.load_model("models:/houses@champion")
        return champion.predict(rows)["upper"]

    return predict_upper


def dump_database(project):
    with closing(sqlite3.connect(get_database_path(project))) as connection:
        return list(connection.iterdump())


@pytest.mark.parametrize("has_owner_tag", [True, False])
def test_a_moved_store_is_relocated(
    has_owner_tag, model, rows, predict_with_champion, tmp_path, monkeypatch
):
    (old := tmp_path / "p%20q what?").mkdir()
    register_model(model.model_, "houses", {}, old)
    assert list(tmp_path.iterdir()) == [old]
    if not has_owner_tag:
        MlflowClient(get_local_uri(old)).delete_experiment_tag("1", OWNER_TAG)
    monkeypatch.chdir(new := old.rename(tmp_path / "moved"))
    relocate_store()
    assert predict_with_champion(get_local_uri(new)).equals(model.predict_interval(rows)["upper"])

    copy = shutil.copytree(new, tmp_path / "copy")
    shutil.rmtree(new / "data" / "mlartifacts")
    monkeypatch.chdir(copy)
    other = IntervalRegressor("full", alpha=0.2).fit(rows, rows["rooms"] + rows.index % 7)
    assert register_model(other.model_, "houses", {}, copy) == "2"
    assert len(list(copy.glob("data/mlartifacts/*/artifacts/model"))) == 2
    assert not (new / "data" / "mlartifacts").exists()


def test_relocate_without_a_store_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EvenbandError, match=r"mlflow\.db does not exist"):
        relocate_store()


def test_other_programs_experiments_are_never_relocated(tmp_path):
    (project := tmp_path / "project").joinpath("data").mkdir(parents=True)
    (artifacts := tmp_path / "disk" / "data" / "mlartifacts").mkdir(parents=True)
    (project / "data" / "mlartifacts").mkdir()
    client = MlflowClient(get_local_uri(project))
    run = client.create_run(client.create_experiment("theirs", artifacts.as_uri())).info
    client.create_registered_model("theirs")
    client.create_model_version("theirs", f"{run.artifact_uri}/model", run.run_id)
    expected = dump_database(project)
    assert relocate_artifacts(get_database_path(project)) == 0
    assert dump_database(project) == expected

    open_experiment(project)
    client, _ = open_experiment(shutil.copytree(project, tmp_path / "copy"))
    assert "/copy/" in client.get_experiment_by_name("evenband").artifact_location
    assert client.get_run(run.run_id).info.artifact_uri == run.artifact_uri
    assert client.get_model_version("theirs", "1").source == f"{run.artifact_uri}/model"


def test_a_store_opened_through_a_symbolic_link_is_unchanged(tmp_path):
    (project := tmp_path / "project").mkdir()
    open_experiment(project)
    expected = dump_database(project)
    (tmp_path / "directory_link").symlink_to(project)
    (tmp_path / "file_link" / "data" / "mlartifacts").mkdir(parents=True)
    get_database_path(tmp_path / "file_link").symlink_to(get_database_path(project))
    for name in ("directory_link", "file_link"):
        open_experiment(tmp_path / name)
        assert dump_database(project) == expected


def test_the_package_declares_no_plugin():
    metadata = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert "entry-points" not in metadata["project"]


def test_a_tracking_server_with_proxied_artifacts(
    model, rows, predict_with_champion, tracking_server, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_server)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Shared/intervals")
    assert [register_model(model.model_, "houses", {}, tmp_path) for _ in range(2)] == ["1", "1"]
    assert MlflowClient(tracking_server).get_experiment_by_name("/Shared/intervals")
    assert predict_with_champion(tracking_server).equals(model.predict_interval(rows)["upper"])
    (requirements,) = tmp_path.glob("artifacts/**/model/requirements.txt")
    assert "mlflow==" in requirements.read_text() and "torch" not in requirements.read_text()


@pytest.mark.parametrize("scheme", ["postgresql", "mysql+pymysql"])
def test_an_unreachable_database_is_a_one_line_error(scheme, model, free_port, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}://me:secret@127.0.0.1:{free_port}/db")
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("The connection was retried."))
    with pytest.raises(EvenbandError, match=r"^Cannot write to MLflow at \S+//127\.0\.0\.1.*$"):
        register_model(model.model_, "houses", {}, Path())


def test_a_recipes_modules_are_packaged_and_its_libraries_pinned(
    rows, houses, tmp_path, monkeypatch
):
    (tmp_path / "custom_widths.py").write_text("import statsmodels\nOUTPUTS = 2\n")
    (tmp_path / "custom_network.py").write_text(
        "from torch import nn\nfrom custom_widths import OUTPUTS\nclass Net(nn.Linear):\n    pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import custom_network

    method = replace(METHODS["cqr"], network=custom_network.Net)
    model = IntervalRegressor(method, training={"max_epochs": 1}).fit(rows, houses["price"])
    files = to_files(model.model_)
    source = zipfile.ZipFile(BytesIO(registry._zip_source(tuple(get_required_trust(files)))))
    assert {"custom_network.py", "custom_widths.py"} <= set(source.namelist())
    assert all(name in files["requirements.txt"] for name in (b"statsmodels==", b"torch=="))
