"""Finds inputs that a model runs on, and runs it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from benchmarks.sweep.guesses import TOWERS, Arguments, guesses

Calls = dict[str, Arguments]  # They go by the name of the method.


def run(model: PreTrainedModel, calls: Calls) -> dict[str, torch.Tensor]:
    """Every tensor that the calls return, by its path in their results."""
    outputs = {}
    for method, arguments in calls.items():
        torch.manual_seed(0)  # Some models sample, or mask at random.
        with torch.no_grad():
            function = model if method == "forward" else getattr(model, method)
            outputs |= dict(_tensors_in(function(**copy.deepcopy(arguments)), method))
    return outputs


def working_calls(model: PreTrainedModel) -> tuple[Calls, Exception]:
    """The first guess that each method accepts, and the error to show if there is none."""
    calls, errors = {}, []
    for method in ("forward", *(name for name in TOWERS if hasattr(model, name))):
        for arguments in guesses(model, method):
            try:
                # A run may change the model, as when Swin narrows its windows for a small image.
                _check_informative(run(copy.deepcopy(model), {method: arguments}))
            except Exception as error:
                errors.append(error)
            else:
                calls[method] = arguments
                break
        if not calls:
            break
    # An argument that one guess left out says little about why the others failed.
    errors.sort(key=lambda error: "required positional" in str(error))
    return calls, errors[0] if errors else ValueError("The sweep knows none of its arguments.")


def _tensors_in(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(each, f"{path}.{key}")


def _check_informative(outputs: Mapping[str, torch.Tensor]) -> None:
    """NaNs and constants would be equal whatever the weights."""
    floats = [tensor for tensor in outputs.values() if tensor.is_floating_point()]
    if any(tensor.isnan().any() for tensor in floats):
        raise ValueError("Its outputs hold NaN.")
    if not any(tensor.numel() and tensor.min() < tensor.max() for tensor in floats):
        raise ValueError("Its outputs are constant.")
