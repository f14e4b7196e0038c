"""Each variant of a file parses like the clean file, or raises an error that names the cause."""

import csv
import io
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenband import EvenbandError
from evenband.features.encoding import Encoder
from evenband.features.parse_options import ParseOptions
from evenband.features.parsing import ColumnParser, parse_numbers
from evenband.features.reading import LabelledFile
from evenband.io import delimited
from evenband.io.limits import FIT_LIMIT, SizeLimit
from evenband.io.structure import TableStream
from evenband.io.writers import write_delimited


def read_table(path, content=None, limit=FIT_LIMIT, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return LabelledFile(path=path, **{"target": "price"} | options).read(limit)


def encode_features(table):
    return Encoder.fit(table.schema, table.features, None, None, 0)[1]


def to_csv_text(frame, **options):
    return frame.to_csv(index=False, **options)


def format_prices(frame):
    return frame.assign(price=frame["price"].map("${:,.2f}".format))


FILE_VARIANTS = {
    "semicolons": lambda f: to_csv_text(f, sep=";", decimal=","),
    "tabs": lambda f: to_csv_text(f, sep="\t"),
    "byte-order mark": lambda f: to_csv_text(f).encode("utf-8-sig"),
    "windows": lambda f: to_csv_text(f, lineterminator="\r\n").encode("cp1252"),
    "utf-16": lambda f: to_csv_text(f, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "old mac": lambda f: to_csv_text(f, lineterminator="\r"),
    "title": lambda f: "Sales, by price\n\nprice,,,,,,\n" + to_csv_text(f),
    "separator line": lambda f: "sep=;\n" + to_csv_text(f, sep=";"),
    "blank rows": lambda f: to_csv_text(f).replace("\n", "\n\n,,,,,,\n  \n", 9) + "\n\n",
    "spaces": lambda f: to_csv_text(f).replace(",", " , "),
    "spaces before quotes": lambda f: to_csv_text(f, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "trailing separators": lambda f: to_csv_text(f).replace("\n", ",\n").replace(",\n", "\n", 1),
    "non-breaking spaces": lambda f: to_csv_text(f).replace(" ", "\u00a0"),
    "capitals": lambda f: to_csv_text(f).upper(),
    "quoted": lambda f: to_csv_text(f, quoting=csv.QUOTE_ALL),
    "thousands": lambda f: to_csv_text(format_prices(f)),
    "european thousands": lambda f: to_csv_text(format_prices(f), sep=";").translate(
        str.maketrans(".,", ",.")
    ),
    **{
        na: lambda f, na=na: to_csv_text(f, na_rep=na)
        for na in ("NA", "n/a", "#N/A", "NULL", "-", "?")
    },
    **{
        date_format: lambda f, date_format=date_format: to_csv_text(f, date_format=date_format)
        for date_format in (
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%d-%b-%y",
            "%B %d, %Y",
            "%Y/%m/%d %H:%M",
        )
    },
}


@pytest.fixture
def assert_matches_clean(houses, tmp_path):
    clean = read_table(tmp_path / "clean.csv", to_csv_text(houses))
    assert clean.schema.kinds == ("number", "number", "category", "category", "boolean", "date")

    def assert_matches(result):
        np.testing.assert_array_equal(result.y, houses["price"])
        assert [*map(str.lower, result.schema.names)] == list(clean.schema.names)
        np.testing.assert_array_equal(encode_features(result), encode_features(clean))

    return assert_matches


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_text_variants_match_the_clean_file(
    variant, houses, assert_matches_clean, tmp_path, monkeypatch
):
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 4096)
    assert_matches_clean(read_table(tmp_path / "saved.csv", FILE_VARIANTS[variant](houses)))


@pytest.mark.parametrize("target", ["mpg", "year"])
@pytest.mark.parametrize(
    "header", ["mpg weight\tyear\tname", "mpg\tweight\tyear\tname", "mpg  weight year name"]
)
@pytest.mark.parametrize("template", ['{}   {}.   {}\t"{}"', ' {} \t{}\t\t{} "{}" '])
def test_mixed_spaces_and_tabs_separate_columns(tmp_path, target, header, template):
    rows = [(18.5 + i % 7, 4000 + i % 9, 70 + i % 5, f"make {i % 2}") for i in range(30)]
    content = "\n".join([header, *(template.format(*row) for row in rows)])
    table = read_table(tmp_path / "t.data", content, target=target)
    expected = pd.DataFrame(rows, columns=["mpg", "weight", "year", "name"])
    assert table.y.tolist() == expected.pop(target).tolist()
    assert table.features.to_dict("list") == expected.to_dict("list")


@pytest.mark.parametrize(
    ("name", "template"),
    [("full name", "Ann B{}"), ("sale time", "2024-01-1{} 10:00"), ("floor area", "1 23{}")],
)
def test_spaces_in_tab_separated_cells_are_not_separators(tmp_path, name, template):
    lines = [f"{name}\tprice", *(f"{template.format(i % 3)}\t{i}" for i in range(30))]
    assert list(read_table(tmp_path / "t.tsv", "\n".join(lines)).features) == [name]


def test_parquet_and_workbooks_match_the_clean_file(houses, assert_matches_clean, tmp_path):
    houses.set_axis(houses.index[::-1] ** 2).to_parquet(tmp_path / "saved.parquet")
    assert_matches_clean(read_table(tmp_path / "saved.parquet"))
    with pd.ExcelWriter(workbook_path := tmp_path / "saved.XLSX", "openpyxl") as writer:
        pd.DataFrame({"About": ["price"]}).to_excel(writer, sheet_name="Notes")
        houses.to_excel(
            writer, sheet_name="2021", index=False, startrow=3, startcol=1, na_rep="n/a"
        )
    assert_matches_clean(read_table(workbook_path))
    with pd.ExcelWriter(workbook_path, "openpyxl", mode="a") as writer:
        houses.to_excel(writer, sheet_name="2022", index=False)
    with pytest.raises(EvenbandError, match=r"Sheets '2021', '2022'.*--sheet"):
        read_table(workbook_path)
    assert_matches_clean(read_table(workbook_path, sheet="2022"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\na,price\n1,2\n\n3,4x\n5,6\n", "Column 'price', row 6: '4x' is not a number"),
        ("a,price\n1,2\n3,tbc\n5,6\n", "Column 'price', row 3: 'tbc'"),
        ("a,price\n1,2\ninf,4\n", "row 3: 'inf' is infinite"),
        ("a,price\n2024-01-31,1\n2024-02-30,2\n", "row 3: '2024-02-30' is not a date"),
        ("a,price\n13/01/2024,1\n01/13/2024,2\n", "row 3: '01/13/2024' is not a date"),
        (
            "a,price\n01/01/2024,1\n01/02/2024,2\n",
            "row 3: '01/02/2024' may have the day or the month",
        ),
        ("a;price\n1;1.234\n2;5.678\n", "row 2: '1.234' may have a decimal or a thousands mark"),
        ("a,price\n1,2\n3,4,5\n", "Row 3 of t.csv has 3 cells, but the header has 2"),
        ("a,b,price\n1,2,3\n4,5", "Row 3 of t.csv has 2 cells"),
        ('price,note\n1,a\n2,"b\n3,c\n4,d\n', "Row 3 of t.csv opens a quote"),
        ("a,price\n1,high\n2,low\n", "must hold numbers"),
        ("a,price\n1,\n", "empty in every row"),
        ("a,a,price\n1,2,3\n", "2 columns are named 'a'"),
        ("My title\na;prize\n1;2\n", "no column 'price'. Did you mean 'prize'"),
        ("a,price\n", "no rows"),
        ("\n\n", "is empty"),
        (b"PK\x03\x04\x00\x00\x08\x00\x21", "not text"),
    ],
)
def test_an_invalid_file_raises_an_error_with_the_cause(tmp_path, content, message):
    with pytest.raises(EvenbandError, match=message):
        read_table(tmp_path / "t.csv", content)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_the_error_names_a_corrupt_binary_file(tmp_path, name):
    with pytest.raises(EvenbandError, match=f"Cannot read {name}"):
        read_table(tmp_path / name, "a,price\n1,2\n")


def test_options_resolve_ambiguous_cells(tmp_path):
    content = "a;b;price\n01/02/2024;1;1.234\n03/02/2024;2x;5.678\n"
    result = read_table(tmp_path / "t.csv", content, decimal=",", dates="dmy", category=["B"])
    assert result.y.tolist() == [1234, 5678] and result.features["b"].tolist() == ["1", "2x"]
    assert result.features["a"].dt.month.tolist() == [2, 2]


def test_identifiers_and_empty_columns_are_not_features(tmp_path):
    frame = pd.DataFrame(
        {"House ID": range(30), "x": range(30), "blank": None, "price": [None, *range(29)]}
    )
    result = read_table(
        tmp_path / "t.csv", frame.assign(name=[f"n{i}" for i in range(30)]).to_csv()
    )
    assert result.schema.names == ("x",) and result.missing_target_count == 1
    assert list(result.schema.ignored) == ["Unnamed: 0", "House ID", "blank", "name"]


def test_a_table_over_the_limit_is_rejected_before_it_is_fully_read(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 1024)
    content = "a,price\n" + "1,2\n" * 5000 + "ragged,row,here\n"
    with pytest.raises(EvenbandError, match="fit takes at most 300 rows"):
        read_table(tmp_path / "t.csv", content, SizeLimit("fit", 300, 5, 10**6))
    with pytest.raises(EvenbandError, match="at most 5,000 columns"):
        read_table(tmp_path / "t.csv", "price" + ",a" * 5000 + "\n")


@given(
    st.lists(st.integers(-(10**12), 10**12), min_size=1), st.sampled_from([",.", ".,", " ,", "'."])
)
def test_numbers_parse_in_any_locale(cents, marks):
    cells = [f"{each / 100:,.2f}".translate(str.maketrans(",.", marks)) for each in cents]
    assert parse_numbers(pd.Series(cells), ParseOptions()).tolist() == [
        each / 100 for each in cents
    ]


def test_signs_and_percentages_parse():
    cells = pd.Series(["(3)", "−4", "12.5 %", "€ 1 200", "1e3", "-$5", ""])
    np.testing.assert_array_equal(
        parse_numbers(cells, ParseOptions()), [-3, -4, 0.125, 1200, 1000, -5, np.nan]
    )


@given(
    st.lists(st.datetimes(datetime(1971, 1, 1), datetime(2060, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(
        ["%Y-%m-%dT%H:%M+02:00", "%d/%m/%y %H:%M", "%d %b %Y %I:%M %p", "%d.%m.%Y %H:%M"]
    ),
)
def test_dates_parse_in_any_format(times, date_format):
    cells = pd.Series([each.strftime(date_format) for each in times])
    result, _ = ColumnParser("date").read(cells, ParseOptions(date_order="dmy"))
    assert result.tolist() == [each.replace(second=0, microsecond=0) for each in times]


@given(st.lists(st.tuples(*[st.text('a0 ,;"\n\ré')] * 2), min_size=1))
def test_written_text_reads_back_unchanged(rows):
    file = io.BytesIO()
    write_delimited(
        [pd.DataFrame(rows, columns=["a,", '"b'], dtype="str")], file, TableStream([], iter([]))
    )
    result = csv.reader(io.StringIO(file.getvalue().decode(), newline=""))
    assert list(map(tuple, result)) == [("a,", '"b'), *rows]
