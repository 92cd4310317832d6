"""What a pattern matches, and that one in `ignore` must match something when pruning."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import hf_sparse
from hf_sparse import SparseConfig, SparseWarning, compress_model, prune
from tests.support.mixtures import build_mixture, zeros_in
from tests.support.models import build, load_compressed
from tests.support.tensors import assert_same_bits

ROUTES = ["prune", "prune compressed", "compress_model", "load", "compress", "prune command"]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """Its files have `vision_tower` and `language_model.model` at the top, and it does not."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1}
    config = tf.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": 96, **sizes},
        vision_config={"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
        | sizes,
        image_token_index=95,
    )
    folder = tmp_path_factory.mktemp("llava")
    tf.LlavaForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture
def pruned_by(run, tmp_path):
    def names_of_pruned(route, folder, argument, *patterns):
        choice, out = {argument: patterns}, tmp_path / "out"
        config, flags = SparseConfig(prune="2:4", **choice), [f"--{argument}", *patterns]
        if route in ("prune", "prune compressed"):
            loading = {} if route == "prune" else {"quantization_config": SparseConfig()}
            model = hf_sparse.load(folder, **loading)
            prune(model, "magnitude", "2:4", **choice, progress=False)
        elif route == "compress_model":
            model = compress_model(hf_sparse.load(folder), config)
        elif route == "load":
            model = hf_sparse.load(folder, quantization_config=config)
        elif route == "compress":
            run("compress", folder, out, "--prune", "2:4", *flags)
            model = hf_sparse.load(out)
        else:
            run("prune", folder, out, "--method", "magnitude", "--sparsity", "2:4", *flags)
            model = hf_sparse.load(out)
        weights = (model if route == "prune" else model.dequantize()).state_dict().items()
        return [k for k, w in weights if w.dim() > 1 and ".0." in k and zeros_in(w) >= 0.5]

    return names_of_pruned


@pytest.mark.parametrize("route", ROUTES)
def test_ignore_takes_the_files_names(route, llava, pruned_by):
    pruned = pruned_by(
        route, llava, "ignore", "re:vision_tower.*", "language_model.model.layers.0.mlp"
    )
    assert len(pruned) == 4 and all("language_model.layers.0.self_attn" in k for k in pruned)


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("model.vision_tower", 7),
        ("CLIPVisionModel", 7),
        ("re:.*mlp$", 8),
        # This would match "model", and every name in the files.
        (r"re:(?!model\.language_model\.layers\.0\.mlp\.)", 3),
    ],
)
def test_a_block_in_ignore_covers_its_layers(pattern, count, llava, pruned_by):
    assert len(pruned_by("prune", llava, "ignore", pattern)) == count


def test_a_block_is_no_mere_start_of_a_name():
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(11)))
    assert prune(model, "magnitude", 0.5, ignore="1", progress=False).skipped == {
        "1.0": "in ignore"
    }


def test_a_block_is_covered_without_a_class_too(run, tmp_path):
    save_file(
        {f"{n}.fc.weight": torch.ones(64, 64) for n in ("a", "ab")}, tmp_path / "w.safetensors"
    )
    told = run("compress", tmp_path / "w.safetensors", tmp_path / "o.safetensors", "--ignore", "a")
    stored = load_file(tmp_path / "o.safetensors")
    assert stored["a.fc.weight"].shape == (64, 64) != stored["ab.fc.weight"].shape
    assert "matches no" not in told.err


@pytest.mark.parametrize("route", ["prune", "load"])
@pytest.mark.parametrize(
    ("argument", "patterns", "expected"),
    [
        ("ignore", ["model.layers.0.block_sparse_moe.experts.2.w3"], ["down_proj"]),
        ("targets", ["re:.*w1", "re:.*w3"], ["gate_up_proj"]),
        ("targets", ["re:.*w[12]"], ["down_proj"]),
    ],
)
def test_a_merged_weight_is_pruned_only_if_all_of_it_may_be(
    argument, patterns, expected, route, pruned_by, tmp_path
):
    build_mixture("mixtral", torch.bfloat16).save_pretrained(tmp_path / "dense")
    pruned = pruned_by(route, tmp_path / "dense", argument, *patterns)
    assert [key.rpartition(".")[2] for key in pruned if "experts" in key] == expected


@pytest.mark.parametrize("pattern", ["q_proj", "model.layers.2", "re:.*attention"])
def test_an_unmatched_ignore_stops_pruning(pattern, checkpoint, fails, tmp_path):
    model, config = build("llama"), SparseConfig(prune=0.5, ignore=["lm_head", pattern])
    for attempt in (
        lambda: prune(model, "magnitude", 0.5, ignore=config.ignore),
        lambda: compress_model(model, config),
        lambda: hf_sparse.load(checkpoint(), quantization_config=config),
    ):
        with pytest.raises(ValueError, match="in ignore matches no layer.*Correct the pattern"):
            attempt()
    for key, tensor in build("llama").state_dict().items():
        assert_same_bits(model.state_dict()[key], tensor)
    for name, *flags in (["compress", "--prune"], ["prune", "--method=magnitude", "--sparsity"]):
        told = fails(name, checkpoint(), tmp_path / "out", *flags, "0.5", "--ignore", pattern)
        assert f"{pattern!r} in ignore matches no" in told and not any(tmp_path.iterdir())


def test_without_pruning_it_only_warns(checkpoint):
    with pytest.warns(SparseWarning, match="'typo' in ignore matches no"):
        assert hf_sparse.report(load_compressed(checkpoint(), ignore="typo")).compressed_layers


def test_a_checkpoint_saved_with_an_unmatched_ignore_still_loads(checkpoint, run, tmp_path):
    model = load_compressed(checkpoint(), prune="2:4")
    model.save_pretrained(tmp_path / "old")
    config = json.loads((tmp_path / "old/config.json").read_text())
    config["quantization_config"]["ignore"] = ["typo"]
    (tmp_path / "old/config.json").write_text(json.dumps(config))
    run("compress", tmp_path / "old", tmp_path / "again")
    for folder in ("old", "again"):
        found = hf_sparse.load(tmp_path / folder)
        assert_same_bits(*(own(torch.arange(8)[None]).logits for own in (found, model)))


def test_a_layer_that_is_used_twice_is_ignored_under_either_name():
    layer = torch.nn.Linear(64, 64, dtype=torch.bfloat16)
    model = torch.nn.Sequential(layer, layer, torch.nn.Linear(64, 64, dtype=torch.bfloat16))
    compress_model(model, SparseConfig(prune=0.5, ignore="1"))
    assert [zeros_in(own.weight) >= 0.5 for own in model] == [False, False, True]
