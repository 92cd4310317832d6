"""`load`: one call for a model from any checkpoint, with the choices that are never saved."""

import copy
import os
from typing import Any

import transformers

from hf_sparse.errors import CheckpointError
from hf_sparse.integration.config import QUANT_METHOD, SparseConfig
from hf_sparse.nn.functional import EXACT, FUSED, check_matmul

_HUB_ARGUMENTS = (
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def load(
    name_or_folder: str | os.PathLike[str],
    auto_class: Any = None,
    *,
    matmul: str | None = None,
    dequantize: bool = False,
    **kwargs: Any,
) -> Any:
    """Loads a dense or compressed checkpoint. Other arguments go to `from_pretrained`.

    A dense checkpoint stays dense unless `quantization_config` or `matmul="fused"` is given.

    Args:
        auto_class: The class that loads it. By default, the class that saved it.
        matmul: "exact" or "fused", as in `SparseConfig`.
        dequantize: Return a plain dense model.
    """
    config = _config(name_or_folder, kwargs)
    _refuse_foreign(config)
    config = _part_for(auto_class, config)
    asked = kwargs.get("quantization_config")
    matmul = check_matmul(matmul or getattr(asked, "matmul", EXACT))
    if saved := saved_settings(config):
        _refuse_new_settings(kwargs.pop("quantization_config", None), saved)
        config.quantization_config = {**saved, "matmul": matmul}
    elif isinstance(asked, SparseConfig) or (asked is None and matmul == FUSED):
        kwargs["quantization_config"] = copy.copy(asked or SparseConfig())
        kwargs["quantization_config"].matmul = matmul

    model_class = auto_class or _saving_class(config)
    loaded = model_class.from_pretrained(name_or_folder, config=config, **kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    if dequantize and getattr(model, "hf_quantizer", None) is not None:
        model.dequantize()
    return loaded


def saved_settings(config: Any) -> dict[str, Any] | None:
    """The `SparseConfig` in a model's config, as a dict, or None if it has none."""
    saved = getattr(config, "quantization_config", None)
    if isinstance(saved, SparseConfig):
        return saved.to_dict()
    return saved if isinstance(saved, dict) and saved.get("quant_method") == QUANT_METHOD else None


def _config(source: str | os.PathLike[str], kwargs: dict[str, Any]) -> Any:
    """Takes `config` and any arguments that change it, such as `num_labels`, out of `kwargs`."""
    given = kwargs.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given)
    kept = {*_HUB_ARGUMENTS, "quantization_config", "dtype", "torch_dtype", "attn_implementation"}
    offered = {key: kwargs.pop(key) for key in list(kwargs) if key not in kept}
    hub = {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}
    config, unused = transformers.AutoConfig.from_pretrained(
        given or source, return_unused_kwargs=True, **hub, **offered
    )
    kwargs.update({key: value for key, value in unused.items() if key in offered})
    return config


def _part_for(model_class: Any, config: Any) -> Any:
    """The config of one tower, such as CLIP's text model, if that is what the class takes."""
    for name in config.sub_configs:
        part = getattr(config, name)
        if type(part) is getattr(model_class, "config_class", None):
            if saved := saved_settings(config):
                part.quantization_config = saved
            return part
    return config


def _refuse_new_settings(asked: Any, saved: dict[str, Any]) -> None:
    defaults = SparseConfig().to_dict()
    for key, value in (asked.to_dict() if hasattr(asked, "to_dict") else asked or {}).items():
        if key != "matmul" and value not in (defaults.get(key), saved.get(key)):
            raise ValueError(
                f"This checkpoint is already compressed, so {key}={value!r} cannot apply. "
                "Start from the dense model, which `hf-sparse decompress` gives back."
            )


def _refuse_foreign(config: Any) -> None:
    """Transformers would load these with random weights, and only warn."""
    blocks = (getattr(config, key, None) for key in ("quantization_config", "compression_config"))
    sparse = [block.get("sparsity_config") for block in blocks if isinstance(block, dict)]
    sparse.append(getattr(config, "sparsity_config", None))
    if hasattr(config, "dfloat11_config"):
        kind = "DFloat11"
    elif any(
        isinstance(entry, dict) and entry.get("format", "dense") != "dense" for entry in sparse
    ):
        kind = "sparse compressed-tensors"
    else:
        return
    raise CheckpointError(
        f"This version of hf_sparse cannot read {kind} checkpoints. Start from the dense model."
    )


def _saving_class(config: Any) -> Any:
    architecture = (config.architectures or [""])[0]
    for auto_name, reference in getattr(config, "auto_map", {}).items():
        if str(reference).endswith(f".{architecture}") and hasattr(transformers, auto_name):
            return getattr(transformers, auto_name)
    if architecture and hasattr(transformers, architecture):
        return getattr(transformers, architecture)
    raise CheckpointError(
        f"config.json names no architecture that Transformers has ({config.architectures}). "
        'Set "architectures" there, or pass auto_class, such as AutoModelForCausalLM.'
    )
