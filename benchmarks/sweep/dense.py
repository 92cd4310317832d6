"""Builds a small random model of a type, and saves it as a dense bf16 checkpoint."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from benchmarks.sweep.calls import Calls, working_calls
from benchmarks.sweep.classes import classes_of
from benchmarks.sweep.overrides import ARGUMENTS, OVERRIDES
from benchmarks.sweep.shrinking import Fields, Shrinker

MAX_PARAMETERS = 35_000_000
# Some models need heads of 128, and some their own widths.
_WIDTHS = (64, 256, None)


class NotBuilt(Exception):
    """Transformers could not build the type at a small size."""


@dataclasses.dataclass(frozen=True)
class Dense:
    """`calls` is empty if no input was found that it runs on, and `why_not_run` then says why."""

    model_class: type[PreTrainedModel]
    folder: Path
    calls: Calls
    why_not_run: str

    def load(self, folder: Path, **loading: Any) -> PreTrainedModel:
        """Loads this model from any of its folders, whether dense or compressed."""
        torch.manual_seed(0)  # Some buffers are drawn at random and never saved.
        model = self.model_class.from_pretrained(folder, **loading)
        # A float32 product's bits depend on its weight's address, and so on its place in the file.
        for parameter in model.parameters():
            if parameter.dtype == torch.float32 and parameter.data_ptr() % 64:
                parameter.data = parameter.data.clone()
        return model


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:240]


def save_dense(model_type: str, folder: Path) -> Dense:
    """Takes the first width and class that run, or else the first that can only be built."""
    chosen, errors = None, []
    for model in _models(model_type, errors):
        calls, why_not = working_calls(model)
        if calls or chosen is None:
            chosen = model, Dense(type(model), folder, calls, "" if calls else describe(why_not))
        errors.append(describe(why_not))
        # A wider model is slow, and will not mend an error that two widths have given.
        if calls or errors.count(errors[-1]) > len(classes_of(model_type)):
            break
    if chosen is None:
        raise NotBuilt(errors[0] if errors else "Its class needs a library that is not installed.")
    model, dense = chosen
    model.save_pretrained(folder)
    # That wrote the first parameter's dtype, which is float32 in a few bf16 models.
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(folder)
    return dense


def _models(model_type: str, errors: list[str]) -> Iterator[PreTrainedModel]:
    """Yields those that can be built, and adds the errors of the others to `errors`."""
    for width, model_class in itertools.product(_WIDTHS, classes_of(model_type)):
        try:
            yield _build(model_class, small_config(model_type, width))
        except Exception as error:
            errors.append(describe(error))


def small_config(model_type: str, width: int | None) -> PreTrainedConfig:
    config_class, overrides = transformers.CONFIG_MAPPING[model_type], OVERRIDES.get(model_type, {})
    fields = Shrinker(width).shrink(
        config_class(**copy.deepcopy(ARGUMENTS.get(model_type, {}))).to_dict()
    )
    for path, value in copy.deepcopy(overrides).items():
        *parents, key = path.split(".")
        part: Fields = fields
        for parent in parents:
            part = part[parent]
        part[key] = value
    return config_class.from_dict(fields)


def _build(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        outline = model_class(copy.deepcopy(config))
    count = sum(t.numel() for t in itertools.chain(outline.parameters(), outline.buffers()))
    if count > MAX_PARAMETERS:
        raise NotBuilt(f"It still has {count:,} parameters.")
    torch.manual_seed(0)
    model = model_class(config)
    # Loading gives each tensor the dtype that users get, which is float32 for some.
    loading: dict[str, Any] = {"config": config, "dtype": torch.bfloat16}
    model = model_class.from_pretrained(None, state_dict=model.state_dict(), **loading)
    _add_noise(model)
    return model


def _add_noise(model: PreTrainedModel) -> None:
    """A tensor of zeros would hide its own loss, and one of round values would hide a cast."""
    tensors = {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}
    for tensor in (tensor for tensor in tensors.values() if tensor.is_floating_point()):
        noise = 0.02 * torch.randn(tensor.shape)
        tensor.add_(noise.abs() if bool((tensor > 0).all()) else noise)
