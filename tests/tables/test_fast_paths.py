"""The fast paths of prediction give the results of the general ones, with less work."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from evenband import IntervalRegressor, load
from evenband.decisions import attribution
from evenband.features.digests import digest_label
from evenband.features.frames import build_frame, list_column_arrays
from evenband.features.labels import LabelVocabulary
from evenband.models.novelty_adjuster import NoveltyAdjuster


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=400),
            "count": rng.poisson(3, 400),
            "flag": rng.random(400) < 0.5,
            "town": [f"t{code}" for code in rng.geometric(0.4, 400)],
        }
    )
    return X, 3 * X["size"] + 5 * (X["town"] == "t1") + rng.normal(size=400)


@pytest.fixture(scope="module")
def model(table):
    return IntervalRegressor("split", estimator=Ridge()).fit(*table)


def test_frame_is_rebuilt_from_its_arrays(table):
    frame = table[0].assign(
        day=pd.Timestamp("2024-01-01"),
        zoned=pd.Timestamp("2024-01-01", tz="UTC"),
        label=table[0]["town"].astype("category"),
        mixed=table[0]["town"].astype(object),
    )
    rebuilt = build_frame(list_column_arrays(frame), frame.index, frame.columns)
    pd.testing.assert_frame_equal(rebuilt, frame)


@settings(max_examples=30)
@given(st.data(), st.lists(st.text("aB0 1.", min_size=1, max_size=3), min_size=1, max_size=6))
def test_labels_match_alike_in_every_dtype(data, texts):
    labels = LabelVocabulary.fit(pd.Series(texts)).redact(digest_label)
    variants = [*texts, *map(str.upper, texts), "new", "NA", None]
    cells = data.draw(st.lists(st.sampled_from(variants), min_size=1, max_size=30))
    expected = labels.read(pd.Series(cells, dtype=object))
    for column in (pd.Series(cells, dtype="str"), pd.Series(cells, dtype="str").astype("category")):
        actual = labels.read(column)
        assert pd.Series(actual).astype("str").equals(pd.Series(expected).astype("str"))


def test_one_row_is_parsed_once_and_creates_no_series(model, table, monkeypatch):
    row, calls, match_cells = table[0][:1], [], LabelVocabulary._match_cells
    expected = model.predict_interval(table[0])[:1]

    def count_call(*arguments):
        calls.append(arguments)
        return match_cells(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(LabelVocabulary, "_match_cells", count_call)
        patch.setattr(pd.DataFrame, "_ixs", None)
        actual = model.predict_interval(row)
    assert len(calls) == 1
    pd.testing.assert_frame_equal(actual, expected)


def test_loaded_model_repeats_no_calibration_for_novel_cells(model, table, tmp_path, monkeypatch):
    X = table[0][:3].assign(size=[np.nan, 0, np.nan], town=["t1", "new", "new"])
    expected = model.predict_interval(X)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(NoveltyAdjuster, "_predict_masked", None)
        pd.testing.assert_frame_equal(loaded.predict_interval(X), expected)
    other_level = loaded.model_.map_split_models(
        lambda base: replace(base, options=replace(base.options, alpha=0.3))
    )
    assert not other_level.adjuster._errors


def test_wide_table_has_the_exact_attributions_of_its_leading_columns(rng, monkeypatch):
    X = rng.normal(size=(700, 300))
    y = X[:, [7, 150, 299]] @ [9, -6, 3] + 0.1 * rng.normal(size=700)
    model = IntervalRegressor("split", estimator=Ridge()).fit(X, y)
    row = np.ones((1, 300))
    actual = model.explain(row, of="prediction").to_numpy()[0]
    monkeypatch.setattr(attribution, "_MAX_EXACT_COLUMNS", 300)
    expected = model.explain(row, of="prediction").to_numpy()[0]
    np.testing.assert_allclose(actual[[7, 150, 299]], expected[[7, 150, 299]])
    np.testing.assert_allclose(actual, expected, atol=0.1)
    assert actual.sum() == pytest.approx(expected.sum())
