"""Loads a source's model and tokenizer for the commands that run it, without inventing a weight."""

from typing import Any

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_sparse.checkpoint.location import Location
from hf_sparse.checkpoint.reader import exceeds_memory
from hf_sparse.checkpoint.tensors import main_dtype
from hf_sparse.convert.source import Source
from hf_sparse.errors import REMEDY, CheckpointError
from hf_sparse.hosts.transformers.load import load_checkpoint


def load_source(source: Source, **kwargs: Any) -> PreTrainedModel:
    """Raises if a weight is missing, where Transformers would make one up."""
    model, info = load_checkpoint(
        source.checkpoint,
        trust_remote_code=source.is_trusted,
        output_loading_info=True,
        **source.place,
        **kwargs,
    )
    if missing := sorted(info["missing_keys"]):
        raise CheckpointError(
            f"{source.name} lacks {len(missing)} of the model's tensors, first {missing[0]}. "
            f"{REMEDY}"
        )
    return model


def load_dense(source: Source, dtype: torch.dtype | None) -> PreTrainedModel:
    """Without a `dtype` it keeps that of its files, which its config does not always name."""
    tensors = [lazy for lazy in source.checkpoint.tensors.values() if not lazy.read_quantized]
    is_huge = not source.checkpoint.is_compressed and any(
        map(exceeds_memory, {lazy.file for lazy in tensors})
    )
    dtype = dtype or main_dtype(tensors)
    return load_source(source, dtype=dtype, by_tensor=is_huge, dequantize=True)


def load_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    failure, own = None, source.location
    top = [own.inside("")] if source.subfolder else []
    for where in (own, *top, *([Location(source.base)] if source.base else [])):
        config = source.checkpoint.config
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                where.folder, config=config, trust_remote_code=source.is_trusted, **where.hub
            )
        except (OSError, TypeError, ValueError) as error:
            failure = error
            continue
        # Without its files, some tokenizer classes load anyway, knowing only special tokens.
        if len(tokenizer) > len(tokenizer.all_special_tokens):
            return tokenizer
    raise ValueError(
        f"{source.name} has no usable tokenizer. Copy the original model's into it."
    ) from failure
