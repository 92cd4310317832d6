"""Weights to measure on."""

import torch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRUNING = {"huffman": None, "bitmask": 0.5, "2:4": "2:4"}


def pruned_for(format: str, weight: torch.Tensor) -> torch.Tensor:
    """`weight` as the format is meant to be used: dense, half zeros, or 2:4."""
    from hf_sparse.pruning.magnitude import prune_by_magnitude

    sparsity = PRUNING[format]
    return weight if sparsity is None else prune_by_magnitude(weight, sparsity)


def normal_weight(rows: int, cols: int) -> torch.Tensor:
    """Normally distributed bf16, whose exponents are spread much as a trained layer's are."""
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(rows, cols, generator=generator) * 0.02).bfloat16()


def linear_weights(name: str) -> list[torch.Tensor]:
    """The bf16 weights of a language model's Linear layers, without its output head."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, dtype=torch.bfloat16)
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    return [layer.weight.detach().clone() for layer in layers]
