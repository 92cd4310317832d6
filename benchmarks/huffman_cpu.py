"""Times Huffman encoding and decoding of a model's Linear weights, beside ZipNN if installed.

Each figure is the best of several passes over all the layers, one call a layer.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.weights import DEFAULT_MODEL, linear_weights
from hf_sparse.formats import CompressedTensor, compress


def best_pass(
    function: Callable[[Any], Any], inputs: Callable[[], Sequence[Any]], passes: int
) -> float:
    """Seconds. Results are dropped as they come, as in a forward pass."""
    times = []
    for _ in range(passes):
        items = inputs()
        start = time.perf_counter()
        for item in items:
            function(item)
        times.append(time.perf_counter() - start)
    return min(times)


def measure(
    name: str,
    encode: Callable[[torch.Tensor], Any],
    decode: Callable[[Any], torch.Tensor],
    size: Callable[[Any], int],
    weights: list[torch.Tensor],
    passes: int,
) -> None:
    def copies() -> list[torch.Tensor]:
        return [weight.clone() for weight in weights]  # ZipNN scrambles its input.

    encoded = [encode(weight) for weight in copies()]
    if not all(map(torch.equal, map(decode, encoded), weights)):
        raise SystemExit(f"{name} decoded wrongly")
    count = sum(weight.numel() for weight in weights)
    encoding = count / 1e6 / best_pass(encode, copies, passes)
    decoding = count / 1e6 / best_pass(decode, lambda: encoded, passes)
    bits = 8 * sum(map(size, encoded)) / count
    print(f"| {name} | {bits:.3f} | {encoding:.0f} | {decoding:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--passes", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    weights = linear_weights(args.model)

    print("| Codec | Bits a weight | Encode, M weights/s | Decode, M weights/s |")
    print("|---|---|---|---|")
    measure(
        "hf_sparse",
        lambda weight: compress(weight, "huffman"),
        CompressedTensor.decompress,
        lambda packed: packed.nbytes,
        weights,
        args.passes,
    )
    if importlib.util.find_spec("zipnn"):
        from zipnn import ZipNN

        codec = ZipNN(input_format="torch", threads=args.threads)
        measure("ZipNN", codec.compress, codec.decompress, len, weights, args.passes)
    else:
        print("\nZipNN is not installed: pip install zipnn")


if __name__ == "__main__":
    main()
