"""One fit, and the same intervals from every format, for each row alone and in any batch."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import infer_and_parse_data, parse_csv_input
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from evenband import IntervalRegressor
from evenband.tracking.serving import open_model

ROWS = 80
ANSWERS = ["prediction", "lower", "upper"]


def make_mixed_table(rng):
    """Awkward labels, numbers and times, with about 10% missing values in most columns."""

    def pick(*values):
        return pd.Series(rng.choice(np.array(values, object), ROWS)).infer_objects()

    instants = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 10**6, ROWS), "min")
    columns = {
        "real": pd.Series(rng.normal(0, 10.0 ** rng.integers(-3, 7), ROWS)).round(6),
        "count": pd.Series(rng.integers(-5, 5000, ROWS), dtype="Int64"),
        "flag": pick(True, False).astype("boolean"),
        "answer": pick("Yes", "No"),
        "postcode": pick("02139", "00501", "10001").astype("category"),
        "grade": pick(1, 2, 30).astype("category"),
        "fraction": pick(0.5, 1.25, 2.0).astype("category"),
        "long": pick(9007199254740993, 1234567890123456789, 7).astype("category"),
        "name": pick("Köln", "a, b", 'say "x"', "two\nlines", " St. Ives", "=1+1", "a;b", "1e3"),
        "many": pick(*(f"label {i}" for i in range(12))),
        "power": pd.Series([f"{each} bhp" for each in rng.integers(40, 200, ROWS)]),
        "bedrooms": pick("1", "2", "3", "4", "10+", "1B", "<1"),
        "day": pd.Series(instants.normalize()),
        "instant": pd.Series(instants.tz_localize("UTC").tz_convert("America/New_York")),
        "stamp": pd.Series(instants.strftime("%Y%m%dT%H%M%S")),
        "born": pd.Series((instants - pd.DateOffset(years=50)).strftime("%d/%m/%y")),
        "clock": pd.Series(instants.time),
        "wait": pd.Series(pd.to_timedelta(rng.integers(0, 10**5, ROWS), "s")),
    }
    frame = pd.DataFrame(
        {
            name: cells.mask(rng.random(ROWS) < 0.1)
            for name, cells in columns.items()
            if name != "long"
        }
    )
    frame["long"] = columns["long"].where(np.arange(ROWS) % 5 > 0)
    return frame.assign(heating=pick("None", "Gas"), id=rng.permutation(ROWS))


def make_custom_pipeline():
    labels = ["answer", "postcode", "grade", "long", "name", "heating"]
    steps = make_column_transformer(
        (OneHotEncoder(handle_unknown="error"), labels),
        (SimpleImputer(), ["real", "count"]),
        ("drop", make_column_selector(dtype_include="datetime")),
    )
    return make_pipeline(steps, Ridge())


def to_excel(frame, path):
    """A sheet has no zones."""
    frame = frame.assign(instant=frame["instant"].dt.tz_localize(None))
    options = {"options": {"strings_to_formulas": False}}
    frame.to_excel(path, index=False, engine="xlsxwriter", engine_kwargs=options)


WRITERS = {
    "point.csv": lambda frame, path: frame.to_csv(path, index=False),
    "comma.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=","),
    "t.xlsx": to_excel,
    "t.parquet": lambda frame, path: frame.to_parquet(path),
}


def as_json(frame):
    body = frame.to_json(orient="records", date_format="iso", double_precision=15)
    return infer_and_parse_data({"dataframe_records": json.loads(body)}, None)


def as_csv(frame):
    return parse_csv_input(io.StringIO(frame.to_csv(index=False)))


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "pipeline"), [(0, False), (1, False), (2, True)])
def test_a_row_gets_one_answer_from_every_source_format(seed, pipeline, run):
    rng = np.random.default_rng(seed)
    frame, y = make_mixed_table(rng), rng.normal(size=ROWS)
    estimator = make_custom_pipeline() if pipeline else Ridge()
    model = IntervalRegressor("split", estimator=estimator, time=False).fit(frame, y)
    model.save("model")
    expected, served = model.answer(frame), open_model("model", [])
    assert expected["prediction"].nunique() == ROWS

    alone = [served(as_json(frame.iloc[[row]]), {}) for row in range(0 if pipeline else ROWS)]
    for row, answer in enumerate(alone):
        np.testing.assert_allclose(answer[ANSWERS], expected.iloc[[row]], 0, 1e-6)

    # Each command loads the model again, which is slow for a pipeline.
    sizes = [ROWS, 1] if pipeline else [ROWS, 7, 1, 1, 1]
    for rows in (rng.permutation(ROWS)[:size] for size in sizes):
        batch, answers = frame.iloc[rows], {}
        answers["frame"] = model.answer(batch)
        answers["served json"], answers["served csv"] = (
            served(f(batch), {}) for f in (as_json, as_csv)
        )
        for name, write in WRITERS.items():
            write(batch, Path(name))
            run(f"predict model {name} --out out.parquet")
            answers[name] = pd.read_parquet("out.parquet")
        for source_format, answer in answers.items():
            np.testing.assert_allclose(
                answer[ANSWERS], expected.iloc[rows], 0, 1e-6, err_msg=source_format
            )
