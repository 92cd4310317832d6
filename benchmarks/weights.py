"""Weights to measure on."""

import torch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def linear_weights(name: str, dtype: torch.dtype = torch.bfloat16) -> list[torch.Tensor]:
    """The weights of a model's Linear layers, without its output head."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, dtype=dtype)
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    return [layer.weight.detach().clone() for layer in layers]
