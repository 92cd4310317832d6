"""Launches Triton kernels on the device of their tensors."""

import functools
from typing import Any

import torch
import triton

from hf_sparse.backend import VARIABLE
from hf_sparse.errors import BackendError


def launch(kernel: Any, programs: int, first: torch.Tensor, *args: Any, **options: Any) -> None:
    """Runs `programs` instances of `kernel(first, *args)`."""
    if not isinstance(kernel, triton.JITFunction):  # The interpreter takes tensors on any device.
        kernel[(programs,)](first, *args, **options)
    elif first.is_cuda:
        # Triton launches on the current device, wherever the pointers lead.
        with torch.cuda.device(first.device):
            kernel[(programs,)](first, *args, **options, **_options_for_card(first.device))
    else:
        _require_driver_for_cpu_tensors()
        kernel[(programs,)](first, *args, **options, **_options_for_target())


def _options_for_target() -> dict[str, int]:
    """Unless it is given a limit, Blackwell's assembler picks a low one and spills to meet it."""
    target = triton.runtime.driver.active.get_current_target()
    return {"maxnreg": 255} if target.backend == "cuda" and target.arch >= 100 else {}


@functools.cache
def _options_for_card(current: torch.device) -> dict[str, int]:
    return _options_for_target()


def _require_driver_for_cpu_tensors() -> None:
    """A simulator's driver takes CPU tensors; a real one, or none, does not."""
    try:
        usable = triton.runtime.driver.active.get_active_torch_device().type == "cpu"
    except RuntimeError:
        usable = False
    if not usable:
        raise BackendError(
            f"{VARIABLE}=triton cannot run on a CPU tensor. Move it to a GPU, unset {VARIABLE}, "
            "or set TRITON_INTERPRET=1 before Python starts."
        )
