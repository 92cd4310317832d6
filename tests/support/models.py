"""Tiny random models, and what the tests do with them."""

import copy
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from hf_sparse import SparseConfig, report
from hf_sparse.formats import FORMATS

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"
PRUNING = {name: format.typical_sparsity for name, format in FORMATS.items()}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUERY = "model.layers.0.self_attn.q_proj"

_SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 144, "num_attention_heads": 2}
_SIZES |= {"num_hidden_layers": 2, "pad_token_id": 0}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}

# The class, its config, and how many layers are compressed by default.
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", _DECODER, 14),
    "tied_llama": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}, 14),
    "odd_llama": ("LlamaForCausalLM", {**_DECODER, "intermediate_size": 131}, 14),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 2}
        | {"bos_token_id": 1, "eos_token_id": 2},
        8,
    ),
    "bert": ("BertForSequenceClassification", _SIZES, 13),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 96, "d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 1, "num_heads": 2},
        16,
    ),
    "nomic_bert": ("NomicBertModel", _SIZES, 14),  # Its files hold Q, K and V as one tensor.
    # These two would take another path if they knew of the quantizer, or write to their weights.
    "falcon_mamba": (
        "FalconMambaForCausalLM",
        {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "time_step_rank": 16},
        4,
    ),
    "rwkv": ("RwkvForCausalLM", {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2}, 10),
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 2}, 12),
}

_MOE = {**_DECODER, "num_experts_per_tok": 2, "head_dim": 32}
_TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
_TOWER |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
_WHISPER = {"vocab_size": 96, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 8}
_WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
for _side in ("encoder", "decoder"):
    _WHISPER |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 128}

# These are tested for what differs between architectures, and not in every format.
MORE_ARCHITECTURES = {
    "qwen3": ("Qwen3ForCausalLM", {**_DECODER, "head_dim": 32, "tie_word_embeddings": True}, 14),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": {**_DECODER, "head_dim": 32}, "vision_config": _TOWER}
        | {"mm_tokens_per_image": 4, "image_token_index": 95},
        26,
    ),
    "masked_bert": ("BertForMaskedLM", _SIZES, 13),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER, 18),
    "vit": ("ViTForImageClassification", _TOWER, 7),
    "mamba": (
        "MambaForCausalLM",
        {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "time_step_rank": 16},
        4,
    ),
    "wide_mixtral": ("MixtralForCausalLM", {**_MOE, "num_local_experts": 8}, 12),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {**_MOE, "num_experts": 8, "moe_intermediate_size": 48},
        12,
    ),
    # Its files hold the experts fused, as it does, but under other names.
    "granite_moe": ("GraniteMoeForCausalLM", {**_DECODER, "num_local_experts": 4}, 12),
    "gpt_oss": ("GptOssForCausalLM", {**_MOE, "num_local_experts": 8}, 12),
}
ALL_ARCHITECTURES = ARCHITECTURES | MORE_ARCHITECTURES


def model_class(architecture):
    return getattr(tf, ALL_ARCHITECTURES[architecture][0])


def build(architecture, dtype=torch.bfloat16):
    cls = model_class(architecture)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        model = cls(cls.config_class(**copy.deepcopy(ALL_ARCHITECTURES[architecture][1])))
        for name, parameter in model.named_parameters():
            # These start at zero, which would hide a lost one, or a whole vision tower.
            if name.endswith(("bias", "mm_input_projection_weight")):
                parameter.normal_(std=0.02)
            parameter.data = parameter.data.to(dtype)  # Not the buffers, as in from_pretrained.
    return model.eval()


def load_compressed(folder, cls=tf.AutoModelForCausalLM, loading=None, **settings):
    config = SparseConfig(**settings)
    return cls.from_pretrained(folder, quantization_config=config, **(loading or {}))


def outputs(model):
    device = "cpu" if model.device.type == "meta" else model.device
    tokens = torch.arange(3, 17, device=device).view(2, 7)
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    extra[model.main_input_name] = tokens
    waves = torch.arange(1536.0, device=device).sin().to(model.dtype)
    if model.main_input_name == "input_features":
        extra["input_features"] = waves[:256].view(2, 8, 16)
    if model.main_input_name == "pixel_values" or hasattr(model.config, "vision_config"):
        extra["pixel_values"], tokens[:, 1:5] = waves.view(2, 3, 16, 16), 95
    with torch.no_grad():
        return model(**extra)[0]


def formats(model):
    return {layer.name: layer.format for layer in report(model).compressed_layers}


def without_routes(sizes):
    """A report as `inspect` gives it. A route depends on the machine, so files have none."""
    layers = tuple(dataclasses.replace(layer, route=None) for layer in sizes.layers)
    return dataclasses.replace(sizes, layers=layers)


def notes(model):
    return {layer.name: layer.note for layer in report(model).layers if layer.format == "dense"}


def prune_like(dense, names, sparsity):
    """Prunes by sorting, independently of hf_sparse. Among equals the earlier weight stays."""
    for name in names if sparsity else ():
        if name.endswith("_proj") and "experts" in name:
            experts = dense.get_parameter(name)
            is_transposed = dense.get_submodule(name.rpartition(".")[0]).is_transposed
            for expert in experts.data.mT if is_transposed else experts.data:
                layer = torch.nn.Linear(1, 1)
                layer.weight.data = expert
                expert.copy_(prune_like(layer, [""], sparsity).weight.data)
            continue
        layer = dense.get_submodule(name)
        is_linear = isinstance(layer, torch.nn.Linear)
        matrix = layer.weight.data if is_linear else layer.weight.data.t()
        groups = matrix.reshape(-1, 4) if sparsity == "2:4" else matrix.reshape(1, -1)
        kept = 2 if sparsity == "2:4" else matrix.numel() - round(sparsity * matrix.numel())
        dropped = groups.abs().argsort(dim=1, descending=True, stable=True)[:, kept:]
        pruned = groups.scatter(1, dropped, 0).view(matrix.shape)
        layer.weight.data = (pruned if is_linear else pruned.t()).contiguous()
    return dense


def edit_tensors(folder, change):
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file(tensors, path, metadata={"format": "pt"})


def edit_config(folder, change):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))


def run_python(*args, env=None, cwd=ROOT):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=1800)
