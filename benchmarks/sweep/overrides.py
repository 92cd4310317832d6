"""Fields for the types whose defaults are incomplete, or whose sizes depend on one another."""

from benchmarks.sweep.shrinking import Fields


def _by_type(groups: dict[str, Fields]) -> dict[str, Fields]:
    return {name: fields for names, fields in groups.items() for name in names.split()}


def _within(part: str, fields: Fields) -> Fields:
    return {f"{part}.{key}": value for key, value in fields.items()}


_BERT = {"model_type": "bert"}
_DECODER = {**_BERT, "is_decoder": True, "add_cross_attention": True}
_RESNET = {"model_type": "resnet", "out_indices": [2, 3, 4]}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
_BY_LAYER_TYPE = {"rope_parameters": {"full_attention": _SECTIONS}}
_GEMMA_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 4}
_EFFICIENT = {"width_coefficient": 1.0, "depth_coefficient": 1.0}
_HIERA = {"blocks_per_stage": [1] * 4, "global_attention_blocks": []}
_ZAMBA = {"attention_head_dim": 64, "attention_hidden_size": 128}
# A megapixel takes seconds in bf16.
_PROMPTS = {"prompt_encoder_config.image_size": 64}
_SAM = _PROMPTS | {"prompt_encoder_config.image_embedding_size": 4}
_SAM |= {"vision_config.image_size": 64, "vision_config.num_pos_feats": 32}
_SAM2 = {"vision_config.backbone_config.image_size": [64, 64]}
_SAM2 |= {"vision_config.backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}
_SAM3 = _SAM2 | {"vision_config.backbone_config.image_size": 56}

# These make the default config, which is then shrunk.
ARGUMENTS = _by_type(
    {
        "autoformer informer time_series_transformer": {"prediction_length": 4},
        "conditional_detr dab-detr deformable_detr detr table-transformer": {
            "backbone_config": _RESNET
        },
        "encoder-decoder": {"encoder": _BERT, "decoder": _DECODER},
        "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _DECODER},
        "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": _DECODER},
        "qwen3_omni_moe": {"enable_audio_output": False},
        "vision-text-dual-encoder": {"vision_config": {"model_type": "vit"}, "text_config": _BERT},
    }
)

# These are set after shrinking. A dot leads into a sub-config.
OVERRIDES = _by_type(
    {
        "align": _within("vision_config", _EFFICIENT),
        "bamba": {"attn_layer_indices": [1]},
        "blip-2 instructblip": {"image_token_index": 5, "num_query_tokens": 1},
        "chameleon": {"vocabulary_map": {"<image>": 300}},
        "cohere_compass": _within("text_config", _BY_LAYER_TYPE),
        "cohere_compass_text": _BY_LAYER_TYPE,
        "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0},
        "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", "sparse"]},
        "diffusion_gemma": _within("text_config", _GEMMA_EXPERTS),
        "efficientnet": _EFFICIENT,
        "emu3": {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}},
        "esm": {"pad_token_id": 1, "mask_token_id": 2},
        "falcon_h1": {"mamba_d_head": 64},
        "fun_asr_nano": {"adaptor_config.intermediate_size": 16},
        "glm46v glm4v glm_image glm_ocr glmga": {"text_config.rope_parameters": _SECTIONS},
        "glm4v_text glm_image_text glm_ocr_text": {"rope_parameters": _SECTIONS},
        "got_ocr2 pp_chart2table": {"vision_config.image_size": 64},
        "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
        "hrm_text": {"num_hidden_layers": 16},
        "hunyuan_vl": {"text_config.rope_parameters.mrope_section": [4] * 4},
        "hunyuan_vl_text": {"rope_parameters.mrope_section": [4] * 4},
        "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
        "mamba2": {"head_dim": 64},
        "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 48},
        "qwen4_exp": _within("text_config", _INDEXER),
        "qwen4_exp_text": _INDEXER,
        "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
        "sam sam_hq": _SAM,
        "sam2": _SAM2 | _PROMPTS | _within("vision_config.backbone_config", _HIERA),
        "sam2_hiera_det_model": _HIERA | {"image_size": [64, 64]},
        "sam2_vision_model": _within("backbone_config", _HIERA | {"image_size": [64, 64]}),
        "sam3 sam3_lite_text": _SAM3,
        "sam3_tracker": _SAM3 | _PROMPTS | {"prompt_encoder_config.patch_size": 16},
        "seggpt": {"merge_index": 0, "image_size": [64, 32]},
        "step3p7": {"vision_config.image_size": 56},
        "videoprism": {"vision_config.image_size": 36},
        "videoprism_vision_model": {"image_size": 36},
        "xmod": {"default_language": "en_XX"},
        "zamba": _ZAMBA | {"layers_block_type": ["hybrid"] * 2},
        "zoedepth": {"backbone_config.image_size": 32},
    }
)
