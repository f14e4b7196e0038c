"""`fit` and `predict` on table files: parsing, excluded rows and output formatting."""

import gzip
import io
import json
import sys
import uuid
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenband import load
from evenband.io import delimited

FIT = "fit t.csv --target price --out model --method full"
ROW = {"rooms": 2, "area": 50.5, "town": "York"}


def write_file(content, name="t.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def to_csv_text(frame, **options):
    return frame.to_csv(index=False, **options)


def read_sheet_cells(path):
    sheet = openpyxl.load_workbook(path, data_only=True).active
    return [[(cell.value, cell.data_type, cell.number_format) for cell in row] for row in sheet]


def test_an_option_overrides_inference(run, homes):
    lines = ["area;price", *["1.659;2"] * 999, "1,7;3"]
    write_file("\n".join(lines))
    assert "row 1001: '1,7' is not a number with the decimal mark '.'" in run(
        f"{FIT} --decimal .", 1
    )
    assert "Give --decimal" in run(FIT, 1)
    write_file(to_csv_text(homes.assign(sold=["03/04/2024"] * 119 + ["13/04/2024"])))
    assert "row 121: '13/04/2024' is not a date with the month" in run(f"{FIT} --dates mdy", 1)


@pytest.mark.slow
def test_a_german_file_through_fit_predict_and_audit(run, homes):
    prices = (1000 * homes["price"]).map("{:,.0f}".format).str.replace(",", ".")
    write_file(to_csv_text(homes.assign(price=prices), sep=";", decimal=","))
    assert "In area, '" in run(FIT)
    run("predict model t.csv --out out.csv")
    result = pd.read_csv("out.csv", sep=";", decimal=",", thousands=".")
    np.testing.assert_allclose(result[["lower", "upper"]], load("model").predict_interval(homes))
    covered = result["price"].between(result["lower"], result["upper"]).mean()
    assert covered > 0.85 and f"{100 * covered:.1f}%" in run("audit out.csv --target price")


@pytest.mark.parametrize(
    "command",
    ["fit t.xlsx --target price --out m --method full", "predict model t.xlsx --out o.csv"],
)
def test_two_matching_sheets_require_an_option(run, homes, model, command):
    with pd.ExcelWriter("t.xlsx") as workbook:
        homes.to_excel(workbook, sheet_name="2023", index=False)
        homes.assign(notes="x").to_excel(workbook, sheet_name="2024", index=False)
    assert "Sheets '2023', '2024' of t.xlsx all match. Give --sheet" in run(command, 1)
    assert "sheet '2023'" in run(f"{command} --sheet 2023")


@pytest.mark.slow
def test_a_distant_cell_on_another_sheet_is_ignored(run, homes):
    with pd.ExcelWriter("t.xlsx", "xlsxwriter") as workbook:
        homes.to_excel(workbook, index=False)
        notes = workbook.book.add_worksheet("notes")
        notes.write("A1", "notes")
        notes.write("XFD1048576", "x")
    assert "Read 120 rows" in run(FIT.replace("csv", "xlsx"))


NON_DATA_ROWS = {
    "footnotes": (
        lambda t: t + "\nSource: a survey\n* provisional, in part\n",
        "(a note): rows 123, 124",
    ),
    "padded footnote": (lambda t: t + "Source: a survey,,,\n", "(a note): row 122"),
    "long footnote": (lambda t: t + "Notes: a, b, c, d, e, f\n", "(a note): row 122"),
    "units": (lambda t: t.replace("\n", "\ncount,m2,,EUR\n", 1), "(a row of units): row 2"),
    "units with figures": (lambda t: t.replace("\n", "\n-,m²,,1000 EUR\n", 1), "units): row 2"),
    "count of rows": (lambda t: t + "(120 rows)\n", "(a note): row 122"),
    "dated note": (lambda t: t + "Total,,,1\nMade on,2024-01-31,,\n", "(a total): row 122"),
    "total": (lambda t: t + ",,Total,42022.57\n", "(a total): row 122"),
    "totals": (lambda t: t + "TOTAL,1,,2\nAverage,1,,2\n", "(a total): rows 122, 123"),
    "header again": (lambda t: t + t.splitlines()[0], "(the header again): row 122"),
}


@pytest.mark.parametrize("case", NON_DATA_ROWS)
def test_rows_that_are_not_data_are_listed_and_copied(run, homes, model, case, monkeypatch):
    transform, expected_message = NON_DATA_ROWS[case]
    write_file(transform(to_csv_text(homes)))
    assert expected_message in run(FIT.replace("model", "other"))
    assert load("other").predict_interval(homes).equals(model.predict_interval(homes))
    assert expected_message in run("predict model t.csv --out out.csv")
    result = pd.read_csv("out.csv", dtype=str)
    assert len(result) == sum(map(bool, transform(to_csv_text(homes)).splitlines())) - 1
    np.testing.assert_allclose(result["prediction"].dropna().astype(float), model.predict(homes))


def test_subtotal_rows_are_excluded_at_any_index(run, homes):
    parts = []
    for town, rows in homes.groupby("town"):
        parts += [rows, pd.DataFrame({"town": [f"{town} Total"], "price": rows["price"].sum()})]
    write_file(to_csv_text(pd.concat([*parts, pd.DataFrame({"price": [homes["price"].sum()]})])))
    output = run(FIT)
    assert "Read 120 rows" in output and "4 rows (a sum of other rows)" in output


def test_a_label_called_total_is_data(run, homes):
    write_file(to_csv_text(homes[["town", "area", "price"]].assign(town=["Shell", "Total"] * 60)))
    assert "Read 120 rows" in run(FIT)


def test_asterisks_are_missing_and_the_summary_shows_what_was_read(run, homes):
    masked = homes.astype(str).mask(
        pd.DataFrame({"price": homes.index < 2, "area": homes.index == 9}).reindex(
            columns=list(homes), fill_value=False
        ),
        "***",
    )
    write_file(
        to_csv_text(masked.assign(power="74 bhp", leaves="09:30", bedrooms=["1", "2", "10+"] * 40))
    )
    output = run(FIT)
    for line in (
        "Set aside 2 rows that have no target: rows 2, 3.",
        "Numbers: rooms, area, power, bedrooms",
        "In power, '74 bhp' is 74.",
        "In leaves, '09:30' is 34200 seconds.",
        "In bedrooms, '10+' is 10, with the label '[n] +'.",
    ):
        assert line in output
    assert list(load("model").feature_names_in_) == [*ROW, "power", "leaves", "bedrooms"]
    assert len(run("predict model t.csv").splitlines()) == 121


def test_an_error_cell_in_a_workbook_is_as_in_a_csv(run, homes, model):
    frame = homes.astype({"area": object})
    frame.loc[3, "area"] = "#DIV/0!"
    write_file(to_csv_text(frame))
    frame.to_excel("t.xlsx", index=False, engine="openpyxl")
    assert read_sheet_cells("t.xlsx")[4][1][1] == "e"
    for name in ("t.csv", "t.xlsx"):
        assert "row 5: '#DIV/0!' is not a number" in run(f"predict model {name}", 1)
        assert "'#DIV/0!' is no value" in run(f"fit {name} --target price --out m --method full")


@pytest.mark.parametrize(
    "cell",
    ["red, green;", "x" * 200_000, "1 High St\nYork, UK", '5" pipe'],
    ids=lambda cell: cell[:9],
)
@pytest.mark.parametrize("row", [0, -1])
def test_long_and_quoted_cells_are_preserved(run, model, cell, row, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 2**16)
    frame = pd.DataFrame([ROW | {"note": "ok"}] * (10_000 if ";" in cell else 3))
    frame.iloc[row, -1] = cell
    write_file(to_csv_text(frame))
    assert pd.read_csv(io.StringIO(run("predict model t.csv")))[list(frame)].equals(frame)


@pytest.mark.parametrize("closed", [True, False])
def test_the_error_names_the_row_of_an_unmatched_quote(run, homes, closed):
    lines = to_csv_text(homes.assign(note="ok")).splitlines()
    for i in (11, 71)[: 1 + closed]:
        lines[i] = lines[i].replace("ok", '"')
    write_file("\n".join(lines))
    assert "Row 12 of t.csv opens a quote" in run(FIT, 1)


def test_a_column_named_like_an_output_is_not_overwritten(run, homes):
    write_file(to_csv_text(homes.rename(columns={"area": "lower", "rooms": "Prediction"})))
    run(FIT)
    assert "the output is in 'evenband_prediction', 'evenband_lower'" in run(
        "predict model t.csv --out o.csv"
    )
    result = pd.read_csv("o.csv")
    assert (
        result["lower"].equals(homes["area"]) and (result["evenband_lower"] < result["upper"]).all()
    )


@pytest.mark.slow
def test_uncommon_parquet_types_are_used_or_ignored_and_are_copied(run, homes):
    table = pa.table(
        {
            "price": homes["price"],
            "view": pa.array(homes["town"].tolist(), pa.string_view()),
            "uuid": pa.array([uuid.UUID(int=i % 3).bytes for i in range(120)], pa.uuid()),
            "bytes": [b"\xff\x01", b"a"] * 60,
            "list": [[i / 7] * 1500 for i in range(120)],
            "struct": [{"a": 1, "b": "x"}] * 120,
        }
    )
    pq.write_table(table, "t.parquet")
    output = run(FIT.replace("csv", "parquet"))
    assert (
        "Categories: view, uuid, bytes" in output and "(lists or records): list, struct" in output
    )
    run("predict model t.parquet --out o.parquet")
    assert pq.read_table("o.parquet").select(table.column_names).to_pylist() == table.to_pylist()
    row = pd.read_csv(io.StringIO(run("predict model t.parquet"))).iloc[1]
    assert json.loads(row["list"]) == [1 / 7] * 1500 and json.loads(row["struct"])["b"] == "x"
    assert row["uuid"] == str(uuid.UUID(int=1))


def test_compressed_piped_and_space_delimited_files(run, homes, model, monkeypatch):
    write_file(content := to_csv_text(homes).encode())
    expected = run("predict model t.csv")
    write_file(gzip.compress(content), "t.csv.gz")
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("data/t.csv", content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    for name in ("t.csv.gz", "t.zip", "-"):
        assert run(f"predict model {name}") == expected
    for spaced in (to_csv_text(homes, sep=" "), homes.to_string(index=False), homes.to_string()):
        write_file(spaced, "t.txt")
        result = pd.read_csv(io.StringIO(run("predict model t.txt")), sep=" ")
        np.testing.assert_allclose(result["prediction"], model.predict(homes))
    write_file(gzip.compress(content)[:-20], "t.csv.gz")
    assert "Cannot read t.csv.gz" in run("predict model t.csv.gz", 1)


def test_numeric_precision_is_preserved(run, model):
    columns = {
        "id": [2**60 + 1, None],
        "amount": [Decimal("12345678901234567.89"), Decimal("1.10")],
        "single": pa.array([0.1, None], pa.float32()),
        "old": [date(1850, 1, 1), date(2024, 1, 31)],
    }
    pq.write_table(
        pa.table({name: [value] * 2 for name, value in ROW.items()} | columns), "t.parquet"
    )
    run("predict model t.parquet --out o.xlsx")
    first, second = ([cell[0] for cell in row[3:7]] for row in read_sheet_cells("o.xlsx")[1:])
    assert first == [str(2**60 + 1), "12345678901234567.89", 0.1, "1850-01-01"]
    assert second == [None, 1.1, None, datetime(2024, 1, 31)]
    pd.DataFrame([ROW | {"ean": 4006381333931}, ROW]).to_excel("t.xlsx", index=False)
    assert "\n2,50.5,York,4006381333931," in run("predict model t.xlsx")


def test_a_parquet_index_is_preserved_and_is_not_a_feature(run, homes):
    homes.set_axis([f"A-{i % 2}" for i in range(120)]).to_parquet("t.parquet")
    assert "Not used (the index)" in run(FIT.replace("csv", "parquet"))
    assert ",A-1," in run("predict model t.parquet")
    run("predict model t.parquet --out o.parquet")
    assert pd.read_parquet("o.parquet").index[1] == "A-1"


def test_workbook_cells_round_trip(run, model):
    cells = [date(2024, 1, 31), time(9, 30), timedelta(1.25), True, "#REF!", "12", 0.15, 501]
    workbook = openpyxl.Workbook()
    workbook.active.append([*ROW, *"abcdefgh"])
    workbook.active.append([*ROW.values(), *cells])
    workbook.active["J2"].number_format, workbook.active["K2"].number_format = "0%", "00000"
    workbook.save("t.xlsx")
    run("predict model t.xlsx --out o.xlsx")
    assert [row[:-3] for row in read_sheet_cells("o.xlsx")] == read_sheet_cells("t.xlsx")
    assert "York,2024-01-31,09:30:00,30:00:00,True,#REF!,12,0.15,00501," in run(
        "predict model t.xlsx"
    )


def test_a_formula_stays_text_and_reads_back(run, model):
    formulas = ["=1+1", "@SUM(A1)", "+A1", "-1+1", "-2+3+cmd|' /C calc'!A0", "\t=1", "'=1"]
    non_formulas = ["-3", "+44 20", "@name", "+44 (0)20-1", "-$5", "-1e-5", "- item", "'a"]
    frame = pd.DataFrame([ROW | {"=note": cell} for cell in formulas + non_formulas])
    frame.to_parquet("t.parquet")
    run("predict model t.parquet --out o.csv")
    assert (
        pd.read_csv("o.csv")["'=note"].tolist() == [f"'{cell}" for cell in formulas] + non_formulas
    )
    run("predict model o.csv --out o.parquet")
    assert pd.read_parquet("o.parquet")["=note"].tolist() == formulas + non_formulas


@pytest.mark.parametrize("encoding", ["iso8859_2", "cp1252", "utf-8-sig", "utf-16"])
def test_output_has_the_input_encoding(run, model, encoding):
    name = "Köln" if encoding == "cp1252" else "Łódź Žďár"
    content = f"rooms;area;town;name\r\n2;50,5;York;{name};".encode(encoding)
    write_file(f"rooms;area;town;name\r\n2;50,5;York;{name}\r\n".encode(encoding))
    output = run("predict model t.csv --out o.csv")
    out = Path("o.csv").read_bytes()
    assert out.decode(encoding).count(f"\r\n2;50,5;York;{name};") == 1 and out[:8] == content[:8]
    assert ("encoding" in output) == (encoding != "utf-8-sig")


def test_out_keeps_its_mode_and_a_protected_path_is_rejected_before_fitting(run, homes, model):
    write_file(to_csv_text(homes))
    Path("o.csv").touch(0o600)
    run("predict model t.csv --out o.csv")
    assert Path("o.csv").stat().st_mode & 0o777 == 0o600
    Path("o.csv").chmod(0o444)
    assert "protected" in run("predict model t.csv --out o.csv", 1)
    Path("locked").mkdir(0o555)
    assert "protected" in run("fit absent.csv --target price --out locked/a/model", 1)


@pytest.mark.slow
def test_more_columns_than_a_sheet_holds_is_an_error(run, model):
    names = [*ROW, *(f"c{i}" for i in range(16_380))]
    write_file(f"{','.join(names)}\n2,50.5,York{',1' * 16_380}\n")
    assert "at most 16,384 columns; the output has 16,386" in run(
        "predict model t.csv --out o.xlsx", 1
    )
    assert not Path("o.xlsx").exists()


def test_whitespace_delimited_output_reads_back(run, model):
    write_file('rooms area\ttown\tnote\n2   50.5\tYork\t"a\tb"\n3   60.5\t""\tc\n3 9 Hull d\n')
    run("predict model t.csv --out o.txt")
    run("predict model o.txt --out o.parquet")
    result = pd.read_parquet("o.parquet")
    assert result["note"].tolist() == ["a\tb", "c", "d"]
    assert result["town"].tolist() == ["York", "", "Hull"]


def test_a_header_and_a_list_in_another_column_are_copied_unchanged(run, model):
    write_file('Unnamed: 0,,rooms,area,town,tags\n0,a,2,50,York,"1,2"\n')
    header, row = run("predict model t.csv").splitlines()
    assert header.startswith("Unnamed: 0,,rooms") and row.count('"') == 2
