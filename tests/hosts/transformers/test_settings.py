"""What each `SparseConfig` argument selects, and what the user is told."""

import json

import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse import FormatError, SparseConfig, SparseWarning, report
from hf_sparse.matching import matches
from tests.support.models import (
    QUERY,
    build,
    formats,
    load_compressed,
    model_class,
    notes,
    outputs,
    prune_like,
)
from tests.support.tensors import assert_same_bits, fitted

KEY = QUERY.replace("q_proj", "k_proj")


def test_auto_chooses_for_each_layer(tmp_path):
    dense = build("llama")
    layers = dense.model.layers[0].self_attn
    layers.q_proj.weight.data = fitted("2:4", layers.q_proj.weight.data)
    layers.k_proj.weight.data = fitted("bitmask", layers.k_proj.weight.data, 0.3)
    layers.v_proj.weight.data.zero_()
    layers.o_proj.weight.data *= 2.0 ** torch.randint(-100, 100, (64, 64))
    dense.save_pretrained(tmp_path / "dense")
    model = load_compressed(tmp_path / "dense")
    assert list(formats(model).values())[:4] == [
        "2:4+huffman",
        "bitmask+huffman",
        "bitmask",
        "huffman",
    ]
    assert notes(model)[QUERY.replace("q_proj", "o_proj")] == "no format is smaller"
    assert notes(model)["lm_head"] == "output head"
    model.save_pretrained(tmp_path / "saved")
    expected = outputs(hf_sparse.load(tmp_path / "dense"))
    assert_same_bits(outputs(hf_sparse.load(tmp_path / "saved")), expected)


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"targets": ["Linear"]}, 14),
        ({"targets": "re:.*mlp"}, 6),
        ({"targets": [QUERY, KEY], "ignore": [KEY]}, 1),
        ({"targets": ["Linear", "lm_head"]}, 15),
        ({"targets": ["re:.*mlp"], "overrides": {QUERY: "huffman"}}, 7),
        ({"ignore": ["lm_head", "model.embed_tokens", r"re:model\.layers\.1\."]}, 7),
    ],
    ids=str,
)
def test_targets_and_ignore(settings, count, checkpoint):
    model = load_compressed(checkpoint(), **settings)
    assert len(formats(model)) == count and all(notes(model).values())
    assert_same_bits(outputs(model), outputs(hf_sparse.load(checkpoint())))


def test_the_first_override_wins_and_ignore_beats_it(checkpoint, tmp_path):
    overrides = {"re:.*q_proj": "huffman", "re:.*attn": "bitmask"}
    model = load_compressed(checkpoint(), prune="2:4", overrides=overrides, ignore=[KEY])
    assert list(formats(model).values())[:4] == ["huffman", "bitmask", "bitmask", "2:4+huffman"]
    assert notes(model)[KEY] == "in ignore"
    model.save_pretrained(tmp_path)
    saved = hf_sparse.load(tmp_path).config.quantization_config
    assert list(saved.overrides.items()) == list(overrides.items())


@pytest.mark.parametrize(
    "settings",
    [{"targets": ["Linear", "q_proj"]}, {"ignore": ["q_proj"]}, {"overrides": {"q_proj": "2:4"}}],
)
def test_a_pattern_that_matches_nothing_warns(settings, checkpoint):
    with pytest.warns(SparseWarning, match=f"'q_proj' in {next(iter(settings))} matches no.*re:"):
        load_compressed(checkpoint(), **settings)


def test_patterns_mean_what_they_do_in_compressed_tensors():
    theirs = pytest.importorskip("compressed_tensors.utils").is_match
    patterns = ["Linear", "Module", "LlamaMLP", "q_proj", QUERY, "re:.*proj", "re:q_proj", "re:lm"]
    for name, module in build("llama").named_modules():
        for pattern in patterns:
            assert matches(pattern, name, module) == theirs(name, module, pattern)


def test_a_tied_head_stays_dense_even_by_name(checkpoint):
    with pytest.warns(SparseWarning, match="lm_head stays dense: tied"):
        model = load_compressed(checkpoint("tied_llama"), targets=["Linear", "lm_head"])
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_custom_linear_class_keeps_its_own_forward(tmp_path):
    config = tf.FalconConfig(
        vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    tf.FalconForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    with pytest.warns(SparseWarning, match="4 layers run exact: FalconLinear multiplies in its"):
        model = load_compressed(tmp_path, matmul="fused")
    assert {layer.route for layer in report(model).compressed_layers} == {"decode"}


@pytest.mark.parametrize("architecture", ["llama", "nomic_bert"])
def test_if_nothing_was_compressed_the_user_is_told_why(architecture, checkpoint, tmp_path):
    cls = model_class(architecture)
    with pytest.warns(SparseWarning, match="nothing was compressed. 14 .*no format holds float64"):
        model = load_compressed(checkpoint(architecture, torch.float64), cls)
    model.save_pretrained(tmp_path)
    assert_same_bits(outputs(cls.from_pretrained(tmp_path)), outputs(model))


def test_huffman_refuses_another_dtype_and_takes_one_that_was_asked_for(checkpoint):
    folder = checkpoint("llama", torch.float64)
    with pytest.raises(FormatError, match="model.layers.0.*not float64.*bfloat16, which rounds"):
        load_compressed(folder, format="huffman")
    model = load_compressed(folder, loading={"dtype": torch.bfloat16}, format="huffman")
    assert_same_bits(outputs(model), outputs(hf_sparse.load(folder, dtype=torch.bfloat16)))


def test_a_layer_that_is_not_2_4_is_named_with_its_first_bad_group(checkpoint):
    with pytest.raises(FormatError, match=f"{QUERY}: .*not 2:4: row 0, group 0"):
        load_compressed(checkpoint(), overrides={QUERY: "2:4"})


def test_prune_spares_heads_is_recorded_and_is_never_applied_again(checkpoint, tmp_path):
    model = load_compressed(checkpoint(), prune=0.25, targets=["Linear", "lm_head"])
    sparsity = {layer.name: layer.sparsity for layer in report(model).layers}
    assert sparsity.pop("lm_head") == 0 and sparsity.pop("model.embed_tokens") < 0.02
    assert set(sparsity.values()) == {0.25}
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["prune"] == 0.25
    config["quantization_config"]["prune"] = 0.9
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_bits(outputs(hf_sparse.load(tmp_path)), outputs(model))


def test_a_pruned_layer_that_stays_dense_is_still_pruned(checkpoint):
    folder = checkpoint("gpt2", torch.float64)
    with pytest.warns(SparseWarning, match="nothing was compressed"):
        model = load_compressed(folder, prune=0.01)
    names = [name for name, note in notes(model).items() if "no format holds" in note]
    assert len(names) == 8
    assert_same_bits(outputs(model), outputs(prune_like(hf_sparse.load(folder), names, 0.01)))


def test_2_4_pruning_reports_the_widths_it_cannot_take(checkpoint):
    with pytest.warns(SparseWarning, match="2 layers were not pruned.*down_proj.*131"):
        model = load_compressed(checkpoint("odd_llama"), prune="2:4")
    assert formats(model)["model.layers.0.mlp.down_proj"] == "huffman"


def test_one_piece_of_a_split_tensor_can_be_ignored(checkpoint):
    cls = model_class("nomic_bert")
    model = load_compressed(checkpoint("nomic_bert"), cls, ignore=["re:.*q_proj"])
    assert len(formats(model)) == 12
    assert_same_bits(outputs(model), outputs(cls.from_pretrained(checkpoint("nomic_bert"))))


def test_a_config_can_be_used_again(checkpoint):
    config = SparseConfig("huffman")
    for architecture in ("llama", "gpt2"):
        assert formats(hf_sparse.load(checkpoint(architecture), quantization_config=config))
    assert config == SparseConfig("huffman") != SparseConfig()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"format": "hufman"}, ValueError, "no format 'hufman'.*'huffman'"),
        ({"overrides": {"x": "3:4"}}, ValueError, "no format '3:4'"),
        ({"overrides": ["x"]}, TypeError, "map patterns to formats"),
        ({"targets": [torch.nn.Linear]}, TypeError, 'names such as "Linear"'),
        ({"ignore": ["re:*mlp"]}, ValueError, "not a regular expression"),
        ({"prune": 50}, ValueError, "from 0 to below 1"),
        ({"prune": True}, ValueError, "from 0 to below 1"),
        ({"prune": "8:4"}, ValueError, '"2:4"'),
        ({"matmul": "fast"}, ValueError, "'exact' or 'fused'"),
        ({"embeddings": "yes"}, TypeError, "True or False"),
        ({"fromat": "huffman"}, TypeError, "fromat"),
    ],
    ids=str,
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        SparseConfig(**settings)


def test_load_says_where_a_setting_belongs(checkpoint):
    with pytest.raises(TypeError, match=r"SparseConfig\(format=\.\.\.\)"):
        hf_sparse.load(checkpoint(), format="fixed12")
