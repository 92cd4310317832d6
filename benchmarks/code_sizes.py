"""What `huffman`'s code costs beside others, from the histogram of each of a model's layers."""

import argparse
import collections
import heapq

import numpy as np
import torch

from benchmarks.weights import DEFAULT_MODEL, linear_weights
from hf_sparse import compress
from hf_sparse.formats.huffman.code import build_code
from hf_sparse.kernels.exponents import count_symbols
from hf_sparse.kernels.on_cpu.splitting import count_classes

RAW_BITS = 8


def huffman_digits(counts: np.ndarray, radix: int) -> int:
    """The length of a message in an unrestricted Huffman code."""
    nodes = sorted([*counts.tolist(), *[0] * (-(len(counts) - 1) % (radix - 1))])
    digits = 0
    while len(nodes) > 1:
        merged = sum(heapq.heappop(nodes) for _ in range(radix))
        heapq.heappush(nodes, merged)
        digits += merged
    return digits


def tier_bits(counts: np.ndarray, widths: tuple[int, ...]) -> int:
    """As `huffman`'s code, but with tiers of these widths. `counts` descends."""
    bits = 0
    for tier, width in enumerate(widths, 1):
        bits += width * int(counts.sum())
        counts = counts[(1 << width) - (tier < len(widths)) :]
    return bits + 64 * int(counts.sum())


def sizes_of(weight: torch.Tensor) -> dict[str, float]:
    """In bits."""
    classes = count_classes(weight)
    counts = np.sort(count_symbols(classes, RAW_BITS))[::-1]
    counts = counts[counts > 0]
    exponents = {
        "The exponent's entropy": -(counts * np.log2(counts / counts.sum())).sum(),
        "Binary Huffman": huffman_digits(counts, 2),
        "Huffman of radix 4, of any shape": 2 * huffman_digits(counts, 4),
        "Tiers of 2, 2, 2 and 4 bits": tier_bits(counts, (2, 2, 2, 4)),
        "Tiers of 2 and 4 bits": tier_bits(counts, (2, 4)),
    }
    return {name: bits + RAW_BITS * weight.numel() for name, bits in exponents.items()} | {
        "`huffman`'s code": build_code(classes).total_bits,
        "`huffman`, with its index and tables": 8 * compress(weight, "huffman").nbytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    weights, totals = linear_weights(parser.parse_args().model), collections.Counter()
    for weight in weights:
        totals.update(sizes_of(weight))
    for name, bits in totals.items():
        print(f"| {name} | {bits / sum(weight.numel() for weight in weights):.3f} |")


if __name__ == "__main__":
    main()
