import json

import numpy as np
import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse import CheckpointError, FormatError, SparseConfig
from hf_sparse.checkpoint.tensors import Lazy
from hf_sparse.formats import Spec
from hf_sparse.interop.dfloat11.unit import PARTS, Geometry, Unit, encode_unit
from tests.support.foreign import assert_same_model, dfloat11_unit, read_folder, write_folder
from tests.support.models import QUERY, build, formats, outputs
from tests.support.tensors import assert_same_bits, normal

BLOCK = "model.layers.0"
MEMBERS = ["mlp.up_proj", "self_attn.v_proj", "mlp.gate_proj", "self_attn.q_proj"]


def decoded(parts, weights, geometry=Geometry()):  # noqa: B008
    lazy = [Lazy(Spec(t.dtype, tuple(t.shape)), lambda t=t: t) for t in parts.values()]
    unit = Unit("u", lazy, geometry, [weight.numel() for weight in weights])
    return [unit.member(i).view(weight.shape) for i, weight in enumerate(weights)]


def with_exponents(exponents):
    bits = torch.as_tensor(exponents) << 7 | torch.randint(1 << 16, (len(exponents),)) & 0x807F
    return bits.to(torch.int16).view(torch.bfloat16)


UNITS = {
    "normal": lambda: [normal((100, 300)), normal((1, 1)), normal((3, 7)), normal((90, 400))],
    "one value": lambda: [torch.ones(70000, dtype=torch.bfloat16)],
    "every exponent": lambda: [with_exponents(torch.arange(24000) % 240)],
    "many long codes": lambda: [with_exponents([*range(240)] * 9 + [3, 4] * 3000)],
    "rare exponents": lambda: [
        with_exponents([e for e in range(20) for _ in range(2**e // 8 + 1)])
    ],
    "a whole block": lambda: [with_exponents([1, 2, 3, 4] * 4096)],
}


@pytest.mark.parametrize("case", UNITS)
def test_a_unit_round_trips_within_their_kernels_limits(case):
    weights = UNITS[case]()
    parts = encode_unit({str(i): weight for i, weight in enumerate(weights)})
    for found, expected in zip(decoded(parts, weights), weights, strict=True):
        assert_same_bits(found, expected)
    blocks, firsts = -(-len(parts["encoded_exponent"]) // 4096), parts["output_positions"]
    assert (len(parts["gaps"]), len(firsts)) == (320 * blocks, 4 * blocks + 4)
    assert len(parts["luts"]) <= 18 and 2052 + 2 * firsts.view(torch.int32).diff().max() < 49152


def test_every_windows_gap_is_its_first_code():
    """Our reader needs only one gap a block, but their kernel needs all."""
    weight = normal((50, 999))
    parts = {name: part.numpy() for name, part in encode_unit({"w": weight}).items()}
    lengths = parts["luts"][-1][(weight.view(torch.int16) >> 7 & 0xFF).flatten()].astype(int)
    starts = lengths.cumsum() - lengths
    bounds = np.arange(0, starts[-1] + 1, 64)
    gaps = np.unpackbits(parts["gaps"]).reshape(-1, 5) @ (16, 8, 4, 2, 1)
    assert (gaps[: len(bounds)] == starts[np.searchsorted(starts, bounds)] - bounds).all()


@pytest.mark.parametrize("count", range(150, 182))
def test_deep_codes_wherever_the_stream_ends(count):
    """With blocks this small, some streams end in a block in which no code starts."""
    torch.manual_seed(count)
    weights = [with_exponents(torch.randint(100, 132, (size,))) for size in (count, 3, 70)]
    parts = dfloat11_unit("u", weights, window=32, per_block=1)
    for found, expected in zip(decoded(parts, weights, Geometry(4, 1)), weights, strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("value", [float("inf"), float("nan"), 2.0**113])
def test_exponents_that_collide_with_pointers_are_not_written(value):
    with pytest.raises(FormatError, match="second has weights.*table pointers"):
        encode_unit({"first": normal((2, 2)), "second": torch.tensor([value]).bfloat16()})


@pytest.fixture(scope="module")
def theirs(checkpoint):
    """One file, deep codes, members out of order, and dots that are not escaped."""
    tensors, config = read_folder(checkpoint())
    units = {"lm_head": ["lm_head"], BLOCK: [f"{BLOCK}.{member}" for member in MEMBERS]}
    for unit, layers in units.items():
        tensors |= dfloat11_unit(unit, [tensors.pop(f"{layer}.weight") for layer in layers])
    settings = {"version": "0.2.0", "threads_per_block": [512], "bytes_per_thread": 8}
    settings["pattern_dict"] = {"lm_head": ["ignored"], "model.layers.\\d+": MEMBERS}
    return tensors, config, {"dfloat11_config": settings}


def test_it_loads_compressed_and_saves_as_ours(theirs, tmp_path):
    tensors, config, settings = theirs
    model = hf_sparse.load(write_folder(tmp_path / "df11", tensors, config | settings))
    assert_same_model(model, build("llama"))
    assert formats(model)[QUERY] == "huffman" and model.name_or_path == str(tmp_path / "df11")
    model.save_pretrained(tmp_path / "ours")
    assert "dfloat11" not in (tmp_path / "ours/config.json").read_text()
    reloaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_same_bits(outputs(reloaded), outputs(build("llama")))


def test_it_takes_loads_arguments(theirs, tmp_path):
    tensors, config, settings = theirs
    folder = write_folder(tmp_path, tensors, config | settings | {"dtype": "float32"})
    dense = hf_sparse.load(folder, dequantize=True)
    assert not formats(dense) and dense.dtype == torch.bfloat16
    fast = hf_sparse.load(folder, quantization_config=SparseConfig("fixed12"), matmul="fused")
    assert (fast.get_submodule(QUERY).format, fast.get_submodule(QUERY).matmul) == (
        "fixed12",
        "fused",
    )
    assert_same_model(hf_sparse.load(folder, tf.AutoModel), build("llama").model)
    classifier = hf_sparse.load(folder, tf.AutoModelForSequenceClassification, num_labels=3)
    assert classifier.score.out_features == 3


def test_a_config_without_an_architecture_needs_the_base(theirs, dense, run, fails, tmp_path):
    tensors, _, settings = theirs
    folder = write_folder(tmp_path / "df11", tensors, settings)
    with pytest.raises(CheckpointError, match="config=.*--base"):
        hf_sparse.load(folder)
    for source in (folder, folder / "model.safetensors"):
        for config in (dense, build("llama").config):
            assert_same_model(hf_sparse.load(source, config=config), build("llama"))
    assert "--base" in fails("inspect", folder)
    assert run("generate", folder, "w7", "--base", dense, "--max-new-tokens", 2).out.strip()
    run("compress", folder, tmp_path / "ours", "--base", dense)
    run("verify", tmp_path / "ours", "--against", dense)
    assert (tmp_path / "ours/tokenizer.json").exists()


def test_without_any_config_the_order_of_members_must_be_given(theirs, tmp_path):
    tensors, config, settings = theirs
    folder = write_folder(tmp_path, tensors, None)
    with pytest.raises(CheckpointError, match="in what order.*pattern_dict"):
        hf_sparse.load(folder, config=tf.LlamaConfig(**config))
    model = hf_sparse.load(folder, config=tf.LlamaConfig(**config, **settings))
    assert_same_model(model, build("llama"))


def test_names_that_transformers_has_since_changed(run, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    text = {**sizes, "vocab_size": 96, "num_key_value_heads": 1, "head_dim": 16}
    config = tf.Gemma3Config(text_config=text, vision_config={**sizes, "image_size": 32})
    model = tf.Gemma3ForConditionalGeneration(config).bfloat16()
    model.save_pretrained(tmp_path / "dense")
    run("export", tmp_path / "dense", tmp_path / "df11", "--to", "dfloat11")
    assert (tmp_path / "df11/language_model_model_layers_0.safetensors").exists()
    assert_same_model(hf_sparse.load(tmp_path / "df11"), model)


def flip(part, index=-1, bit=1):
    return lambda tensors, _: tensors[f"{BLOCK}.{part}"].view(-1)[index].bitwise_xor_(bit)


def cut(part):
    return lambda tensors, _: tensors.update({f"{BLOCK}.{part}": tensors[f"{BLOCK}.{part}"][:-1]})


DAMAGE = [
    *((lambda t, _, p=part: t.pop(f"{BLOCK}.{p}"), f"lacks {BLOCK}.{part}") for part in PARTS),
    *((cut(part), f"nit {BLOCK}") for part in PARTS),
    (flip("luts"), "collide with its table pointers"),
    (flip("luts", 0, 8), "does not decode"),
    (flip("gaps", 320, 0x10), "does not decode"),
    (flip("output_positions", 4), "does not decode"),
    (flip("split_positions"), "the config gives"),
    (lambda t, _: t[f"{BLOCK}.encoded_exponent"][:50].fill_(255), "does not decode"),
    (lambda t, _: [t.pop(f"{BLOCK}.{part}") for part in PARTS], f"lacks {BLOCK}"),
    (lambda t, _: t.pop("model.norm.weight"), "lacks model.norm.weight"),
    (lambda t, _: t.update({f"{QUERY}.weight": normal((64, 64))}), "twice"),
    (lambda t, _: t.update(stray=torch.ones(1)), "holds stray"),
    (lambda _, config: config.update(num_hidden_layers=1), "holds model.layers.1"),
    (lambda _, config: config.update(intermediate_size=128), "the config gives"),
    (lambda _, config: config.update(dfloat11_config={"pattern_dict": {"(": []}}), "damaged"),
    (lambda _, config: config.pop("dfloat11_config"), "pattern_dict"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE, ids=[message for _, message in DAMAGE])
def test_damage_is_an_error(damage, message, theirs, tmp_path):
    tensors, config = {name: t.clone() for name, t in theirs[0].items()}, theirs[1] | theirs[2]
    damage(tensors, config)
    with pytest.raises(CheckpointError, match=message):
        hf_sparse.load(write_folder(tmp_path, tensors, config))


@pytest.mark.parametrize("has_config", [True, False])
def test_pickles_are_refused_unopened(has_config, theirs, fails, tmp_path):
    (tmp_path / "layer_0.pkl").write_bytes(b"not even a pickle")
    if has_config:
        (tmp_path / "config.json").write_text(json.dumps(theirs[1]))
    assert "DFloat11 0.1's pickles" in fails("inspect", tmp_path)
