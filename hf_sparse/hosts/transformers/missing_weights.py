"""Refuses a load in which Transformers would fill a part of the backbone with random numbers."""

import re
from collections.abc import Collection

import torch
from transformers import PreTrainedModel
from transformers.utils.loading_report import LoadStateDictInfo

from hf_sparse.checkpoint.mismatches import check_shape
from hf_sparse.errors import CheckpointError, warn
from hf_sparse.hosts.transformers.outline import may_be_missing
from hf_sparse.interop.recognition import is_foreign_part
from hf_sparse.model.ties import tied_groups

# These find a head among the parts of a class that has no base model to tell it by.
_HEAD = re.compile(r"(^|_)(heads?|classifier|score|outputs|predictor)(_|$)|^(cls|fc|proj_out)$")
# A model for several senses may keep these beside its base model.
_OTHER_SENSE = re.compile(r"tower|multi_?modal|connector|vision|visual|_encoder$")
# A class for a task may switch these on inside its base model.
_FOR_A_TASK = re.compile(
    r"(^|\.)(\w*pooler\w*|mask_token|hidden_states_norms|\w+_head|head|classifier)(\.|$)"
)
_LANGUAGE_MODEL = re.compile(r"(ForCausalLM|LMHeadModel)$")
_CROSS_ATTENTION = re.compile(r"cross_?att(entio)?n")
# Checkpoints often lack these, and no output in evaluation depends on them.
_FOR_TRAINING = re.compile(r"(^|\.)(num_batches_tracked|masked_spec_embed)$")
_COMPUTED = re.compile(r"(^|\.)(\w*inv_freq|position_ids)$")
_BLOCK_NUMBER = re.compile(r"\.(\d+)\.")


def check_arrived(model: PreTrainedModel, info: LoadStateDictInfo, is_on_purpose: bool) -> None:
    """Comes once the files are read. `is_on_purpose` is the caller's `ignore_mismatched_sizes`."""
    gaps = Gaps(model, info.missing_keys, [name for name, _, _ in info.mismatched_keys])
    made_up = []
    for name, found, expected in sorted(info.mismatched_keys):
        if not gaps.is_in_a_head(name):
            if not is_on_purpose:
                check_shape(name, torch.Size(found), torch.Size(expected))
            made_up.append(name)
    lost = [name for name in gaps.missing if not gaps.is_new(name)]
    added = [name for name in lost if gaps.is_added(name)]
    if lost and (not is_on_purpose or lost != added):
        refused = sorted(set(lost) - set(added)) if is_on_purpose else lost
        raise CheckpointError(_why_lost(model, refused, refused == added, info))
    if made_up := made_up + added:
        warn(
            f"{len(made_up)} of the model's tensors are random, first {made_up[0]}, and are not of "
            "a new head. ignore_mismatched_sizes=True allowed that. Train the model before use."
        )


class Gaps:
    """Tells apart the tensors that a load has left unfilled."""

    def __init__(
        self, model: PreTrainedModel, missing: Collection[str], mismatched: Collection[str] = ()
    ) -> None:
        self._model = model
        self._loaded = model.state_dict().keys() - {*missing, *mismatched}
        self._is_another_class = type(model).__name__ not in (model.config.architectures or ())
        groups = tied_groups(model)
        self.missing = [
            name
            for name in sorted(missing)
            if all(other in missing for other in groups.get(name, (name,)))
            and not may_be_missing(model, name)
            and not (_FOR_TRAINING.search(name) or _COMPUTED.search(name))
        ]

    def is_in_a_head(self, name: str) -> bool:
        model, top = self._model, name.partition(".")[0]
        if _HEAD.search(top) or (top.endswith("projection") and _is_for_projections(model)):
            return True
        part = getattr(model, top, None)
        is_a_model = isinstance(part, PreTrainedModel) or _OTHER_SENSE.search(top)
        return model.base_model not in (model, part) and not is_a_model

    def is_new(self, name: str) -> bool:
        """Whether the class or its arguments add it to the model that was saved."""
        model = self._model
        if _CROSS_ATTENTION.search(name) and getattr(model.config, "add_cross_attention", False):
            return not any(map(_CROSS_ATTENTION.search, self._loaded))
        layer, saving = name.rpartition(".")[0], model.config.architectures or ()
        gives_tokens = model.get_submodule(layer) is model.get_output_embeddings()
        if gives_tokens and any(map(_LANGUAGE_MODEL.search, saving)):
            return False  # The class that saved it had this head too.
        if part := _FOR_A_TASK.search(name):
            # A base model takes arguments for these, such as `add_pooling_layer`.
            is_optional = model.base_model is model and not _HEAD.search(part[2])
            is_whole = not any(key.startswith(name[: part.end()]) for key in self._loaded)
            if is_whole and (self._is_another_class or is_optional):
                return True
        if not self._is_another_class or not self.is_in_a_head(name):
            return False
        return not layer or not any(key.rpartition(".")[0] == layer for key in self._loaded)

    def is_added(self, name: str) -> bool:
        """Whether a config could have asked for it: a head of its own, or more blocks."""
        if self.is_in_a_head(name):
            return True
        for number in _BLOCK_NUMBER.finditer(name):
            blocks = name[: number.start()]
            pattern = re.compile(rf"{re.escape(blocks)}\.(\d+)\.")
            loaded = [int(block[1]) for block in map(pattern.match, self._loaded) if block]
            if loaded and int(number[1]) > max(loaded):
                return True
        return False


def _is_for_projections(model: PreTrainedModel) -> bool:
    return type(model).__name__.endswith("WithProjection")


def _why_lost(
    model: PreTrainedModel, lost: list[str], could_be_added: bool, info: LoadStateDictInfo
) -> str:
    source = model.name_or_path or "The checkpoint"
    if parts := sorted(filter(is_foreign_part, info.unexpected_keys)):
        return (
            f"{source} holds {parts[0]}, so it is in another project's format. Open it with "
            "hf_sparse.load."
        )
    for name, fault in info.conversion_errors.items():
        cause = next((line for line in fault.splitlines() if re.match(r"[\w.]+Error", line)), fault)
        return (
            f"Transformers cannot assemble {name} from its pieces in {source} ({cause}). Copy or "
            "download it again, and use the config that belongs to these weights."
        )
    on_purpose = (
        "pass ignore_mismatched_sizes=True"
        if could_be_added
        else "load the dense model, and call hf_sparse.compress_model on it"
    )
    return (
        f"{source} lacks {len(lost)} of the tensors of {type(model).__name__}, first {lost[0]}, "
        "and they would be random. Copy or download it again, and use the class and the config "
        f"that belong to these weights. To make them random on purpose, {on_purpose}."
    )
