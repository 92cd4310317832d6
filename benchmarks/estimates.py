"""What `hf-sparse inspect` estimates for models on the Hub, beside what loading them gives.

The estimate is made with an empty cache, and the share counts the bytes of every reply to it.
"""

import argparse
import tempfile
from typing import Any
from unittest import mock

import torch
from huggingface_hub import constants, get_session

import hf_sparse
from benchmarks.published import MODELS
from benchmarks.weights import DEFAULT_MODEL
from hf_sparse.convert.estimate import Estimate
from hf_sparse.convert.inspect import inspect
from hf_sparse.convert.preview import PreviewedSource


def estimate_of(name: str) -> tuple[Estimate, float]:
    """The estimate, and the share of the weights' bytes that was fetched for it."""
    replies: list[Any] = []
    hooks = get_session().event_hooks["response"]
    hooks.append(replies.append)
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.object(constants, "HF_HUB_CACHE", cache),
    ):
        sizes, estimate, _ = inspect(PreviewedSource(name))
    hooks.remove(replies.append)
    assert estimate is not None
    return estimate, sum(reply.num_bytes_downloaded for reply in replies) / sizes.nbytes


def print_row(label: str, name: str) -> None:
    estimate, share = estimate_of(name)
    cells = [label, f"{share:.2%}" if share else "local"]
    for embeddings, expected in ((False, estimate.default), (True, estimate.with_embeddings)):
        config = hf_sparse.SparseConfig(embeddings=embeddings)
        found = hf_sparse.report(hf_sparse.load(name, quantization_config=config)).nbytes
        cells += [f"{found / 1e6:.1f} MB", f"{expected.nbytes / found - 1:+.2%}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="default: eight, and altered copies of SmolLM2")
    args = parser.parse_args()
    print("| Model | Fetched | Loaded | Error | With embeddings | Error |\n|---" + "|--:" * 5 + "|")
    for name in args.models or (*MODELS, DEFAULT_MODEL):
        print_row(name, name)
    for change in () if args.models else ("fp32", "2:4", "0.6"):
        model = hf_sparse.load(DEFAULT_MODEL, dtype=torch.float32 if change == "fp32" else "auto")
        if change != "fp32":
            hf_sparse.prune(model, "magnitude", change, progress=False)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            print_row(
                f"SmolLM2, {'saved as' if change == 'fp32' else 'pruned to'} {change}", folder
            )


if __name__ == "__main__":
    main()
