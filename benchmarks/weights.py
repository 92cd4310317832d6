"""Weights to measure on."""

import torch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def linear_weights(name: str) -> list[torch.Tensor]:
    """The bf16 weights of a language model's Linear layers, without its output head."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, dtype=torch.bfloat16)
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    return [layer.weight.detach().clone() for layer in layers]
