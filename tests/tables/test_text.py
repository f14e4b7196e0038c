"""Text columns: their detection, their features, and what a saved model stores of them."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge

from evenband import IntervalRegressor, load
from evenband.features.digests import digest_label
from evenband.features.encoding import Encoder
from evenband.features.schema import Schema

# Each script's letters, letters in a word, and word separator.
SCRIPTS = {
    "latin": ("abcdefghilmnoprstu", 5, " "),
    "cyrillic": ("абвгдежзиклмнопрст", 5, " "),
    "devanagari": ("कखगचजटतदनपबम\u093e\u093f\u0947", 5, " "),
    "chinese": ("".join(map(chr, range(0x4E00, 0x4F00))), 2, ""),
    "thai": ("กขคงจชดตทนบปมยรลวส", 4, ""),
}


def make_table(row_count=600, script="latin", word_count=4):
    """Return (X, y), in which each of 40 words of `note` adds its own amount to the target."""
    rng = np.random.default_rng(0)
    letters, length, separator = SCRIPTS[script]
    words = np.array(["".join(word) for word in rng.choice([*letters], (40, length))])
    indices = rng.integers(40, size=(row_count, word_count))
    X = pd.DataFrame(
        {"size": rng.normal(size=row_count), "note": [*map(separator.join, words[indices])]}
    )
    effects = rng.normal(size=40)[indices].sum(axis=1)
    return X, (X["size"] + effects + 0.3 * rng.normal(size=row_count)).to_numpy()


def fit_split(X, y, **params):
    return IntervalRegressor("split", estimator=Ridge(), **params).fit(X, y)


def evaluate_intervals(model, X, y):
    lower, upper = model.predict_interval(X).to_numpy().T
    return np.mean((lower <= y) & (y <= upper)), np.mean(upper - lower)


@pytest.mark.parametrize("script", SCRIPTS)
def test_text_in_any_script_narrows_intervals(script):
    X, y = make_table(1200, script)
    model = fit_split(X[:800], y[:800])
    assert model.columns_.loc["note", "kind"] == "text"
    coverage, width = evaluate_intervals(model, X[800:], y[800:])
    _, baseline = evaluate_intervals(fit_split(X[["size"]][:800], y[:800]), X[800:], y[800:])
    assert coverage > 0.84
    assert width < 0.5 * baseline
    assert (model.unfamiliar(X[800:].assign(size=0)) == "").all()


@pytest.mark.parametrize(
    "template",
    ["{a}.{b}@example.org", "{a}-{b}-{i}", "https://example.org/{a}/{b}", "order {i}", "{a}_{b}"],
)
def test_identifiers_stay_unused(template):
    X, _ = make_table(200)
    cells = [
        template.format(a=note[:5], b=note[6:].replace(" ", ""), i=i)
        for i, note in enumerate(X["note"])
    ]
    assert [*Schema.fit(X.assign(note=cells))[0].ignored] == ["note"]


def test_frequent_labels_and_explicit_categories_are_not_text():
    X, _ = make_table(40)
    assert Schema.fit(pd.concat([X] * 40))[0].kinds == ("number", "category")
    assert Schema.fit(X.astype({"note": "category"}))[0].kinds == ("number", "category")
    assert Schema.fit(X, keep=["note"])[0].kinds == ("number", "category")


def test_shuffled_targets_give_no_word_features_and_no_narrower_intervals():
    X, y = make_table(1600)
    y = np.random.default_rng(1).permutation(y)
    model = fit_split(X[:800], y[:800])
    assert model.model_.pipeline.encoder.column_encoders[1].words is None
    coverage, width = evaluate_intervals(model, X[800:], y[800:])
    _, baseline = evaluate_intervals(fit_split(X[["size"]][:800], y[:800]), X[800:], y[800:])
    assert coverage > 0.86
    assert width == pytest.approx(baseline, rel=0.05)


def test_training_features_predict_no_better_than_those_of_new_rows():
    X, y = make_table(2000, word_count=8)
    y = y + 6 * np.random.default_rng(1).normal(size=2000)
    encoder, x = Encoder.fit(Schema.infer(X), X[:600], y[:600], None, 0)
    index = encoder.feature_indices["note"][1]
    training = np.corrcoef(x[:, index], y[:600])[0, 1]
    held_out = np.corrcoef(encoder.encode(X[600:])[:, index], y[600:])[0, 1]
    assert 0.15 < training < held_out + 0.05


def test_features_do_not_depend_on_the_batch_or_the_case():
    X, y = make_table(word_count=2)
    encoder, _ = Encoder.fit(Schema.infer(X), X, y, None, 0)
    rows = X[:6].assign(note=[*X["note"][:2], None, "", "?!", "wholly unknown " * 5000])
    expected = encoder.encode(rows)
    np.testing.assert_array_equal(
        np.vstack([encoder.encode(rows[i:][:1]) for i in range(6)]), expected
    )
    np.testing.assert_array_equal(
        encoder.encode(rows.assign(note=rows["note"].str.upper())), expected
    )
    assert np.isfinite(expected[-1]).all()


def make_passthrough():
    return make_column_transformer(("passthrough", ["size", "note"]))


@pytest.mark.slow
@pytest.mark.parametrize("params", [{}, {"cv": 3}, {"preprocessor": make_passthrough()}])
def test_saved_model_has_no_document_and_the_same_means(params, tmp_path, monkeypatch):
    X, y = make_table()
    X.loc[:8, "note"] += " zyxwq"
    model = fit_split(X, y, **params)
    model.save(tmp_path / "model")
    content = b"".join(path.read_bytes() for path in (tmp_path / "model").iterdir())
    for secret in ["zyx", "xwq", *X["note"], *map(digest_label, [*X["note"], "zyxwq"])]:
        assert secret.encode() not in content

    monkeypatch.setattr("evenband.composition.redact_model", lambda model, _: model)
    expected, loaded = fit_split(X, y, **params), load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_mean(X[:5]), expected.predict_mean(X[:5]))
    attributions = loaded.explain(X[:5], of="mean")
    pd.testing.assert_frame_equal(attributions, expected.explain(X[:5], of="mean"))
    assert attributions.abs().mean().idxmax() == "note"
    np.testing.assert_allclose(
        attributions.sum(axis=1) + attributions.attrs["usual"], loaded.predict_mean(X[:5])
    )


def test_text_that_a_preprocessor_reads_is_familiar():
    X, y = make_table()
    preprocessor = make_column_transformer((HashingVectorizer(n_features=16), "note"))
    model = fit_split(X[:400], y[:400], preprocessor=preprocessor)
    assert (model.unfamiliar(X[400:]) == "").all()


def test_new_label_is_unfamiliar_only_where_it_is_unusual(rng):
    X = pd.DataFrame(
        {
            "job": [f"job{i}" for i in rng.integers(600, size=600)],
            "town": [f"town{i}" for i in rng.integers(12, size=600)],
        }
    )
    model = fit_split(X, rng.normal(size=600))
    notes = model.unfamiliar(pd.DataFrame({"job": "pilot", "town": ["town1", "York"]}))
    assert notes.tolist() == ["", "town has a value that training seldom or never saw"]


@pytest.mark.slow
def test_saved_text_model_predicts_without_scikit_learn(tmp_path):
    IntervalRegressor().fit(*make_table(200)).save(tmp_path / "model")
    script = """
import pathlib, sys, pandas
from evenband.persistence.directory import load_model
model = load_model(pathlib.Path(sys.argv[1]))
rows = pandas.DataFrame({"size": [0.0], "note": ["some new words"]})
model.predict(model.pipeline.parse_frame(rows)).interval(0.1)
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], check=True)
