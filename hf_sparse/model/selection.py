"""Decides which of a model's weights to compress."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import nn

from hf_sparse.errors import warn
from hf_sparse.formats import AUTO, FORMATS
from hf_sparse.matching import matching
from hf_sparse.model.dense_reasons import EMBEDDING, HEAD, IGNORED, UNTARGETED, note_dense
from hf_sparse.model.host import hosted_parts
from hf_sparse.model.settings import Settings
from hf_sparse.model.ties import tied_groups
from hf_sparse.nn.slots import Slot, weight_slots

_TIED = "tied to another weight"
_LAYER = "Linear or Conv1D layer"


class Target(NamedTuple):
    slot: Slot
    format: str
    prune: float | str | None
    group: tuple[str, ...]  # These are the names that it is tied under, its own included.
    is_strict: bool = True  # Otherwise a weight that does not fit the format gets "auto".


class Selection(NamedTuple):
    """Both dicts go by the weights' names. Making it changes nothing and prints nothing."""

    targets: dict[str, Target]
    reasons: dict[str, str]  # They say why each other weight stays dense.
    warnings: list[str]

    def announce(self, model: nn.Module) -> None:
        """Gives the warnings, and leaves the reasons on the model for its report."""
        slots = weight_slots(model)
        for name, reason in self.reasons.items():
            note_dense(slots[name], reason)
        for text in self.warnings:
            warn(text)


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Linear and Conv1D layers, compressed or not, by the name of their weight."""
    return {key: slot.module for key, slot in weight_slots(model).items() if slot.is_linear}


def heads_of(model: nn.Module) -> dict[nn.Module, bool]:
    """The layers of its heads, and whether each gives token logits. A plain module has none."""
    parts = hosted_parts(model)
    return {layer: tokens for _, part, host in parts for layer, tokens in host.heads(part).items()}


def unfit_weights(model: nn.Module, slots: Mapping[str, Slot]) -> dict[str, str]:
    """The dense weights that cannot be held compressed, whatever the settings, and why."""
    reasons = {
        key: f"{type(slot.module).__name__} is a custom layer class"
        for key, slot in slots.items()
        if not slot.is_replaceable and not slot.is_compressed
    }
    for prefix, part, host in hosted_parts(model):
        for key in slots:
            if key.startswith(prefix) and (why := host.why_unfit(part, key.removeprefix(prefix))):
                reasons[key] = why
    return reasons


def select(model: nn.Module, settings: Settings) -> Selection:
    slots, hosted = weight_slots(model), tuple(part.prefix for part in hosted_parts(model))
    groups, heads, unfit = tied_groups(model), heads_of(model), unfit_weights(model, slots)
    reasons = {
        key: _why_not_asked(key, slot, heads.get(slot.module), settings) or unfit.get(key)
        for key, slot in slots.items()
    }
    selection = Selection({}, {}, [])
    for key, slot in slots.items():
        group, reason = groups.get(key, (key,)), reasons[key]
        if not key.startswith(hosted):
            # A layer that is used in two places is one slot. A host would look for both names.
            group = tuple(name for name in group if name == key or not _is_in(name, slot, model))
        if len(group) > 1 and reason is None and not _can_share(group, slots, reasons):
            reason = _TIED
        if reason is None:
            is_end = slot.is_embedding or slot.module in heads
            selection.targets[key] = _target(key, group, slots, is_end, settings)
        elif settings.embeddings or not slot.is_embedding:
            selection.reasons[key] = reason
        if (reason == _TIED or (reason and not slot.is_replaceable)) and _is_named(key, settings):
            selection.warnings.append(f"{key.removesuffix('.weight')} stays dense: {reason}.")

    chosen = {key: target.slot.module for key, target in selection.targets.items()}
    selection.warnings.extend(unmatched_patterns(model, settings))
    selection.warnings.extend(unmatched("overrides", settings.overrides, chosen, "target"))
    return selection


def format_for(overridden: Iterable[str], settings: Settings, is_pruned: bool) -> str:
    """`overridden` has the patterns among the overrides that match the weight."""
    format, overridden = settings.format, set(overridden)
    if settings.prune and not is_pruned and format != AUTO and FORMATS[format].typical_sparsity:
        format = AUTO  # A sparse format cannot be meant for a weight that is never pruned.
    return next((own for p, own in settings.overrides.items() if p in overridden), format)


def _target(
    key: str, group: tuple[str, ...], slots: Mapping[str, Slot], is_end: bool, settings: Settings
) -> Target:
    slot = slots[key]
    overridden = [p for k in group for p in matching(settings.overrides, k, slots[k].module)]
    is_targeted = settings.targets is None or matching(settings.targets, key, slot.module)
    prune = settings.prune if is_targeted and not is_end else None
    return Target(slot, format_for(overridden, settings, not is_end), prune, group)


def _is_in(name: str, slot: Slot, model: nn.Module) -> bool:
    owner, _, attribute = name.rpartition(".")
    return attribute == slot.attribute and model.get_submodule(owner) is slot.module


def _is_named(key: str, settings: Settings) -> bool:
    name = key.removesuffix(".weight")
    return name in settings.overrides or name in (settings.targets or ())


def _why_not_asked(
    key: str, slot: Slot, gives_tokens: bool | None, settings: Settings
) -> str | None:
    is_named, targets = _is_named(key, settings), settings.targets
    if matching(settings.ignore, key, slot.module):
        return IGNORED
    if slot.is_embedding or gives_tokens is not None:
        # A classifier is small, and is what people replace or train.
        if not (is_named or (settings.embeddings and gives_tokens is not False)):
            return EMBEDDING if slot.is_embedding else HEAD
    elif not (is_named or targets is None or matching(targets, key, slot.module)):
        return UNTARGETED
    return None


def _can_share(
    group: tuple[str, ...], slots: Mapping[str, Slot], reasons: Mapping[str, str | None]
) -> bool:
    if not all(key in slots and reasons[key] is None for key in group):
        return False
    own = [slots[key] for key in group]
    return any(slot.is_embedding for slot in own) and not any(slot.is_transposed for slot in own)


def unmatched_patterns(model: nn.Module, settings: Settings) -> list[str]:
    """A warning for each pattern in `targets` and `ignore` that can have no effect."""
    slots = weight_slots(model)
    layers = {key: slot.module for key, slot in slots.items() if not slot.is_embedding}
    tables = {key: slot.module for key, slot in slots.items() if slot.is_embedding}
    asked = {
        k: table for k, table in tables.items() if settings.embeddings or _is_named(k, settings)
    }
    return [
        *unmatched("targets", settings.targets or [], layers | asked, _LAYER),
        # Ignoring an embedding may be needless, but has the effect that was meant.
        *unmatched("ignore", settings.ignore, layers | tables, _LAYER),
    ]


def unmatched(
    argument: str, patterns: Iterable[str], layers: Mapping[str, object], kind: str
) -> list[str]:
    """`layers` goes by the weights' names."""
    first = next(iter(layers), "").removesuffix(".weight")
    example = f' Layers have names like "{first}".' if first else ""
    return [
        f"{pattern!r} in {argument} matches no {kind}.{example} "
        'To match part of a name, write "re:.*part.*".'
        for pattern in patterns
        if not any(matching([pattern], key, layer) for key, layer in layers.items())
    ]
