"""Wide tables, and files in other dialects, give the forecast of the long table."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenband import EvenbandError
from evenband.features.wide import reshape_to_long
from evenband.io.readers import open_table

LABELS = ["007", "1.10", "north", "2024", "=1+1", "Côte d'Or"]


def make_panel(seed, labels, period_count, frequency="MS"):
    """Return a table of periods by series, in which the last series starts late."""
    rng, index = np.random.default_rng(seed), np.arange(period_count)[:, None]
    means = 1000 * rng.uniform(1, 3, len(labels)) * (1 + index / 50 + (index % 12 == 11) / 2)
    periods = pd.date_range("2019-01-01", periods=period_count, freq=frequency, name="month")
    panel = pd.DataFrame(rng.poisson(means) / 4, periods, pd.Index(labels, name="item"))
    panel.iloc[:3, -1] = np.nan
    return panel


def read_cells(text):
    return pd.read_csv(io.StringIO(text), dtype="str", keep_default_na=False)


@settings(max_examples=15)
@given(
    st.integers(0, 99),
    st.lists(st.sampled_from(LABELS), min_size=2, unique=True),
    st.integers(6, 30),
    st.sampled_from(["%Y-%m-%d", "%b-%y", "%Y%m", "%d/%m/%Y", "%B %Y"]),
    st.booleans(),
)
@pytest.mark.slow
def test_each_layout_has_the_cells_of_the_long_table(seed, labels, count, spelling, has_totals):
    panel = make_panel(seed, labels, count)
    panel.index = panel.index.strftime(spelling)
    expected = read_cells(panel.stack().dropna().rename("sold").to_csv())
    for wide in (panel, panel.T):
        wide = wide.assign(Total=wide.sum(axis=1)) if has_totals else wide
        long = reshape_to_long(read_cells(wide.to_csv()), "sold", "month", ["item"])
        rows = long.cells[list(expected)].itertuples(index=False)
        assert sorted(rows) == sorted(expected.itertuples(index=False))


@pytest.mark.parametrize("title", ["", "Sales, by month\n\n"])
def test_decimal_commas_are_not_separators_without_known_names(title, tmp_path):
    path = tmp_path / "wide.csv"
    path.write_text(f"{title}week;tea;coffee\n" + "2024-01-01;1,5;2,5\n" * 5, encoding="utf-8")
    assert open_table(path, []).names == ["week", "tea", "coffee"]


def test_labels_identify_series_and_later_numbers_are_not_features():
    weeks = ",".join(f"Week {number}" for number in range(1, 7))
    rows = [f"{key},1,2,3,4,5,6,21\n" for key in ("a,x,1", "a,x,2", "b,y,1", "b,y,2")]
    long = reshape_to_long(read_cells(f"store,region,item,{weeks},FY24\n{''.join(rows)}"), None)
    assert long.series == ("store", "item") and "'FY24'" in long.description
    assert list(long.cells) == ["store", "region", "item", "period", "value"]
    assert long.cells["period"].unique().tolist() == list("123456")


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ("day,sold,price\n2024-01-01,1,2\n2024-01-02,3,4", "sould", "Did you mean 'sold'"),
        ("day,store,sold,price\n2024-01-01,a,1,2\n2024-01-01,b,3,4", None, "Give --target"),
        ("item,1,2,3,4,5,6\na,1,1,1,1,1,1\nA,2,2,2,2,2,2", None, "no labels that tell them apart"),
        ("day,north,North\n2024-01-01,1,2\n2024-01-02,3,4", None, "2 columns are named"),
    ],
)
def test_an_ambiguous_table_is_an_error(text, target, message):
    with pytest.raises(EvenbandError, match=message):
        reshape_to_long(read_cells(text), target)


@pytest.mark.slow
def test_every_layout_and_dialect_gives_the_same_forecast(run_forecast, tmp_path):
    panel = make_panel(0, LABELS[:4], 36)
    long = panel.stack().dropna().rename("sold").reset_index()
    local = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"}
    files = {
        "long.csv": long.to_csv(index=False),
        "local.csv": "Sales by month\n\n" + long.iloc[::-1, ::-1].to_csv(index=False, **local),
        "series.csv": "Sales by month\n\n" + panel.to_csv(**local),
        "periods.csv": panel.T.rename(columns=lambda time: f"{time:%b-%y}").to_csv(),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    panel.T.to_excel(tmp_path / "periods.xlsx")
    results = []
    for name in [*files, "periods.xlsx"]:
        run_forecast(f"{name} --target sold --horizon 3 --method full --out plan.parquet")
        results.append(pd.read_parquet(tmp_path / "plan.parquet"))
        assert results[-1].iloc[::3, 0].tolist() == sorted(LABELS[:4])
        np.testing.assert_allclose(results[-1].iloc[:, 2:], results[0].iloc[:, 2:], rtol=1e-9)
    assert results[0]["month"][:3].astype(str).tolist() == [f"2022-0{n}-01" for n in (1, 2, 3)]
