"""Sizes and CPU speeds on a model's Linear weights, beside ZipNN and DFloat11 where installed.

The codecs take turns at passes over all the layers, one call a layer. Each figure is the best
pass. Results are dropped as they come, as in a forward pass.
"""

import argparse
import functools
import importlib.util
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from benchmarks import dfloat11_peer
from benchmarks.weights import DEFAULT_MODEL, linear_weights
from hf_sparse import CompressedTensor, compress
from hf_sparse.checkpoint.tensors import Lazy
from hf_sparse.cli.values import DTYPES
from hf_sparse.formats import FORMATS, Spec
from hf_sparse.interop.dfloat11.unit import Geometry, Unit, encode_unit


class Codec(NamedTuple):
    encode: Callable[[torch.Tensor], Any]
    decode: Callable[[Any], torch.Tensor]
    nbytes: Callable[[Any], int]


def codecs(threads: int, dtype: torch.dtype) -> dict[str, Codec]:
    found = {
        name: Codec(
            functools.partial(compress, format=name),
            CompressedTensor.decompress,
            lambda c: c.nbytes,
        )
        for name in ("huffman", "fixed12")
        if dtype in FORMATS[name].dtypes
    }
    if importlib.util.find_spec("zipnn"):
        from zipnn import ZipNN

        zipnn = ZipNN(input_format="torch", threads=threads)
        found["ZipNN"] = Codec(zipnn.compress, zipnn.decompress, len)
    else:
        print("ZipNN is left out: pip install zipnn")
    return found


def seconds_for(function: Callable[[Any], Any], items: Iterable[Any]) -> float:
    start = time.perf_counter()
    for item in items:
        function(item)
    return time.perf_counter() - start


def compare(rivals: dict[str, Codec], weights: list[torch.Tensor], passes: int) -> None:
    def copies() -> list[torch.Tensor]:
        return [weight.clone() for weight in weights]  # ZipNN scrambles its input.

    encoded = {name: list(map(codec.encode, copies())) for name, codec in rivals.items()}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in rivals}
    for _ in range(passes):
        for name, codec in rivals.items():
            decoding = seconds_for(codec.decode, encoded[name])
            times[name].append((seconds_for(codec.encode, copies()), decoding))
    count = sum(weight.numel() for weight in weights)
    for name, codec in rivals.items():
        if not all(map(torch.equal, map(codec.decode, encoded[name]), weights)):
            raise SystemExit(f"{name} decoded wrongly")
        encode, decode = (count / 1e6 / min(column) for column in zip(*times[name], strict=True))
        bits = 8 * sum(map(codec.nbytes, encoded[name])) / count
        print(f"| {name} | {bits:.3f} | {encode:.0f} | {decode:.0f} |")


def print_dfloat11_of_ours(block: torch.Tensor, passes: int) -> None:
    parts = encode_unit({"block": block})
    lazy = [Lazy(Spec(part.dtype, tuple(part.shape)), part.detach) for part in parts.values()]
    unit = Unit("block", lazy, Geometry(), [block.numel()])
    if not torch.equal(unit.member(0), block):
        raise SystemExit("Our DFloat11 decoded wrongly")
    encode, decode = (
        block.numel() / 1e6 / min(seconds_for(step, [item]) for _ in range(passes))
        for step, item in ((encode_unit, {"block": block}), (unit.member, 0))
    )
    bits = 8 * sum(part.nbytes for part in parts.values()) / block.numel()
    print(f"| Our DFloat11 export, first 7 layers | {bits:.3f} | {encode:.0f} | {decode:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--passes", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    dtype = getattr(torch, args.dtype)
    weights, rivals = linear_weights(args.model, dtype), codecs(args.threads, dtype)

    print(
        "| Codec | Bits a weight | Encode, M weights/s | Decode, M weights/s |\n|---|---|---|---|"
    )
    compare(rivals, weights, args.passes)
    if dtype != torch.bfloat16:  # DFloat11 holds no other.
        return
    # DFloat11 is slow, and codes a whole block's weights together: give it one block.
    block = torch.cat([weight.flatten() for weight in weights[:7]])
    print_dfloat11_of_ours(block, args.passes)
    if dfloat11_peer.is_installed():
        start = time.perf_counter()
        encoded = dfloat11_peer.encode(block)
        speed = block.numel() / 1e6 / (time.perf_counter() - start)
        bits = 8 * encoded.nbytes / block.numel()
        print(f"| DFloat11, first 7 layers | {bits:.3f} | {speed:.1f} | no CPU decoder |")
    else:
        print("DFloat11 is left out: pip install --no-deps dfloat11 dahuffman")


if __name__ == "__main__":
    main()
