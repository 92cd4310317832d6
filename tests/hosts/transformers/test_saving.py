"""A save leaves the old model or the new, and what it leaves loads."""

import errno
import inspect
import json
import os

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import WeightRenaming

import hf_sparse
from hf_sparse import CheckpointError, SparseConfig
from hf_sparse.checkpoint.checksums import pack_json
from hf_sparse.checkpoint.names import NOTICE, TABLE
from hf_sparse.hosts.transformers import save
from tests.support.models import QUERY, build, formats, load_compressed, model_class, outputs
from tests.support.steps import before_each_step, is_tidy, visible
from tests.support.tensors import assert_same_bits

LM = tf.AutoModelForCausalLM
SHARDS, WHOLE = {"max_shard_size": "60KB"}, {}


@pytest.fixture
def write(checkpoint, run, tmp_path):
    """Makes the folder that a test saves over."""

    def folder_of(kind, layout=WHOLE):
        folder, flags = tmp_path / "model", ["--max-shard-size", "60KB"] * bool(layout)
        if kind == "command":
            run("compress", checkpoint(), folder, *flags)
        elif kind == "dfloat11":
            run("export", checkpoint(), folder, "--to", "dfloat11")
        else:
            model = build("llama") if kind == "dense" else load_compressed(checkpoint())
            model.save_pretrained(folder, **layout)
        (folder / "notes.txt").write_text("mine")
        return folder

    return folder_of


def changed(model):
    model.model.norm.weight.data = model.model.norm.weight.data * 2
    return model


LOADS = {
    "compressing": load_compressed,
    "as it is": hf_sparse.load,
    "dequantize()": lambda folder: hf_sparse.load(folder).dequantize(),
    "dequantize=True": lambda folder: hf_sparse.load(folder, dequantize=True),
}


@pytest.mark.parametrize(
    ("kind", "before", "load", "after"),
    [
        ("dense", WHOLE, "compressing", SHARDS),
        ("dense", SHARDS, "compressing", WHOLE),
        ("saved", SHARDS, "as it is", SHARDS),
        ("saved", WHOLE, "dequantize()", SHARDS),
        ("command", SHARDS, "as it is", WHOLE),
        ("command", WHOLE, "dequantize=True", WHOLE),
        ("dfloat11", WHOLE, "dequantize=True", WHOLE),
    ],
)
def test_at_every_step_the_folder_holds_the_old_model_or_the_new(
    kind, before, load, after, write, monkeypatch, tmp_path
):
    folder = write(kind, before)
    model, old, seen = changed(LOADS[load](folder)), visible(folder), []
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda: seen.append(visible(folder)))
        model.save_pretrained(folder, **after)
    new = visible(folder)
    assert all(state in (old, new) for state in seen) and old in seen and new in seen
    assert_same_bits(outputs(LM.from_pretrained(folder)), outputs(model))

    model.save_pretrained(tmp_path / "fresh", **after)
    card = new.pop("README.md", None)
    assert new == visible(tmp_path / "fresh") | {"notes.txt": b"mine"} and is_tidy(folder)
    assert (card is not None) == (kind == "command" and load == "as it is")


def test_a_full_disk_leaves_the_folder_as_it_was(write, monkeypatch):
    folder = write("dense", SHARDS)
    model, old, written = load_compressed(folder), visible(folder), []

    def write_two(tensors, path, **options):
        if len(written) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(save_file(tensors, path, **options))

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", write_two)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(folder, max_shard_size="50KB")
    assert visible(folder) == old and is_tidy(folder)


def test_a_save_that_would_not_load_replaces_nothing(write, monkeypatch):
    folder = write("dense")
    model, old = load_compressed(folder), visible(folder)
    monkeypatch.setattr(save, "make_table", lambda *args: pack_json({}))
    with pytest.raises(CheckpointError, match="would not load, so nothing was replaced"):
        model.save_pretrained(folder)
    assert visible(folder) == old


def test_other_models_and_other_ranks_take_transformers_own_route(
    checkpoint, monkeypatch, tmp_path
):
    compressed = load_compressed(checkpoint())
    monkeypatch.setattr(os, "fsync", None)
    build("llama").save_pretrained(tmp_path / "dense")
    compressed.save_pretrained(tmp_path / "idle", is_main_process=False)
    assert "model.safetensors" in visible(tmp_path / "dense") and not visible(tmp_path / "idle")


@pytest.mark.parametrize("kind", ["dense", "saved", "command"])
def test_variants_that_share_a_config_all_load(kind, write, checkpoint):
    folder = write(kind, SHARDS)
    models = {None: LM.from_pretrained(checkpoint())}
    for variant, model, layout in [
        ("pruned", load_compressed(checkpoint(), prune="2:4"), SHARDS),
        ("plain", changed(load_compressed(checkpoint()).dequantize()), WHOLE),
        (None, load_compressed(checkpoint(), prune=0.5), WHOLE),
        ("pruned", load_compressed(checkpoint(), prune=0.7), WHOLE),
        (None, load_compressed(checkpoint()).dequantize(), SHARDS),
    ]:
        model.save_pretrained(folder, variant=variant, **layout)
        models[variant] = model
        for name, expected in models.items():
            assert_same_bits(outputs(LM.from_pretrained(folder, variant=name)), outputs(expected))
    assert_same_bits(outputs(hf_sparse.load(folder)), outputs(models[None]))
    assert NOTICE not in (folder / "config.json").read_text()


def test_weights_that_the_model_never_read_outlast_a_save_over_them(write):
    folder = write("dense", SHARDS)
    save_file({"draft.weight": torch.randn(8, 8)}, folder / "draft.safetensors")
    index = json.loads((path := folder / "model.safetensors.index.json").read_text())
    index["weight_map"]["draft.weight"] = "draft.safetensors"
    path.write_text(json.dumps(index))
    model, old = load_compressed(folder), visible(folder)
    model.save_pretrained(folder)
    assert visible(folder)["draft.safetensors"] == old["draft.safetensors"] and not path.exists()
    assert_same_bits(outputs(hf_sparse.load(folder)), outputs(model))


def test_the_listing_stays_true_beside_a_new_variant(write, checkpoint, run, tmp_path):
    model = changed(hf_sparse.load(folder := write("command")))
    for length in (7, 9):
        model.generation_config.max_new_tokens = length
        model.save_pretrained(folder, variant="v2")
        assert "3 files have their recorded SHA-256" in "".join(run("verify", folder))
    run("decompress", folder, tmp_path / "back")
    assert visible(checkpoint()).items() <= visible(tmp_path / "back").items()
    (folder / "generation_config.json").write_text("{}")
    assert "generation_config.json" in "".join(run("verify", folder, status=1))


@pytest.mark.parametrize("kind", ["dense", "saved", "command"])
def test_a_model_that_is_offloaded_to_the_old_files_goes_on_with_the_new(kind, write, tmp_path):
    folder = write(kind, SHARDS)
    places = dict.fromkeys(["model.embed_tokens", "model.layers", "model.norm"], "disk")
    places |= {"model.rotary_emb": "cpu", "lm_head": "cpu"}
    options = {"quantization_config": SparseConfig()} if kind == "dense" else {}
    model = hf_sparse.load(folder, device_map=places, offload_folder=tmp_path / "disk", **options)
    expected, old = outputs(model), visible(folder)
    with pytest.warns(UserWarning, match="offloaded modules"):
        with pytest.raises(ValueError, match="is offloaded to a file.*another folder"):
            model.save_pretrained(folder, state_dict=model.state_dict())
        assert visible(folder) == old
        for layout in (WHOLE, SHARDS):
            model.save_pretrained(folder, **layout)
            assert_same_bits(outputs(model), expected)
    assert_same_bits(outputs(hf_sparse.load(folder)), expected)


@pytest.mark.parametrize("route", ["from_config", "shared", "tower"])
def test_a_dense_model_saves_no_manifest_that_its_config_came_with(route, checkpoint, tmp_path):
    architecture = "gemma3" if route == "tower" else "llama"
    cls = model_class(architecture)
    compressed = load_compressed(checkpoint(architecture), cls)
    if route == "tower":
        compressed.model.language_model.save_pretrained(tmp_path / "tower")
        del compressed.config.quantization_config
    compressed.config.save_pretrained(tmp_path / "config")
    config = (
        compressed.config
        if route == "shared"
        else tf.AutoConfig.from_pretrained(tmp_path / "config")
    )
    dense = cls._from_config(config).eval()
    dense.save_pretrained(tmp_path / "dense")
    assert "hf_sparse" not in (tmp_path / "dense/config.json").read_text()
    assert_same_bits(outputs(cls.from_pretrained(tmp_path / "dense")), outputs(dense))
    assert route != "shared" or compressed.config.quantization_config.manifest


@pytest.mark.parametrize("part", ["model.layers.1", "model"])
@pytest.mark.parametrize("architecture", ["tied_llama", "mixtral"])
def test_a_dense_model_saves_its_compressed_part(architecture, part, checkpoint, tmp_path):
    model = LM.from_pretrained(checkpoint(architecture))
    expected = outputs(model)
    hf_sparse.compress_model(model.get_submodule(part))
    model.save_pretrained(tmp_path)
    reloaded = LM.from_pretrained(tmp_path)
    assert (
        formats(reloaded) == formats(model) != {} and getattr(model, "hf_quantizer", None) is None
    )
    assert_same_bits(outputs(reloaded), expected)


@pytest.mark.parametrize("renaming", [(r"^outer\.(.+)", r"\1"), ("SUMS", "checksums")], ids=str)
def test_a_models_renamings_leave_the_bookkeeping_alone(renaming, checkpoint, tmp_path):
    model = load_compressed(checkpoint())
    model._weight_conversions = [WeightRenaming(*renaming)]
    model.save_pretrained(tmp_path)
    assert {NOTICE, TABLE} <= load_file(tmp_path / "model.safetensors").keys()
    reloaded = LM.from_pretrained(tmp_path, key_mapping=dict([renaming]))
    assert_same_bits(outputs(reloaded), outputs(model))


def test_a_table_that_an_earlier_release_saved_under_a_prefix_is_found(checkpoint, tmp_path):
    model, renaming = load_compressed(checkpoint()), (r"^outer\.(.+)", r"\1")
    model._weight_conversions = [WeightRenaming(*renaming)]
    inspect.unwrap(type(model).save_pretrained)(model, tmp_path)
    assert f"outer.{TABLE}" in load_file(tmp_path / "model.safetensors")
    reloaded = LM.from_pretrained(tmp_path, key_mapping=dict([renaming]))
    assert_same_bits(outputs(reloaded), outputs(model))


def test_adapters_save_alone_and_never_as_part_of_their_base(write, tmp_path):
    peft = pytest.importorskip("peft")
    old, lora = visible(folder := write("saved")), peft.LoraConfig(target_modules=["q_proj"])
    (model := hf_sparse.load(folder)).add_adapter(lora)
    model.save_pretrained(tmp_path / "adapter")
    assert all("lora" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    peft.get_peft_model(model := hf_sparse.load(folder), lora)
    with pytest.raises(ValueError, match=r"would not load.*merge_and_unload\(\)"):
        model.save_pretrained(folder)
    assert visible(folder) == old


@pytest.mark.parametrize("architecture", ["llama", "nomic_bert", "mixtral"])
def test_dense_weights_in_a_given_state_are_saved(architecture, checkpoint, tmp_path):
    cls, source = model_class(architecture), checkpoint(architecture)
    dense = cls.from_pretrained(source)
    for parameter in dense.parameters():
        parameter.data = parameter.data * 1.5
    load_compressed(source, cls).save_pretrained(tmp_path, state_dict=dense.state_dict())
    assert_same_bits(outputs(cls.from_pretrained(tmp_path)), outputs(dense))
    assert load_file(tmp_path / "model.safetensors").keys() - {TABLE} == set(
        load_file(source / "model.safetensors")
    )


def test_a_given_state_that_would_not_load_is_refused(checkpoint, tmp_path):
    model = load_compressed(checkpoint(), embeddings=True)
    state, other = model.state_dict(), load_compressed(checkpoint(), format="fixed12").state_dict()
    with pytest.raises(ValueError, match=f"lacks {QUERY}.weight"):
        model.save_pretrained(tmp_path, state_dict={k: state[k] for k in state if QUERY not in k})
    with pytest.raises(ValueError, match=f"does not hold {QUERY}.weight as the model does now"):
        model.save_pretrained(
            tmp_path, state_dict=state | {k: other[k] for k in other if QUERY in k}
        )
    assert not any(tmp_path.iterdir())
    model.save_pretrained(tmp_path, state_dict={k: state[k] for k in state if "lm_head" not in k})
    assert_same_bits(outputs(tf.AutoModel.from_pretrained(tmp_path)), outputs(model.model))


def test_a_weight_is_saved_in_the_format_that_it_has_now(checkpoint, tmp_path):
    model = load_compressed(checkpoint())
    slot = hf_sparse.nn.slots.Slot(model.get_submodule(QUERY))
    slot.replace(hf_sparse.compress(slot.stored.decompress() * torch.eye(64).bfloat16(), "bitmask"))
    model.save_pretrained(tmp_path)
    reloaded = LM.from_pretrained(tmp_path)
    assert formats(reloaded)[QUERY] == "bitmask"
    assert_same_bits(outputs(reloaded), outputs(model))
