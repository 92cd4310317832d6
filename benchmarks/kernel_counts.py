"""Counts what each Triton kernel does for a weight. Needs no GPU, and times nothing.

SASS comes from compiling for sm_90. The other columns come from executing the sm_80 PTX, and
appear only where the PTX simulator `ptxsim` can be imported. A second table says how full
the fused products keep two cards.
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import hf_sparse
from benchmarks.compiling import compiling_for, read_sass, resources
from benchmarks.occupancy import CARDS, occupancy
from hf_sparse.bench.layers import LLAMA_8B_SHAPES
from hf_sparse.bench.weights import normal_weight, pruned_for
from hf_sparse.bits.views import dtype_name
from hf_sparse.formats import FORMATS
from hf_sparse.formats.huffman import gpu_stream
from hf_sparse.kernels.on_gpu.loads import THREADS

HEADER = (
    "| Kernel | Bits a weight | SASS a weight | Registers | Spills | PTX a weight "
    "| Lines loaded | Lines stored | Shared wavefronts | Lines + wavefronts |\n" + "|---" * 10 + "|"
)


def instructions_a_weight(kernel: Any) -> float:
    """From a tiled kernel's main loop, or from all of the stream decoder, which has none."""
    if kernel.name == "_decode_stream_kernel":
        return read_sass(kernel).total * THREADS.value / gpu_stream.WEIGHTS.value
    names, constants = kernel.src.fn.arg_names, kernel.src.constants
    tiling = constants[names.index("TILING"),]
    return read_sass(kernel).longest_loop * 32 * tiling.row_warps / (tiling.rows * tiling.step)


def count(
    name: str,
    run: Callable[[], torch.Tensor],
    expected: torch.Tensor,
    weights: int,
    nbytes: int,
    tolerance: float = 0,
) -> str:
    """One table row. SASS is the first kernel's; the rest cover all that `run` launches.

    Lines and wavefronts are for 32 weights.
    """
    with compiling_for("sm_90") as compiled:
        run()
    cells = [name, f"{8 * nbytes / weights:.2f}", f"{instructions_a_weight(compiled[0]):.2f}"]
    cells += map(str, resources(compiled[0]))
    if importlib.util.find_spec("ptxsim"):
        import ptxsim

        variables = {"HF_SPARSE_BACKEND": "triton", "HF_SPARSE_SELF_TEST": "0"}
        with ptxsim.gpu() as launches, mock.patch.dict("os.environ", variables):
            torch.testing.assert_close(run(), expected, rtol=tolerance, atol=tolerance)
        counts = sum((launch.counts for launch in launches), ptxsim.Counts())
        traffic = counts.load_lines, counts.store_lines, counts.shared_wavefronts
        totals = counts.warp_instructions, *traffic, sum(traffic)
        cells += [f"{32 * total / weights:.2f}" for total in totals]
    return "| " + " | ".join(cells) + " |"


def count_format(format: str, weight: torch.Tensor, batch: int | None = None) -> str:
    """The decode kernel, or with a `batch` the fused one."""
    weight = pruned_for(format, weight)
    packed = hf_sparse.compress(weight, format)
    sizes = weight.numel(), packed.nbytes
    if weight.dtype != torch.bfloat16:
        format = f"{format} {dtype_name(weight.dtype)}"
    if batch is None:
        return count(f"{format} decode", packed.decompress, weight, *sizes)
    x = (normal_weight(batch, weight.shape[1]) * 50).to(weight.dtype)
    run = functools.partial(hf_sparse.linear, x, packed, matmul="fused")
    return count(f"{format} fused, batch {batch}", run, x @ weight.T, *sizes, tolerance=0.01)


def count_other_dtypes(shape: torch.Size) -> Iterator[str]:
    """`huffman`'s rows for weights that need all the bits of their dtype."""
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.02
    for own in (weight.half(), weight, (weight * 4096).to(torch.float8_e4m3fn)):
        yield count_format("huffman", own)
    for format in ("huffman", "2:4+huffman"):
        yield count_format(format, weight.half(), 1)


def count_occupancy(format: str, shape: tuple[int, int]) -> str:
    packed = hf_sparse.compress(pruned_for(format, normal_weight(*shape)), format)
    found = [occupancy(packed, card) for card in CARDS.values()]
    cells = (f"{own.bytes_in_flight / 1000:.0f} | {own.last_wave:.0%}" for own in found)
    return f"| {format} | {shape[0]}x{shape[1]} | {found[0].programs} | {' | '.join(cells)} |"


def parse_weight(description: str | None) -> torch.Tensor:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--shape", type=int, nargs=2, default=(4096, 4096), metavar=("ROWS", "COLS")
    )
    return normal_weight(*parser.parse_args().shape)


if __name__ == "__main__":
    weight = parse_weight(__doc__)
    fused = [name for name, format in FORMATS.items() if format.has_gpu_product(weight.shape[1])]
    print(HEADER)
    for batch in (None, 1, 16):
        for name in fused:
            if batch or "+" not in name:  # A stacked format decodes with its two parts' kernels.
                print(count_format(name, weight, batch), flush=True)
    for row in count_other_dtypes(weight.shape):
        print(row, flush=True)
    cards = "".join(f" {card}, KB in flight | {card}, last wave |" for card in CARDS)
    print(f"\n| Format | Shape | Programs |{cards}\n" + "|---" * (3 + 2 * len(CARDS)) + "|")
    for name in fused:
        for shape in LLAMA_8B_SHAPES:
            print(count_occupancy(name, shape), flush=True)
