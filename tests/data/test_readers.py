"""Each reader on a small file in its publisher's format."""

import io
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from evenband.benchmark.datasets import readers
from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.sources import SourceFile


def read_values(name, text):
    return DATASETS[name].read(io.BytesIO(text.encode())).to_numpy(dtype=float)


def read_from_archive(name, content, directory, **expected):
    source = replace(DATASETS[name], **expected)
    with zipfile.ZipFile(directory / source.filename, "w") as archive:
        archive.writestr(f"Dataset/Training/{source.member}", content)
    return SourceFile(source, directory / source.filename).load_table()


def test_concrete_and_bio_put_the_target_last():
    text = '\ufeffCement,"Strength(MPa, megapascals) "\r\n540.0 ,79.99 \r\n\r\n,\r\n'
    assert read_values("concrete", text).tolist() == [[540, 79.99]]
    assert read_values("bio", '"RMSD","F1","F2"\n17.2,1,2\n').tolist() == [[1, 2, 17.2]]


def test_clear_joins_its_two_files_in_any_directory():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("clear-abc/data/data_airfoil/X.csv", "a,b\n1,2\n3,4\n")
        archive.writestr("clear-abc/data/data_airfoil/y.csv", "5e0\n6e0\n")
    assert DATASETS["airfoil"].read(content).to_numpy().tolist() == [[1, 2, 5], [3, 4, 6]]


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("drugs", "x,fecha\n0.4,1991-07-01\n", [["1991-07-01", 0.4]]),
        ("bicimad", "date,users\n2014-06-23,99\n", [["2014-06-23", 99]]),
        (
            "victoria",
            "Time,Demand,Temperature,Date,Holiday\n" + "2011-12-31T13:00:00Z,43,21,x,TRUE\n" * 6,
            [["2012-01-01", 21, True, 43]],
        ),
        (
            "tourism",
            "date_time,Region,State,Purpose,Trips\n"
            "1998-01-01,Perth,Western Australia,Other,1\n1998-04-01,Mallee,Victoria,Other,2\n",
            [["1998-04-01", "Mallee", "Victoria", "Other", 2]],
        ),
        (
            "valencia",
            "datetime,o3,no\n" + "2019-01-01 00:00:00,,1\n" * 4 + "2019-01-01 04:00:00,3,2\n" * 4,
            [["2019-01-01 04:00", 2, 3]],
        ),
        (
            "bike_hourly",
            "instant,dteday,yr,hr,casual,registered,cnt\n1,2011-01-20,0,7,3,13,16\n",
            [["2011-01-20 07:00", 7, 16]],
        ),
    ],
)
def test_a_series_has_its_time_first_and_its_target_last(name, text, rows):
    actual = DATASETS[name].read(io.BytesIO(text.encode())).to_numpy().tolist()
    assert actual == [[pd.Timestamp(time), *rest] for time, *rest in rows]


def test_community_keeps_only_a_single_missing_value():
    text = "8,?,?,Lakewood,1,0.1,?,?,0.5\n9,?,?,Tukwila,1,0.2,?,0.3,0.6\n"
    np.testing.assert_array_equal(
        read_values("community", text), [[0.1, np.nan, 0.5], [0.2, 0.3, 0.6]]
    )


def test_star_sums_the_scores_of_complete_rows_and_drops_the_id():
    text = (
        '"","lunchk","readk","read1","read2","read3","mathk","math1","math2","math3","birth"\n'
        '"11","non-free",1,2,3,4,5,6,7,8,1980\n'
        '"12",NA,1,1,1,1,1,1,1,1,1981\n'
        '"13","free",1,1,1,1,1,1,1,2,1979.5\n'
    )
    assert read_values("star", text).tolist() == [[1, 1980, 36], [0, 1979.5, 9]]


def test_bike_keeps_days_1_to_19_and_no_part_of_the_target():
    text = (
        "instant,dteday,season,yr,mnth,hr,holiday,weekday,workingday,weathersit,temp,atemp,hum,"
        "windspeed,casual,registered,cnt\n"
        "1,2011-01-19,1,0,1,7,0,3,1,1,0.24,0.28,0.81,0.1,3,13,16\n"
        "2,2011-01-20,1,0,1,7,0,4,1,1,0.24,0.28,0.81,0.1,3,14,17\n"
        "3,2012-07-01,3,1,7,9,0,0,0,2,0.5,0.6,0.7,0.2,20,30,50\n"
    )
    assert read_values("bike", text).tolist() == [
        [0, 1, 0.24, 0.28, 0.81, 0.1, 7, 1, 0, 2, 1, 0, 1, 0, 16],
        [0, 0, 0.5, 0.6, 0.7, 0.2, 9, 7, 1, 6, 0, 1, 0, 1, 50],
    ]


@pytest.mark.parametrize(
    ("name", "features"), [("facebook_1", 53), ("facebook_2", 53), ("blog_data", 280)]
)
def test_headerless_files_keep_their_first_row(name, features, tmp_path, rng):
    values = rng.integers(100, size=(4, features + 1))
    content = pd.DataFrame(values).to_csv(header=False, index=False)
    table = read_from_archive(name, content, tmp_path, row_count=4, target_sum=values[:, -1].sum())
    np.testing.assert_array_equal(np.column_stack([table.x, table.y]), values)


@pytest.mark.parametrize(("panel", "year"), [(19, 15), (20, 15), (21, 16)])
def test_meps_filters_rows_and_sums_utilization(panel, year, tmp_path):
    one_hot = readers._MEPS_ONE_HOT.format(year=year).split()
    utilization_columns = [
        f"{kind}{year}" for kind in ("OBTOTV", "OPTOTV", "ERTOT", "IPNGTD", "HHTOTD")
    ]
    person = dict.fromkeys([*one_hot, "EDUCYR", "HIDEG", "RACEV2X"], 1) | dict.fromkeys(
        utilization_columns, 0
    )
    person |= {"PANEL": panel, "AGE53X": 40, "PCS42": 50.5, "MCS42": -1, "K6SUM42": 0}
    person |= {f"PERWT{year}F": 1234.5, "HISPANX": 2, "DUPERSID": 7}
    valid_rows = [
        {},
        {"SEX": 2, "PREGNT53": -1, "HISPANX": 1, **dict.fromkeys(utilization_columns, 2)},
    ]
    invalid_rows = [
        {"PANEL": panel + 1},
        {"AGE53X": -1},
        {utilization_columns[2]: -1},
        {"HIDEG": -7},
        {"CHDDX": -9},
    ]
    people = pd.DataFrame([person | changes for changes in invalid_rows + valid_rows], dtype=float)
    pyreadstat.write_xport(people, tmp_path / "people.xpt", file_format_version=5)
    content = (tmp_path / "people.xpt").read_bytes()
    table = read_from_archive(
        f"meps_{panel}", content, tmp_path, row_count=2, feature_count=5 + 36 + 2 + 1
    )
    assert table.y.tolist() == [0, 10]
    assert table.x[0, :5].tolist() == [40, 50.5, -1, 0, 1234.5]
    assert table.x[:, 5:-1].sum(axis=1).tolist() == [36, 36]
    assert table.x[:, -1].tolist() == [1, 0]
