"""The model types in Transformers' Auto mappings, and the class that stands for each."""

import hashlib

import transformers
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

# These come first because their heads are tied to embeddings, and the bare model comes last.
_PREFERRED = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MULTIMODAL_LM"]
_PREFERRED += ["MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION", "CTC", "OBJECT_DETECTION"]


def _mappings() -> list[dict[str, str | tuple[str, ...]]]:
    every = [name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES")]
    preferred = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _PREFERRED]
    others = [name for name in every if name.startswith("MODEL_FOR_")]
    return [getattr(modeling_auto, name) for name in [*preferred, *others, "MODEL_MAPPING_NAMES"]]


def model_types() -> list[str]:
    return sorted(set().union(*_mappings()))


def sample(count: int, seed: int) -> list[str]:
    """Ranks the types by a hash, so that a release with more of them keeps most of the sample."""
    ranks = {name: hashlib.sha256(f"{seed} {name}".encode()).digest() for name in model_types()}
    return sorted(ranks, key=ranks.__getitem__)[:count]


def classes_of(model_type: str) -> list[type[PreTrainedModel]]:
    """The preferred class, and the bare model in case the first cannot be run."""
    entries = [mapping[model_type] for mapping in _mappings() if model_type in mapping]
    names = [entry if isinstance(entry, str) else entry[0] for entry in entries]
    classes = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
    # A class that needs a missing library is a placeholder.
    classes = [cls for cls in classes if issubclass(cls, PreTrainedModel)]
    # A mapping may name one tower's class, which takes only a part of this type's config.
    config_class = transformers.CONFIG_MAPPING[model_type]
    whole = [
        cls for cls in classes if getattr(cls, "config_class", None) is config_class
    ] or classes
    return list(dict.fromkeys(whole[:1] + whole[-1:]))
