import errno
import runpy
from pathlib import Path

import pytest
from numba.core.caching import IndexDataCacheFile

from evenband.core.compiling import kernel

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
}


@pytest.fixture
def double(tmp_path):
    """A function with a source file of its own, and so with an empty cache."""
    source = tmp_path / "doubling.py"
    source.write_text("def double(value):\n    return 2 * value\n")
    return runpy.run_path(str(source), run_name="__main__")["double"]


def corrupt_cache(function, suffix, corruption):
    compiled = kernel(function)
    compiled(1)
    (path,) = Path(compiled.stats.cache_path).glob(f"*{suffix}")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))


def test_a_kernel_runs_where_numba_cannot_cache_it():
    # With no source file, numba finds no cache directory, as on a read-only installation.
    double = eval("lambda value: 2 * value")
    compiled = kernel(double)
    assert compiled(4) == 8 and compiled.signatures


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_a_corrupt_cache_is_recompiled_and_repaired(double, suffix, corruption):
    corrupt_cache(double, suffix, corruption)
    recompiled, reloaded = kernel(double), kernel(double)
    assert recompiled(4) == 8 and not recompiled.stats.cache_hits
    assert reloaded(4) == 8 and reloaded.stats.cache_hits


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_a_kernel_runs_on_a_full_disk(double, is_corrupt, monkeypatch):
    def fail_to_open(self, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    if is_corrupt:
        corrupt_cache(double, ".nbi", "empty")
    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", fail_to_open)
    assert kernel(double)(4) == 8
