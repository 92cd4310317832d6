"""Refuses an adapter for compressed experts. PEFT would leave that part out, and only warn."""

import weakref
from typing import Any

from transformers import PreTrainedModel

from hf_sparse.nn.slots import compressed_slots


def guard_experts(model: PreTrainedModel) -> None:
    """Puts the check on the base model, because PEFT calls the outer one past its hooks."""
    if not all(slot.attribute == "weight" for slot in compressed_slots(model).values()):
        model.base_model.register_forward_pre_hook(_ExpertGuard(model))


class _ExpertGuard:
    def __init__(self, model: PreTrainedModel | None) -> None:
        # With a strong reference, only the garbage collector could free the model. Its base may
        # outlive it, and the reference then leads nowhere.
        self._model = weakref.ref(self if model is None else model)

    def __reduce__(self) -> Any:
        return _ExpertGuard, (None if self._model() is self else self._model(),)

    def __call__(self, *_: Any) -> None:
        model: Any = self._model()
        for config in getattr(model, "peft_config", {}).values():
            for target in getattr(config, "target_parameters", None) or ():
                _refuse_compressed(model, target)


def _refuse_compressed(model: PreTrainedModel, target: str) -> None:
    for name, slot in compressed_slots(model).items():
        if slot.attribute != "weight" and f".{name}".endswith(f".{target}"):
            raise RuntimeError(
                f"The adapter targets {name}, but PEFT cannot adapt compressed experts. Load the "
                'model with ignore=["re:.*experts"], or call model.dequantize() before adding it.'
            )
