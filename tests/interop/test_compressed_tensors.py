import copy

import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse import CheckpointError, FormatError, SparseConfig, SparseWarning
from hf_sparse.interop.compressed_tensors.settings import find_settings
from hf_sparse.pruning.observers import matrix_of
from tests.support.foreign import assert_same_model, read_folder, sparse_parts, write_folder
from tests.support.models import QUERY, build, edit_config, edit_tensors, formats, outputs
from tests.support.tensors import assert_same_bits

LAYERS = 14


def pruned(architecture, sparsity, folder, dtype=torch.bfloat16):
    model = build(architecture, dtype)
    names = hf_sparse.prune(model, "magnitude", sparsity, progress=False).pruned
    model.save_pretrained(folder / "dense")
    return model, names, *read_folder(folder / "dense")


def spelled(spelling, format):
    sparsity = {"sparsity_config": {"format": format, "targets": None}}
    if spelling == "quantization_config":
        sparsity["quant_method"] = "compressed-tensors"
    return sparsity if spelling == "sparsity_config" else {spelling: sparsity}


@pytest.mark.parametrize("architecture", ["tied_llama", "odd_llama", "gpt2", "bert"])
@pytest.mark.parametrize(
    "spelling", ["sparsity_config", "compression_config", "quantization_config"]
)
def test_old_writers_compress_every_tensor(spelling, architecture, tmp_path):
    dense, names, tensors, config = pruned(architecture, 0.6, tmp_path)
    parts = {k: v for key, t in tensors.items() for k, v in sparse_parts(key, t).items()}
    folder = write_folder(tmp_path / "ct", parts, config | spelled(spelling, "sparse-bitmask"), 3)
    model = hf_sparse.load(folder)
    assert_same_model(model, dense)
    assert {formats(model)[name] for name in names} == {"bitmask+huffman"}
    model.save_pretrained(tmp_path / "ours")
    assert "sparsity_config" not in (tmp_path / "ours/config.json").read_text()
    assert_same_bits(outputs(type(dense).from_pretrained(tmp_path / "ours")), outputs(dense))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", ["sparse-bitmask", "sparse-24-bitmask", "dense"])
def test_new_writers_compress_the_layers(format, dtype, tmp_path):
    dense, names, tensors, config = pruned("llama", "1:4", tmp_path, dtype)
    for name in names if format != "dense" else ():
        tensors |= sparse_parts(name, tensors.pop(f"{name}.weight"), "24" in format)
    del config["dtype"]
    folder = write_folder(tmp_path / "ct", tensors, config | spelled("quantization_config", format))
    model = hf_sparse.load(folder)
    assert_same_model(model, dense)
    assert len(formats(model)) == LAYERS


def test_groups_that_cross_the_ends_of_rows(tmp_path):
    dense = tf.LlamaForCausalLM(
        tf.LlamaConfig(**build("llama").config.to_dict() | {"intermediate_size": 130})
    )
    name = "model.layers.0.mlp.down_proj"
    dense.bfloat16().get_submodule(name).weight.data.view(-1, 4)[:, 1:3] = 0
    dense.save_pretrained(tmp_path / "dense")
    tensors, config = read_folder(tmp_path / "dense")
    tensors |= sparse_parts(name, tensors.pop(f"{name}.weight"), two_four=True)
    config |= spelled("quantization_config", "sparse-24-bitmask")
    assert_same_model(hf_sparse.load(write_folder(tmp_path / "ct", tensors, config)), dense)


SCHEMES = {
    "fp8 by channel": {"type": "float", "strategy": "channel"},
    "fp8 by tensor": {"type": "float", "strategy": "tensor"},
    "fp8 by block": {"type": "float", "strategy": "block", "block_structure": [48, 48]},
    "int8 by group": {"type": "int", "strategy": "group", "group_size": 16},
    "asymmetric int8": {"type": "int", "strategy": "channel", "symmetric": False},
}


def quantized(folder, scheme, architecture="llama", format="sparse-24-bitmask", activations=None):
    """The files' tensors and config, and the model that the library dequantizes them to."""
    library = pytest.importorskip("compressed_tensors.quantization")
    weights = {"num_bits": 8, "symmetric": True, **SCHEMES[scheme]}
    dense, names, tensors, config = pruned(architecture, "2:4", folder)
    for name in names:
        layer, weight = dense.get_submodule(name), tensors.pop(f"{name}.weight")
        rows, cols = weight.shape
        grids = {"channel": (rows, 1), "tensor": (1,), "group": (rows, cols // 16)}
        grid = grids.get(weights["strategy"], (-(-rows // 48), -(-cols // 48)))
        codes = weight * 1000 + (weight == 0) * (name == QUERY and format == "dense")
        codes = codes.to(torch.int8 if weights["type"] == "int" else torch.float8_e4m3fn)
        scale = tensors[f"{name}.weight_scale"] = ((torch.rand(grid) + 1) / 1000).bfloat16()
        zero = None if weights["symmetric"] else torch.randint(-3, 4, grid, dtype=torch.int8)
        tensors |= {} if zero is None else {f"{name}.weight_zero_point": zero}
        tensors |= {f"{name}.input_scale": torch.ones(1)} if activations else {}
        is_plain = format == "dense"
        tensors |= (
            {f"{name}.weight": codes} if is_plain else sparse_parts(name, codes, "24" in format)
        )
        layer.weight.data = library.dequantize(
            codes, scale, zero, library.QuantizationArgs(**weights)
        )
    config |= spelled("quantization_config", format)
    weights |= {"observer": "one that has since been removed", "dynamic": False}
    group = {"targets": ["Linear", "Conv1D"], "weights": weights, "input_activations": activations}
    outer = {"config_groups": {"group_0": group}, "format": f"{weights['type']}-quantized"}
    config["quantization_config"] |= outer
    return dense, tensors, config


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("architecture", "format"),
    [("llama", "sparse-24-bitmask"), ("llama", "dense"), ("gpt2", "sparse-bitmask")],
)
def test_8_bit_weights_stay_8_bit(architecture, format, scheme, run, tmp_path):
    dense, tensors, config = quantized(tmp_path, scheme, architecture, format)
    model = hf_sparse.load(write_folder(tmp_path / "ct", tensors, config, shards=2))
    model.save_pretrained(tmp_path / "ours")
    for found in (model, hf_sparse.load(tmp_path / "ours")):
        assert_same_model(found, dense, by_value=True)
        assert_same_bits(outputs(found), outputs(dense))
        layers = hf_sparse.report(found).compressed_layers
        assert {layer.dtype for layer in layers} <= {"int8", "float8_e4m3fn"}
        assert hf_sparse.report(found).bits_per_weight < 7
    if format == "dense":
        assert formats(model)[QUERY] == ("huffman" if scheme.startswith("fp8") else "plain")
    assert "plain" not in formats(model).values() or format == "dense"
    assert_same_model(hf_sparse.load(tmp_path / "ct", dequantize=True), dense, by_value=True)
    run("verify", tmp_path / "ours")


def test_8_bit_layers_on_each_backend_and_backwards(device, tmp_path):
    dense, tensors, config = quantized(tmp_path, "fp8 by channel")
    model = hf_sparse.load(write_folder(tmp_path / "ct", tensors, config), device_map=device)
    x = torch.randn(3, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    results = [m.get_submodule(QUERY)(x) for m in (model, dense.to(device))]
    assert_same_bits(*results)
    assert_same_bits(*(torch.autograd.grad(result.sum(), x)[0] for result in results))


def test_what_the_user_is_told_about_8_bit_weights(tmp_path):
    dense, tensors, config = quantized(tmp_path, "fp8 by tensor", activations={"num_bits": 8})
    folder = write_folder(tmp_path / "ct", tensors, config)
    with pytest.warns(SparseWarning) as told:
        outputs(hf_sparse.load(folder))
    assert [str(warning.message)[:40] for warning in told] == [
        "hf_sparse: activations are not quantized"
    ]

    with pytest.warns(SparseWarning) as told:
        model = hf_sparse.load(
            folder, quantization_config=SparseConfig(ignore=QUERY, matmul="fused")
        )
    assert f"1 8-bit weights were dequantized, first {QUERY}" in str(told[1].message)
    assert "13 layers run exact" in str(told[2].message)
    assert_same_bits(matrix_of(model.get_submodule(QUERY)), matrix_of(dense.get_submodule(QUERY)))
    for settings in (SparseConfig(prune=0.9), SparseConfig("fixed12")):
        with pytest.warns(SparseWarning), pytest.raises(FormatError, match="8-bit"):
            hf_sparse.load(folder, quantization_config=settings)


def outer(**settings):
    return lambda _, config: config["quantization_config"].update(settings)


def scheme(**settings):
    return lambda _, c: c["quantization_config"]["config_groups"]["group_0"]["weights"].update(
        settings
    )


def part(name, change):
    return lambda tensors, _: tensors.update(
        {f"{QUERY}.{name}": change(tensors.get(f"{QUERY}.{name}"))}
    )


def without(*names):
    return lambda tensors, _: [tensors.pop(f"{QUERY}.{name}") for name in names]


DAMAGE = [
    (outer(format="marlin-24"), "cannot read compressed-tensors' marlin-24"),
    (outer(format="pack-quantized"), "pack-quantized"),
    (outer(sparsity_config={"format": "sparse-csr"}), "sparse-csr"),
    (outer(transform_config={"config_groups": {}}), "transform_config"),
    (outer(config_groups=["Linear"]), "damaged"),
    (outer(config_groups={}), "lacks its weight_scale"),
    (scheme(strategy="tensor"), "tensor scheme needs"),
    (scheme(strategy="sideways"), "damaged"),
    (scheme(symmetric=False), "lacks its weight_zero_point"),
    *((without(name), f"lacks {QUERY}.{name}") for name in ("shape", "compressed", "bitmask")),
    (without("weight_scale"), "lacks its weight_scale"),
    (without("shape", "compressed", "bitmask", "weight_scale"), f"lacks {QUERY}.weight"),
    (part("weight_g_idx", lambda _: torch.arange(64)), "activation order"),
    (part("row_offsets", lambda _: torch.arange(64)), "holds .*row_offsets"),
    (part("weight", lambda _: torch.ones(64, 64)), "twice"),
    (part("shape", lambda shape: shape * 2), "but its shape is"),
    (part("compressed", lambda values: values[1:]), "2048 bits set, for 2016 values"),
    (part("compressed", lambda values: values.half()), "no 8-bit matrix"),
    (part("bitmask", lambda mask: mask.fill_(0x0F)), "two bits set in every four"),
    (lambda _, config: config.update(vocab_size=97), "config.json asks for"),
]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return quantized(tmp_path_factory.mktemp("ct"), "fp8 by channel")[1:]


@pytest.mark.parametrize(("damage", "message"), DAMAGE, ids=[message for _, message in DAMAGE])
def test_damage_is_an_error(damage, message, sound, tmp_path):
    tensors, config = copy.deepcopy(sound)
    damage(tensors, config)
    with pytest.raises(CheckpointError, match=message):
        hf_sparse.load(write_folder(tmp_path, tensors, config))


def test_damage_to_an_unstructured_mask_or_to_the_shards(tmp_path):
    _, _, tensors, config = pruned("odd_llama", 0.5, tmp_path)
    name = "model.layers.0.mlp.down_proj"
    tensors |= sparse_parts(name, tensors.pop(f"{name}.weight"))
    config |= spelled("sparsity_config", "sparse-bitmask")
    for key, message in (("row_offsets", "row_offsets disagree"), ("bitmask", "past the end")):
        damaged = tensors | {f"{name}.{key}": tensors[f"{name}.{key}"] | 0x80}
        with pytest.raises(CheckpointError, match=message):
            hf_sparse.load(write_folder(tmp_path / key, damaged, config))
    (write_folder(tmp_path / "shards", tensors, config, 2) / "1.safetensors").unlink()
    with pytest.raises(CheckpointError, match="lacks the file 1.safetensors"):
        hf_sparse.load(tmp_path / "shards")


def test_the_tensors_names_are_enough_without_the_settings(tmp_path):
    dense, _, tensors, config = pruned("llama", 0.5, tmp_path)
    tensors |= sparse_parts(QUERY, tensors.pop(f"{QUERY}.weight"))
    assert_same_model(hf_sparse.load(write_folder(tmp_path / "ct", tensors, config)), dense)


def test_our_own_checkpoint_of_8_bit_weights_is_checked(sound, tmp_path):
    model = hf_sparse.load(write_folder(tmp_path / "ct", *sound))
    model.save_pretrained(tmp_path / "a")
    edit_tensors(tmp_path / "a", lambda tensors: tensors.pop(f"{QUERY}.weight_scales"))
    with pytest.raises(CheckpointError, match="its scales is missing"):
        hf_sparse.load(tmp_path / "a")
    model.save_pretrained(tmp_path / "b")
    entries = lambda c: c["quantization_config"]["manifest"]["weights"]  # noqa: E731
    edit_config(tmp_path / "b", lambda config: entries(config)[f"{QUERY}.weight"].pop("scaling"))
    with pytest.raises(CheckpointError, match=QUERY):
        hf_sparse.load(tmp_path / "b")


def test_integers_are_not_taken_for_weights(tmp_path):
    _, _, tensors, config = pruned("llama", 0.5, tmp_path)
    tensors |= sparse_parts(QUERY, tensors.pop(f"{QUERY}.weight").view(torch.int16))
    with pytest.raises(CheckpointError, match="int16.*where floats belong"):
        hf_sparse.load(write_folder(tmp_path / "ct", tensors, config))


def test_a_quantized_head_is_no_longer_tied(tmp_path):
    _, tensors, config = quantized(tmp_path, "fp8 by tensor", "tied_llama")
    codes = (tensors["model.embed_tokens.weight"] * 1000).to(torch.float8_e4m3fn)
    tensors |= {"lm_head.weight": codes, "lm_head.weight_scale": torch.tensor([1e-3]).bfloat16()}
    model = hf_sparse.load(write_folder(tmp_path / "ct", tensors, config))
    assert_same_bits(
        model.lm_head.weight.clone(), codes.bfloat16() * tensors["lm_head.weight_scale"]
    )
    assert_same_bits(model.model.embed_tokens.weight.clone(), tensors["model.embed_tokens.weight"])


def test_quantized_models_without_sparsity_that_we_cannot_read_are_left_to_transformers(sound):
    settings = {**sound[1]["quantization_config"], "sparsity_config": {}}
    assert find_settings({"quantization_config": settings}).groups
    for change in ({"format": "pack-quantized"}, {"quantization_status": "frozen"}):
        assert find_settings({"quantization_config": settings | change}) is None
