"""Times the host's share of a Linear call on the Triton backend, with no GPU.

It needs a `libcuda.so.1` whose functions do nothing, in a folder that LD_LIBRARY_PATH and
TRITON_LIBCUDA_PATH name. Triton's real driver and launcher then run on CPU tensors. Where that
library records its arguments, this also checks that a kept launch passes those of an ordinary one.
"""

import ctypes
import functools
import os
import re
import timeit
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

import hf_sparse
from hf_sparse.bench.weights import normal_weight, pruned_for
from hf_sparse.formats import FORMATS
from hf_sparse.kernels.on_gpu.launch import Launch
from hf_sparse.nn.slots import Slot

# Few rows, since the CPU allocator would map a large output anew, where CUDA's keeps it.
ROWS, COLS = 64, 4096
CALLS, ROUNDS = 200, 200


def use_driver_without_a_card() -> None:
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device=None: (9, 0)
    driver.get_active_torch_device = lambda: torch.device("cpu")
    triton.runtime.driver.set_active(driver)
    os.environ |= {"HF_SPARSE_BACKEND": "triton", "HF_SPARSE_SELF_TEST": "0"}


def microseconds(layers: list[torch.nn.Module], x: torch.Tensor) -> list[float]:
    """Each layer's best of many short runs in alternation, since only interference slows one."""
    calls = [functools.partial(layer, x) for layer in layers]
    rounds = [[timeit.timeit(call, number=CALLS) for call in calls] for _ in range(ROUNDS)]
    return [1e6 * min(seconds) / CALLS for seconds in zip(*rounds, strict=True)]


def received(launch: Launch, tensors: tuple[torch.Tensor, ...]) -> Iterator[list[int]]:
    """What reaches the driver from the ordinary launch, and then from the kept one."""
    library = ctypes.CDLL("libcuda.so.1")
    run, compiled = triton.JITFunction.run, []
    with mock.patch.object(triton.JITFunction, "run", autospec=True) as usual:
        usual.side_effect = lambda *args, **named: compiled.append(run(*args, **named))
        launch._launch_as_usual(tensors, keeps_kernel=False)
    signature = compiled[0].asm["ptx"].partition(".entry")[2].partition(")")[0]
    widths = [int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+)", signature)]
    ctypes.c_int.in_dll(library, "nparams").value = len(widths)
    (ctypes.c_int * len(widths)).in_dll(library, "widths")[:] = widths
    seen: Any = (ctypes.c_uint64 * len(widths)).in_dll(library, "seen")
    grid, block = (ctypes.c_uint.in_dll(library, name) for name in ("grid", "block"))
    for is_kept in (False, True):
        seen[:], grid.value, block.value = [0] * len(widths), 0, 0
        if is_kept:
            with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError):
                launch(*tensors)
        else:
            launch._launch_as_usual(tensors, keeps_kernel=False)
        yield [grid.value, block.value, *seen]
    ctypes.c_int.in_dll(library, "nparams").value = 0


def count_checked_launches(layer: torch.nn.Module, x: torch.Tensor) -> int:
    with mock.patch.object(Launch, "__call__", autospec=True) as calls:
        layer(x)
    for (launch, *tensors), _ in calls.call_args_list:
        usual, kept = received(launch, tuple(tensors))
        if usual != kept or not all(usual[:3]):
            raise SystemExit(f"The driver got {kept}, and from the ordinary launch {usual}.")
    return calls.call_count


@torch.no_grad()
def main() -> None:
    weight, x = normal_weight(ROWS, COLS), normal_weight(1, COLS)[None]
    packed = {name: hf_sparse.compress(pruned_for(name, weight), name) for name in FORMATS}
    use_driver_without_a_card()
    layers = {}
    for name, stored in packed.items():
        for matmul in ("exact", "fused")[: 1 + FORMATS[name].has_gpu_product(COLS)]:
            layer: Any = torch.nn.Linear(COLS, ROWS, bias=False, device="meta")
            Slot(layer).compress(stored, weight.dtype, matmul)
            layer.dense_op = lambda x, matrix, bias: x  # The matmul is left out.
            layer(x)
            layers[f"{name} | {matmul} | {count_checked_launches(layer, x)}"] = layer
    print(f"Triton {triton.__version__}\n| Format | Matmul | Launches | Microseconds |")
    for label, time in zip(layers, microseconds(list(layers.values()), x), strict=True):
        print(f"| {label} | {time:.1f} |")


if __name__ == "__main__":
    main()
