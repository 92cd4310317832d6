"""What `hf-sparse compress` writes has the source's tensors, so the loader renames and merges."""

import re
import shutil

import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse.formats import CompressedTensor
from tests.support.files import contents
from tests.support.foreign import assert_same_model, read_folder, write_folder
from tests.support.models import (
    ALL_ARCHITECTURES,
    edit_tensors,
    formats,
    load_compressed,
    model_class,
    outputs,
)
from tests.support.tensors import assert_same_bits


@pytest.fixture
def convert(run, tmp_path):
    def converted(source, *flags):
        run("compress", source, tmp_path / "small", *flags)
        return tmp_path / "small"

    return converted


@pytest.mark.parametrize("flags", [[], ["--embeddings"]], ids=str)
@pytest.mark.parametrize("architecture", ALL_ARCHITECTURES)
def test_it_loads_as_its_source_does_and_comes_back(
    architecture, flags, checkpoint, convert, run, tmp_path
):
    cls, source = model_class(architecture), checkpoint(architecture)
    small, dense = convert(source, *flags), cls.from_pretrained(source)
    model, info = cls.from_pretrained(small, output_loading_info=True)
    assert not any(info.values())
    assert formats(model) == formats(load_compressed(source, cls, embeddings=bool(flags)))
    assert_same_model(model, dense)
    model.save_pretrained(tmp_path / "saved")
    for found in (model, cls.from_pretrained(tmp_path / "saved")):
        assert_same_bits(outputs(found), outputs(cls.from_pretrained(source)))
    run("verify", tmp_path / "saved", "--against", small)
    run("decompress", small, tmp_path / "back")
    assert contents(tmp_path / "back") == contents(source)


@pytest.mark.parametrize("architecture", ["gemma3", "vit", "gpt2", "granite_moe"])
def test_a_weight_that_only_changes_its_name_is_not_decoded(
    architecture, checkpoint, convert, monkeypatch
):
    small = convert(checkpoint(architecture))
    with monkeypatch.context() as patch:
        patch.delattr(CompressedTensor, "decompress")
        model = tf.AutoModel.from_pretrained(small)
    saved = {name.removesuffix(".weight") for name in read_folder(small)[0]}
    assert formats(model).keys() - saved
    assert_same_model(model.base_model, _with_the_new_parts_of(model, checkpoint(architecture)))


def _with_the_new_parts_of(model, source):
    dense, info = tf.AutoModel.from_pretrained(source, output_loading_info=True)
    dense.load_state_dict({n: model.state_dict()[n] for n in info["missing_keys"]}, strict=False)
    return dense


@pytest.mark.parametrize("architecture", ["llama", "wide_mixtral", "nomic_bert"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_another_dtype_gives_what_it_gives_the_source(architecture, dtype, checkpoint, convert):
    model = hf_sparse.load(convert(checkpoint(architecture)), dtype=dtype)
    assert len(formats(model)) == ALL_ARCHITECTURES[architecture][2]
    assert_same_model(model, hf_sparse.load(checkpoint(architecture), dtype=dtype))


@pytest.mark.parametrize(
    ("architecture", "pattern"), [("wide_mixtral", "gate.weight"), ("mamba", "A_log")]
)
def test_float32_parts_of_a_bfloat16_model(architecture, pattern, checkpoint, convert, tmp_path):
    source = shutil.copytree(checkpoint(architecture), tmp_path / "source")
    wide = {n: t.float() * 1.001 for n, t in read_folder(source)[0].items() if pattern in n}
    edit_tensors(source, lambda held: held.update(wide))
    small = convert(source)
    for name, tensor in wide.items():
        assert_same_bits(hf_sparse.load_file(small / "model.safetensors")[name], tensor)
    for dtype in ("auto", torch.float32):
        assert_same_model(hf_sparse.load(small, dtype=dtype), hf_sparse.load(source, dtype=dtype))


@pytest.mark.parametrize("architecture", ["tied_llama", "wide_mixtral", "gpt_oss"])
def test_offloading_to_disk(architecture, checkpoint, convert, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "lm_head", "model.layers.0"], "disk")
    places |= dict.fromkeys(["model.layers.1", "model.norm", "model.rotary_emb"], "cpu")
    small = convert(checkpoint(architecture), "--embeddings", "--max-shard-size", "200KB")
    model = hf_sparse.load(small, device_map=places, offload_folder=tmp_path / "offloaded")
    assert formats(model).items() >= formats(hf_sparse.load(small)).items()
    assert_same_bits(outputs(model), outputs(hf_sparse.load(checkpoint(architecture))))


@pytest.mark.parametrize("architecture", ["wide_mixtral", "nomic_bert", "gpt_oss", "gpt2"])
def test_pruning_a_file_gives_what_pruning_a_load_does(architecture, checkpoint, convert):
    source, cls = checkpoint(architecture), model_class(architecture)
    expected = load_compressed(source, cls, prune=0.5).dequantize()
    assert_same_model(hf_sparse.load(convert(source, "--prune", "0.5")), expected)


@pytest.mark.parametrize("architecture", ["granite_moe", "gemma3"])
def test_the_commands_read_what_save_pretrained_wrote(architecture, checkpoint, run, tmp_path):
    source = checkpoint(architecture)
    load_compressed(source, model_class(architecture)).save_pretrained(tmp_path / "saved")
    run("verify", tmp_path / "saved", "--against", source)
    run("decompress", tmp_path / "saved", tmp_path / "back")
    assert read_folder(tmp_path / "back")[0].keys() == read_folder(source)[0].keys()
    assert_same_model(hf_sparse.load(tmp_path / "back"), hf_sparse.load(source))


def test_the_names_that_transformers_4_needs_survive(checkpoint, convert, run, tmp_path):
    tensors, config = read_folder(checkpoint("gemma3"))
    old = r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model."
    tensors = {re.sub(*old, name): tensor for name, tensor in tensors.items()}
    wanted = {name for name in tensors if ".vision_model." in name}
    source = write_folder(tmp_path / "source", tensors, config)
    small = convert(source, "--prune", "2:4", "--ignore", "re:.*vision_tower")
    run("decompress", small, tmp_path / "back")
    run("export", small, tmp_path / "theirs", "--to", "compressed-tensors")
    for folder in ("back", "theirs"):
        assert wanted and wanted <= read_folder(tmp_path / folder)[0].keys()
