"""The budgets from which Transformers makes a `device_map`, with room kept to decode in."""

import bisect
from typing import Any

from transformers import PreTrainedModel
from transformers.integrations import accelerate as planner
from transformers.quantizers import HfQuantizer

from hf_sparse.hosts.transformers import internals

Budgets = dict[Any, Any]

_OFF_THE_CARDS = ("cpu", "disk")
_STEPS = 32


def budgets_with_room(
    model: PreTrainedModel, quantizer: HfQuantizer, shares: Budgets, room: int
) -> Budgets:
    """Takes `room` off each device that computes.

    For a balanced map, Transformers has already cut each card's budget to its share of the model.
    The room must come off the card, and not off that share.
    """
    cards = [key for key in shares if key not in _OFF_THE_CARDS]
    if len(cards) < 2:
        computing = cards or ["cpu"]
        return {k: max(0, v - room) if k in computing else v for k, v in shares.items()}
    strategy, given = internals.request_for_device_map()
    capacities = planner.get_max_memory(given)
    most = shares | {card: max(0, capacities[card] - room) for card in cards}
    least = {key: min(share, most[key]) for key, share in shares.items()}
    if least == most:
        return most

    # A share may still be too small, as when another card is. It then grows only as far as it must.
    ladder = [least]
    spared = {0: least[0]} if strategy == "balanced_low_0" and 0 in least else {}
    for goal in [most | spared, most] if spared else [most]:
        ladder += _steps(ladder[-1], goal)
    sizes = planner.compute_module_sizes(model, quantizer, only_modules=False)[0]

    def offloaded(budgets: Budgets) -> float:
        places = internals.sequential_device_map(model, budgets, quantizer)
        return sum(sizes[name] for name, place in places.items() if place in _OFF_THE_CARDS)

    if not offloaded(least):
        return least
    unavoidable = offloaded(most)
    return ladder[bisect.bisect_left(ladder, True, key=lambda b: offloaded(b) <= unavoidable)]


def _steps(start: Budgets, goal: Budgets) -> list[Budgets]:
    between = [
        {key: value + (goal[key] - value) * step // _STEPS for key, value in start.items()}
        for step in range(1, _STEPS)
    ]
    return [*between, goal]
