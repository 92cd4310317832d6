"""Counts what each Triton decode kernel does for a weight. Needs no GPU, and times nothing.

SASS comes from compiling for sm_90. The other columns come from executing the sm_80 PTX, and
appear only where the PTX simulator `ptxsim` can be imported.
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from unittest import mock

import torch

from benchmarks.compiling import compiling_for, read_sass
from benchmarks.weights import normal_weight, pruned_for
from hf_sparse.formats import FORMATS, compress

# Weights that one thread decodes in the instructions that `read_sass` counts.
WEIGHTS_PER_PASS = {"huffman": 64, "bitmask": 32, "2:4": 32}

HEADER = (
    "| Kernel | Bits a weight | SASS a weight | Registers | Spills | PTX a weight "
    "| Lines loaded | Lines stored | Shared wavefronts |\n" + "|---" * 9 + "|"
)


def count(
    name: str, decode: Callable[[], torch.Tensor], weight: torch.Tensor, nbytes: int, per_pass: int
) -> str:
    """One table row. Lines and wavefronts are for 32 weights."""
    with compiling_for("sm_90") as compiled:
        decode()
    sass = read_sass(compiled[0])
    cells = [name, f"{8 * nbytes / weight.numel():.2f}", f"{sass.instructions / per_pass:.1f}"]
    cells += [str(sass.registers), str(sass.spill_bytes)]
    if importlib.util.find_spec("ptxsim"):
        import ptxsim

        with ptxsim.gpu() as launches, mock.patch.dict("os.environ", HF_SPARSE_BACKEND="triton"):
            if not torch.equal(decode(), weight):
                raise SystemExit(f"{name} decoded wrongly")
        counts = launches[0].counts
        totals = counts.warp_instructions, counts.load_lines, counts.store_lines
        cells += [f"{32 * n / weight.numel():.1f}" for n in (*totals, counts.shared_wavefronts)]
    return "| " + " | ".join(cells) + " |"


def parse_weight(description: str | None) -> torch.Tensor:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--shape", type=int, nargs=2, default=(512, 4096), metavar=("ROWS", "COLS"))
    return normal_weight(*parser.parse_args().shape)


def count_format(format: str, weight: torch.Tensor) -> str:
    weight = pruned_for(format, weight)
    packed = compress(weight, format)
    return count(format, packed.decompress, weight, packed.nbytes, WEIGHTS_PER_PASS[format])


if __name__ == "__main__":
    rows = map(functools.partial(count_format, weight=parse_weight(__doc__)), FORMATS)
    print(HEADER, *rows, sep="\n")
