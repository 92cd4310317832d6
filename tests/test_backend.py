import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_sparse import BackendError, backend, compress
from tests.support.models import run_python
from tests.support.tensors import normal


@pytest.mark.parametrize(("device", "expected"), [("cpu", "cpu"), ("cuda:1", "triton")])
def test_auto_follows_the_device(device, expected):
    assert backend.backend_for(torch.device(device)) == expected


@pytest.mark.parametrize(
    ("name", "device", "message"),
    [
        ("auto", "mps", "no kernels for mps.*reference"),
        ("cpu", "cuda", "cannot run on a cuda tensor"),
        ("numba", "cpu", "auto, triton, cpu or reference"),
    ],
)
def test_an_impossible_choice_raises(name, device, message, monkeypatch):
    monkeypatch.setenv("HF_SPARSE_BACKEND", name)
    with pytest.raises(BackendError, match=message):
        backend.backend_for(torch.device(device))


@pytest.mark.parametrize(("hip", "remedy"), [(None, "pip install triton"), ("7.1", "ROCm index")])
def test_a_named_backend_that_cannot_load_raises(hip, remedy, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setenv("HF_SPARSE_BACKEND", "triton")
    monkeypatch.setitem(sys.modules, "hf_sparse.formats.huffman.gpu", None)
    backend.load_kernels.cache_clear()
    with pytest.raises(BackendError, match=f"triton backend cannot load.*{remedy}"):
        compress(normal((4, 4)), "huffman")


def test_importing_loads_no_kernel_and_triton_explains_cpu_tensors():
    pytest.importorskip("triton")
    script = """
import sys, torch, hf_sparse
kernels = [m for m in sys.modules if m.startswith("hf_sparse") and m.endswith((".cpu", ".gpu"))]
print(kernels, *(name in sys.modules for name in ("numba", "compressed_tensors")))
assert not torch.cuda.is_initialized()
hf_sparse.packbits(torch.ones(8, dtype=torch.bool))
"""
    env = {**os.environ, "TRITON_INTERPRET": "0", "HF_SPARSE_BACKEND": "triton"}
    result = run_python("-c", script, env=env)
    assert result.stdout == "[] False False\n"
    assert "BackendError" in result.stderr and "TRITON_INTERPRET=1" in result.stderr


def test_threads_decode_side_by_side():
    tensors = [normal((256, 512)) for _ in range(4)]
    packed = [compress(tensor) for tensor in tensors]
    with ThreadPoolExecutor(4) as pool:
        same = pool.map(
            lambda i: torch.equal(packed[i % 4].decompress(), tensors[i % 4]), range(80)
        )
        assert all(same)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_numba_threads_leave_torch_alone_and_survive_threads_and_a_fork(layer):
    script = """
import os, torch, hf_sparse
from concurrent.futures import ThreadPoolExecutor
torch.set_num_threads(2)
weight = torch.randn(256, 512).bfloat16()
packed = hf_sparse.compress(weight)
with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(lambda _: torch.equal(packed.decompress(), weight), range(200)))
assert torch.get_num_threads() == 2
if os.fork() == 0:
    bits = packed.decompress().view(torch.int16).numpy()
    os._exit(int((bits != weight.view(torch.int16).numpy()).any()))
assert os.wait()[1] == 0
"""
    env = {**os.environ, "NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": "3"}
    result = run_python("-c", script, env=env)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("settings", "layer"),
    [
        ({}, "workqueue"),
        ({"NUMBA_THREADING_LAYER": "omp"}, "omp"),
        ({"NUMBA_THREADING_LAYER_PRIORITY": "omp tbb workqueue"}, "omp"),
    ],
)
def test_numba_loads_no_openmp_beside_the_one_in_torchs_macos_wheel(settings, layer):
    if layer == "omp" and sys.platform != "linux":
        pytest.skip("numba may have no OpenMP here")
    script = """
import pathlib, sys, numba
sys.modules["numba.np.ufunc.tbbpool"] = None
from hf_sparse.kernels.on_cpu import threads
threads._TORCHS_OWN_OPENMP = pathlib.Path(sys.executable)
threads._use_threads(1)
print(numba.threading_layer(), "numba.np.ufunc.omppool" in sys.modules)
"""
    env = {key: value for key, value in os.environ.items() if "THREADING_LAYER" not in key}
    result = run_python("-c", script, env=env | settings)
    assert result.stdout == f"{layer} {layer == 'omp'}\n", result.stderr
