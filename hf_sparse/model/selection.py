"""Decides which of a model's weights to compress."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from hf_sparse.errors import SparseWarning, warn
from hf_sparse.formats import AUTO, FORMATS
from hf_sparse.hosts.transformers.config import REGEX_PREFIX, SparseConfig
from hf_sparse.hosts.transformers.ties import tied_groups
from hf_sparse.model.dense_reasons import note_dense
from hf_sparse.nn.slots import Slot, weight_slots

SHARDED = "its slice on this rank is not compressed"

_CLASSIFIER = re.compile(r"(classifier|classification_head|score)\.")
_TIED = "tied to another weight"

# By model type, the layers whose weights the model's own forward pass changes in place.
_REWRITTEN = {"rwkv": (".attention.output.weight", ".feed_forward.value.weight")}


class Target(NamedTuple):
    slot: Slot
    format: str
    prune: float | str | None
    group: tuple[str, ...]  # The names that it is tied under, its own too.


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Linear and Conv1D layers, compressed or not, by the name of their weight."""
    return {key: slot.module for key, slot in weight_slots(model).items() if slot.is_linear}


def is_sharded(slot: Slot) -> bool:
    return hasattr(slot.module._parameters.get(slot.attribute), "device_mesh")


def matches(pattern: str, name: str, layer: nn.Module) -> bool:
    """compressed-tensors' rule, which is not worth the seconds that importing it takes."""
    if pattern.startswith(REGEX_PREFIX):
        return re.match(pattern.removeprefix(REGEX_PREFIX), name) is not None
    return pattern == name or any(pattern == cls.__name__ for cls in type(layer).__mro__)


def _matching(patterns: Iterable[str], key: str, slot: Slot) -> list[str]:
    """Fused experts go by their module's name, and by each weight's."""
    names = {key.rpartition(".")[0], key.removesuffix(".weight")}
    return [p for p in patterns if any(matches(p, name, slot.module) for name in names)]


def select_targets(model: Any, config: SparseConfig) -> dict[str, Target]:
    """The weights to compress, by name."""
    slots, groups, heads = weight_slots(model), tied_groups(model), _heads(model)
    reasons = {
        key: _why_not(key, slot, heads.get(slot.module), model, config)
        for key, slot in slots.items()
    }
    targets = {}
    for key, slot in slots.items():
        group, reason = groups.get(key, (key,)), reasons[key]
        if len(group) > 1 and reason is None and not _can_share(group, slots, reasons):
            reason = _TIED
        name = key.removesuffix(".weight")
        if reason is None:
            is_end = slot.is_embedding or slot.module in heads
            is_targeted = config.targets is None or _matching(config.targets, key, slot)
            format = config.format
            if is_end and config.prune and format != AUTO and FORMATS[format].typical_sparsity:
                format = AUTO  # It is never pruned, so a sparse format cannot be meant for it.
            overrides = [p for k in group for p in _matching(config.overrides, k, slots[k])]
            format = next((f for p, f in config.overrides.items() if p in overrides), format)
            prune = config.prune if is_targeted and not is_end else None
            targets[key] = Target(slot, format, prune, group)
        elif config.embeddings or not slot.is_embedding:
            note_dense(slot, reason)
        if (reason == _TIED or (reason and not slot.is_replaceable)) and _is_named(name, config):
            warn(f"{name} stays dense: {reason}.")

    warn_of_unmatched(model, config)
    chosen = {key: target.slot for key, target in targets.items()}
    _warn_of_unmatched("overrides", config.overrides, chosen, "target")
    return targets


def select_quietly(model: Any, config: SparseConfig) -> dict[str, Target]:
    """For a look before or after loading, which gives the warnings itself."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SparseWarning)
        return select_targets(model, config)


def _is_named(name: str, config: SparseConfig) -> bool:
    return name in config.overrides or name in (config.targets or ())


def _why_not(
    key: str, slot: Slot, gives_tokens: bool | None, model: Any, config: SparseConfig
) -> str | None:
    is_named = _is_named(key.removesuffix(".weight"), config)
    if _matching(config.ignore, key, slot):
        return "in ignore"
    if slot.is_embedding or gives_tokens is not None:
        # A classifier is small, and is what people replace or train.
        if not (is_named or (config.embeddings and gives_tokens is not False)):
            return "embedding" if slot.is_embedding else "output head"
    elif not (is_named or config.targets is None or _matching(config.targets, key, slot)):
        return "not in targets"
    if key.endswith(_REWRITTEN.get(model.config.model_type, ())):
        return "the model rescales it in place"
    return None if slot.is_replaceable else f"{type(slot.module).__name__} is a custom layer class"


def _can_share(
    group: tuple[str, ...], slots: Mapping[str, Slot], reasons: Mapping[str, str | None]
) -> bool:
    if not all(key in slots and reasons[key] is None for key in group):
        return False
    own = [slots[key] for key in group]
    return any(slot.is_embedding for slot in own) and not any(slot.is_transposed for slot in own)


def warn_of_unmatched(model: nn.Module, config: SparseConfig) -> None:
    slots = weight_slots(model)
    layers = {key: slot for key, slot in slots.items() if not slot.is_embedding}
    named = {
        k: s
        for k, s in slots.items()
        if config.embeddings or _is_named(k.removesuffix(".weight"), config)
    }
    _warn_of_unmatched("targets", config.targets or [], layers | named, "Linear or Conv1D layer")
    # Ignoring an embedding may be needless, but has the effect that was meant.
    _warn_of_unmatched("ignore", config.ignore, layers | slots, "Linear or Conv1D layer")


def _heads(model: Any) -> dict[nn.Module, bool]:
    """The layers of a model's heads, and whether each gives token logits."""
    in_base = {id(module) for module in model.base_model.modules()}
    outside = {k: m for k, m in linear_layers(model).items() if id(m) not in in_base}
    classifiers = [layer for key, layer in outside.items() if _CLASSIFIER.search(key)]
    head = model.get_output_embeddings()
    for_tokens = [] if head is None else list(head.modules())
    for_tasks = [*classifiers, *list(outside.values())[-1:]]
    return dict.fromkeys(for_tasks, False) | dict.fromkeys(for_tokens, True)


def _warn_of_unmatched(
    argument: str, patterns: Iterable[str], slots: Mapping[str, Slot], kind: str
) -> None:
    first = next(iter(slots), "").removesuffix(".weight")
    example = f' Layers have names like "{first}".' if first else ""
    for pattern in patterns:
        if not any(_matching([pattern], key, slot) for key, slot in slots.items()):
            warn(
                f"{pattern!r} in {argument} matches no {kind}.{example} "
                'To match part of a name, write "re:.*part.*".'
            )
