"""A compressed model answers and changes as the dense one does."""

import copy
import pickle

import accelerate
import pytest
import torch
import transformers as tf
from accelerate.utils import align_module_device
from torch import nn

import hf_sparse
from hf_sparse import SparseConfig, report
from hf_sparse.nn.marker import MARKER
from tests.support.marks import MAY_GROW
from tests.support.models import QUERY, formats, load_compressed, model_class, outputs
from tests.support.tensors import assert_same_bits

SMALL = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = torch.arange(3, 17).view(2, 7)


@pytest.fixture
def twins(checkpoint):
    def load(architecture, **settings):
        cls, folder = model_class(architecture), checkpoint(architecture)
        return cls.from_pretrained(folder), load_compressed(
            folder, cls, embeddings=True, **settings
        )

    return load


def assert_alike_also_when_saved(model, dense, folder):
    model.save_pretrained(folder / "compressed")
    dense.save_pretrained(folder / "dense")
    assert_same_bits(outputs(model), outputs(dense))
    reloaded = (hf_sparse.load(folder / name) for name in ("compressed", "dense"))
    assert_same_bits(*map(outputs, reloaded))


@pytest.mark.parametrize("architecture", ["tied_llama", "t5", "gpt2", "gpt_oss", "masked_bert"])
def test_counts_and_dtypes_are_the_dense_models(architecture, twins):
    dense, model = twins(architecture)
    for own in (model, pickle.loads(pickle.dumps(model)), model.base_model):
        expected = dense.base_model if own is model.base_model else dense
        assert own.num_parameters() == expected.num_parameters()
        assert own.num_parameters(False, True) == expected.num_parameters(False, True)
    assert 0 < model.num_parameters(only_trainable=True) < model.num_parameters() / 4
    for dtype in (torch.bfloat16, torch.float32):
        for own, expected in zip(model.to(dtype).modules(), dense.to(dtype).modules(), strict=True):
            first = next(expected.parameters(), None)
            assert first is None or next(own.parameters()).dtype == first.dtype
    assert not any(MARKER in key for key in model.state_dict())


def test_a_model_whose_only_parameters_are_compressed_has_its_dtype(tmp_path):
    config = tf.OlmoConfig(**SMALL, intermediate_size=128, eos_token_id=2)
    dense = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model = hf_sparse.compress_model(copy.deepcopy(dense), SparseConfig(embeddings=True))
    assert report(model).layers == report(model).compressed_layers
    assert model.dtype == torch.bfloat16
    assert_alike_also_when_saved(model, dense, tmp_path)


def test_a_layer_that_an_earlier_release_pickled_gets_its_marker(twins):
    dense, model = twins("llama")
    layer = model.get_submodule(QUERY)
    state = layer.__getstate__() | {"compute_dtype": torch.bfloat16}
    del state["_parameters"][MARKER]
    layer.__setstate__(state)
    assert next(layer.parameters()).dtype == torch.bfloat16
    assert_same_bits(outputs(model), outputs(dense))


@pytest.mark.parametrize("size", [112, 96 + 1, 96])
@pytest.mark.parametrize("architecture", ["llama", "tied_llama", "t5", "gpt2", "masked_bert"])
def test_resizing_embeddings(architecture, size, twins, tmp_path):
    dense, model = twins(architecture)
    before = formats(model)
    for own in (dense, model):
        torch.manual_seed(0)
        own.resize_token_embeddings(size)
    assert formats(model) == before and outputs(model).shape[-1] == size
    assert_alike_also_when_saved(model, dense, tmp_path)


def test_tied_weights_stay_tied_when_a_write_changes_their_format(twins, tmp_path):
    dense, model = twins("tied_llama", overrides={"lm_head": "fixed12"})
    for own in (dense, model):
        own.lm_head.weight.data = own.lm_head.weight.data.float() / 3
        own.to(torch.float32)
    assert model.model.embed_tokens.weight_data is model.lm_head.weight_data
    assert formats(model)["model.embed_tokens"] != "fixed12"
    assert_alike_also_when_saved(model, dense, tmp_path)
    model.tie_weights()
    assert_same_bits(outputs(model), outputs(dense))


@pytest.mark.parametrize("is_tied_again", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        "model.lm_head.weight = nn.Parameter(new)",
        "model.set_input_embeddings(nn.Embedding.from_pretrained(new))",
        "model.set_output_embeddings(nn.Linear(64, 96, False, dtype=new.dtype))",
    ],
)
def test_replacing_one_side_of_a_tie(change, is_tied_again, twins, tmp_path):
    dense, model = twins("tied_llama")
    for own in (dense, model):
        torch.manual_seed(0)
        exec(change, {"nn": nn, "model": own, "new": torch.randn(96, 64).bfloat16()})
        if is_tied_again:
            own.tie_weights()
    assert model.num_parameters() == dense.num_parameters()
    assert_alike_also_when_saved(model, dense, tmp_path)


def test_a_model_that_zeroes_a_row_as_it_loads(tmp_path):
    cls, sizes = tf.ChineseCLIPTextModel, SMALL | {"intermediate_size": 64}
    saved = cls(cls.config_class(**sizes)).bfloat16()
    saved.get_input_embeddings().weight.data[0] = 1
    saved.save_pretrained(tmp_path)
    dense, model = cls.from_pretrained(tmp_path), load_compressed(tmp_path, cls, embeddings=True)
    assert "embeddings.word_embeddings" in formats(model)
    assert torch.equal(*(own.get_input_embeddings().weight for own in (model, dense)))


@MAY_GROW
def test_a_model_that_clamps_a_weight_as_it_runs():
    sizes = {"intermediate_size": 64, "head_dim": 32, "num_key_value_heads": 2, "laurel_rank": 16}
    sizes |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 32}
    sizes |= {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0]}
    dense = tf.Gemma3nForCausalLM(tf.Gemma3nTextConfig(**SMALL, **sizes, altup_coef_clip=0.01))
    model = hf_sparse.compress_model(copy.deepcopy(dense.bfloat16()), SparseConfig("huffman"))
    name = "model.layers.0.altup.prediction_coefs"
    assert model.get_submodule(name).weight.max() > 0.02
    assert_same_bits(*(own.train()(TOKENS, labels=TOKENS).loss for own in (model, dense)))
    assert name in formats(model) and model.get_submodule(name).weight.max() < 0.011


@pytest.mark.parametrize("side", ["lm_head", "model.embed_tokens"])
def test_a_write_to_an_offloaded_weight_reaches_the_tied_one(side, twins):
    dense, model = twins("tied_llama")
    outputs(accelerate.cpu_offload(model, "cpu"))
    for own in (dense, model):
        with align_module_device(layer := own.get_submodule(side)):
            layer.weight.data.mul_(2)
    for _ in range(2):
        assert_same_bits(outputs(model), outputs(dense))


def test_a_write_that_the_offloading_parent_would_undo_raises(twins):
    dense, model = twins("llama")
    accelerate.cpu_offload(model, "cpu", preload_module_classes=["LlamaMLP"])
    with (
        align_module_device(mlp := model.model.layers[0].mlp),
        pytest.raises(RuntimeError, match="preload"),
    ):
        mlp.up_proj.weight.data.mul_(2)
    assert_same_bits(outputs(model), outputs(dense))


def test_one_module_in_the_places_of_several_tied_ones(twins, tmp_path):
    dense, model = twins("t5")
    for own in (dense, model):
        own.set_input_embeddings(nn.Embedding.from_pretrained(own.shared.weight * 2))
    assert_alike_also_when_saved(model, dense, tmp_path)


def test_what_learns_is_as_in_the_dense_model_after_resizing_and_restoring():
    dense = tf.PhiForCausalLM(tf.PhiConfig(**SMALL, intermediate_size=64)).bfloat16()
    model = hf_sparse.compress_model(copy.deepcopy(dense), SparseConfig(embeddings=True))
    for own in (dense, model):
        own.model.layers.requires_grad_(False)
        own.resize_token_embeddings(100)
    learning = ([p.requires_grad for p in own.parameters()] for own in (dense, model.dequantize()))
    assert next(learning) == next(learning)


def test_widening_the_vectors_leaves_the_compressed_weights(twins):
    model = twins("llama")[1]
    for parameter in model.parameters():
        if parameter.ndim == 1 and parameter.is_floating_point():
            parameter.data = parameter.data.float()
    assert model.get_submodule(QUERY).weight.dtype == torch.bfloat16


@torch.no_grad()
def test_exporting_a_model_that_reads_its_weights(twins):
    dense, model = twins("mamba")
    model.config.use_cache = False
    assert_same_bits(torch.export.export(Logits(model), (TOKENS,)).module()(TOKENS), outputs(dense))


@pytest.mark.parametrize("architecture", ["tied_llama", "gpt2", "gpt_oss"])
def test_the_class_of_a_dispatched_layer_can_change(architecture, twins):
    dense, model = twins(architecture)
    accelerate.dispatch_model(
        model, {name: "cpu" for name, _ in model.named_children()}, force_hooks=True
    )
    accelerate.hooks.attach_execution_device_hook(model, "cpu")
    assert_same_bits(outputs(model.dequantize()), outputs(dense))
    hf_sparse.compress_model(model, SparseConfig(embeddings=True))
    assert model.lm_head._old_forward.__func__ is type(model.lm_head).forward
    assert_same_bits(outputs(model), outputs(dense))


@pytest.mark.parametrize("whole", [None, ["Sequential"]])
def test_offloading_a_layer_that_is_used_twice(whole):
    layer = nn.Linear(64, 64)
    dense = nn.ModuleDict({"a": nn.Sequential(layer, nn.Linear(64, 64)), "b": nn.Sequential(layer)})
    model = hf_sparse.compress_model(copy.deepcopy(dense.bfloat16()), SparseConfig(embeddings=True))
    accelerate.cpu_offload(model, "cpu", preload_module_classes=whole)
    x = torch.randn(3, 64).bfloat16()
    assert formats(model)
    assert_same_bits(model.b(model.a(x)), dense.b(dense.a(x)))


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens).logits


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("matmul", ["exact", "fused"])
@torch.no_grad()
def test_tracing_and_exporting_work_and_onnx_names_the_remedy(matmul, twins, tmp_path):
    loading = {"attn_implementation": "eager"}
    model = Logits(twins("masked_bert", matmul=matmul, loading=loading)[1]).eval()
    for made in (torch.jit.trace(model, TOKENS), torch.export.export(model, (TOKENS,)).module()):
        torch.testing.assert_close(
            made(TOKENS + 1), model(TOKENS + 1), rtol=0, atol=0.02 * (matmul == "fused")
        )
    pytest.importorskip("onnx")
    with pytest.raises(RuntimeError, match=r"ONNX.*dequantize\(\)"):
        torch.onnx.export(model, (TOKENS,), tmp_path / "model.onnx", dynamo=False)
