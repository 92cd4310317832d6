"""Adapts the two places where PEFT looks for a weight among a model's parameters."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from hf_sparse.hosts.transformers.ties import submodels
from hf_sparse.model.state import dense_parameters
from hf_sparse.nn.slots import compressed_slots
from hf_sparse.patches import wrap_method


def prepare_peft() -> None:
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    wrap_method(BaseTuner, "inject_adapter", _inject_whole_adapter)
    wrap_method(PeftModel, "_setup_prompt_encoder", _find_embeddings)


def _inject_whole_adapter(
    inject: Callable[..., Any],
    tuner: Any,
    model: nn.Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """PEFT would leave out the part of an adapter that names a compressed weight, and only warn.

    The check comes afterwards, since PEFT turns some `target_modules` into `target_parameters`.
    """
    try:
        return inject(tuner, model, adapter_name, *args, **kwargs)
    finally:  # If no target is left, PEFT raises an error of its own that misses the cause.
        config = tuner.peft_config.get(adapter_name)
        for target in getattr(config, "target_parameters", None) or ():
            _refuse_compressed(model, target)


def _refuse_compressed(model: nn.Module, target: str) -> None:
    for name, slot in compressed_slots(model).items():
        if not f".{name}".replace(".base_layer", "").endswith(f".{target}"):
            continue
        if slot.attribute == "weight":
            what, pattern = "a compressed weight", f"re:.*{target.removesuffix('.weight')}"
            other_way = "name the layer in target_modules"
        else:
            what, pattern, other_way = "compressed experts", "re:.*experts", "leave them out"
        raise RuntimeError(
            f"The adapter's target_parameters name {name}, but PEFT cannot adapt {what} that way. "
            f'Load the model with ignore=["{pattern}"], call model.dequantize() before adding '
            f"the adapter, or {other_way}."
        )


def _find_embeddings(set_up: Callable[..., Any], tuned: Any, *args: Any, **kwargs: Any) -> Any:
    """Prompt tuning takes the first parameter with a row for each token to be the embeddings."""
    parts = [part for part in submodels(tuned.base_model) if compressed_slots(part)]
    for part in parts:
        vars(part)["named_parameters"] = functools.partial(dense_parameters, part)
    try:
        return set_up(tuned, *args, **kwargs)
    finally:
        for part in parts:
            del vars(part)["named_parameters"]
