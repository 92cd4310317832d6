"""Perplexity, time and size after each pruning method.

python -m benchmarks.pruning valid.txt test.txt --methods sparsegpt refine --sparsities 2:4
"""

import argparse
import time
from pathlib import Path

import torch

import hf_sparse
from hf_sparse.cli.corpus import read_windows
from hf_sparse.cli.devices import choose_device
from hf_sparse.convert.loading import load_tokenizer
from hf_sparse.convert.source import Source
from hf_sparse.pruning.methods import METHODS
from hf_sparse.pruning.observers import matrix_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="its first 32 windows of 512 tokens")
    parser.add_argument("evaluation", type=Path, help="16 such windows, in float32")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--sparsities", nargs="+", default=["0.5", "2:4"])
    parser.add_argument("--skip", type=int, default=0, help="evaluation windows to pass over")
    parser.add_argument("--dtype", default="auto", help="of the weights; default: the model's")
    parser.add_argument("--device")
    args = parser.parse_args()

    tokenizer, device = load_tokenizer(Source(args.model)), choose_device(args.device)
    calibration = read_windows(args.calibration, tokenizer, 512, 32)
    windows = read_windows(args.evaluation, tokenizer, 512, args.skip + 16)[args.skip :]
    dense = hf_sparse.load(args.model, dtype=torch.float32, device_map=device)
    print(f"Dense: {hf_sparse.perplexity(dense, windows):.2f}")
    del dense
    print("| Method | Sparsity | Perplexity | Seconds | Bits a weight |\n" + "|---" * 5 + "|")
    for sparsity in args.sparsities:
        for method in args.methods:
            model = hf_sparse.load(args.model, dtype=args.dtype, device_map=device)
            start = time.perf_counter()
            names = hf_sparse.prune(model, method, sparsity, calibration, progress=False).pruned
            seconds = time.perf_counter() - start
            matrices = [matrix_of(model.get_submodule(name)) for name in names]
            nbytes = sum(hf_sparse.compress(matrix).nbytes for matrix in matrices)
            bits = 8 * nbytes / sum(matrix.numel() for matrix in matrices)
            score = hf_sparse.perplexity(model.float(), windows)
            print(
                f"| {method} | {sparsity} | {score:.2f} | {seconds:.0f} | {bits:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
