"""`prune`: chooses a dense model's layers, has them pruned, and says what was left alone."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn
from tqdm import tqdm

from hf_sparse.errors import warn
from hf_sparse.matching import matching
from hf_sparse.model.dense_reasons import IGNORED, UNTARGETED
from hf_sparse.model.mixtures import expert_stacks, list_of_experts
from hf_sparse.model.selection import linear_layers, unmatched_patterns
from hf_sparse.model.settings import Settings
from hf_sparse.model.ties import tied_groups
from hf_sparse.nn.slots import Slot, compressed_slots
from hf_sparse.patterns import Pattern, Sparsity, parse_sparsity
from hf_sparse.pruning.methods import MAGNITUDE, METHODS, prune_calibrated, prune_uncalibrated
from hf_sparse.pruning.modes import evaluating
from hf_sparse.pruning.replay import Block, find_blocks
from hf_sparse.pruning.samples import Calibration, split_samples
from hf_sparse.pruning.weights import Weight
from hf_sparse.text import one_of

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_OUTSIDE = "outside the blocks"
_AS_ASKED = (_OUTSIDE, IGNORED, UNTARGETED)


@dataclasses.dataclass(frozen=True)
class PruneReport:
    """The layers that were pruned, and why each of the others was not."""

    method: str
    sparsity: float | str
    pruned: tuple[str, ...]
    skipped: dict[str, str]

    def __str__(self) -> str:
        head = f"Pruned {len(self.pruned)} layers to {self.sparsity} by {self.method}."
        lines = [head]
        for reason, count in Counter(self.skipped.values()).items():
            first = next(name for name, why in self.skipped.items() if why == reason)
            more = f" and {count - 1} more" if count > 1 else ""
            lines.append(f"Skipped {first}{more}: {reason}.")
        return "\n".join(lines)

    __repr__ = __str__


class Plan(NamedTuple):
    blocks: dict[Block, dict[str, Weight]]
    skipped: dict[str, str]

    @property
    def layers(self) -> dict[str, Weight]:
        return {name: layer for own in self.blocks.values() for name, layer in own.items()}


def prune(
    model: nn.Module,
    method: str,
    sparsity: Sparsity,
    calibration: Calibration | None = None,
    *,
    targets: str | Iterable[str] | None = None,
    ignore: str | Iterable[str] | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> PruneReport:
    """Prunes the Linear and Conv1D layers in a dense model's blocks, in place. This is lossy.

    Args:
        method: "magnitude", "wanda", "sparsegpt" or "refine", from fastest to best.
        sparsity: A fraction of zeros, "N:M", or square blocks such as "16x16:0.5".
        calibration: `input_ids` tensors or input dicts. Magnitude needs none.
        targets, ignore: Patterns, as in `SparseConfig`.
        device: Where each block is worked on in turn. By default, where it is.
    """
    method, pattern = one_of(str(method), METHODS, "pruning method"), parse_sparsity(sparsity)
    samples = [] if calibration is None or method == MAGNITUDE else list(split_samples(calibration))
    if not samples and method != MAGNITUDE:
        raise ValueError(
            f"{method} needs calibration data, and has none. Pass calibration=[input_ids, ...], "
            'or use the method "magnitude".'
        )
    choice = Settings(targets=targets, ignore=ignore)
    plan = plan_pruning(model, pattern, choice)
    for text in unmatched_patterns(model, choice, only_linear=True):
        warn(text)

    place = None if device is None else torch.device(device)
    if method == MAGNITUDE:
        steps = prune_uncalibrated(plan.layers, pattern, place)
    else:
        steps = prune_calibrated(model, plan.blocks, method, pattern, samples, place)
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        modes.enter_context(evaluating(model))
        for device_type in ("cpu", "cuda"):
            modes.enter_context(torch.autocast(device_type, enabled=False))
        done = dict(tqdm(steps, "Pruning", len(plan.layers), unit="layer", disable=not progress))

    pruned = tuple(name for name in plan.layers if name in done)
    unreached = {name: "calibration never calls it" for name in plan.layers if name not in done}
    skipped = plan.skipped | unreached
    if surprises := [f"{name} ({why})" for name, why in skipped.items() if why not in _AS_ASKED]:
        warn(f"{len(surprises)} layers were not pruned, first {surprises[0]}.")
    elif not pruned:
        warn("nothing was pruned: no Linear or Conv1D layer in the model's blocks was chosen.")
    return PruneReport(method, pattern.setting, pruned, skipped)


def plan_pruning(model: nn.Module, pattern: Pattern, choice: Settings) -> Plan:
    _check_dense(model)
    blocks = find_blocks(model)
    homes = {module: block for block in blocks for module in block.module.modules()}
    head, shared = getattr(model, "get_output_embeddings", lambda: None)(), tied_groups(model)
    plan = Plan({block: {} for block in blocks}, {})
    weights = {
        key: Weight(layer, "weight", Slot(layer).is_transposed, 0, list_of_experts(model, key))
        for key, layer in linear_layers(model).items()
    } | expert_stacks(model)
    for key, own in weights.items():
        name, layer = key.removesuffix("weight").rstrip("."), own.module
        weight = layer._parameters.get(own.attribute)
        if layer not in homes or layer is head:
            plan.skipped[name] = _OUTSIDE
        elif matching(choice.ignore, key, layer):
            plan.skipped[name] = IGNORED
        elif choice.targets is not None and not matching(choice.targets, key, layer):
            plan.skipped[name] = UNTARGETED
        elif key in shared:
            plan.skipped[name] = "tied to another weight"
        elif (
            weight is None or weight.dtype not in _FLOATS or not (own.experts or weight.dim() == 2)
        ):
            plan.skipped[name] = "its weight is no plain floating-point matrix"
        elif reason := pattern.why_unfit(*own.matrices.shape[-2:]):
            plan.skipped[name] = reason
        else:
            plan.blocks[homes[layer]][name] = own
    for name, parameter in model.named_parameters():
        if parameter.dim() == 3 and "experts" in name and name not in weights:
            plan.skipped[name] = "its class of experts is unknown"
    return plan


def _check_dense(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"prune takes a model, not a {type(model).__name__}. Load it first.")
    if compressed_slots(model):
        raise ValueError("This model is compressed. Call model.dequantize() before pruning it.")
    if getattr(model, "peft_config", None):
        raise ValueError("This model has an adapter. Merge or remove it before pruning.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError(
            "An offloaded model cannot be pruned. Load it on the CPU, and pass device='cuda' to "
            "work on one block at a time there."
        )
