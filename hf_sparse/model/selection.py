"""Decides which of a model's weights to compress."""

import re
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
from hf_sparse.nn.unknown import looks_like_a_router

_TIED = "tied to another weight"
_ROUTER = "router"
_LAYER, _LINEAR = "layer with a weight to compress", "Linear or Conv1D layer"
_PARAMETRIZED = re.compile(r"\.parametrizations(\.\w+)\.original\d*$")


class Target(NamedTuple):
    slot: Slot
    format: str
    prune: float | str | None
    group: tuple[str, ...]  # These are the names that it is tied under, its own included.
    is_strict: bool = True  # Otherwise a weight that does not fit the format gets "auto".
    may_grow: bool = True  # Otherwise so does one that the format would make no smaller.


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
    dense = ((key, slot) for key, slot in slots.items() if not slot.is_compressed)
    reasons = {key: why for key, slot in dense if (why := slot.why_irreplaceable())}
    for prefix, part, host in hosted_parts(model):
        for key in slots:
            if key.startswith(prefix) and (why := host.why_unfit(part, key.removeprefix(prefix))):
                reasons[key] = why
    return reasons


def select(model: nn.Module, settings: Settings) -> Selection:
    slots, hosted = weight_slots(model), tuple(part.prefix for part in hosted_parts(model))
    groups, heads, unfit = tied_groups(model), heads_of(model), unfit_weights(model, slots)
    tables = {
        key
        for key, slot in slots.items()
        if slot.is_table
        or (slot.is_unknown and key in groups and _is_tied(groups[key], slot, model))
    }
    pruning = _patterns_for_others(slots, settings)
    reasons = {
        key: _why_not_asked(key, slot, key in tables, heads.get(slot.module), settings)
        or unfit.get(key)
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
            is_end = key in tables or slot.module in heads
            is_prunable = not is_end and (
                slot.is_pruned_by_default or bool(_matching(pruning, key, slot.module))
            )
            selection.targets[key] = _target(key, group, slots, is_prunable, settings)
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
    key: str,
    group: tuple[str, ...],
    slots: Mapping[str, Slot],
    is_prunable: bool,
    settings: Settings,
) -> Target:
    slot = slots[key]
    overridden = [p for k in group for p in _matching(settings.overrides, k, slots[k].module)]
    is_targeted = settings.targets is None or _matching(settings.targets, key, slot.module)
    prune = settings.prune if is_targeted and is_prunable else None
    # A format for many layers is chosen with the Linear ones in mind, and may not suit the rest.
    is_strict = not slot.runs_own_forward or key.removesuffix(".weight") in settings.overrides
    format = format_for(overridden, settings, is_prunable)
    return Target(slot, format, prune, group, is_strict, may_grow=is_strict)


def _matching(patterns: Iterable[str], key: str, layer: object) -> list[str]:
    """Under a parametrization such as weight_norm, a weight also has its layer's name."""
    names = {key, _PARAMETRIZED.sub(r"\1", key)}
    return [p for p in patterns if any(matching([p], name, layer) for name in names)]


def _patterns_for_others(slots: Mapping[str, Slot], settings: Settings) -> list[str]:
    """The targets that choose no layer which is pruned by default, and so are meant for others."""
    usual = {k: s for k, s in slots.items() if s.is_pruned_by_default and not s.is_embedding}
    patterns = settings.targets if settings.prune is not None else None
    return [
        pattern
        for pattern in patterns or ()
        if not any(matching([pattern], key, slot.module) for key, slot in usual.items())
    ]


def _is_tied(group: tuple[str, ...], slot: Slot, model: nn.Module) -> bool:
    """Whether another module has the weight too, and not just this one under another name."""
    return not all(_is_in(name, slot, model) for name in group)


def _is_in(name: str, slot: Slot, model: nn.Module) -> bool:
    owner, _, attribute = name.rpartition(".")
    return attribute == slot.attribute and model.get_submodule(owner) is slot.module


def _is_named(key: str, settings: Settings) -> bool:
    name = key.removesuffix(".weight")
    return name in settings.overrides or name in (settings.targets or ())


def _why_not_asked(
    key: str, slot: Slot, is_table: bool, gives_tokens: bool | None, settings: Settings
) -> str | None:
    is_named, targets = _is_named(key, settings), settings.targets
    if _matching(settings.ignore, key, slot.module):
        return IGNORED
    if is_table or gives_tokens is not None:
        # A classifier is small, and is what people replace or train.
        if not (is_named or (settings.embeddings and gives_tokens is not False)):
            return HEAD if gives_tokens is not None and not slot.is_table else EMBEDDING
    elif not (is_named or targets is None or _matching(targets, key, slot.module)):
        return UNTARGETED
    elif slot.is_unknown and looks_like_a_router(*slot) and not is_named:
        return _ROUTER  # It is tiny, is read at every step, and is often trained.
    return None


def _can_share(
    group: tuple[str, ...], slots: Mapping[str, Slot], reasons: Mapping[str, str | None]
) -> bool:
    if not all(key in slots and reasons[key] is None for key in group):
        return False
    own = [slots[key] for key in group]
    is_table = any(slot.is_embedding or slot.is_unknown for slot in own)
    is_alike = len({slot.held_shape for slot in own}) == 1
    return is_table and is_alike and not any(slot.is_transposed for slot in own)


def unmatched_patterns(
    model: nn.Module, settings: Settings, only_linear: bool = False
) -> list[str]:
    """A warning for each pattern in `targets` and `ignore` that can have no effect."""
    slots, kind = weight_slots(model), _LINEAR if only_linear else _LAYER
    layers = {
        key: slot.module
        for key, slot in slots.items()
        if slot.is_linear or not (only_linear or slot.is_table)
    }
    tables = {key: slot.module for key, slot in slots.items() if slot.is_table}
    every = {key: slot.module for key, slot in slots.items()}
    asked = {
        k: table for k, table in tables.items() if settings.embeddings or _is_named(k, settings)
    }
    return [
        *unmatched("targets", settings.targets or [], layers | asked, kind),
        # Ignoring an embedding may be needless, but has the effect that was meant.
        *unmatched("ignore", settings.ignore, layers | every, kind),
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
        if not any(_matching([pattern], key, layer) for key, layer in layers.items())
    ]
