"""No state of numba's cache stops a kernel, or gives it wrong code."""

import errno
import tempfile

import numba
import pytest
from numba.core import caching

from hf_sparse.kernels.on_cpu.disk_cache import cached_cfunc, cached_njit


def triple(x):
    return 3 * x


def no_space(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    numba.core.config.reload_config()
    yield tmp_path
    monkeypatch.undo()
    numba.core.config.reload_config()


def is_loaded_from_disk(x=5):
    """Makes the kernel anew, as another process would."""
    kernel = cached_njit(triple)
    assert kernel(x) == 3 * x
    return bool(kernel.stats.cache_hits)


def test_both_kinds_of_kernel_are_cached():
    assert [is_loaded_from_disk(), is_loaded_from_disk()] == [False, True]
    kernels = [cached_cfunc(triple, numba.int32(numba.int32)) for _ in range(2)]
    assert [(kernel.ctypes(2), kernel.cache_hits) for kernel in kernels] == [(6, 0), (6, 1)]


@pytest.mark.parametrize(
    "writer", [(caching.IndexDataCacheFile, "_open_for_write"), (tempfile, "TemporaryFile")]
)
def test_a_full_disk_costs_only_the_compiling(writer, monkeypatch):
    monkeypatch.setattr(*writer, no_space)
    assert not is_loaded_from_disk() and not is_loaded_from_disk()
    assert cached_cfunc(triple, numba.int64(numba.int64)).ctypes(2) == 6


DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "a hole": lambda content: content[:100] + bytes(len(content) - 200) + content[-100:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_half_written_file_is_replaced(suffix, damage, folder):
    is_loaded_from_disk()
    (file,) = folder.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [is_loaded_from_disk(), is_loaded_from_disk()] == [False, True]


def test_an_index_written_without_its_data_leads_to_no_other_code(folder, monkeypatch):
    is_loaded_from_disk(5)
    next(folder.rglob("*.nbi")).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(caching.IndexDataCacheFile, "_save_data", no_space)
        is_loaded_from_disk(0.5)
    assert not is_loaded_from_disk(0.5)
