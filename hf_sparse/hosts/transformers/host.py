"""What the core asks about a Transformers model, for `compress_model` and for choosing layers."""

import re
from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange

from hf_sparse.hosts.transformers import internals
from hf_sparse.hosts.transformers.config import SparseConfig
from hf_sparse.hosts.transformers.file_names import names_as_saved
from hf_sparse.hosts.transformers.history import note_pruning
from hf_sparse.hosts.transformers.other_experts import stacks_in
from hf_sparse.hosts.transformers.quantizer import SparseQuantizer
from hf_sparse.hosts.transformers.tensor_parallel import is_distributed
from hf_sparse.hosts.transformers.ties import tie_payloads, untie
from hf_sparse.hub.origin import origin_of, public_name
from hf_sparse.model.host import Host, register_host
from hf_sparse.model.names import FileNames
from hf_sparse.model.settings import Settings
from hf_sparse.nn.slots import compressed_slots, weight_slots
from hf_sparse.pruning.weights import Weight

_CLASSIFIER = re.compile(r"(classifier|classification_head|score)\.")

# By model type, these are the layers that the model rescales before every run. A compressed weight
# could not take that while it is offloaded or compiled.
_REWRITTEN = {"rwkv": (".attention.output.weight", ".feed_forward.value.weight")}


class TransformersHost(Host):
    model_class = PreTrainedModel

    def heads(self, model: PreTrainedModel) -> dict[nn.Module, bool]:
        in_base = {id(module) for module in model.base_model.modules()}
        slots = weight_slots(model)
        outside = {k: s for k, s in slots.items() if id(s.module) not in in_base}
        classifiers = [
            s.module for k, s in outside.items() if _CLASSIFIER.search(k) and not s.is_embedding
        ]
        head = model.get_output_embeddings()
        for_tokens = [] if head is None else list(head.modules())
        for_tasks = [*classifiers, *[s.module for s in outside.values() if s.is_linear][-1:]]
        ties = self.declared_ties(model)
        tables = {key for key, slot in slots.items() if slot.is_table}
        # A head that shares a table, as LUKE's for entities does, goes wherever that goes.
        for_tokens += [
            s.module for k, s in outside.items() if s.module in for_tasks and ties.get(k) in tables
        ]
        return dict.fromkeys(for_tasks, False) | dict.fromkeys(for_tokens, True)

    def declared_ties(self, model: PreTrainedModel) -> Mapping[str, str]:
        return getattr(model, "all_tied_weights_keys", {})

    def why_unfit(self, model: PreTrainedModel, weight: str) -> str | None:
        if isinstance(model.get_submodule(weight.rpartition(".")[0]), PreTrainedModel):
            return "a whole model holds it, and Transformers goes by that model's class"
        is_rewritten = weight.endswith(_REWRITTEN.get(model.config.model_type, ()))
        return "the model rescales it in place" if is_rewritten else None

    def other_experts(self, model: PreTrainedModel) -> Mapping[str, Weight]:
        stacks = (
            (name, own) for name, module in model.named_modules() for own in stacks_in(module)
        )
        return {f"{name}.{stack.attribute}": stack for name, stack in stacks}

    def names_in_files(self, model: PreTrainedModel) -> FileNames:
        return names_as_saved(model)

    def is_sliced(self, model: PreTrainedModel) -> bool:
        return is_distributed(model)

    def prepare(self, model: PreTrainedModel) -> None:
        if not isinstance(getattr(model, "hf_quantizer", None), SparseQuantizer | None):
            raise ValueError("This model is quantized by another method. Start from the dense one.")
        if getattr(model, "peft_config", None):
            raise ValueError("This model has an adapter. Merge it, or add it after compressing.")
        # Loading, or the user, may have given a weight that the config ties a value of its own.
        own = dict(model.named_parameters(remove_duplicate=False))
        ties = model.get_expanded_tied_weights_keys(True).items()
        present = ((a, own[a], own[b]) for a, b in ties if a in own and b in own)
        untie(model, [name for name, a, b in present if a is not b and not a.is_meta])

    def adopt(self, model: PreTrainedModel, settings: Settings) -> None:
        tie_payloads(model)
        if not compressed_slots(model):
            return
        config = SparseConfig.from_saved(settings.to_dict() | {"matmul": settings.matmul})
        if earlier := getattr(model, "hf_quantizer", None):
            earlier.quantization_config.prune = config.prune or earlier.quantization_config.prune
            return
        origin = origin_of(str(model.name_or_path))
        config.base_model = public_name(origin)
        if not internals.has_used_conversions(model):
            # Saving a model that was built in memory undoes these, and so must ours.
            table = get_model_conversion_mapping(model, add_legacy=False)
            internals.set_used_conversions(model, [c for c in table if type(c) is not PrefixChange])
        SparseQuantizer(config, pre_quantized=False).adopt(model, origin)

    def record_pruning(self, model: PreTrainedModel, method: str, sparsity: float | str) -> None:
        note_pruning(
            model.config, method, sparsity, public_name(origin_of(str(model.name_or_path)))
        )


register_host(TransformersHost())
