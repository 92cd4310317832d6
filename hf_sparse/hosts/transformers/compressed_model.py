"""Makes the methods of a compressed Transformers model do what those of the dense one do."""

from transformers import PreTrainedModel

from hf_sparse.hosts.transformers.devices import guard_moves
from hf_sparse.hosts.transformers.peft import guard_experts


def equip(model: PreTrainedModel) -> None:
    """Comes once the model holds its compressed weights."""
    guard_experts(model)
    guard_moves()
