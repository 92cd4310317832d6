"""Finds compressed-tensors' settings in a config, under any of their three spellings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hf_sparse.errors import CheckpointError

QUANT_METHOD = "compressed-tensors"
CONFIG_KEYS = ("quantization_config", "compression_config", "sparsity_config")
DENSE, BITMASK, TWO_FOUR = "dense", "sparse-bitmask", "sparse-24-bitmask"

_EIGHT_BIT_FORMATS = (None, DENSE, "float-quantized", "int-quantized", "naive-quantized")


class Settings(NamedTuple):
    sparse_format: str | None
    groups: dict[str, Any]  # Quantization schemes, as they are in the file.
    quantizes_activations: bool


def find_settings(config: Mapping[str, Any]) -> Settings | None:
    """None if there are none, or they are for a quantized model that Transformers opens itself."""
    outer = config.get("quantization_config") or config.get("compression_config") or {}
    try:
        if outer.get("quant_method", QUANT_METHOD) not in (QUANT_METHOD, "sparseml"):
            return None
        sparsity = outer.get("sparsity_config") or config.get("sparsity_config") or {}
        outer = outer.get("quantization_config") or outer  # The oldest writers nest it.
        groups = outer.get("config_groups") or {}
        schemes = [group for group in groups.values() if not isinstance(group, list)]
        formats = [outer.get("format"), *(scheme.get("format") for scheme in schemes)]
        unknown = [name for name in formats if name not in (*_EIGHT_BIT_FORMATS, "mixed-precision")]
        unknown += ["transform_config"] * bool(outer.get("transform_config"))
        if sparsity.get("format", DENSE) not in (DENSE, BITMASK, TWO_FOUR):
            unknown.append(sparsity["format"])
        activations = outer.get("kv_cache_scheme") or any(
            scheme.get("input_activations") or scheme.get("output_activations")
            for scheme in schemes
        )
    except AttributeError as error:
        raise CheckpointError(
            f"The compression settings in config.json are damaged ({error}). Restore the file."
        ) from error
    if unknown and (sparsity or "marlin-24" in unknown):
        raise CheckpointError(
            f"hf_sparse cannot read compressed-tensors' {unknown[0]}. It reads {BITMASK} and "
            f"{TWO_FOUR}, alone or over FP8 or int8. Start from such a model, or the dense one."
        )
    is_stored_unquantized = (
        groups and outer.get("quantization_status", "compressed") != "compressed"
    )
    if (
        unknown
        or (is_stored_unquantized and not sparsity)
        or not (sparsity or groups or "quant_method" in outer)
    ):
        return None
    return Settings(sparsity.get("format"), groups, bool(activations))
