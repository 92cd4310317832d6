"""Turns calibration batches into single sequences without padding.

No layer then sees a pad token, wherever the model moves its tokens, and the result does not depend
on how the data was batched.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

Sample = dict[str, Any]
Calibration = Iterable[torch.Tensor | Mapping[str, Any]]

_EXPECTED = "an iterable of input_ids tensors or of input dicts, such as a tokenizer returns"


def split_samples(calibration: Calibration) -> Iterator[Sample]:
    if isinstance(calibration, str) or not isinstance(calibration, Iterable):
        raise TypeError(f"The data must be {_EXPECTED}, not {type(calibration).__name__}.")
    batches = [calibration] if isinstance(calibration, Mapping) else calibration
    return (sample for batch in batches for sample in _unpadded(_as_inputs(batch)))


def check_tokens(model: nn.Module, sample: Sample) -> None:
    """Raises for a token outside the embedding, which on a GPU would end the process."""
    tokens, get_embedding = sample.get("input_ids"), getattr(model, "get_input_embeddings", None)
    if tokens is None or get_embedding is None:
        return
    if tokens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"input_ids are {tokens.dtype}. Pass other inputs in a dict, by name.")
    size = getattr(get_embedding(), "num_embeddings", math.inf)
    if len(unknown := tokens[(tokens < 0) | (tokens >= size)]):
        raise ValueError(
            f"The data has token {int(unknown[0])}, but the model knows {size}. Use the model's "
            "own tokenizer."
        )


def _as_inputs(batch: object) -> Sample:
    if isinstance(batch, torch.Tensor):
        batch = {"input_ids": batch}
    if not isinstance(batch, Mapping):
        raise TypeError(f"The data must be {_EXPECTED}, but holds a {type(batch).__name__}.")
    inputs = dict(batch)
    if "input_ids" not in inputs:
        return inputs
    if not isinstance(inputs["input_ids"], torch.Tensor):
        raise TypeError('input_ids must be a tensor. Pass return_tensors="pt" to the tokenizer.')
    if inputs["input_ids"].dim() == 1:
        return {k: v[None] if isinstance(v, torch.Tensor) else v for k, v in inputs.items()}
    return inputs


def _unpadded(inputs: Sample) -> Iterator[Sample]:
    main = next((k for k in ("input_ids", "inputs_embeds") if inputs.get(k) is not None), None)
    if main is None:  # Images and sound keep their batches.
        yield inputs
        return
    for row in range(len(inputs[main])):
        sample = _row(inputs, row, len(inputs[main]))
        target_keys = [key for key in sample if key.startswith("decoder_") or key == "labels"]
        _strip(sample, "attention_mask", [key for key in sample if key not in target_keys])
        _strip(sample, "decoder_attention_mask", target_keys)
        if sample[main].numel():
            yield sample


def _row(inputs: Sample, row: int, rows: int) -> Sample:
    sample = {key: value for key, value in inputs.items() if value is not None}
    for key, value in sample.items():
        if isinstance(value, torch.Tensor) and rows > 1 and value.shape[:1] not in ((), (1,)):
            if len(value) != rows:
                raise ValueError(
                    f"A calibration batch has {rows} sequences, but {len(value)} rows of {key}. "
                    "Give one sequence at a time."
                )
            sample[key] = value[row : row + 1]
    return sample


def _strip(sample: Sample, mask_key: str, keys: list[str]) -> None:
    if mask_key not in sample:
        return
    mask = sample[mask_key]
    tokens: Any = sample.get(mask_key.replace("attention_mask", "input_ids"), mask)
    if not isinstance(mask, torch.Tensor) or mask.dim() != 2 or mask.shape != tokens.shape[:2]:
        raise ValueError(f"{mask_key} must be a tensor with a 1 or a 0 for each token.")
    for key in keys:
        value = sample[key]
        if isinstance(value, torch.Tensor) and value.shape[:2] == mask.shape:
            sample[key] = value[:, mask[0].bool().to(value.device)]
