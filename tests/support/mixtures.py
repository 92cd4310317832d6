"""Tiny mixtures of experts, one for each way of holding experts and routers."""

import copy

import torch
import transformers as tf

_SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LOCAL = {**_SIZES, "num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN = {**_SIZES, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DBRX = {"vocab_size": 96, "d_model": 32, "n_heads": 2, "n_layers": 1}
_DBRX |= {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}}
_DBRX |= {"ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_top_k": 2}}
_JET = {
    key: value for key, value in _LOCAL.items() if key not in ("head_dim", "num_attention_heads")
}
_SWITCH = {
    "vocab_size": 96,
    "d_model": 32,
    "d_kv": 16,
    "d_ff": 64,
    "num_heads": 2,
    "num_experts": 4,
}
_SWITCH |= {"num_layers": 1, "num_sparse_encoder_layers": 1}

MIXTURES = {
    "mixtral": ("MixtralForCausalLM", _LOCAL),
    "qwen2_moe": ("Qwen2MoeForCausalLM", {**_QWEN, "shared_expert_intermediate_size": 32}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _QWEN),
    "hunyuan": ("HunYuanMoEV1ForCausalLM", {**_SIZES, "num_experts": 4, "moe_topk": 2}),
    "gpt_oss": ("GptOssForCausalLM", {**_LOCAL, "intermediate_size": 32}),
    "llama4": ("Llama4ForCausalLM", {**_LOCAL, "intermediate_size": 32}),
    "jetmoe": ("JetMoeForCausalLM", {**_JET, "kv_channels": 16}),
    "dbrx": ("DbrxForCausalLM", _DBRX),
    "switch": ("SwitchTransformersEncoderModel", _SWITCH),
}


def build_mixture(name, dtype=torch.float32, **changes):
    cls, fields = getattr(tf, MIXTURES[name][0]), copy.deepcopy(MIXTURES[name][1] | changes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        model = cls(cls.config_class(**fields))
        for key, parameter in model.named_parameters():
            if parameter.dim() > 1 or key.endswith("bias"):  # Some start at zero.
                parameter.normal_(std=0.1)
    return model.to(dtype).eval()


def windows(count=3, length=48):
    return list(
        torch.randint(3, 96, (count, 1, length), generator=torch.Generator().manual_seed(2))
    )


def zeros_in(tensor):
    return float((tensor == 0).float().mean())
