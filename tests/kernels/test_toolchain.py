"""Triton's own build function, on a machine that lacks one of its tools."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from hf_sparse import BackendError
from hf_sparse.kernels.on_gpu.toolchain import explaining_missing_tools

build = pytest.importorskip("triton.runtime.build")

EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "probe", "It was built.", -1};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&module); }
"""
HEADERS = Path(sysconfig.get_config_var("INCLUDEPY"))
needs_tools = pytest.mark.skipif(
    not ((shutil.which("gcc") or shutil.which("clang")) and (HEADERS / "Python.h").is_file()),
    reason="needs a C compiler and Python's headers",
)


@pytest.fixture(autouse=True)
def _nothing_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    for variable in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(variable, raising=False)
    if hasattr(build, "_find_compiler"):  # Newer versions remember the first compiler they find.
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)


@pytest.fixture
def no_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})


def compile_extension(source=EXTENSION):
    with explaining_missing_tools():
        return build.compile_module_from_src(source, "probe")


def test_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendError, match="C compiler.*apt install build-essential") as raised:
        compile_extension()
    assert "Failed to find C compiler" in str(raised.value.__cause__)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "gcc -O2", "", __file__])
def test_cc_names_nothing_that_runs(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(BackendError, match="unset CC") as raised:
        compile_extension()
    assert f"CC={compiler!r}" in str(raised.value)


@needs_tools
def test_no_headers(no_headers):
    package = f"python3.{sys.version_info.minor}-dev"
    with pytest.raises(BackendError, match=f"Python.h is missing.*apt install {package}"):
        compile_extension()


@needs_tools
def test_a_full_cache_needs_no_tools(monkeypatch):
    assert compile_extension().__doc__ == "It was built."
    monkeypatch.setenv("CC", "no-such-compiler")
    assert compile_extension().__doc__ == "It was built."


@needs_tools
def test_another_failure_of_the_compiler_passes():
    with pytest.raises(subprocess.CalledProcessError):
        compile_extension(EXTENSION + "this is not C")


@needs_tools
def test_headers_on_cpath_are_not_called_missing(no_headers, monkeypatch):
    monkeypatch.setenv("CPATH", str(HEADERS))
    with pytest.raises(subprocess.CalledProcessError):
        compile_extension(EXTENSION + "this is not C")


def test_an_unwritable_cache_passes(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TRITON_CACHE_DIR", f"{__file__}/cache")
    with pytest.raises(NotADirectoryError):
        compile_extension()


@pytest.mark.parametrize(
    "error", [RuntimeError("out of memory"), subprocess.CalledProcessError(1, ["cc", "-I."])]
)
def test_an_error_from_elsewhere_passes(error):
    with pytest.raises(type(error)) as raised, explaining_missing_tools():
        raise error
    assert raised.value is error
