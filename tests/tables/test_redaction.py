"""A saved model stores no unused column, and no rare label in clear text."""

import io
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from evenband import IntervalRegressor, composition, load
from evenband.features.digests import digest_label
from evenband.features.labels import LabelVocabulary

MARKER = re.compile(rb"zq[a-f]{10}", re.IGNORECASE)
STORED_MODELS = Path(__file__).parents[1] / "estimator" / "stored" / "format_2_sales.zip"


def make_table(seed, row_count=240):
    """Return (X, y), with unique markers in unused, rare and free-text cells."""
    rng = np.random.default_rng(seed)

    def make_markers(template, repeat_count=1):
        letters = rng.choice([*"abcdef"], (row_count, 10)).repeat(repeat_count, axis=0)[:row_count]
        return pd.Series([template.format("zq" + "".join(row)) for row in letters])

    def select_rows(share):
        return rng.random(row_count) < share

    towns = pd.Series(rng.choice(["York", "Hull"], row_count))
    rooms = pd.Series(rng.integers(1, 6, row_count)).astype(str)
    X = pd.DataFrame(
        {
            "age": rng.uniform(18, 80, row_count),
            "region": rng.choice(["north", "south"], row_count),
            "email": make_markers("{}@example.org").mask(select_rows(0.03)),
            "note": make_markers("Call {} today").where(select_rows(0.3)).astype(object),
            "town": towns.mask(select_rows(0.08), make_markers("{}")),
            "doctor": make_markers("Dr {}", 3).astype("category"),
            "rooms": rooms.mask(select_rows(0.05), make_markers("ask {}")),
            "flat": make_markers("12 {}").where(np.arange(row_count) == 0),
            "id": rng.permutation(row_count),
        }
    )
    return X, 2 * X["age"] + 9 * (X["region"] == "north") + rng.normal(size=row_count)


def find_markers(content):
    """Return the markers in a file's bytes, or in any file of a directory or zip archive."""
    if isinstance(content, Path):
        files = [path for path in content.rglob("*") if path.is_file()]
        assert files
        return {marker for path in files for marker in find_markers(path.read_bytes())}
    if content.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        return {
            marker for name in archive.namelist() for marker in find_markers(archive.read(name))
        }
    # NumPy stores text as UTF-32.
    return set(MARKER.findall(content)) | set(MARKER.findall(content.replace(b"\0", b"")))


def make_selector(*steps):
    return make_column_transformer(("passthrough", ["age"]), (OneHotEncoder(), ["region"]), *steps)


def make_ridge_pipeline(*steps):
    return make_pipeline(make_selector(*steps), Ridge())


def fit_split(X, y, fit_params=None, **params):
    params = {"estimator": Ridge()} | params
    return IntervalRegressor("split", **params).fit(X, y, **fit_params or {})


def fit_forecast(X, y, **params):
    X["day"] = pd.date_range("2024-01-01", periods=len(X))
    return fit_split(X, y + np.arange(len(X)), **params)


def calibrate_frozen(X, y):
    frozen = FrozenEstimator(make_ridge_pipeline().fit(*make_table(99)))
    return IntervalRegressor("split", estimator=frozen).calibrate(X, y)


FIT_FUNCTIONS = {
    "default": lambda X, y: IntervalRegressor().fit(X, y),
    "estimator": fit_split,
    "cv": lambda X, y: fit_split(X, y, cv=3),
    "coverage_by": lambda X, y: fit_split(X, y, coverage_by="region"),
    "groups": lambda X, y: fit_split(X, y, {"groups": X["doctor"]}),
    "X_cal": lambda X, y: fit_split(X[:150], y[:150], {"X_cal": X[150:], "y_cal": y[150:]}),
    "time": fit_forecast,
    "time without trend": lambda X, y: fit_forecast(X, y - np.arange(len(X))),
    "time and pipeline": lambda X, y: fit_forecast(X, y, estimator=make_ridge_pipeline()),
    "pipeline": lambda X, y: fit_split(X, y, estimator=make_ridge_pipeline()),
    "pipeline and features": lambda X, y: IntervalRegressor(estimator=make_ridge_pipeline()).fit(
        X, y
    ),
    "text pipeline": lambda X, y: fit_split(
        X, y, estimator=make_ridge_pipeline((HashingVectorizer(n_features=8), "town"))
    ),
    "preprocessor": lambda X, y: fit_split(
        X, y, preprocessor=make_selector(("passthrough", ["town"]))
    ),
    "frozen": calibrate_frozen,
    "calibrate": lambda X, y: fit_split(X[:120], y[:120]).calibrate(X[120:], y[120:]),
    "update": lambda X, y: fit_split(X[:120], y[:120]).update(X[120:], y[120:]),
}


def compute_answers(model, X):
    X = X[:40].assign(age=X["age"][:40].mask(X.index[:40] % 7 == 0, 85))
    return model.answer(X, quantiles=[0.8], mean=True, notes=True), model.predict_total(X)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "name"), list(enumerate(FIT_FUNCTIONS)))
def test_saved_model_has_no_marker_and_the_same_answers(seed, name, tmp_path):
    X, y = make_table(seed)
    model = FIT_FUNCTIONS[name](X, y)
    model.save(tmp_path / "model")
    assert not find_markers(tmp_path / "model")
    loaded = load(tmp_path / "model")
    for actual, expected in zip(compute_answers(loaded, X), compute_answers(model, X), strict=True):
        pd.testing.assert_frame_equal(actual, expected)
    pd.testing.assert_frame_equal(loaded.explain(X[:1]), model.explain(X[:1]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cv", "time", "time and pipeline", "pipeline", "preprocessor"])
def test_saving_redacts_an_unredacted_model_and_preserves_intervals(name, tmp_path, monkeypatch):
    monkeypatch.setattr(composition, "redact_model", lambda model, _: model)
    X, y = make_table(0)
    model = FIT_FUNCTIONS[name](X, y)
    model.save(tmp_path / "model")
    assert not find_markers(tmp_path / "model")
    X = X.assign(doctor=X["doctor"].str.upper()) if name == "cv" else X
    X = X.assign(day=X["day"] + pd.Timedelta(days=120)) if "day" in X else X
    pd.testing.assert_frame_equal(load(tmp_path / "model").answer(X), model.answer(X))


@pytest.mark.slow
def test_command_saves_and_registers_no_marker(run, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    X, y = make_table(0)
    X.assign(y=y).to_csv("table.csv", index=False)
    assert find_markers(Path("table.csv").read_bytes())
    run("fit table.csv --target y --method full --out model --register people")
    Path("table.csv").unlink()
    assert len(list(tmp_path.rglob("model.json"))) == 2
    assert not find_markers(tmp_path)


def test_ignored_columns_are_neither_stored_nor_profiled():
    model = fit_split(*make_table(0), estimator=make_ridge_pipeline())
    unused = model.columns_.index[model.columns_["kind"] == "not used"].tolist()
    assert unused == ["email", "note", "town", "doctor", "rooms", "flat", "id"]
    assert model.model_.reference.frame[unused].isna().all(axis=None)
    assert {
        *model.model_.split_models[0].statistics.ranges,
        *model.model_.split_models[0].statistics.labels,
    } == {"age", "region"}


def test_identifier_with_missing_values_is_not_used():
    assert fit_split(*make_table(0)).columns_.loc["email", "kind"] == "not used"


def test_reference_row_limit_holds_over_all_folds(rng):
    X = rng.normal(size=(5000, 2))
    model = fit_split(X, X[:, 0] + rng.normal(size=5000), cv=4).model_
    assert 1500 < sum(len(fold.reference.y) for fold in model.split_models) <= 2000


def get_category_codes(frame):
    return frame["doctor"].cat.codes.to_frame()


def test_pipeline_receives_the_category_codes_of_fit():
    X, y = make_table(0)
    pipeline = make_pipeline(FunctionTransformer(get_category_codes), Ridge())
    frozen = FrozenEstimator(pipeline.fit(X, y))
    model = IntervalRegressor("split", estimator=frozen).calibrate(X, y)
    rows = X[::9].astype({"doctor": str})
    np.testing.assert_allclose(model.predict(rows), pipeline.predict(X[::9]))


@given(st.data(), st.lists(st.text("aB0 1.-:e", min_size=1, max_size=4), min_size=1, max_size=8))
def test_redacted_labels_match_the_same_cells(data, texts):
    labels = LabelVocabulary.fit(pd.Series(texts))
    variants = [*texts, *map(str.upper, texts), *(f"0{text}" for text in texts), "yes", None]
    cells = pd.Series(data.draw(st.lists(st.sampled_from(variants), min_size=1)), dtype=object)
    actual, expected = labels.redact(digest_label).read(cells), labels.read(cells)
    np.testing.assert_array_equal(actual.codes, expected.codes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cv", "drift", "forecast", "mondrian", "pipeline"])
def test_saving_a_format_2_model_again_removes_its_secrets(name, tmp_path):
    with zipfile.ZipFile(STORED_MODELS) as archive:
        archive.extractall(tmp_path)
    model, rows = load(tmp_path / name), pd.read_csv(tmp_path / "rows.csv")
    model.save(tmp_path / "saved")
    for directory, has_secret in ((name, True), ("saved", False)):
        # A custom estimator's own file is the user's to control.
        paths = [tmp_path / directory / file for file in ("model.json", "arrays.safetensors")]
        assert any(b"secret" in path.read_bytes() for path in paths) == has_secret
    pd.testing.assert_frame_equal(load(tmp_path / "saved").answer(rows), model.answer(rows))
