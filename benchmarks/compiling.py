"""Compiles Triton kernels for any GPU without one, and reads what came out."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
}


class Sass(NamedTuple):
    """Numbers of instructions."""

    total: int
    longest_loop: int


@contextlib.contextmanager
def compiling_for(target: str) -> Iterator[list[Any]]:
    """Turns each launch in the block into a compilation, and yields the list of their results.

    Triton specialises on the real arguments, as it would on that GPU. Nothing runs.
    """
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[target],
        get_current_device=lambda: target,  # Triton keeps one cache for each device.
        get_current_stream=lambda device: 0,
        get_active_torch_device=lambda: torch.device("cpu"),
    )
    run, compiled = triton.JITFunction.run, []
    is_amd = TARGETS[target].backend == "hip"

    def compile_only(kernel: Any, *args: Any, **options: Any) -> None:
        compiled.append(run(kernel, *args, **{**options, "warmup": True}))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.version, "hip", "any" if is_amd else None),
        mock.patch.dict("os.environ", HF_SPARSE_BACKEND="triton", HF_SPARSE_SELF_TEST="0"),
    ):
        yield compiled


def _dump(kernel: Any, option: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resources(kernel: Any) -> tuple[int, int]:
    """Registers and bytes of stack for each thread of a kernel compiled for NVIDIA."""
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", _dump(kernel, "-res-usage"))[0]
    return int(registers), int(stack)


def spills(kernel: Any) -> int:
    """Bytes of stack for each thread on NVIDIA, and spilled vector registers on AMD."""
    if "cubin" in kernel.asm:
        return resources(kernel)[1]
    return int(re.findall(r"vgpr_spill_count:\s+(\d+)", kernel.asm["amdgcn"])[0])


def read_sass(kernel: Any) -> Sass:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _dump(kernel, "-sass"))
    listing = {int(address, 16): text for address, text in lines if "NOP" not in text}
    jumps = {at: re.search(r"BRA.*0x([0-9a-f]+)", text) for at, text in listing.items()}
    loops = [range(int(to[1], 16), at + 1) for at, to in jumps.items() if to]
    body = max(loops, key=len, default=range(0))
    return Sass(len(listing), sum(at in body for at in listing))
