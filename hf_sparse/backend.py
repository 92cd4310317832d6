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
_ROCM_REMEDY = (
    "GPU tensors need the Triton that comes with torch for ROCm, not the one on PyPI. On Linux, "
    "reinstall torch from its ROCm index. Elsewhere, use the CPU."
)


def backend_for(device: torch.device) -> str:
    """The backend that runs on `device`: "reference", "cpu" or "triton"."""
    name = _chosen_backend()
    if name == "auto":
        if device.type not in _BY_DEVICE:
            raise _no_kernels(device)
        return _BY_DEVICE[device.type]
    if name not in _MODULES:
        raise BackendError(f"{VARIABLE} is {name!r}. Set it to auto, triton, cpu or reference.")
    if name in _DEVICES and device.type not in _DEVICES[name]:
        raise BackendError(
            f"{VARIABLE}={name} cannot run on a {device.type} tensor. "
            f"Unset {VARIABLE}, or move the tensor to the CPU."
        )
    return name


def check_placement(device: torch.device) -> None:
    """Raises if compressed weights could never run on `device`. Offloaded ones wait on "meta"."""
    if device.type not in (*_BY_DEVICE, "meta") and _chosen_backend() != "reference":
        raise _no_kernels(device)


def _chosen_backend() -> str:
    return os.environ.get(VARIABLE, "").strip().lower() or "auto"


def _no_kernels(device: torch.device) -> BackendError:
    return BackendError(
        f"hf_sparse has no kernels for {device.type} tensors, only for the CPU and for CUDA and "
        'ROCm GPUs. To use the CPU, pass device="cpu" to pipeline(), in place of any device_map, '
        f'or device_map="cpu" to from_pretrained(). Or set {VARIABLE}=reference for the slow '
        "PyTorch path."
    )


@functools.cache
def load_kernels(package: str, backend: str) -> ModuleType:
    try:
        return importlib.import_module(f"{package}.{_MODULES[backend]}")
    except ImportError as error:
        if backend not in _REMEDIES:
            raise
        remedy = _ROCM_REMEDY if backend == "triton" and torch.version.hip else _REMEDIES[backend]
        raise BackendError(
            f"The {backend} backend cannot load ({error}). {remedy} "
            f"Or set {VARIABLE}=reference for the slow PyTorch path."
        ) from error


def kernels(package: str, device: torch.device) -> ModuleType:
    """The module of `package` that implements its operations on `device`."""
    return load_kernels(package, backend_for(device))
