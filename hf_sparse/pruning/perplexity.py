"""Measures a language model's perplexity, which shows what pruning has cost it."""

from typing import Any, Protocol, cast

import torch
from torch import nn

from hf_sparse.pruning.modes import evaluating
from hf_sparse.pruning.samples import Calibration, check_tokens, split_samples


class _LanguageModel(Protocol):
    """The part of a Transformers model's interface that perplexity needs beyond `nn.Module`."""

    config: Any
    device: torch.device

    def can_generate(self) -> bool: ...


def perplexity(model: nn.Module, windows: Calibration) -> float:
    """Returns a causal language model's perplexity over every token but each window's first.

    `windows` takes the same forms as calibration data, and its padding is left out.
    """
    language_model = cast(_LanguageModel, model)
    if not language_model.can_generate() or language_model.config.is_encoder_decoder:
        raise ValueError(
            f"{type(model).__name__} does not predict each next token, so it has no perplexity. "
            "Give a causal language model."
        )
    loss, count = torch.zeros((), dtype=torch.float64), 0
    with evaluating(model):
        for sample in split_samples(windows):
            if "input_ids" not in sample:
                raise ValueError(f"Perplexity needs input_ids, but a window has {list(sample)}.")
            check_tokens(model, sample)
            tokens = sample["input_ids"].to(language_model.device)
            # An adapter may put a learned prompt before the tokens.
            logits = model(tokens, use_cache=False).logits[0, -tokens.shape[1] : -1].float()
            targets = tokens[0, 1:].to(logits.device)
            loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            count += len(targets)
    if not count:
        raise ValueError("Perplexity needs a window of two tokens or more. Give more text.")
    return (loss / count).exp().item()
