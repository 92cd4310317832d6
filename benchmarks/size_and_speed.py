"""The README's plot: bits a weight against speed, for one layer at batch 1 on the CPU.

Each rival keeps the weight compressed between calls, so the peers decode it and then multiply.
Their packages: pip install --no-deps zipnn dfloat11 dahuffman compressed-tensors==0.14.0.1
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch.nn.functional import linear

import hf_sparse
from benchmarks import dfloat11_peer
from hf_sparse.bench.timing import median_seconds
from hf_sparse.bench.weights import normal_weight, pruned_for
from hf_sparse.formats import FORMATS

SHAPE, COPIES = (14336, 4096), 3  # Enough that no cache holds them.
STYLES = {
    "exact": {"marker": "o", "color": "C0", "label": "hf_sparse, with identical outputs"},
    "peer": {"marker": "^", "color": "C3", "label": "Peer: decode, then multiply"},
    "dense": {"marker": "D", "color": "black", "label": "Dense bf16"},
}


class Rival(NamedTuple):
    name: str
    kind: str
    weight: torch.Tensor
    # Makes a compressed copy, and gives its bytes and a function that multiplies by it.
    prepare: Callable[[torch.Tensor], tuple[int, Callable[[torch.Tensor], torch.Tensor]]]


def _dense(weight):
    return weight.nbytes, functools.partial(linear, weight=weight.clone())


def _ours(format, weight):
    packed = hf_sparse.compress(weight, format)
    return packed.nbytes, functools.partial(hf_sparse.linear, compressed=packed)


def _zipnn(weight):
    from zipnn import ZipNN

    codec = ZipNN(input_format="torch", threads=torch.get_num_threads())
    packed = codec.compress(weight.clone())  # It scrambles its input.
    return len(packed), lambda x: linear(x, codec.decompress(packed))


def _compressed_tensors(weight):
    from compressed_tensors.compressors.sparse_compressors.sparse_bitmask import BitmaskTensor

    packed = BitmaskTensor.from_dense(weight)
    nbytes = sum(part.nbytes for part in packed.dict("weight").values())
    return nbytes, lambda x: linear(x, packed.decompress())


def rivals(weight: torch.Tensor) -> Iterator[Rival]:
    yield Rival("dense", "dense", weight, _dense)
    for format in FORMATS:
        yield Rival(format, "exact", pruned_for(format, weight), functools.partial(_ours, format))
    yield Rival("ZipNN", "peer", weight, _zipnn)
    yield Rival("compressed-tensors", "peer", pruned_for("bitmask", weight), _compressed_tensors)


def measure(weight: torch.Tensor, seconds: float) -> list[tuple[Rival, float, float]]:
    """Each rival, its bits a weight, and its speed against dense."""
    x, entered, bits, calls = normal_weight(1, SHAPE[1]) * 50, list(rivals(weight)), [], {}
    for number, rival in enumerate(entered):
        copies = [rival.prepare(rival.weight) for _ in range(COPIES)]
        nbytes, multiply = copies[0]
        torch.testing.assert_close(multiply(x), linear(x, rival.weight), rtol=0.02, atol=0.02)
        bits.append(8 * nbytes / weight.numel())
        calls[number] = [functools.partial(multiply, x) for _, multiply in copies]
    times = median_seconds(calls, x.device, seconds)
    print(f"Dense takes {times[0] * 1e3:.1f} ms.")
    return [(rival, bits[i], times[0] / times[i]) for i, rival in enumerate(entered)]


def draw(points: list[tuple[Rival, float, float]], dfloat11_bits: float) -> Figure:
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    cores = f"two CPU cores with {torch.backends.cpu.get_cpu_capability()} (not a GPU)"
    figure.suptitle(f"One {SHAPE[0]}x{SHAPE[1]} layer at batch 1, on {cores}")
    whole, pruned = figure.subplots(1, 2, sharey=True)
    for rival, bits, speed in points:
        is_pruned = rival.weight is not points[0][0].weight
        for panel in (whole, pruned) if rival.kind == "dense" else [(whole, pruned)[is_pruned]]:
            panel.plot(bits, speed, linestyle="", **STYLES[rival.kind])
            _label(panel, rival, bits, speed, points)
    whole.axvline(dfloat11_bits, color="C3", linestyle=":")
    whole.annotate(" DFloat11: no CPU decoder", (dfloat11_bits, 0.03), color="C3", size=9)
    whole.set(title="Any bf16 weights", xlim=(9, 17), yscale="log", ylabel="Speed against dense")
    pruned.set(title="Half zeros", xlim=(0, 17))
    ticks = [0.01, 0.03, 0.1, 0.3, 1, 3]
    whole.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    whole.minorticks_off()
    for panel in (whole, pruned):
        panel.set_xlabel("Bits a weight")
        panel.grid(alpha=0.25)
    lines, labels = whole.get_legend_handles_labels()
    legend = dict(zip(labels, lines, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _label(panel, rival: Rival, bits: float, speed: float, points) -> None:
    """Of two points that nearly meet, the slower's name goes lower."""
    close = [s for _, b, s in points if abs(b - bits) < 0.2 and 0.7 < s / speed < 1.4]
    shift = 0 if len(close) == 1 else 5 if speed == max(close) else -5
    is_left = rival.name.endswith(("dense", "huffman", "ZipNN"))
    options = {"textcoords": "offset points", "ha": "right" if is_left else "left", "va": "center"}
    panel.annotate(rival.name, (bits, speed), (-7 if is_left else 7, shift), size=9, **options)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="docs/size-and-speed.png")
    parser.add_argument("--seconds", type=float, default=5, help="spent on each rival")
    args = parser.parse_args()
    torch.set_num_threads(2)
    weight = normal_weight(*SHAPE)
    points = measure(weight, args.seconds)
    dfloat11_bits = 8 * dfloat11_peer.encode(weight).nbytes / weight.numel()
    for rival, bits, speed in points:
        print(f"| {rival.name} | {rival.kind} | {bits:.2f} | {speed:.3f}x |")
    print(f"| DFloat11 | peer | {dfloat11_bits:.2f} | no CPU decoder |")
    draw(points, dfloat11_bits).savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
