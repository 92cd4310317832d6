"""Opens the model that a command names, without changing or inventing any weight."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.utils import HFValidationError, validate_repo_id

from hf_sparse.bits.views import dtype_name
from hf_sparse.errors import CheckpointError
from hf_sparse.formats import Spec
from hf_sparse.integration.files import read_specs, weight_files
from hf_sparse.integration.loading import load, saved_settings
from hf_sparse.integration.selection import linear_layers


def choose_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU here. Pass --device cpu.")
    return device


def read_config(source: str, trust_remote_code: bool) -> Any:
    path = Path(source)
    if path.exists() and not (path / "config.json").is_file():
        raise CheckpointError(
            f"{source} is not a folder with a config.json. Give a model's folder."
        )
    try:
        if not path.exists():
            validate_repo_id(source)
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except (HFValidationError, OSError) as error:
        if path.exists():
            raise
        detail = "" if isinstance(error, HFValidationError) else f" The Hub client says: {error}"
        raise CheckpointError(
            f"{source} is neither a folder nor a model on the Hub. Check its spelling.{detail}"
        ) from error


def require_compressed(source: str, trust_remote_code: bool) -> None:
    if not saved_settings(read_config(source, trust_remote_code)):
        raise CheckpointError(
            f"{source} is not compressed. `hf-sparse compress` makes one that is."
        )


def _open(source: str, trust_remote_code: bool, **kwargs: Any) -> tuple[Any, set[str]]:
    read_config(source, trust_remote_code)
    model, info = load(
        source, trust_remote_code=trust_remote_code, output_loading_info=True, **kwargs
    )
    if missing := sorted(info["missing_keys"]):
        raise CheckpointError(
            f"{source} lacks {len(missing)} of the model's tensors, first {missing[0]}. "
            "Copy or download it again."
        )
    return model, set(info["unexpected_keys"])


def open_model(source: str, trust_remote_code: bool, **kwargs: Any) -> Any:
    """Raises if a weight is missing, where Transformers would make one up."""
    return _open(source, trust_remote_code, **kwargs)[0]


def open_original(
    source: str, trust_remote_code: bool, cast: str | None, **kwargs: Any
) -> tuple[Any, list[str]]:
    """A dense model, and the names of the tensors in its files that its class has no use for.

    Without a `cast` it keeps the dtype of its files, which its config does not always name.
    """
    specs = read_specs(weight_files(source))
    floats = {name: spec for name, spec in specs.items() if spec.dtype.is_floating_point}
    sizes: Counter[torch.dtype] = Counter()
    for spec in floats.values():
        sizes[spec.dtype] += math.prod(spec.shape)
    dtype = (
        getattr(torch, cast) if cast else max(sizes, key=sizes.__getitem__, default=torch.float32)
    )
    model, unused = _open(source, trust_remote_code, dtype=dtype, **kwargs)

    # A class can tell Transformers to drop some tensors without a word.
    held = {*model.state_dict(), *linear_layers(model)}
    for pattern in model._keys_to_ignore_on_load_unexpected or ():
        matching = (name for name in specs if re.search(pattern, name))
        unused |= {name for name in matching if not any(key.endswith(name) for key in held)}
    if not cast:
        _refuse_rounding(model, {n: s for n, s in floats.items() if n not in unused}, dtype)
    return model, sorted(unused)


def describe_unused(model: Any, unused: list[str]) -> str:
    return (
        f"The original has {len(unused)} tensors that {type(model).__name__} does not use, first "
        f"{unused[0]}. They are left out: keep the original if you need them."
    )


def _refuse_rounding(model: Any, floats: dict[str, Spec], dtype: torch.dtype) -> None:
    loaded = {name: tensor.dtype for name, tensor in model.state_dict().items()}
    for name, spec in floats.items():
        if torch.promote_types(spec.dtype, dtype) != dtype:
            same = (
                held for key, held in loaded.items() if key.endswith(name) or name.endswith(key)
            )
            if name.endswith("inv_freq") or next(same, dtype) == spec.dtype:
                continue  # Recomputed from the config, or kept in its own dtype.
            raise CheckpointError(
                f"{name} is {dtype_name(spec.dtype)} in a {dtype_name(dtype)} model, and loading "
                f"would round it. Pass --dtype {dtype_name(dtype)} to accept that."
            )
