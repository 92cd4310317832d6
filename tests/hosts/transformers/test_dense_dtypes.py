"""Each tensor gets the dtype and the bits that a dense load with the same arguments gives it."""

import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse import SparseConfig
from hf_sparse.nn.slots import compressed_slots
from tests.support.models import ALL_ARCHITECTURES, build, edit_config, edit_tensors, outputs
from tests.support.tensors import assert_same_bits

SIZES = ALL_ARCHITECTURES["llama"][1] | {"num_hidden_layers": 1}


class MixedLlama(tf.LlamaForCausalLM):
    """It has every way of asking for another dtype than the model's."""

    _keep_in_fp32_modules = ["up_proj", "input_layernorm"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = ["o_proj", "lm_head"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.gate_proj.float()
        self.model.register_buffer("gains", torch.rand(8, dtype=torch.float32))
        self.model.register_buffer("table", torch.arange(8))


def assert_same_tensors(model, dense):
    found = model.state_dict() | {n: s.weight + 0 for n, s in compressed_slots(model).items()}
    for name, expected in dense.state_dict().items():
        assert found[name].dtype == expected.dtype, name
        assert torch.equal(found[name], expected), name


@pytest.mark.filterwarnings("ignore:.*larger than dense")
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("is_tied", [False, True])
def test_modules_and_buffers_of_other_dtypes(is_tied, dtype, tmp_path):
    MixedLlama(tf.LlamaConfig(**SIZES, tie_word_embeddings=is_tied)).save_pretrained(tmp_path / "a")
    edit_config(tmp_path / "a", lambda config: config.update(dtype="bfloat16"))
    edit_tensors(tmp_path / "a", lambda t: t.update({"model.table": t["model.table"].int()}))
    dense = MixedLlama.from_pretrained(tmp_path / "a", dtype=dtype)
    assert dense.model.layers[0].mlp.gate_proj.weight.dtype == torch.float32
    settings = SparseConfig("bitmask", embeddings=True)
    model = MixedLlama.from_pretrained(tmp_path / "a", dtype=dtype, quantization_config=settings)
    assert_same_tensors(model, dense)

    model.save_pretrained(tmp_path / "saved")
    dense.save_pretrained(tmp_path / "b")
    for again in (None, torch.bfloat16, torch.float32):
        pair = (MixedLlama.from_pretrained(tmp_path / name, dtype=again) for name in ("saved", "b"))
        assert_same_tensors(*pair)


@pytest.fixture(scope="module")
def hunyuan(tmp_path_factory):
    """Its router is built as float32, and its experts are merged as they load."""
    folder = tmp_path_factory.mktemp("hunyuan")
    config = tf.HunYuanMoEV1Config(**SIZES, head_dim=32, num_experts=4, moe_topk=2)
    tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("route", ["on the fly", "saved", "compress", "--dtype", "foreign"])
def test_a_float32_router_on_every_route(route, hunyuan, run, tmp_path):
    folder, settings = tmp_path / "result", {}
    if route == "on the fly":
        folder, settings = hunyuan, {"quantization_config": SparseConfig()}
    elif route == "saved":
        hf_sparse.load(hunyuan, quantization_config=SparseConfig()).save_pretrained(folder)
    elif route == "foreign":
        run("compress", hunyuan, tmp_path / "pruned", "--prune", "2:4")
        run("export", tmp_path / "pruned", folder, "--to", "compressed-tensors")
        run("decompress", tmp_path / "pruned", hunyuan := tmp_path / "dense")
    else:
        run("compress", hunyuan, folder, *(["--dtype", "bfloat16"] * (route == "--dtype")))
    arguments = [{}, {"dtype": torch.bfloat16}]
    if route != "on the fly":  # Dense float32 weights would not be compressed.
        arguments += [{"dtype": torch.float32}, {"torch_dtype": torch.float16}]
    for given in arguments:
        model = hf_sparse.load(folder, **settings, **given)
        dense = tf.AutoModelForCausalLM.from_pretrained(hunyuan, **given)
        assert compressed_slots(model)
        assert_same_tensors(model, dense)
        assert_same_bits(outputs(model), outputs(dense))


@pytest.mark.parametrize("method", ["half", "float"])
def test_a_cast_by_name_is_not_refused(method, hunyuan):
    model = getattr(hf_sparse.load(hunyuan, quantization_config=SparseConfig()), method)()
    assert compressed_slots(model)
    assert_same_tensors(model, getattr(hf_sparse.load(hunyuan), method)())


def test_a_config_may_copy_its_own_setting_into_ours():
    config = tf.DeepseekV4Config(expert_dtype="fp4", quantization_config=SparseConfig().to_dict())
    assert SparseConfig.from_dict(config.quantization_config).to_dict() == SparseConfig().to_dict()


@pytest.mark.parametrize("architecture", ["tied_llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("is_loaded_so", [False, True])
def test_a_cast_to_fewer_bits_rounds_and_shrinks(architecture, is_loaded_so, tmp_path):
    (built := build(architecture, torch.float32)).save_pretrained(tmp_path / "dense")

    def load(name, **options):
        return type(built).from_pretrained(tmp_path / name, **options)

    settings = SparseConfig(embeddings=True)
    load("dense", quantization_config=settings).save_pretrained(tmp_path / "saved")
    model = load("saved", dtype=torch.bfloat16) if is_loaded_so else load("saved").bfloat16()
    direct = load("dense", dtype=torch.bfloat16, quantization_config=settings)
    assert model.get_memory_footprint() <= direct.get_memory_footprint()
    model.save_pretrained(tmp_path / "narrow")
    dense = load("dense").bfloat16().float()
    assert_same_tensors(load("narrow", dtype=torch.float32), dense)
    assert_same_tensors(model.float(), dense)


def test_one_float32_token_does_not_depend_on_where_the_file_holds_a_weight(tmp_path):
    dense, token = build("llama", torch.float32), torch.tensor([[5]])
    hf_sparse.compress_model(build("llama", torch.float32)).save_pretrained(tmp_path)
    saved = (tmp_path / "model.safetensors").read_bytes()
    length = int.from_bytes(saved[:8], "little")
    for padding in (4, 8):  # At least one of these leaves the head off a multiple of 16.
        header = (length + padding).to_bytes(8, "little") + saved[8 : 8 + length] + b" " * padding
        (tmp_path / "model.safetensors").write_bytes(header + saved[8 + length :])
        assert_same_bits(hf_sparse.load(tmp_path)(token).logits, dense(token).logits)
