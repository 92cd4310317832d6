"""A damaged checkpoint of ours raises CheckpointError, with the file, the tensor and the remedy."""

import json
import os
import shutil
from contextlib import nullcontext

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import hf_sparse
from hf_sparse import CheckpointError, limits
from hf_sparse.checkpoint.names import TABLE
from hf_sparse.formats import Stored
from hf_sparse.matching import matches_regex
from tests.support.foreign import read_folder, write_folder
from tests.support.fuzzing import Fuzzer, reseal, run_kernels
from tests.support.marks import MAY_GROW
from tests.support.models import (
    PRUNING,
    QUERY,
    edit_config,
    edit_tensors,
    load_compressed,
    outputs,
    run_python,
)
from tests.support.tensors import assert_same_bits, sections_of

NORM, RAW = "model.norm.weight", f"{QUERY}.weight_raw"
KEY_RAW = RAW.replace("q_proj", "k_proj")


@pytest.fixture
def saved(checkpoint, tmp_path):
    load_compressed(checkpoint()).save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def tensors_with(change):
    return lambda folder: edit_tensors(folder, change)


def flip(name):
    return tensors_with(lambda t: t[name].view(torch.uint8).view(-1)[8].bitwise_xor_(1))


def query_sections(tensors, model):
    """Views of the tensors in a file that `model` was saved to."""
    held = Stored.describing(model.get_submodule(QUERY).compressed)
    return sections_of(held.holding({p: tensors[f"{QUERY}.weight_{p}"] for p in held.parts}))


def entry_with(**fields):
    def change(config):
        config["quantization_config"]["manifest"]["weights"][f"{QUERY}.weight"].update(fields)

    return lambda folder: edit_config(folder, change)


def cut(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-5000])


def lose_a_shard(folder):
    tensors, config = read_folder(folder)
    (folder / "model.safetensors").unlink()
    (write_folder(folder, tensors, config, shards=2) / "1.safetensors").unlink()


FILE = "model.safetensors"
DAMAGE = {
    "a payload's bit": (flip(RAW), FILE, QUERY),
    "a dense tensor's bit": (flip(NORM), FILE, NORM),
    "the table's bit": (flip(TABLE), FILE, TABLE),
    "no table": (tensors_with(lambda t: t.pop(TABLE)), FILE, TABLE),
    "a cut file": (cut, FILE, "model.embed_tokens"),
    "a missing shard": (lose_a_shard, "1.safetensors", "which holds"),
    "a missing payload": (tensors_with(lambda t: t.pop(RAW)), FILE, QUERY),
    "a missing dense tensor": (tensors_with(lambda t: t.pop(NORM)), FILE, NORM),
    "swapped": (
        tensors_with(lambda t: t.update({RAW: t[KEY_RAW], KEY_RAW: t[RAW]})),
        FILE,
        "k_proj",
    ),
    "relabelled": (
        tensors_with(lambda t: t.update({NORM: t[NORM].view(torch.float16)})),
        FILE,
        NORM,
    ),
    "a layer's shape": (
        lambda f: edit_config(f, lambda c: c.update(intermediate_size=8)),
        "config.json",
        "_proj",
    ),
    "a dense shape": (
        lambda f: edit_config(f, lambda c: c.update(vocab_size=8)),
        "config.json",
        "weight",
    ),
    "a newer version": (entry_with(version=3), "config.json", QUERY),
    "a newer key": (entry_with(rotated=True), "config.json", QUERY),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_one_kind_of_error_that_says_where_and_what_to_do(case, saved, fails, tmp_path):
    damage, *named = DAMAGE[case]
    damage(saved)
    offloaded = {
        "device_map": {"model": "disk", "lm_head": "cpu"},
        "offload_folder": tmp_path / "o",
    }
    told = [fails("verify", saved), fails("decompress", saved, tmp_path / "out")]
    for load, options in (
        (hf_sparse.load, {}),
        (tf.AutoModelForCausalLM.from_pretrained, offloaded),
    ):
        with pytest.raises(CheckpointError) as error:
            load(saved, **options)
        told.append(str(error.value))
    for message in told:
        assert all(name in message for name in named), message
        assert any(remedy in message for remedy in ("again", "Upgrade", "Use the config"))


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"num_hidden_layers": 3}, "asks for model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"tie_word_embeddings": False}, "asks for lm_head.weight"),
    ],
)
def test_a_config_with_other_layers_than_the_files(change, told, checkpoint, fails, tmp_path):
    load_compressed(checkpoint("tied_llama")).save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(change))
    for load in (hf_sparse.load, tf.AutoModelForCausalLM.from_pretrained):
        with pytest.raises(CheckpointError, match=told):
            load(tmp_path)
    assert "config.json" in fails("inspect", tmp_path)
    is_random = told.startswith("asks for")
    with pytest.warns(hf_sparse.SparseWarning, match="random") if is_random else nullcontext():
        assert outputs(hf_sparse.load(tmp_path, ignore_mismatched_sizes=True)).isfinite().all()


@pytest.mark.parametrize(
    "damage",
    [
        lambda index: index.write_text(index.read_text()[:300]),
        lambda index: index.write_text(index.read_text().replace("metadata", "metadatc")),
        lambda index: index.unlink(),
    ],
    ids=["cut", "a bit", "gone"],
)
def test_a_damaged_index(damage, checkpoint, fails, tmp_path):
    load_compressed(checkpoint()).save_pretrained(tmp_path, max_shard_size="50KB")
    damage(tmp_path / f"{FILE}.index.json")
    assert FILE in fails("verify", tmp_path)
    with pytest.raises(CheckpointError, match=FILE):
        hf_sparse.load(tmp_path)


def test_an_argument_may_leave_the_pooler_out(checkpoint, tmp_path):
    model = load_compressed(checkpoint("bert"), tf.AutoModel)
    model.save_pretrained(tmp_path)
    smaller = hf_sparse.load(tmp_path, add_pooling_layer=False)
    smaller.save_pretrained(tmp_path / "smaller")
    for found in (smaller, hf_sparse.load(tmp_path / "smaller")):
        assert_same_bits(outputs(found), outputs(model))


def test_a_weight_is_its_payloads_and_not_its_guard(saved, tmp_path):
    tensors, config = read_folder(saved)
    del tensors[f"{QUERY}.weight"]
    reseal(tensors, config)
    found = hf_sparse.load(write_folder(tmp_path / "bare", tensors, config))
    assert_same_bits(outputs(found), outputs(hf_sparse.load(saved)))


def test_an_old_file_never_hides_newer_shards(saved, checkpoint):
    model = load_compressed(checkpoint())
    old = (saved / "model.safetensors").read_bytes()
    model.save_pretrained(saved, max_shard_size="50KB")
    (saved / "model.safetensors").write_bytes(old)
    with pytest.raises(CheckpointError, match="two models"):
        tf.AutoModelForCausalLM.from_pretrained(saved)
    for shard in saved.glob("model-*"):  # Earlier releases deleted these, and left their index.
        shard.unlink()
    assert_same_bits(outputs(hf_sparse.load(saved)), outputs(model))


@pytest.mark.parametrize("part", [{"n_layer": 10**7}, {"vision_config": {"depth": 10**7}}])
def test_layers_are_limited_under_any_name(part, saved):
    edit_config(saved, lambda config: config.update(part))
    with pytest.raises(CheckpointError, match="Layers in the config.json"):
        hf_sparse.load(saved)


@MAY_GROW
def test_the_manifest_is_part_of_the_checksum(checkpoint, tmp_path):
    load_compressed(checkpoint(), format="bitmask").save_pretrained(tmp_path)
    entry_with(dtype="float16")(tmp_path)
    with pytest.raises(CheckpointError, match="fails its checksum"):
        hf_sparse.load(tmp_path)


def test_only_the_caller_can_skip_the_checksums_and_never_the_structure(saved):
    flip(NORM)(saved)
    edit_config(saved, lambda config: config["quantization_config"].update(verify=["unverified"]))
    with pytest.raises(CheckpointError, match="checksum"):
        hf_sparse.load(saved)
    model = hf_sparse.load(saved, verify=False)
    assert outputs(model).isfinite().all()
    edit_tensors(saved, lambda tensors: query_sections(tensors, model)["tier_bases"].fill_(2**40))
    with pytest.raises(CheckpointError, match="index does not fit"):
        hf_sparse.load(saved, verify=False)


@pytest.mark.parametrize(
    ("format", "part", "index", "value"),
    [
        ("huffman", "tier_offsets", -1, 30000),
        ("huffman", "tier_bases", 0, -1),
        ("huffman", "table", 0, -1),
        ("huffman", "table", 1, 7 << 24),
        ("huffman", "first", slice(None), -1),
        ("huffman", "tail", slice(30, None), -1),
        ("huffman", "tail", 0, -1),
        ("fixed12", "escape_starts", 0, 9),
        ("bitmask", "mask", slice(None), 255),
        ("bitmask", "offsets", -1, -1),
        ("2:4", "positions", 5, 0x45),
        ("2:4+huffman", "tier_offsets", 1, 0),
        ("bitmask+huffman", "bases", 0, 2**62),
    ],
)
def test_a_right_checksum_does_not_excuse_a_wrong_structure(
    format, part, index, value, checkpoint, tmp_path
):
    model = load_compressed(checkpoint(), format=format, prune=PRUNING[format])
    model.save_pretrained(tmp_path / "a")
    tensors, config = read_folder(tmp_path / "a")
    query_sections(tensors, model)[part].view(-1)[index] = value
    reseal(tensors, config)
    with pytest.raises(CheckpointError, match=f"Cannot load {QUERY}.weight from .*: its "):
        hf_sparse.load(write_folder(tmp_path / "b", tensors, config))
    with pytest.raises(RuntimeError, match=f"Cannot load {QUERY}.weight: its "):
        model.load_state_dict(tensors)


@pytest.mark.parametrize("architecture", ["tied_llama", "mixtral", "gemma3"])
def test_checksums_follow_save_pretraineds_options(architecture, checkpoint, tmp_path):
    config = hf_sparse.SparseConfig(embeddings=True)
    model = hf_sparse.load(checkpoint(architecture), quantization_config=config)
    model.save_pretrained(tmp_path, save_original_format=False, max_shard_size="20KB")
    assert_same_bits(outputs(hf_sparse.load(tmp_path)), outputs(model))


@pytest.mark.parametrize("outside", ["../elsewhere.safetensors", "{tmp}/elsewhere.safetensors"])
def test_an_index_leads_nowhere_outside_its_folder(outside, saved, fails, tmp_path):
    places = dict.fromkeys(load_file(saved / FILE), outside.format(tmp=tmp_path))
    shutil.move(saved / FILE, tmp_path / "elsewhere.safetensors")
    (saved / f"{FILE}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    assert "elsewhere" in fails("inspect", saved)
    with pytest.raises((CheckpointError, ValueError), match="elsewhere"):
        tf.AutoModelForCausalLM.from_pretrained(saved)


@pytest.mark.parametrize("limit", ["JSON_BYTES", "TENSORS", "WEIGHTS_IN_A_TENSOR", "LAYERS"])
def test_limits(limit, saved, monkeypatch):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(CheckpointError, match="at most 1\\."):
        hf_sparse.load(saved)


@pytest.mark.parametrize("pattern", ["a" * 10001, "(a|aa)+$", "(a{9999}){9999}", "("], ids=len)
def test_patterns_from_a_checkpoint_cannot_hang(pattern, monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.05)
    with pytest.raises(CheckpointError, match="config.json"):
        matches_regex(pattern, "a" * 80 + "!", whole=True)


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    return Fuzzer(tmp_path_factory.mktemp("fuzz"))


def test_seeded_mutations(fuzzer):
    for seed in range(400):
        fuzzer.attempt(seed, whole_model=seed % 20 == 0)
    assert len(fuzzer.outcomes) == 3 and fuzzer.outcomes["refused"] > 200


@pytest.mark.slow
def test_many_mutations_under_numbas_bounds_checks(tmp_path):
    env = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    result = run_python("-m", "tests.support.fuzzing", 10000, env=env)
    assert result.returncode == 0 and "refused" in result.stdout, result.stderr


@pytest.mark.gpu
@pytest.mark.compiled
def test_accepted_mutants_keep_the_triton_kernels_in_bounds(fuzzer, monkeypatch):
    ran, device = 0, "cuda" if torch.cuda.is_available() else "cpu"
    for seed in range(1000):
        if (folder := fuzzer.attempt(seed)) and "manifest" in (folder / "config.json").read_text():
            model = hf_sparse.load(folder).to(device)
            with monkeypatch.context() as patch:
                patch.setenv("HF_SPARSE_BACKEND", "triton")
                run_kernels(model)
            ran += 1
    assert ran > 50
