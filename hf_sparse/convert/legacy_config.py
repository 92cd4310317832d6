"""The readers of exported checkpoints run on Transformers 4, which ignores `rope_parameters`."""

from typing import Any

from hf_sparse.errors import warn

_OWN_KEYS = ("rope_theta", "partial_rotary_factor")
_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def with_legacy_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Adds the same settings under their old names, in each nested config as well."""
    config = {
        key: with_legacy_keys(value) if isinstance(value, dict) and "model_type" in value else value
        for key, value in config.items()
    }
    legacy = {"torch_dtype": config["dtype"]} if config.get("dtype") else {}
    rope, model_type = config.get("rope_parameters") or {}, config.get("model_type", "")
    local = rope.get("sliding_attention") or {}
    if "full_attention" in rope and "rope_theta" in local and model_type.startswith("gemma3"):
        legacy["rope_local_base_freq"] = local["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" in rope:
        own = {key: rope[key] for key in _OWN_KEYS if key in rope}
        legacy |= {_NEOX_NAMES[k]: v for k, v in own.items()} if "neox" in model_type else own
        scaling = {key: value for key, value in rope.items() if key not in _OWN_KEYS}
        if scaling not in ({}, {"rope_type": "default"}):
            legacy["rope_scaling"] = scaling
    elif rope:
        warn(
            f"Transformers 4 cannot read {model_type}'s rope_parameters. Before you use the export "
            "there, copy the RoPE settings from the model's original config.json."
        )
    return legacy | config
