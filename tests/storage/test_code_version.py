import importlib

import pytest

from evenband.benchmark.code_hash import CodeHasher

pytestmark = pytest.mark.slow

MODULES = {
    "__init__": "",
    "loss": "import numpy\nfrom . import near\ndef f():\n    from mine.deep.far import G\n",
    "near": "X = 1\n",
    "deep/__init__": "",
    "deep/far": "from ..shared import H\nG = 2\n",
    "shared": "H = 3\n",
    "unused": "Y = 4\n",
}


@pytest.fixture
def version_after(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine" / "deep").mkdir(parents=True)

    def compute_version(**changes):
        for name, code in (MODULES | changes).items():
            (tmp_path / "mine" / f"{name}.py").write_text(code)
        importlib.invalidate_caches()
        return CodeHasher().hash_modules("mine.loss.f")

    return compute_version


@pytest.mark.parametrize("module", ["__init__", "loss", "near", "deep/far", "shared"])
def test_a_change_in_any_imported_module_counts(version_after, module):
    assert version_after() != version_after(**{module: MODULES[module] + "Z = 0\n"})


def test_comments_and_unused_modules_do_not_count(version_after):
    assert version_after() == version_after(near="# why\nX = (1)\n", unused="Y = 5\n")


def test_a_librarys_version_counts(version_after, monkeypatch):
    before = version_after()
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.0")
    assert version_after() != before
