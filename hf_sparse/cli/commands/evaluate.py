"""`hf-sparse eval`."""

import json
from argparse import Namespace

import torch
from tqdm import tqdm

from hf_sparse.cli.corpus import selected_windows, window_length
from hf_sparse.cli.data.selection import Selection
from hf_sparse.cli.devices import choose_device
from hf_sparse.cli.places import source_of
from hf_sparse.convert.loading import load_source, load_tokenizer
from hf_sparse.convert.source import Source
from hf_sparse.nn.functional import EXACT
from hf_sparse.pruning.perplexity import perplexity
from hf_sparse.text import table

_HELD_OUT_SPLITS = ("test", "validation")


def evaluate(args: Namespace) -> None:
    device, source = choose_device(args.device), source_of(args)
    other = Source(args.baseline, args.trust_remote_code) if args.baseline else None
    windows = _windows(source, args)
    if other and not torch.equal(_windows(other, args), windows):
        raise ValueError(
            f"{args.baseline} cuts the text into other tokens than {args.source}, so their "
            "perplexities cannot be compared. Give the model that it was made from."
        )

    def measure(source: Source, matmul: str | None) -> float:
        dtype = getattr(torch, args.dtype)
        model = load_source(source, dtype=dtype, device_map=device, matmul=matmul)
        return perplexity(model, tqdm(windows, desc="Evaluating", unit="window"))

    found = measure(source, args.matmul)
    baseline = measure(other, EXACT) if other else None
    count, length = windows.shape
    if args.json:
        result = {"perplexity": found, "baseline_perplexity": baseline}
        print(json.dumps({**result, "windows": count, "length": length, "dtype": args.dtype}))
        return
    rows = [("Model", "Perplexity", ""), (args.source, f"{found:.2f}", "")]
    if baseline is not None:
        rows[1] = (*rows[1][:2], f"{found / baseline - 1:+.1%}")
        rows.append((args.baseline, f"{baseline:.2f}", "baseline"))
    print(f"{table(rows)}\n{count} windows of {length} tokens, in {args.dtype}. Lower is better.")


def _windows(source: Source, args: Namespace) -> torch.Tensor:
    length = window_length(source.whole_model.checkpoint.config, args.length)
    selection = Selection(args.text_column or (), args.dataset_config, args.split, _HELD_OUT_SPLITS)
    return selected_windows(args.text, selection, load_tokenizer(source), length, args.samples)
