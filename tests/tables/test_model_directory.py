"""Concurrent, interrupted and repeated writes of a model directory, and of an output file."""

import errno
import itertools
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from evenband import IntervalRegressor, load
from evenband.io import atomic
from evenband.persistence.requirements import merge_requirements

OLD_FILES = {"a": b"old a", "b": b"old b", "c": b"old c"}
NEW_FILES = {"a": b"new a", "b": b"new b", "d": b"new d"}


def write_version(directory, files):
    atomic.write_directory(directory, dict.fromkeys("abcd", b"") | files)


def list_tree(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def run_script(script, *arguments):
    """Run `script` with the names of `atomic.py`. It does not import evenband, which is slow."""
    source = f"import runpy\nglobals().update(runpy.run_path({atomic.__file__!r}))\n{script}"
    return subprocess.run([sys.executable, "-S", "-c", source, *map(str, arguments)])


@pytest.mark.slow
@pytest.mark.parametrize("old_files", [OLD_FILES, {}], ids=["replace", "create"])
def test_a_kill_at_any_step_leaves_one_version_and_the_next_write_cleans_up(tmp_path, old_files):
    script = f"""
steps = iter(range(int(sys.argv[2]), -1, -1))
def kill_at_step(event, _):
    if event in ("os.rename", "os.remove", "os.rmdir", "os.chmod") and not next(steps, 0):
        os._exit(9)
sys.addaudithook(kill_at_step)
write_directory(Path(sys.argv[1]), {NEW_FILES | {"c": b""}})
"""
    outcomes = []
    for step in itertools.count():
        directory = tmp_path / str(step) / "model"
        if old_files:
            write_version(directory, old_files)
        if (exit_code := run_script(script, directory, step).returncode) == 0:
            break
        assert exit_code == 9
        tree = list_tree(directory)
        outcomes.append([old_files, NEW_FILES].index(atomic.read_directory(directory, "abcd")))
        assert list_tree(directory) == tree
        write_version(directory, OLD_FILES)
        assert list_tree(directory.parent) == ["model", "model/a", "model/b", "model/c"]
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_a_model_with_an_unapplied_commit_loads_and_saves(homes, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(atomic, "_apply_commit", lambda directory: None)
        model.save("other")
    assert load("other").predict_interval(homes).equals(model.predict_interval(homes))
    model.save("other")
    assert list_tree(Path("other")) == list_tree(Path("model"))


def test_readers_never_see_a_mixture_of_concurrent_writes(tmp_path):
    write_version(tmp_path, OLD_FILES)
    with ThreadPoolExecutor(3) as pool:
        writes = [pool.submit(write_version, tmp_path, f) for f in [NEW_FILES, OLD_FILES] * 15]
        while not all(write.done() for write in writes):
            assert atomic.read_directory(tmp_path, "abcd") in (OLD_FILES, NEW_FILES)
    assert not any(write.exception() for write in writes)


def test_a_write_between_two_reads_of_files_is_detected(tmp_path, monkeypatch):
    write_version(tmp_path, OLD_FILES)
    read_bytes = Path.read_bytes

    def read_then_write(path):
        content = read_bytes(path)
        if content == b"old a":
            write_version(tmp_path, NEW_FILES)
        return content

    monkeypatch.setattr(Path, "read_bytes", read_then_write)
    assert atomic.read_directory(tmp_path, "abcd") == NEW_FILES


def test_a_save_waits_for_a_running_command_and_a_load_does_not(run, homes, model, monkeypatch):
    homes.assign(area=homes["area"] + 0.01).to_csv("t.csv", index=False)
    other = IntervalRegressor("full", alpha=0.2).fit(homes.drop(columns="price"), homes["price"])
    writer = threading.Thread(target=other.save, args=["model"])
    calibrate = IntervalRegressor.calibrate

    def calibrate_during_save(*arguments, **options):
        writer.start()
        writer.join(0.3)
        assert writer.is_alive()
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(load, "model").result(30).alpha == 0.1
        return calibrate(*arguments, **options)

    monkeypatch.setattr(IntervalRegressor, "calibrate", calibrate_during_save)
    run("calibrate model t.csv")
    writer.join()
    assert load("model").alpha == 0.2


def test_new_data_are_synced_before_any_old_file_is_replaced(tmp_path, monkeypatch):
    write_version(tmp_path, OLD_FILES)
    synced_inodes = set()

    def record_sync(descriptor):
        if all((tmp_path / name).exists() for name in OLD_FILES) and all(
            (tmp_path / name).read_bytes() == content for name, content in OLD_FILES.items()
        ):
            synced_inodes.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_sync)
    write_version(tmp_path, NEW_FILES)
    assert {path.stat().st_ino for path in [tmp_path, *tmp_path.iterdir()]} <= synced_inodes


def test_saving_neither_renames_the_directory_nor_writes_to_its_parent(homes, model):
    """Neither is possible for a mount point in a container."""
    (directory := Path("parent/volume")).mkdir(parents=True)
    (directory / "lost+found").mkdir()
    directory.parent.chmod(0o555)
    before = directory.stat().st_ino, directory.parent.stat().st_mtime_ns
    for _ in range(2):
        model.save(directory)
    assert (directory.stat().st_ino, directory.parent.stat().st_mtime_ns) == before
    directory.chmod(0o555)
    assert load(directory).predict_interval(homes).equals(model.predict_interval(homes))


def test_an_output_file_that_is_a_mount_point_is_overwritten(tmp_path, monkeypatch):
    def raise_busy(*paths):
        raise OSError(errno.EBUSY, "Device or resource busy")

    (path := tmp_path / "out.csv").write_text("old")
    monkeypatch.setattr(os, "replace", raise_busy)
    with atomic.replace_file(path) as temporary:
        temporary.write_text("new")
    assert path.read_text() == "new" and list_tree(tmp_path) == ["out.csv"]


def test_a_temporary_file_is_deleted_only_if_its_writer_is_dead(tmp_path):
    path = tmp_path / "out[1].csv"
    assert run_script("with replace_file(Path(sys.argv[1])): os._exit(9)", path).returncode == 9
    assert len(list_tree(tmp_path)) == 1
    with atomic.replace_file(path) as outer:
        outer.write_text("outer")
        with atomic.replace_file(path) as inner:
            inner.write_text("inner")
    assert path.read_text() == "outer" and list_tree(tmp_path) == [path.name]


@pytest.mark.parametrize("records_pins", [True, False])
def test_a_command_keeps_modes_and_edited_requirements(run, homes, model, records_pins):
    homes.assign(area=homes["area"] + 0.01).to_csv("t.csv", index=False)
    if not records_pins:
        manifest = json.loads(Path("model/manifest.json").read_text())
        del manifest["requirements"]
        Path("model/manifest.json").write_text(json.dumps(manifest))
    _, _, *pins = Path("model/requirements.txt").read_text().splitlines()
    Path("model/requirements.txt").write_text(edited := "\n".join(["# Edited", "six>=1", *pins]))
    modes = dict(zip(sorted(Path("model").iterdir()), [0o600, 0o640, 0o400, 0o660], strict=True))
    for path, mode in (modes := modes | {Path("model"): 0o750}).items():
        path.chmod(mode)
    run("calibrate model t.csv")
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes
    assert Path("model/requirements.txt").read_text() == edited


def test_a_new_file_takes_the_mode_of_an_existing_one(tmp_path):
    write_version(tmp_path, {"a": b"private"})
    (tmp_path / "a").chmod(0o640)
    write_version(tmp_path, NEW_FILES)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}


def test_only_unedited_requirements_follow_the_model():
    merged = merge_requirements(
        b"# comment\nkept==1\nEdited_Name>=0.5\nobsolete==1\nadded\n",
        ["deleted==1", "edited-name==1", "kept==1", "obsolete==1"],
        ["added==2", "deleted==2", "edited-name==2", "kept==2", "new==2"],
    )
    assert merged == b"# comment\nkept==2\nEdited_Name>=0.5\nadded\nnew==2\n"
