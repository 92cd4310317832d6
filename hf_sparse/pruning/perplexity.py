"""What pruning costs a language model."""

from typing import Any

import torch

from hf_sparse.pruning.modes import evaluating
from hf_sparse.pruning.samples import Calibration, check_tokens, split_samples


def perplexity(model: Any, windows: Calibration) -> float:
    """Over each token but a window's first, with no padding. `windows` is as for calibration."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(
            f"{type(model).__name__} does not predict each next token, so it has no perplexity. "
            "Give a causal language model."
        )
    loss, count = torch.zeros((), dtype=torch.float64), 0
    with evaluating(model):
        for sample in split_samples(windows):
            check_tokens(model, sample)
            tokens = sample["input_ids"].to(model.device)
            logits = model(tokens, use_cache=False).logits[0, :-1].float()
            targets = tokens[0, 1:].to(logits.device)
            loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            count += len(targets)
    if not count:
        raise ValueError("Perplexity needs a window of two tokens or more. Give more text.")
    return (loss / count).exp().item()
