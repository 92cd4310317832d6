"""Makes a default config small, going by the names of its fields."""

import re
from typing import Any

Fields = dict[str, Any]

VOCABULARY = 320
HEADS = 2

_DEPTH = re.compile(
    r"(.*_)?(layers|n_layer|depth|layers_per_stack)|num_blocks|num_self_attends_per_block"
)
_NOT_DEPTH = re.compile(
    r"num_feat_extract_layers|.*(every_n|shared|dense|window|nextn|mtp).*|m.._depth"
)
_MAIN_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")
_LAYER_NUMBERS = re.compile(r".*(_layers|_layer|layer_ids|_idxs|_indexes|_ind[ie]ces|_hook_ids)")
_TOKEN = re.compile(r".*(_id|_ids|_token_index|suppress_tokens)")
_VOCABULARY = re.compile(r"(?!type_|.*_type_)(.*_)?vocab(_size.*)?|num_.*_labels")

# The first pattern that matches a field gives its upper limit.
_COUNTS = {
    r".*heads(_per_layer|_per_stage)?|n_head|num_query_groups": HEADS,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|moe_top_k|top_k_experts": 2,
    r"(.*_)?(local_|routed_|num_)experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|o_groups|first_k_dense_replace": 1,
    r"num_dense_layers|attn_layer_offset|num_(first|last)_full_attention_layers": 1,
    r"attn_layer_period|.*_every_n_layers|decoder_sparse_step|encoder_sparse_step": 2,
    r"num_kv_shared_layers": 0,
    r"word_(timestamp|boundary)_layer|vision_feature_layer": 1,
    r"depths|num_res_blocks|stage_num_blocks|num_block_repeats|block_sizes": 1,
    r"(.*_)?(d_state|state_size)|mamba_chunk_size|num_queries|num_denoising": 16,
    r"num_filters": 8,
    r"max_position_embeddings|model_max_length": 8192,
}
# These limits are multiples of the width.
_WIDTHS = {
    r"rotary_dim": 0.25,
    r"qk_head_dim|mamba_d_head|upsample_groups": 1,
    r".*head_(dim|size)|d_head|d_kv|dim_head|kv_channels|mamba_headdim": 0.5,
    r".*(intermediate|ffn|feed_?forward|mlp|expert|linear_units).*(size|dim|mlp)|.*linear_units": 2,
    r".*dim_feedforward|d_ff|dff|dim_ff|d_inner|n_inner|moe_hidden_size|mamba_d_ssm": 2,
    r"(?!.*(image|position|pos_|window|input_dim|mel|model_in|patch_dim|keypoint))"
    r".*(hidden_sizes?(_.*)?|dims?(_per_stage)?|_channels?|_width|_rank|_features|channel_list"
    r"|(embedding|emb|proj|projection|output|feature|bottleneck)_size)"
    r"|d_model|n_embd|d_latents|(image|image_text|image_token)_(hidden_size|embed_dim)": 1,
}
# Some configs leave these unset, though their models need them.
_REQUIRED = {"num_key_value_heads": HEADS, "num_experts_per_tok": 2, "n_routed_experts": 4}
_REQUIRED |= {"n_shared_experts": 1, "vocab_size": VOCABULARY}


class Shrinker:
    """Shrinks a config and its sub-configs alike, so that sizes which were equal stay so.

    With no `width`, it reduces only counts, such as those of layers, experts and tokens.
    """

    def __init__(self, width: int | None) -> None:
        self._limits: dict[str, int] = dict(_COUNTS)
        if width is None:
            del self._limits[next(iter(_COUNTS))]
        else:
            self._limits |= {pattern: int(width * times) for pattern, times in _WIDTHS.items()}
        self._required = _REQUIRED | ({"head_dim": width // HEADS} if width else {})
        self._tokens: dict[int, int] = {}

    def shrink(self, fields: Fields) -> Fields:
        depth = next((fields[key] for key in _MAIN_DEPTHS if type(fields.get(key)) is int), 0)
        kept = _layers_to_keep(fields, depth)
        small = {key: self._field(key, value, depth, kept) for key, value in fields.items()}
        if "stage_names" in small and len(kept) < depth:
            del small["stage_names"], small["out_features"]
        return small

    def _field(self, key: Any, value: Any, depth: int, kept: list[int]) -> Any:
        if key == "per_layer_config" and value:
            own = {int(layer): fields for layer, fields in value.items()}
            return {new: self.shrink(own[old]) for new, old in enumerate(kept) if old in own}
        if value is None:
            return self._required.get(key)
        if isinstance(value, dict):
            return value if key in ("id2label", "label2id") else self.shrink(value)
        if not isinstance(key, str):
            return value
        if _is_per_layer(key, value, depth):
            value = [value[layer] for layer in kept]
        elif (
            isinstance(value, list | tuple) and _LAYER_NUMBERS.fullmatch(key) and len(kept) < depth
        ):
            return _renumbered(key, value, len(kept))
        if isinstance(value, list | tuple):
            return type(value)(self._number(key, each) for each in value)
        if key in _MAIN_DEPTHS and value == depth:
            return len(kept)
        if type(value) is int and _DEPTH.fullmatch(key) and not _NOT_DEPTH.fullmatch(key):
            return min(value, 2)
        return self._number(key, value)

    def _number(self, key: str, value: Any) -> Any:
        if type(value) is not int:
            return value
        if _TOKEN.fullmatch(key) and value >= VOCABULARY:
            return self._tokens.setdefault(value, VOCABULARY - 1 - len(self._tokens))
        if _VOCABULARY.fullmatch(key):
            return min(value, VOCABULARY)
        limits = (limit for pattern, limit in self._limits.items() if re.fullmatch(pattern, key))
        return min(value, next(limits, value))


def _is_per_layer(key: str, value: Any, depth: int) -> bool:
    is_of_convolutions = key.startswith(("conv_", "tdnn_", "upsampl", "downsampl"))
    return isinstance(value, list | tuple) and len(value) == depth > 4 and not is_of_convolutions


def _layers_to_keep(fields: Fields, depth: int) -> list[int]:
    """One layer of each kind, up to four, so that a hybrid model stays one."""
    if depth <= 4:
        return list(range(depth))
    lists = [value for key, value in fields.items() if _is_per_layer(key, value, depth)]
    kinds = [repr([each[layer] for each in lists]) for layer in range(depth)]
    firsts = sorted(map(kinds.index, set(kinds)))[:4]
    count = max(2, len(firsts), len(fields.get("out_indices") or ()))
    return sorted([*dict.fromkeys([*firsts, *range(depth)])][:count])


def _renumbered(key: str, layers: Any, depth: int) -> list[Any]:
    """Each entry of such a list often has its own projection, so the length stays if it can."""
    if key == "out_indices":  # These must differ, and count the embeddings as layer 0.
        return list(range(depth + 1))[-len(layers) :]
    return [min(n, depth - 1) if type(n) is int else n for n in layers]
