"""Launches Triton kernels on the device of their tensors."""

import functools
from typing import Any

import torch
import triton

from hf_sparse.backend import VARIABLE
from hf_sparse.errors import BackendError


def launch(
    kernel: Any, programs: int, first: torch.Tensor, *args: Any, tight: bool = False, **options: Any
) -> None:
    """Runs `programs` instances of `kernel(first, *args)`. `tight` says that it tends to spill."""
    if not isinstance(kernel, triton.JITFunction):  # The interpreter takes tensors on any device.
        kernel[(programs,)](first, *args, **options)
    elif first.is_cuda:
        # Triton launches on the current device, wherever the pointers lead.
        with torch.cuda.device(first.device):
            kernel[(programs,)](first, *args, **options, **_options_for_card(first.device, tight))
    else:
        _require_driver_for_cpu_tensors()
        kernel[(programs,)](first, *args, **options, **_options_for_target(tight))


def _options_for_target(tight: bool) -> dict[str, int]:
    """Without a limit the assembler may pick a low one and spill. Blackwell's usually does."""
    target = triton.runtime.driver.active.get_current_target()
    return {"maxnreg": 255} if target.backend == "cuda" and (tight or target.arch >= 100) else {}


@functools.cache
def _options_for_card(current: torch.device, tight: bool) -> dict[str, int]:
    return _options_for_target(tight)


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
