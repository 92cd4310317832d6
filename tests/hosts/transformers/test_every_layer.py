"""Transformers models with convolutions, and with layer classes of their own."""

import json

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model

from hf_sparse import CheckpointError, SparseConfig, SparseWarning, load, report
from hf_sparse.cli.main import main
from hf_sparse.nn.slots import compressed_slots
from tests.support.tensors import assert_same_bits

_TEXT = {"vocab_size": 96, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
_EXPERTS = {"num_local_experts": 4, "intermediate_size": 64, "num_key_value_heads": 2}
CONFIGS = {
    "falcon": lambda: tf.FalconConfig(**_TEXT),
    "llama4": lambda: tf.Llama4TextConfig(**_TEXT, **_EXPERTS, head_dim=32),
    "vit": lambda: tf.ViTConfig(**_TEXT, intermediate_size=64, image_size=32, patch_size=4),
}


def saved(name, folder):
    """Saves a dense model, and returns a function that runs any copy of it."""
    torch.manual_seed(0)
    tf.AutoModel.from_config(CONFIGS[name](), dtype=torch.bfloat16).save_pretrained(folder)
    x = torch.randn(2, 3, 32, 32).bfloat16() if name == "vit" else torch.randint(96, (2, 6))
    return lambda model: model(x).last_hidden_state


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("falcon", {"target_modules": ["query_key_value"]}),
        ("vit", {"target_modules": ["projection"]}),
        ("llama4", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_lora_gives_the_dense_gradients(name, targets, tmp_path):
    run, gradients = saved(name, tmp_path), []
    for config in (None, SparseConfig(embeddings=True)):
        model = load(tmp_path, quantization_config=config)
        assert config is None or report(model).nbytes < 0.8 * report(model).dense_nbytes
        torch.manual_seed(0)
        run(get_peft_model(model, LoraConfig(init_lora_weights=False, **targets))).sum().backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    assert_same_bits(*gradients)


@pytest.mark.filterwarnings("ignore:The following device_map keys")  # It is so when dense too.
@torch.no_grad()
def test_a_map_may_offload_a_convolution_and_name_a_module_s_own_weight(tmp_path):
    run, settings = saved("vit", dense := tmp_path / "dense"), SparseConfig(embeddings=True)
    model = load(dense)
    places = {name: "cpu" for name, _ in model.named_children() if name != "embeddings"}
    places |= {f"embeddings.{name}": "cpu" for name in ("cls_token", "position_embeddings")}
    places |= {"embeddings.patch_embeddings": "disk"}
    load(dense, quantization_config=settings).save_pretrained(tmp_path / "saved")
    for folder, config in ((dense, settings), (tmp_path / "saved", None)):
        placing = {"device_map": dict(places), "offload_folder": tmp_path / "offload"}
        own = load(folder, quantization_config=config, **placing)
        slots = compressed_slots(own)
        assert slots["embeddings.patch_embeddings.projection.weight"].weight.is_meta
        assert "embeddings.position_embeddings" in slots
        assert_same_bits(run(own), run(model))


def test_a_table_of_an_unknown_class_stays_tied_to_its_head(tmp_path):
    dense = tf.IBertForMaskedLM(tf.IBertConfig(**_TEXT, intermediate_size=64)).bfloat16().eval()
    dense.save_pretrained(tmp_path)
    load(tmp_path, quantization_config=SparseConfig(embeddings=True)).save_pretrained(tmp_path)
    model, tokens = load(tmp_path), torch.randint(96, (2, 6))
    assert "ibert.embeddings.word_embeddings.weight" in compressed_slots(model)
    assert_same_bits(model(tokens).logits, dense(tokens).logits)
    assert model.dequantize().lm_head.decoder.weight is model.get_input_embeddings().weight


def test_a_convolution_of_another_size_is_made_anew_only_on_purpose(tmp_path):
    saved("vit", tmp_path)
    loading = {"quantization_config": SparseConfig(), "num_channels": 4}
    with pytest.raises(CheckpointError, match="projection"):
        tf.ViTModel.from_pretrained(tmp_path, **loading)
    with pytest.warns(SparseWarning, match="random"):
        model = tf.ViTModel.from_pretrained(tmp_path, ignore_mismatched_sizes=True, **loading)
    assert model.embeddings.patch_embeddings.projection.weight.shape == (64, 4, 4, 4)


def test_a_saved_convolution_keeps_its_own_shape(tmp_path):
    saved("vit", dense := tmp_path / "dense")
    load(dense, quantization_config=SparseConfig()).save_pretrained(small := tmp_path / "small")
    back = tmp_path / "back"
    assert main(["decompress", str(small), str(back)]) == 0
    assert_same_bits(
        *(load(f).embeddings.patch_embeddings.projection.weight.data for f in (back, dense))
    )
    config = json.loads((small / "config.json").read_text())
    (small / "config.json").write_text(json.dumps(config | {"patch_size": [2, 8]}))
    with pytest.raises(CheckpointError, match="projection"):
        load(small)
