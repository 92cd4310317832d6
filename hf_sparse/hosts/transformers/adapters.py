"""Chooses the class that a PEFT adapter was trained on, and puts the whole adapter on the model."""

import contextlib
import inspect
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import GenerationMixin, PreTrainedModel
from transformers.integrations import PeftAdapterMixin
from transformers.utils import is_peft_available

from hf_sparse.checkpoint.adapter import Adapter
from hf_sparse.checkpoint.tensors import Lazy, Tensors
from hf_sparse.errors import CheckpointError
from hf_sparse.hosts.transformers.pretrained import Checkpoint, location_of
from hf_sparse.nn.slots import compressed_slots

_CLASS_FOR_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
_OFFLOADED = ("cpu", "disk")
_CLASSIFIER = re.compile(r"(base_model\.model\.)?(score|classifier|classifier\.out_proj)\.weight")


def require_peft(adapter: Adapter) -> None:
    if not is_peft_available():
        raise ImportError(f"{adapter.location.name} is a PEFT adapter. Run: pip install peft")


def class_for(adapter: Adapter, base: Checkpoint) -> Any:
    """It is None where that is the class that saved the base."""
    named = adapter.config.get("auto_mapping")
    name = named.get("base_model_class") if isinstance(named, dict) else None
    if isinstance(name, str) and hasattr(transformers, name):
        return getattr(transformers, name)
    task = str(adapter.config.get("task_type"))
    if task.endswith("_LM") and base.config.architectures:
        saving = base.saving_class
        if issubclass(saving, GenerationMixin) or not issubclass(saving, PreTrainedModel):
            return None
    return getattr(transformers, _CLASS_FOR_TASK[task]) if task in _CLASS_FOR_TASK else None


def labels_of(adapter: Adapter) -> int | None:
    """How many outputs its own classifier has, which neither config records."""
    heads = (lazy for key, lazy in adapter.tensors.items() if _CLASSIFIER.fullmatch(key))
    return next((lazy.spec.shape[0] for lazy in heads if len(lazy.spec.shape) == 2), None)


def is_a_prompt(adapter: Adapter) -> bool:
    """Whether it is prompt tuning or the like, which adds tokens and changes no layer."""
    require_peft(adapter)
    import peft

    kind, classes = adapter.config.get("peft_type"), peft.PEFT_TYPE_TO_CONFIG_MAPPING
    if not isinstance(kind, str) or kind not in classes:
        raise CheckpointError(
            f"The adapter {adapter.location.name} has the peft_type {kind!r}, which PEFT does not "
            "know. Restore its adapter_config.json, or upgrade PEFT."
        )
    return issubclass(classes[peft.PeftType(kind)], peft.PromptLearningConfig)


def attach(model: PreTrainedModel, adapter: Adapter, name: str = "default") -> Any:
    """Does what `from_pretrained` does. Only a learned prompt gives a `PeftModel`."""
    with _readable(adapter) as folder:
        if is_a_prompt(adapter):
            import peft

            return peft.PeftModel.from_pretrained(model, folder, name)
        # A misfit is refused below, since Transformers would advise making it random.
        with _nothing_offloaded(model):
            info: Any = model.load_adapter(folder, name, ignore_mismatched_sizes=True)
    _fill_saved_modules(model, adapter, name, info)
    told = f"The adapter {adapter.location.name}"
    remedy = "Use the model, and the auto_class, that it was trained on."
    for key, found, expected in sorted(info.mismatched_keys):
        raise CheckpointError(
            f"{told} has {key} as {list(found)}, where the model needs {list(expected)}. {remedy} "
            "If it adds tokens, load the model, resize its embeddings and call load_adapter."
        )
    for key in sorted(info.unexpected_keys):
        raise CheckpointError(f"{told} holds {key}, which the model cannot take. {remedy}")
    for key in sorted(info.missing_keys):
        raise CheckpointError(f"{told} lacks {key}. Copy or download it again. {remedy}")
    return model


def _fill_saved_modules(model: PreTrainedModel, adapter: Adapter, name: str, info: Any) -> None:
    """Transformers 5.17 leaves out an adapter's `modules_to_save`, such as its classifier."""
    held = {key.removeprefix("base_model.model."): lazy for key, lazy in adapter.tensors.items()}
    for own, tensor in model.state_dict().items():
        key = own.replace(f".modules_to_save.{name}.", ".")
        is_left_out = key != own and key in info.unexpected_keys and key in held
        if is_left_out and tensor.shape == held[key].spec.shape and not tensor.is_meta:
            tensor.copy_(held[key].read())
            info.unexpected_keys.discard(key)
            info.missing_keys.discard(own)


def load_whole_adapter(
    load: Callable[..., Any], model: PreTrainedModel, *args: Any, **kwargs: Any
) -> Any:
    """An adapter may hold whole weights. Transformers would drop those of compressed layers."""
    if not compressed_slots(model):
        return load(model, *args, **kwargs)
    with _nothing_offloaded(model):
        info, slots = load(model, *args, **kwargs), compressed_slots(model)
    if not (dropped := sorted(slots.keys() & info.unexpected_keys)):
        return info
    given = inspect.signature(PeftAdapterMixin.load_adapter).bind(model, *args, **kwargs).arguments
    held = _tensors_among(given)
    for name in dropped:
        weight = slots[name].weight
        copies = [lazy for key, lazy in held.items() if f".{key}".endswith(f".{name}")]
        if not copies or not torch.equal(copies[0].read().to(weight.device, weight.dtype), weight):
            raise CheckpointError(
                f"The adapter has its own {name}, but that layer is compressed. Leave it dense "
                "(see ignore and embeddings), or dequantize the model before adding the adapter."
            )
    info.unexpected_keys.difference_update(dropped)  # They are copies of the model's own.
    return info


def _tensors_among(arguments: Mapping[str, Any]) -> Tensors:
    if (state := arguments.get("adapter_state_dict")) is not None:
        return {key: Lazy.holding(tensor) for key, tensor in state.items()}
    access = getattr(arguments.get("load_config"), "download_kwargs", None) or {}
    access = {**access, **(arguments.get("adapter_kwargs") or {})}
    return Adapter(location_of(str(arguments.get("peft_model_id")), access), {}).tensors


@contextlib.contextmanager
def _nothing_offloaded(model: PreTrainedModel) -> Iterator[None]:
    """Transformers would offload an adapter with its layer, and never read it back."""
    if (places := vars(model).get("hf_device_map")) is None:
        yield
        return
    computing = next((place for place in places.values() if place not in _OFFLOADED), "cpu")
    vars(model)["hf_device_map"] = {
        n: computing if p in _OFFLOADED else p for n, p in places.items()
    }
    try:
        yield
    finally:
        vars(model)["hf_device_map"] = places


@contextlib.contextmanager
def _readable(adapter: Adapter) -> Iterator[str]:
    if not adapter.is_compressed:
        yield str(Path(adapter.weight_file).parent)
        return
    with tempfile.TemporaryDirectory() as folder:
        adapter.write(Path(folder))
        yield folder
