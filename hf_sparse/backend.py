"""Chooses the implementation that runs for a device, and imports it on first use."""

import functools
import importlib
import os
from types import ModuleType

import torch

from hf_sparse.errors import BackendError

VARIABLE = "HF_SPARSE_BACKEND"

# Each package with kernels has one module for each backend.
_MODULES = {"reference": "reference", "cpu": "cpu", "triton": "gpu"}
_BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}
_DEVICES = {"cpu": ("cpu",), "triton": ("cpu", "cuda")}
_REMEDIES = {
    "cpu": "Run: pip install numba.",
    "triton": "GPU tensors need Triton. On Linux, run: pip install triton. Elsewhere, use the CPU.",
}


def backend_for(device: torch.device) -> str:
    """The backend that runs on `device`: "reference", "cpu" or "triton"."""
    name = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if name == "auto":
        if device.type not in _BY_DEVICE:
            raise BackendError(
                f"hf_sparse has no kernels for {device.type} tensors. Use a CPU or a CUDA or ROCm "
                f"GPU, or set {VARIABLE}=reference for the slow PyTorch path."
            )
        return _BY_DEVICE[device.type]
    if name not in _MODULES:
        raise BackendError(f"{VARIABLE} is {name!r}. Set it to auto, triton, cpu or reference.")
    if name in _DEVICES and device.type not in _DEVICES[name]:
        raise BackendError(
            f"{VARIABLE}={name} cannot run on a {device.type} tensor. "
            f"Unset {VARIABLE}, or move the tensor to the CPU."
        )
    return name


@functools.cache
def load_kernels(package: str, backend: str) -> ModuleType:
    try:
        return importlib.import_module(f"{package}.{_MODULES[backend]}")
    except ImportError as error:
        if backend not in _REMEDIES:
            raise
        raise BackendError(
            f"The {backend} backend cannot load ({error}). {_REMEDIES[backend]} "
            f"Or set {VARIABLE}=reference for the slow PyTorch path."
        ) from error


def kernels(package: str, device: torch.device) -> ModuleType:
    """The module of `package` that implements its operations on `device`."""
    return load_kernels(package, backend_for(device))
