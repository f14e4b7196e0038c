"""What a column is taken for, and that a cell's value depends on that cell and the model alone."""

from datetime import date, datetime, time, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from evenband import EvenbandError, IntervalRegressor, load
from evenband.features import numbers
from evenband.features.parse_options import ParseOptions
from evenband.features.parsing import parse_numbers
from evenband.features.schema import Schema


def fit_schema(cells, name="a", **options):
    return Schema.fit(pd.DataFrame({name: cells}), ParseOptions(**options))[0]


def read(schema, cells, **options):
    """The values of a column, which must be those of each cell alone."""
    frame = pd.DataFrame({next(iter(schema.columns)): cells})
    typed = schema.parse_frame(frame, ParseOptions(**options))
    alone = [
        schema.parse_frame(frame.iloc[[i]], ParseOptions(**options)) for i in range(len(frame))
    ]
    pd.testing.assert_frame_equal(pd.concat(alone).astype(object), typed.astype(object))
    pd.testing.assert_frame_equal(schema.parse_frame(typed), typed)
    return typed.iloc[:, 0].astype(object).where(typed.iloc[:, 0].notna(), None).tolist()


def make_labels(*names):
    return pd.Categorical(names)


@pytest.mark.parametrize(
    ("fitted", "given", "expected"),
    [
        (make_labels("02139", "10001"), [2139, 10001], ["02139", "10001"]),
        (make_labels("02139", "10001"), ["2139.0", "2140"], ["02139", "2140"]),
        (make_labels("02139", "2139"), [2139, "02139"], ["2139", "02139"]),
        (make_labels(2139, 7), ["02139", "007"], ["2139", "7"]),
        (make_labels("1.50", "2"), [1.5, "1,5"], ["1.50", "1.50"]),
        (
            make_labels("9007199254740993", "1"),
            [9007199254740993, None],
            ["9007199254740993", None],
        ),
        (["Yes", "No"], ["TRUE", "FALSE", 1, "n", "WAHR"], ["Yes", "No", "Yes", "No", "Yes"]),
        (["Y", "N", "maybe"], [True, False], ["Y", "N"]),
        (["N", "S"], ["false", "n"], ["false", "N"]),
        (["None", "NA", None], ["none", "NA", None, "n/a"], ["None", "NA", None, None]),
        (["None", "Gas"], [None, "gas "], ["None", "Gas"]),
        (["*", "**", "***"], ["**", None], ["**", None]),
        (["York", "York.", "St. Ives"], ["york.", "ＹＯＲＫ"], ["York", "York"]),
        (make_labels(date(2024, 1, 31)), ["31/01/2024", "2024-01-31T00:00"], ["2024-01-31"] * 2),
        (make_labels("09:30", "x"), [time(9, 30)], ["09:30"]),
    ],
)
def test_label_matches_after_reformatting(fitted, given, expected):
    assert read(fit_schema(fitted), given) == expected


def test_a_long_label_that_lost_its_digits_is_never_guessed():
    schema = fit_schema(make_labels(2**53, 2**53 + 1))
    assert read(schema, [2**53 + 1]) == [str(2**53 + 1)]
    with pytest.raises(EvenbandError, match="has lost digits"):
        read(schema, [2**53 + 1, None])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["74 bhp", "103.5 bhp", None], [74, 103.5, None]),
        (["98.8 m2", "1,200 m2"], [98.8, 1200]),
        (["23,4 kmpl", "9,5 kmpl"], [23.4, 9.5]),
        (["USD 12", "USD 1,234.50"], [12, 1234.5]),
        (["1", "***", "2", "..", "n.d."], [1, None, 2, None, None]),
        (
            ["(3)", "−4", "12.5 %", "€ 1 200", "1e3", "-$5", "7-", "１２"],
            [-3, -4, 0.125, 1200, 1e3, -5, -7, 12],
        ),
        (["09:30", "23:59:30", "2:15 PM", time(1)], [34_200, 86_370, 51_300, 3600]),
        (["59:30", "1:02:03"], [3570, 3723]),
        (["2h 50m", "19h", "5m", "1 day, 2:00:00"], [10_200, 68_400, 300, 93_600]),
        (["PT1H30M", "-1 days +23:00:00", "45 min", timedelta(1)], [5400, -3600, 2700, 86_400]),
    ],
)
def test_text_that_is_one_number(cells, values):
    schema = fit_schema(cells)
    assert schema.kinds == ("number",) and read(schema, cells) == values


@pytest.mark.parametrize(
    ("cells", "values", "remainders"),
    [
        (["1", "2", "1B"], [1, 2, 1], ["[n]", "[n]", "[n] b"]),
        (["3", "10+", None], [3, 10, np.nan], ["[n]", "[n] +", np.nan]),
        (["<0.5", "0.7", "0.9"], [0.5, 0.7, 0.9], ["<[n]", "[n]", "[n]"]),
        (["1", "2", "#DIV/0!"], [1, 2, np.nan], ["[n]", "[n]", "#div/0!"]),
        (
            [f"{i} {u}" for i in range(11) for u in ("kg", "lb")],
            np.repeat(range(11), 2),
            ["[n] kg", "[n] lb"] * 11,
        ),
    ],
)
def test_a_remainder_that_varies_is_a_label(cells, values, remainders):
    schema = fit_schema(cells)
    typed = schema.parse_frame(pd.DataFrame({"a": cells}))
    np.testing.assert_array_equal(typed["a"], values)
    assert typed["a (text)"].tolist() == remainders and "label" in schema.columns["a"].example
    read(schema, cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["1A", "1B", "2A"],
        ["A1", "B2"],
        ["street 4", "street 5"],
        ["1.2.3", "1.10.12"],
        ["2 High St", "York"] * 2 + ["Hull"],
    ],
)
def test_codes_and_names_stay_labels(cells):
    assert fit_schema(cells).kinds == ("category",)


@pytest.mark.parametrize(
    ("fitted", "cell", "message"),
    [
        ([1, 2], "many", "'many' is not a number"),
        (["1", "2"], "1B", "'1B' is not a number"),
        (["74 bhp", "80 bhp"], "55 kW", "'55 kW' is not like '12 bhp'"),
        (["2024-01-31"], "2024", "'2024' is not a date"),
        (["2024-01-31"], "2024-01-31 10:00 XYZ", "is not a date"),
        (["09:30"], "9.5.1", "is not a time or a duration"),
        ([True, False], "maybe", "neither true nor false"),
    ],
)
def test_a_cell_unlike_those_of_fit_is_named(fitted, cell, message):
    with pytest.raises(EvenbandError, match=message):
        read(fit_schema(fitted), [cell])


def test_error_names_the_remedy_for_each_source_format():
    schema = fit_schema(["2024-01-31"])
    for source_format, remedy in (
        ("python", 'dates="dmy"'),
        ("csv", "--dates"),
        ("server", "YYYY-MM-DD"),
    ):
        with pytest.raises(EvenbandError, match=remedy) as error:
            read(schema, ["01/02/2024"], source_format=source_format)
        assert ("--" in str(error.value)) == (source_format == "csv")


@pytest.mark.parametrize(
    "cell",
    [
        *("20141013T000000", "20141013", 20141013, "20141013000000", "2014-W42-1", "13OCT2014"),
        *("Mon, 13 Oct 2014 00:00:00", "October 13th, 2014", "Mon Oct 13 00:00:00 2014"),
        *("13.10.2014", "2014/10/13 12:00 AM", "2014年10月13日", date(2014, 10, 13)),
    ],
)
def test_text_that_is_a_date(cell):
    schema = fit_schema([cell] * 2)
    assert read(schema, [cell, cell]) == [datetime(2014, 10, 13)] * 2


def test_serial_dates():
    day = [datetime(2024, 1, 31, 12)]
    assert read(fit_schema(day), [45322.5]) == read(fit_schema(day), [1706702400000]) == day
    assert read(fit_schema([45322, 45400], "Sale date"), ["2024-01-31 12:00"]) == day
    assert fit_schema([45322, 45400], "sold").kinds == ("date",)
    assert fit_schema([25_322, 45_400], "sold").kinds == ("number",)
    unsure = fit_schema([45322, 45400], "x")
    assert unsure.kinds == ("number",) and "serial date 2024-01-31" in unsure.columns["x"].example


@pytest.mark.parametrize("as_text", [False, True])
def test_the_same_instant_is_the_same_time_in_any_zone(as_text):
    local = pd.date_range("2024-01-01 09:00", periods=12, freq="30D")
    times = pd.Series(local.tz_localize("America/New_York"))
    schema = fit_schema(times.astype(str) if as_text else times)
    utc = times.dt.tz_convert("UTC")
    for cells in (utc, utc.astype(str), utc.dt.strftime("%d %b %Y %H:%M GMT"), local):
        assert read(schema, cells) == local.tolist()


@pytest.mark.parametrize(
    ("zone", "hour"),
    [
        ("+09", 1),
        ("+09:00", 1),
        ("-0800", 18),
        (" GMT+0100", 9),
        (" CET", 9),
        ("Z", 10),
        (" Asia/Tokyo", 1),
    ],
)
def test_one_rule_for_every_zone(zone, hour):
    cells = [f"2024-01-31 10:00:00{zone}", f"31/01/2024 10:00{zone}"]
    assert read(fit_schema(["2024-01-01T00:00Z"]), cells) == [datetime(2024, 1, 31, hour)] * 2
    for cell in cells:
        with pytest.raises(EvenbandError, match="has a time zone, but the training rows had none"):
            read(fit_schema(["2024-01-01"]), [cell])


def test_two_digit_years_have_one_pivot():
    soon = date.today().year + 3
    cells = ["31-Jan-72", "31/01/72", "14/03/65", f"14/03/{soon % 100}"]
    assert [each.year for each in read(fit_schema(cells), cells)] == [1972, 1972, 1965, soon]
    births = [f"14/03/{year:02}" for year in range(100)]
    assert max(read(fit_schema(births), births)).year == date.today().year


def test_the_order_of_dates_comes_from_fit_or_an_option_and_never_from_the_batch():
    assert read(fit_schema(["04/13/2024"]), ["03/04/2024"]) == [datetime(2024, 3, 4)]
    with pytest.raises(EvenbandError, match="row 1: '13/04/2024' is not a date with the month"):
        fit_schema(["03/04/2024", "13/04/2024"], date_order="mdy")
    with pytest.raises(EvenbandError, match="'03/04/2024' may have the day or the month first"):
        read(fit_schema(["2024-01-31"]), ["13/04/2024", "03/04/2024"])


def test_a_comma_model_reads_one_value_from_every_source_format():
    schema = fit_schema(["84,3", "376.500"])
    for source_format in ("python", "server", "workbook", "local csv"):
        assert read(schema, ["1,234", "84.3", 1.234], source_format=source_format) == [
            1.234,
            84.3,
            1.234,
        ]


@given(
    st.lists(
        st.from_regex(
            r"-?[$€]?[0-9]{1,4}([.,][0-9]{2,4}){0,2}(e-?[0-9])?( ?[%€])?", fullmatch=True
        ),
        min_size=1,
    ),
    st.sampled_from(".,"),
)
@pytest.mark.slow
def test_the_fast_path_reads_numbers_as_the_slow_one_does(cells, mark):
    values, others = numbers.parse_vectorised(pa.array(cells), mark)
    for cell, value in zip(np.array(cells)[~others], values[~others], strict=True):
        assert numbers.parse_number(str(cell))[0][mark] == value


@pytest.mark.parametrize("name", ["HouseID", "customerId", "order_no", "No", "houseid", "#"])
def test_a_counter_is_not_a_feature(homes, name):
    homes = homes.sort_values("price").assign(**{name: range(120), "x": range(120)})
    y = homes.pop("price")
    model = IntervalRegressor("full").fit(homes, y)
    assert model.columns_.loc[name].tolist() == ["not used", "an identifier"]
    assert model.columns_.loc["x", "kind"] == "number"
    assert model.n_features_in_ == 5 and list(model.feature_names_in_) == list(homes)
    for rows in (homes.drop(columns=name), homes.to_numpy()):
        np.testing.assert_array_equal(model.predict(rows), model.predict(homes))


@pytest.mark.parametrize("name", ["paid", "week_no", "price index"])
def test_a_quantity_is_a_feature_whatever_its_name(rng, name):
    values = np.arange(50) if name == "week_no" else rng.permutation(50) * 37
    assert fit_schema(values, name).kinds == ("number",)


def test_rows_sorted_without_their_targets_are_refused(homes):
    y = homes.pop("price")
    with pytest.raises(EvenbandError, match="same index labels in another order"):
        IntervalRegressor("full").fit(homes.sort_values("area"), y)
    ordered = homes.sort_values("area")
    assert IntervalRegressor("full").fit(ordered, y.loc[ordered.index]).n_calibration_ == 29


def test_none_and_na_are_groups_of_their_own():
    rows = pd.DataFrame({"g": ["None"] * 9 + ["NA"] * 9 + [None] * 9})
    zero = FrozenEstimator(DummyRegressor(strategy="constant", constant=0).fit(rows, np.zeros(27)))
    model = IntervalRegressor("split", estimator=zero, coverage_by="g")
    model.calibrate(rows, np.repeat([1, 10, 100], 9))
    np.testing.assert_allclose(model.predict_interval(rows[::9])["upper"], [1, 10, 100])


@pytest.mark.parametrize(
    "setting", [{"transform_output": "pandas"}, {"enable_metadata_routing": True}]
)
def test_scikit_learns_settings_change_nothing(homes, setting):
    rows, y = homes.assign(town=[f"t{i % 9}" for i in range(120)]), homes.pop("price")
    rows = rows.drop(columns="price")
    expected = IntervalRegressor("full").fit(rows, y).predict_interval(rows)
    with sklearn.config_context(**setting):
        assert IntervalRegressor("full").fit(rows, y).predict_interval(rows).equals(expected)


@pytest.mark.slow
def test_your_pipeline_gets_its_own_dtypes_from_a_file(homes, run, predict):
    rows = homes.assign(rooms=homes["rooms"].astype("category"), code=["02139", "00501"] * 60)
    y = rows.pop("price")
    labelled = ["rooms", "town", "code"]
    steps = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), labelled), remainder="passthrough"
    )
    model = IntervalRegressor("split", estimator=make_pipeline(steps, Ridge())).fit(rows, y)
    model.save("model")
    expected = model.predict_interval(rows)
    as_numbers = rows.astype({"code": int, "rooms": float})
    np.testing.assert_allclose(predict(as_numbers.to_csv(index=False)), expected)
    np.testing.assert_allclose(load("model").predict_interval(as_numbers), expected)


@pytest.mark.parametrize(
    "style", ["%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p", "%Y.%m.%d %H:%M:%S"]
)
def test_the_fast_path_reads_times_as_they_were_written(rng, style):
    times = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 10**8, 400), "s")
    cells = pd.DataFrame({"a": [None, "2020-01-01", *times.strftime(style)]})
    assert Schema.fit(cells)[1]["a"].tolist() == [pd.NaT, pd.Timestamp("2020"), *times]


def test_pythons_options_settle_text_and_are_checked(homes):
    rows, y = pd.DataFrame({"a": "1.234", "b": ["01/02/2024"] * 120}), homes["price"]
    model = IntervalRegressor("full", time=False, decimal=",", dates="mdy").fit(rows, y)
    assert model.columns_["note"].tolist() == ["'1.234' is 1234", "'01/02/2024' is 2024-01-02"]
    with pytest.raises(EvenbandError, match="dates is 'ymd'"):
        model.set_params(dates="ymd").fit(rows, y)


@pytest.mark.parametrize("uses_pipeline", [False, True])
def test_aware_timestamps_are_rejected_after_naive_fit(homes, uses_pipeline):
    X = homes[["area"]].assign(day=pd.date_range("2024-01-01", periods=120, freq="h"))
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["area"])), Ridge())
    model = IntervalRegressor("split", estimator=pipeline if uses_pipeline else Ridge(), time="day")
    model.fit(X, homes["price"])
    aware = X["day"].dt.tz_localize("UTC")
    for times in (aware, aware.astype(object), aware.astype(str)):
        with pytest.raises(EvenbandError, match=r"Column 'day', row 0: .* has a time zone"):
            model.predict(X.assign(day=times))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.38M", "492.58K"], [1_380_000, 492_580]),
        (["1.38M", "2.1M", "12.5K", "950", None], [1_380_000, 2_100_000, 12_500, 950, None]),
        (["£1.2m", "£850k", "£1.1bn", "£40m"], [1.2e6, 850e3, 1.1e9, 40e6]),
        (["1,5 Mio.", "900 Tsd."], [1.5e6, 900e3]),
        (["85 Lakh", "1.2 Cr"], [8.5e6, 1.2e7]),
        (["1.2M views", "830K views"], [1.2e6, 830e3]),
    ],
)
def test_multiplier_suffixes_scale_values(cells, expected):
    schema = fit_schema(cells)
    assert schema.kinds == ("number",) and read(schema, cells) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["3K", "5K", "10K", "400m", "800m"],
        ["1.8m", "180", "175"],
        ["2", "3", "1B"],
        ["12A", "14K", "30"],
    ],
)
def test_units_and_codes_are_not_multipliers(cells):
    assert not fit_schema(cells).columns["a"].has_multipliers


def test_target_multiplier_does_not_depend_on_the_batch():
    targets = pd.Series(["1.38M", "492.58K", "950"], name="volume")
    for batch in ([0, 1, 2], [0], [1], [2]):
        actual = parse_numbers(targets[batch], ParseOptions())
        np.testing.assert_array_equal(actual, np.array([1_380_000, 492_580, 950])[batch])
    assert parse_numbers(pd.Series(["5m", "300 m"]), ParseOptions()).tolist() == [5, 300]


@pytest.mark.parametrize("orient", ["records", "list", "series"])
def test_dicts_are_parsed_as_tables(homes, orient):
    X, y = homes.drop(columns="price"), homes["price"]
    expected = IntervalRegressor("full").fit(X, y).predict(X)
    model = IntervalRegressor("full").fit(X.to_dict(orient), y)
    np.testing.assert_array_equal(model.predict(X.to_dict(orient)), expected)
    np.testing.assert_allclose(model.predict(X.iloc[0].to_dict()), expected[:1])
