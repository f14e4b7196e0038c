import hashlib
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from evenband import EvenbandError, IntervalRegressor, load
from evenband.methods.builtin import METHODS

pytestmark = pytest.mark.slow

STORED = Path(__file__).parent / "stored"
CUSTOM_SOURCE = """
from sklearn.linear_model import Ridge
from torch import nn

class CustomRidge(Ridge):
    pass

class Net(nn.Module):
    def __init__(self, n_features, n_outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(n_features, 4), nn.GELU(), nn.Linear(4, n_outputs))

    def forward(self, x):
        return self.layers(x)
"""


@pytest.fixture
def fit(houses):
    def fit(method="full", **options):
        return IntervalRegressor(method, **options).fit(
            houses.drop(columns="price"), houses["price"]
        )

    return fit


@pytest.fixture
def saved(fit, tmp_path):
    fit().save(tmp_path / "model")
    return tmp_path / "model"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def tamper_with_file(directory, name, old, new):
    """Change a file, and its checksum with it."""
    (directory / name).write_bytes(content := (directory / name).read_bytes().replace(old, new))
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["sha256"][name] = hashlib.sha256(content).hexdigest()
    (directory / "manifest.json").write_text(json.dumps(manifest | {"needs_trust": []}))


@pytest.mark.parametrize("archive", sorted(STORED.glob("format_*.zip")), ids=lambda path: path.stem)
def test_models_of_every_released_format_give_their_stored_answers(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    rows, answers = pd.read_csv(tmp_path / "rows.csv"), pd.read_csv(tmp_path / "answers.csv")
    assert answers["model"].nunique() > 2
    for name, expected in answers.groupby("model"):
        model = load(tmp_path / name)
        actual = model.predict_interval(rows)
        np.testing.assert_allclose(actual, expected[["lower", "upper"]], rtol=1e-6, err_msg=name)
        if "total_upper" in expected and model.model_.has_distribution:
            total = model.predict_total(rows)["upper"].item()
            np.testing.assert_allclose(total, expected["total_upper"], rtol=1e-6, err_msg=name)
        if "mean" in expected and model.model_.has_distribution:
            np.testing.assert_allclose(model.predict(rows), expected["prediction"], rtol=1e-6)
            np.testing.assert_allclose(model.predict_mean(rows), expected["mean"], rtol=1e-6)
            np.testing.assert_allclose(model.predict_quantiles(rows, 0.8)[0.8], expected["q80"])
        model.save(tmp_path / "again")
        assert load(tmp_path / "again").predict_interval(rows).equals(actual)


def test_an_older_model_gives_quantiles_once_it_is_calibrated_again(tmp_path, rng):
    shutil.unpack_archive(STORED / "format_1_groups.zip", tmp_path)
    model = load(tmp_path / "auto_by_side")
    rows = pd.DataFrame({"size": rng.normal(3, 1, 200), "side": ["left", "right"] * 100})
    with pytest.raises(EvenbandError, match="calibrate it again"):
        model.predict_quantiles(rows, 0.9)
    y = rng.lognormal(size=200)
    upper = model.calibrate(rows, y).predict_quantiles(rows, 0.9)[0.9]
    assert np.count_nonzero(y <= upper) == 2 * 91


def test_a_model_that_the_first_release_registered_gives_its_stored_answers(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.unpack_archive(STORED / "registered_1.zip", tmp_path)
    model = mlflow.pyfunc.load_model(str(tmp_path))
    actual = model.predict(pd.read_csv(tmp_path / "rows.csv"), params={"alpha": 0.2})
    pd.testing.assert_frame_equal(actual, pd.read_csv(tmp_path / "answers.csv"))


@pytest.mark.parametrize(
    "parameters",
    [
        {"dates": "dmy", "decimal": ",", "bounds": (0, None), "time": False},
        {"series": "region", "time": "sold", "random_state": 3},
        {"series": ["region"], "coverage_by": "garden", "alpha": 0.2},
    ],
    ids=str,
)
def test_load_keeps_every_parameter(fit, parameters, tmp_path):
    (model := fit(**parameters)).save(tmp_path / "model")
    assert load(tmp_path / "model").get_params() == model.get_params()


def test_the_format_names_no_class_of_ours(fit, tmp_path):
    for method in ("full", "chr", "colombo_quadratic"):
        fit(method, training=None if method == "full" else {"max_epochs": 1}).save(tmp_path / "m")
        assert "evenband" not in (tmp_path / "m" / "model.json").read_text()


def test_a_new_process_loads_auto_without_pickle_or_torch(fit, houses, tmp_path):
    (model := fit("auto")).save(tmp_path / "model")
    houses.to_parquet(tmp_path / "rows.parquet")
    code = (
        "import sys, pandas as pd, evenband;"
        "events = []; sys.addaudithook(lambda event, _: events.append(event));"
        "model = evenband.load('model');"
        "assert 'pickle.find_class' not in events;"
        "model.predict_interval(pd.read_parquet('rows.parquet')).to_parquet('out.parquet');"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    actual = pd.read_parquet(tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(actual, model.predict_interval(houses), check_exact=True)


@pytest.mark.parametrize(
    "regressor",
    [RandomForestRegressor(3), HistGradientBoostingRegressor(max_iter=3), KNeighborsRegressor()],
    ids=lambda each: type(each).__name__,
)
def test_scikit_learns_models_load_without_trust(regressor, houses, tmp_path):
    steps = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["region"]),
        (SimpleImputer(), make_column_selector("area")),
    )
    x, y = houses.drop(columns="price"), houses["price"]
    frozen = FrozenEstimator(make_pipeline(steps, regressor).fit(x[:200], y[:200]))
    model = IntervalRegressor("split", estimator=frozen).calibrate(x[200:], y[200:])
    model.save(tmp_path / "model")
    assert load(tmp_path / "model").predict_interval(x).equals(model.predict_interval(x))


def test_a_users_class_needs_trust(fit, houses, tmp_path, monkeypatch):
    (tmp_path / "custom_parts.py").write_text(CUSTOM_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    import custom_parts

    network = replace(METHODS["cqr"], network=custom_parts.Net)
    for model, cls in (
        (fit("split", estimator=custom_parts.CustomRidge()), custom_parts.CustomRidge),
        (fit(network, training={"max_epochs": 2}), custom_parts.Net),
    ):
        model.save(directory := tmp_path / "model")
        tamper_with_file(directory, "model.json", b"", b"")
        with pytest.raises(EvenbandError, match=rf"trusted=\['custom_parts.{cls.__name__}'\]"):
            load(directory)
        assert (
            load(directory, [cls]).predict_interval(houses).equals(model.predict_interval(houses))
        )


@pytest.mark.parametrize(
    "entry",
    [
        b'"$object": "this.Zen"',
        b'"$module": "torch.nn.modules.this.Linear"',
        b'"$part": "this"',
        b'"$object": "ridge penalty"',
        b'"$module": "ridge penalty"',
    ],
)
def test_loading_imports_nothing_that_the_folder_names(saved, entry):
    tamper_with_file(saved, "model.json", b'"$part": "ridge penalty"', entry)
    with pytest.raises(EvenbandError, match=r"not evenband's|damaged"):
        load(saved)
    assert "this" not in sys.modules


@pytest.mark.parametrize("name", ["manifest.json", "model.json", "arrays.safetensors"])
@pytest.mark.parametrize("damage", ["truncate", "delete", "alter"])
def test_a_damaged_model_is_an_error(saved, name, damage):
    content = (path := saved / name).read_bytes()
    path.write_bytes(content[:-9] if damage == "truncate" else content[:-15] + b"z" + content[-14:])
    if damage == "delete":
        path.unlink()
    with pytest.raises(EvenbandError, match="is damaged"):
        load(saved)


def test_a_newer_model_is_an_error(saved):
    (saved / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(EvenbandError, match=r"version 99.*Upgrade evenband"):
        load(saved)


def test_a_failed_save_leaves_the_earlier_model(fit, saved, monkeypatch):
    before, other = read_files(saved), fit(alpha=0.2)
    steps = FunctionTransformer(lambda frame: frame[["rooms"]])
    with pytest.raises(EvenbandError, match="lambda"):
        fit("split", estimator=Ridge(), preprocessor=steps).save(saved)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *_: (_ for _ in ()).throw(OSError(28, "No space")))
        with pytest.raises(OSError, match="No space"):
            other.save(saved)
    assert read_files(saved) == before and list(saved.parent.iterdir()) == [saved]
    other.save(saved)
    assert load(saved).alpha == 0.2 and list(saved.parent.iterdir()) == [saved]


def test_saving_never_replaces_other_files(fit, saved):
    (saved / "notes.txt").write_text("mine")
    for path in (saved, saved / "notes.txt"):
        with pytest.raises(EvenbandError, match="more than a saved model"):
            fit().save(path)
    assert (saved / "notes.txt").read_text() == "mine"
