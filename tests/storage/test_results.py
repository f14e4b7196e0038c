import base64
import io
import os

import fsspec
import pandas as pd
import pytest
from kedro.io import DatasetError
from PIL import Image

from evenband.benchmark.catalog import ImageFolder, StoredResult, WholeFile
from evenband.benchmark.records import Failure


@pytest.fixture
def stored(tmp_path):
    dataset = StoredResult(str(tmp_path))
    dataset.key = "first"
    dataset.save([1, 2, 3])
    return dataset


def test_each_key_has_a_separate_result(stored):
    stored.key = "second"
    assert not stored.exists()
    stored.save("other")
    stored.key = "first"
    assert stored.is_reusable() and stored.load() == [1, 2, 3]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-3] + b"\0" + b[-2:]]
)
def test_a_damaged_result_counts_as_missing(stored, tmp_path, damage):
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert not stored.is_reusable()
    with pytest.raises(DatasetError, match="no valid result"):
        stored.load()


def test_a_url_is_written_through_fsspec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, url = pd.DataFrame({"a": [1, 2]}), f"memory://{tmp_path.name}"
    table = WholeFile(f"{url}/results.csv", {"type": "pandas.CSVDataset"})
    result, images = StoredResult(f"{url}/result"), ImageFolder(f"{url}/figures")
    for dataset, value in ((table, frame), (result, [1]), (images, {"a": b"png"})):
        dataset.save(value)
    assert fsspec.filesystem("memory").cat(f"{url}/results.csv") == b"a\n1\n2\n"
    assert table.load().equals(frame) and result.load() == [1] and images.load() == {"a": b"png"}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["what?", "p%20q", "[a]"])
def test_a_directory_name_is_not_a_glob_pattern(tmp_path, name):
    dataset = StoredResult(str(tmp_path / name))
    dataset.save(1)
    assert dataset.load() == 1 and (tmp_path / name / "unkeyed.result").is_file()


def test_a_failure_is_passed_on_but_not_reused(stored):
    stored.save(Failure("toy", "cqr", "no"))
    assert stored.load().message == "no" and not stored.is_reusable()


def test_a_failed_save_leaves_the_old_result(stored, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("zlib.crc32", raise_disk_full)
    with pytest.raises(DatasetError, match="No space"):
        stored.save("new")
    monkeypatch.undo()
    assert stored.load() == [1, 2, 3] and len(list(tmp_path.iterdir())) == 1


def test_load_without_a_key_returns_the_most_recently_used_result(stored, tmp_path):
    stored.key = "second"
    stored.save("abandoned")
    for timestamp, name in enumerate(["first", "second"], 1):
        os.utime(tmp_path / f"{name}.result", (timestamp, timestamp))
    assert StoredResult(str(tmp_path)).load() == "abandoned"
    for key in ("first", "never computed"):
        stored.key = key
        stored.mark_used()
    assert StoredResult(str(tmp_path)).load() == [1, 2, 3]
    (tmp_path / "first.result").unlink()
    assert StoredResult(str(tmp_path)).load() == "abandoned"


def test_image_datasets_that_share_a_directory_load_only_their_latest_images(tmp_path):
    report, figures = (ImageFolder(str(tmp_path), manifest=name) for name in ("report", "figures"))
    report.save({"earlier_run": b"1"})
    assert figures.load() == {}
    figures.save({"band": b"2"})
    report.save({"overview": b"3"})
    assert (report.load(), figures.load()) == ({"overview": b"3"}, {"band": b"2"})


def test_table_preview_has_every_row(tmp_path):
    table = WholeFile(str(tmp_path / "results.csv"), {"type": "pandas.CSVDataset"})
    table.save(pd.DataFrame({"dataset": ["a"] * 120 + ["b"] * 120, "ert": -0.0}))
    assert table.preview().count("<td>b</td> <td>0</td>") == 120


@pytest.mark.parametrize("image_count", [1, 3, 8])
def test_image_preview_has_every_pixel_and_fits_a_window(tmp_path, image_count):
    png, images = io.BytesIO(), ImageFolder(str(tmp_path))
    Image.new("RGB", (110, 20), "red").save(png, "png")
    images.save({str(index): png.getvalue() for index in range(image_count)})
    preview = Image.open(io.BytesIO(base64.b64decode(images.preview())))
    assert (110 * 20 * image_count, (255, 0, 0)) in preview.getcolors()
    assert preview.width <= 1.4 * preview.height
