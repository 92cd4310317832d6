"""Decides which of a model's layers to compress, and records why the others stay dense."""

import re
import warnings
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_sparse.errors import SparseWarning
from hf_sparse.integration.config import REGEX_PREFIX, SparseConfig
from hf_sparse.nn.layers import is_replaceable

_REASON = "_hf_sparse_dense_because"

# By model type, the layers whose weights the model's own forward pass changes in place.
_REWRITTEN = {"rwkv": (".attention.output", ".feed_forward.value")}


class Target(NamedTuple):
    layer: nn.Module
    format: str
    prune: float | str | None


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Linear and Conv1D layers, compressed or not, by the name of their weight."""
    layers = ((name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D))
    return {f"{name}.weight".lstrip("."): layer for name, layer in layers}


def note_dense(layer: nn.Module, reason: str | None) -> None:
    """Kept on the layer, whose name may change, as when an adapter wraps it. None forgets."""
    vars(layer).pop(_REASON, None)
    if reason is not None:
        setattr(layer, _REASON, reason)


def why_dense(layer: nn.Module) -> str | None:
    return vars(layer).get(_REASON)


def matches(pattern: str, name: str, layer: nn.Module) -> bool:
    """compressed-tensors' rule, which is not worth the seconds that importing it takes."""
    if pattern.startswith(REGEX_PREFIX):
        return re.match(pattern.removeprefix(REGEX_PREFIX), name) is not None
    return pattern == name or any(pattern == cls.__name__ for cls in type(layer).__mro__)


def select_targets(model: Any, config: SparseConfig) -> dict[str, Target]:
    """The layers to compress, by the name of their weight."""
    layers = linear_layers(model)
    heads, shared = _heads(model, layers), shared_weights(model)
    targets = {}
    for key, layer in layers.items():
        name = key.removesuffix(".weight")
        is_head = any(layer is head for head in heads)
        targeted = config.targets is None or any(matches(p, name, layer) for p in config.targets)
        named = name in config.overrides or name in (config.targets or ())
        if any(matches(pattern, name, layer) for pattern in config.ignore):
            note_dense(layer, "in ignore")
        elif is_head and not named:
            note_dense(layer, "output head")
        elif not targeted and not named:
            note_dense(layer, "not in targets")
        elif name.endswith(_REWRITTEN.get(model.config.model_type, ())):
            note_dense(layer, "the model rescales it in place")
        elif key in shared or not is_replaceable(layer):
            reason = "tied to another weight" if key in shared else _custom(layer)
            note_dense(layer, reason)
            if named:
                warn(f"{name} stays dense: {reason}.")
        else:
            formats = (f for p, f in config.overrides.items() if matches(p, name, layer))
            prune = config.prune if targeted and not is_head else None
            targets[key] = Target(layer, next(formats, config.format), prune)

    _warn_of_unmatched("targets", config.targets or [], layers, "Linear or Conv1D layer")
    _warn_of_unmatched("ignore", config.ignore, layers, "Linear or Conv1D layer", model)
    target_layers = {key: target.layer for key, target in targets.items()}
    _warn_of_unmatched("overrides", list(config.overrides), target_layers, "target")
    return targets


def warn(message: str) -> None:
    warnings.warn(f"hf_sparse: {message}", SparseWarning, stacklevel=2)


def shared_weights(model: Any) -> set[str]:
    """Names of parameters that are, or will be, one tensor under several names."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    tied = model.all_tied_weights_keys
    aliased = (name for group in names.values() if len(group) > 1 for name in group)
    return {*tied, *tied.values(), *aliased}


def _custom(layer: nn.Module) -> str:
    return f"{type(layer).__name__} is a custom layer class"


def _heads(model: Any, layers: dict[str, nn.Module]) -> list[nn.Module]:
    """The layer that gives token logits, and a task model's last layer, such as a classifier."""
    in_base = {id(module) for module in model.base_model.modules()}
    outside = [layer for layer in layers.values() if id(layer) not in in_base]
    head = model.get_output_embeddings()
    return outside[-1:] + ([] if head is None else list(head.modules()))


def _warn_of_unmatched(
    argument: str,
    patterns: list[str],
    layers: dict[str, nn.Module],
    kind: str,
    model: nn.Module | None = None,
) -> None:
    named = [(key.removesuffix(".weight"), layer) for key, layer in layers.items()]
    example = f' Layers have names like "{named[0][0]}".' if named else ""
    if model is not None:  # Ignoring an embedding is needless, but has the effect that was meant.
        named += [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Embedding)]
    for pattern in patterns:
        if not any(matches(pattern, name, layer) for name, layer in named):
            warn(
                f"{pattern!r} in {argument} matches no {kind}.{example} "
                'To match part of a name, write "re:.*part.*".'
            )
