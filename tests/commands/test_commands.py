import io
import re
import subprocess
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

from evenband import IntervalRegressor, load
from evenband.commands.app import app
from evenband.io import delimited

FIT = "fit houses.csv --target price --out model --method full"
OUTPUT_COLUMNS = ["prediction", "lower", "upper"]


@pytest.mark.slow
def test_fit_predict_and_audit(evenband, houses):
    houses.assign(price=houses["price"].mask(houses.index < 4)).to_csv("houses.csv")
    output = evenband("fit houses.csv --target PRICE --out model --min -1e6").out
    for line in (
        "Set aside 4 rows that have no target",
        "Numbers: area, rooms\n  Categories: region, street\n  Booleans: garden\n  Dates: sold",
        "Not used (an identifier): Unnamed: 0",
        "Trained auto on 297 rows, and calibrated on 99 rows",
        "between 84.7% and 94.4% for nine models in ten",
    ):
        assert line in output

    evenband("predict model houses.csv --out out.csv")
    result = pd.read_csv("out.csv")
    assert list(result) == ["Unnamed: 0", *houses, *OUTPUT_COLUMNS]
    np.testing.assert_array_equal(
        result[OUTPUT_COLUMNS[1:]], load("model").predict_interval(houses)
    )
    narrow = pd.read_csv(io.StringIO(evenband("predict model houses.csv --alpha 0.5").out))
    assert (narrow["lower"] > result["lower"]).all()

    output = evenband("audit out.csv --target price --lower Lower --upper upper").out
    assert re.search(r"Coverage is 9\d.\d% of 396 rows", output) and Path("audit.html").exists()


@pytest.mark.slow
def test_predict_reads_by_the_stored_schema_and_changes_no_cell(evenband, houses, monkeypatch):
    houses.to_csv("houses.csv", index=False, date_format="%d/%m/%Y")
    evenband(FIT)
    lines = [
        "Code,SOLD,garden,street,region,rooms,area,note",
        '007,01/02/2022,yes,12,NA,03,1.50,"a, ""b"""',
        "1e3,01/02/2022,0,12,,3,,'=1+1",
    ]
    Path("new.csv").write_text("\n".join([lines[0], *lines[1:] * 100]))
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 1024)
    out = evenband("predict model new.csv").out
    assert [line.rsplit(",", 3)[0] for line in out.splitlines()] == [lines[0], *lines[1:] * 100]
    typed = pd.DataFrame({"sold": "2022-02-01", "garden": [True, False], "area": [1.5, None]})
    expected = load("model").predict_interval(typed.assign(street="12", region=None, rooms=3))
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(out))[OUTPUT_COLUMNS[1:]], np.tile(expected, (100, 1))
    )

    Path("new.csv").write_text(lines[0])
    assert evenband("predict model new.csv").out == f"{lines[0]},prediction,lower,upper\n"


@pytest.mark.parametrize("source", ["csv", "parquet", "xlsx"])
@pytest.mark.parametrize("output_format", ["tsv", "parquet", "xlsx"])
@pytest.mark.slow
def test_every_input_format_converts_to_every_output_format(
    evenband, houses, source, output_format
):
    evenband(FIT)
    frame = houses.assign(code="007")
    getattr(frame, f"to_{source.replace('xlsx', 'excel')}")(f"in.{source}", index=False)
    evenband(f"predict model in.{source} --out out.{output_format}")
    readers = {
        "tsv": lambda path: pd.read_csv(path, sep="\t", dtype={"code": str}),
        "parquet": pd.read_parquet,
    }
    result = readers.get(
        output_format, lambda path: pd.read_excel(path, engine="openpyxl", dtype={"code": str})
    )(f"out.{output_format}")
    assert list(result) == [*frame, *OUTPUT_COLUMNS] and set(result["code"]) == {"007"}
    np.testing.assert_allclose(result[OUTPUT_COLUMNS[1:]], load("model").predict_interval(houses))


def test_parquet_types_are_read_and_preserved(evenband):
    columns = {
        "price": pa.array(np.arange(40.0)),
        "big": pa.array([2**62 + 1, None] * 20),
        "day": pa.array([date(2024, 1, 31), None] * 20),
        "zoned": pa.array([0, 10**9] * 20, pa.timestamp("s", "Europe/Paris")).cast(
            pa.timestamp("ms", "Europe/Paris")
        ),
        "exact": pa.array([Decimal("1.50"), None] * 20),
        "label": pa.array(["a", None] * 20).dictionary_encode(),
        "flag": pa.array([True, None, False, True] * 10),
    }
    pq.write_table(pa.table(columns), "in.parquet")
    output = evenband("fit in.parquet --target price --out model --method full").out
    assert (
        "Numbers: big, exact\n  Dates: day, zoned\n  Categories: label\n  Booleans: flag" in output
    )
    evenband("predict model in.parquet --out out.parquet")
    assert pq.read_table("out.parquet").drop(OUTPUT_COLUMNS).equals(pa.table(columns))
    line = evenband("predict model in.parquet").out.splitlines()[1]
    assert line.startswith(f"0,{2**62 + 1},2024-01-31,1970-01-01 01:00:00+01:00,1.50,a,True,")
    evenband("predict model in.parquet --out out.xlsx")


@pytest.mark.slow
def test_markup_and_formulas_stay_text(evenband, houses):
    formula_like = ["=HYPERLINK(1)", "{=1+1}", "http://127.0.0.1/", "+1"]
    frame = houses.assign(region=formula_like * 100).rename(columns={"region": "=[red]<b>:smile:"})
    frame.to_csv("houses.csv", index=False)
    assert "Categories: =[red]<b>:smile:, street" in evenband(FIT).out
    evenband("predict model houses.csv --out out.xlsx")
    cells = openpyxl.load_workbook("out.xlsx").active["C"][:5]
    assert [cell.value for cell in cells] == ["=[red]<b>:smile:", *formula_like]
    assert {(cell.data_type, cell.hyperlink) for cell in cells} == {("s", None)}


@pytest.mark.slow
def test_groups_and_coverage_by(evenband, houses):
    assert "calibrated on 9 groups" in evenband(FIT, "--groups street").out
    assert "street" not in load("model").feature_names_in_
    assert "within each value of region" in evenband(FIT, "--coverage-by region").out
    houses[:2].assign(region=["North", "Mars"]).to_csv("new.csv", index=False)
    result = evenband("predict model new.csv")
    assert np.isinf(pd.read_csv(io.StringIO(result.out))["upper"]).tolist() == [False, True]
    assert result.err.startswith("Warning: Group 'mars' of 'region'")


@pytest.mark.slow
def test_predict_accepts_a_model_saved_from_python(evenband, houses):
    x = houses[["rooms", "garden"]]
    model = IntervalRegressor("split", estimator=FrozenEstimator(Ridge().fit(x, houses["price"])))
    model.calibrate(x, houses["price"]).save("model")
    result = pd.read_csv(io.StringIO(evenband("predict model houses.csv").out))
    np.testing.assert_allclose(result[OUTPUT_COLUMNS[1:]], model.predict_interval(x))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.csv --target price --out model", "absent.csv does not exist"),
        ("fit invalid.csv --target rooms --out model", "Column 'rooms', row 402: 'many'"),
        ("fit houses.csv --target cost --out model", "no column 'cost'"),
        ("fit houses.csv --target price --out out.csv", "more than a saved model"),
        ("fit houses.csv --target price", "Missing option '--out'"),
        (f"{FIT} --alpha high", "Invalid value for '--alpha'"),
        (f"{FIT} --alpha 0.001", "at least 999 calibration rows"),
        (FIT.replace("full", "best"), "Unknown method 'best'"),
        (f"{FIT} --drop price", "two roles"),
        (f"{FIT} --drop area,rooms,region --drop street,garden,sold", "no column to predict from"),
        (f"{FIT} --groups rooms", "each from another group"),
        (f"{FIT} --register a'b", "Cannot register"),
        ("predict model invalid.csv --out out.csv", "Column 'rooms', row 402: 'many'"),
        ("predict model out.csv --out other.csv", "no column 'area'"),
        ("predict model houses.csv --out houses.csv", "the input table"),
        ("predict model houses.csv --out out.json", "Use the suffix .csv"),
        ("predict model houses.csv --out out.csv/x.csv", "out.csv"),
        ("predict . houses.csv --out out.csv", "not a saved model"),
        ("audit houses.csv --target price --lower area --upper rooms --out out.csv", "is no bound"),
        ("compare houses.csv --target region", "must hold numbers"),
    ],
)
@pytest.mark.slow
def test_invalid_input_prints_one_line_and_changes_nothing(evenband, command, message):
    evenband(FIT)
    Path("out.csv").write_text("earlier")
    Path("invalid.csv").write_text(Path("houses.csv").read_text() + "1,many,,,,,2\n")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    is_usage_error = message in ("Missing option '--out'", "Invalid value for '--alpha'")
    (line,) = evenband(command, status=2 if is_usage_error else 1).err.splitlines()
    assert line.startswith("Error: ") and message in line
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_no_single_valued_option_can_be_repeated(evenband):
    options = [
        (name, option.opts[0])
        for name, command in typer.main.get_command(app).commands.items()
        for option in command.params
        if option.param_type_name == "option" and not (option.multiple or option.is_flag)
    ]
    assert ("compare", "--target") in options
    for name, option in options:
        assert (
            f"{option} takes one value" in evenband(f"{name} {option} 1 {option}=2", status=2).err
        )


def test_an_eof_error_is_reported_as_a_failure(evenband, monkeypatch):
    def raise_eof(*arguments, **options):
        raise EOFError("Ran out of input")

    monkeypatch.setattr(IntervalRegressor, "fit", raise_eof)
    (line,) = evenband(FIT, status=1).err.splitlines()
    assert line.startswith("Error: ") and "Ran out of input" in line


@pytest.mark.slow
def test_fit_resolves_a_recipe_of_the_project(evenband, houses, monkeypatch):
    original_path = sys.path
    monkeypatch.setattr(sys, "path", [*original_path])
    Path("conf/local").mkdir(parents=True)
    Path("conf/local/parameters.yml").write_text(
        "recipes: {my_linear: {base: split, network: my_networks.make_linear, forecast: false}}"
    )
    Path("src").mkdir()
    Path("src/my_networks.py").write_text(
        "from torch import nn\n"
        "class Linear(nn.Linear): pass\n"
        "def make_linear(n_features, n_outputs): return Linear(n_features, n_outputs)\n"
    )
    assert "my_linear" in evenband(FIT.replace("full", "other"), status=1).err
    assert "Trained my_linear on" in evenband(FIT.replace("full", "MY_LINEAR")).out
    assert load("model", ["my_networks.Linear"]).time is False
    # A new process has neither the module nor its directory.
    sys.path[:] = original_path
    del sys.modules["my_networks"]
    output = evenband("predict model houses.csv --trust my_networks.Linear").out
    assert len(output.splitlines()) == len(houses) + 1


@pytest.mark.slow
def test_an_invalid_row_early_in_a_long_windows_file_ends_the_process_cleanly(tmp_path):
    rows = "Köln,1.5\n"
    (tmp_path / "t.csv").write_text(f"town,y\n{rows * 99}oops\n{rows * 4_000_000}", "cp1252")
    command = [sys.executable, "-m", "evenband", "fit", "t.csv", "--target", "y", "--out", "m"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=60)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and "Row 101" in result.stderr


@pytest.mark.slow
def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "evenband", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--coverage-by" in result.stdout
    assert not re.search(r"\| +(numpy|pandas|torch|kedro|mlflow)$", result.stderr, re.MULTILINE)
