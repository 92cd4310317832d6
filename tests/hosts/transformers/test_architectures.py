"""Each kind of model, with and without its embeddings, against its dense self."""

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import hf_sparse
from hf_sparse import CheckpointError, SparseConfig, report
from hf_sparse.formats import CompressedTensor
from tests.support.foreign import assert_same_model, read_folder, write_folder
from tests.support.models import (
    ALL_ARCHITECTURES,
    PRUNING,
    formats,
    load_compressed,
    model_class,
    notes,
    outputs,
)
from tests.support.tensors import assert_same_bits

EMBEDDING = "model.embed_tokens"
HEADS = {
    "llama": "SequenceClassification",
    "qwen3": "TokenClassification",
    "gemma3": "SequenceClassification",
    "gpt2": "QuestionAnswering",
    "masked_bert": "TokenClassification",
    "t5": "QuestionAnswering",
    "whisper": "SpeechSeq2Seq",
    "vit": "ImageClassification",
    "mamba": "CausalLM",
    "wide_mixtral": "SequenceClassification",
}


@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize("architecture", ALL_ARCHITECTURES)
def test_identical_through_save_reload_and_dequantize(
    architecture, embeddings, checkpoint, run, tmp_path
):
    cls, folder = model_class(architecture), checkpoint(architecture)
    dense, model = cls.from_pretrained(folder), load_compressed(folder, cls, embeddings=embeddings)
    extra = len(formats(model)) - ALL_ARCHITECTURES[architecture][2]
    assert (extra > 0) == (embeddings and architecture != "vit") and extra >= 0
    assert report(model).dense_nbytes == report(dense).nbytes
    model.save_pretrained(tmp_path)
    reloaded, info = cls.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()) and report(reloaded) == report(model)
    files = load_file(tmp_path / "model.safetensors")
    on_disk = sum(tensor.nbytes for name, tensor in files.items() if "checksums" not in name)
    assert on_disk < report(model).nbytes + 100
    run("verify", tmp_path, "--against", folder)
    for found in (model, reloaded):
        found.tie_weights()
        assert_same_bits(outputs(found), outputs(dense))
        assert_same_model(found.dequantize(), dense)
        assert list(dict(found.named_parameters())) == list(dict(dense.named_parameters()))
        found.save_pretrained(tmp_path / "dense")
        assert read_folder(tmp_path / "dense")[0].keys() == read_folder(folder)[0].keys()


@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize("architecture", HEADS)
def test_saved_by_one_class_and_loaded_by_another(architecture, embeddings, checkpoint, tmp_path):
    folder, classes = checkpoint(architecture), [tf.AutoModel, model_class(architecture)]
    classes.append(getattr(tf, f"AutoModelFor{HEADS[architecture]}"))
    for number, saving in enumerate(classes[:2]):
        saved, saved_dense = tmp_path / f"{number}", tmp_path / f"dense{number}"
        load_compressed(folder, saving, embeddings=embeddings).save_pretrained(saved)
        saving.from_pretrained(folder).save_pretrained(saved_dense)
        for loading in classes:
            found, expected = loading.from_pretrained(saved), loading.from_pretrained(saved_dense)
            assert len(formats(found)) >= ALL_ARCHITECTURES[architecture][2] - 1
            new = loading.from_pretrained(saved_dense, output_loading_info=True)[1]["missing_keys"]
            found.load_state_dict({key: expected.state_dict()[key] for key in new}, strict=False)
            assert_same_bits(outputs(found), outputs(expected))


@pytest.mark.parametrize("architecture", ["tied_llama", "gemma3"])
def test_tied_weights_share_one_payload_and_a_lookup_decodes_only_rows(
    architecture, checkpoint, device, monkeypatch
):
    cls, loading = model_class(architecture), {"device_map": device}
    model = load_compressed(checkpoint(architecture), cls, loading, embeddings=True)
    table, dense = model.get_input_embeddings(), cls.from_pretrained(checkpoint(architecture))
    for part, payload in model.lm_head.compressed.payloads.items():
        assert payload is table.stored("weight").payloads[part]
    assert isinstance(table, type(dense.get_input_embeddings())) and "huffman" in repr(table)
    monkeypatch.delattr(CompressedTensor, "decompress")
    for tokens in (torch.tensor([[95, 0], [7, 7]]), torch.tensor(3).int(), torch.arange(0)):
        assert_same_bits(table(tokens.to(device)), dense.get_input_embeddings()(tokens))


def test_a_lookup_refuses_what_the_dense_one_does(checkpoint):
    table = load_compressed(checkpoint(), embeddings=True).get_input_embeddings()
    for token in (96, -1):
        with pytest.raises(IndexError, match="out of range"):
            table(torch.tensor([1, token]))
    with pytest.raises(RuntimeError, match="int64 or int32"):
        table(torch.ones(1))


@pytest.mark.parametrize("format", PRUNING)
def test_embeddings_are_never_pruned(format, checkpoint):
    settings = {"format": format, "prune": PRUNING[format]}
    model = load_compressed(checkpoint(), embeddings=True, **settings)
    assert len(formats(model)) == 16
    assert_same_bits(outputs(model), outputs(load_compressed(checkpoint(), **settings)))


def test_ignoring_either_tied_weight_leaves_both_dense(checkpoint):
    model = load_compressed(checkpoint("tied_llama"), embeddings=True, ignore="lm_head")
    assert notes(model)[EMBEDDING] == "tied to another weight"
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("kept", ["both", "head", "different"])
def test_files_that_hold_the_head_of_a_tied_model(kept, checkpoint, tmp_path):
    tensors, config = read_folder(checkpoint("tied_llama"))
    tensors["lm_head.weight"] = tensors[f"{EMBEDDING}.weight"] + (kept == "different")
    if kept == "head":
        del tensors[f"{EMBEDDING}.weight"]
    write_folder(tmp_path, tensors, config)
    model = load_compressed(tmp_path, embeddings=True)
    assert len(formats(model)) == 15 + (kept == "different")
    assert_same_bits(outputs(model), outputs(hf_sparse.load(tmp_path)))


def test_compressed_embeddings_of_a_foreign_checkpoint_stay_compressed(dense, run, tmp_path):
    run("export", dense, tmp_path / "df11", "--to", "dfloat11")
    assert len(formats(hf_sparse.load(tmp_path / "df11"))) == 16
    assert "16 of 16" in run("compress", tmp_path / "df11", tmp_path / "a").out
    assert "14 of 16" in run("compress", tmp_path / "df11", tmp_path / "b", "--no-embeddings").out


def test_a_saved_model_is_not_untied(checkpoint, tmp_path):
    load_compressed(checkpoint("tied_llama"), embeddings=True).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="If it was tied"):
        hf_sparse.load(tmp_path, tie_word_embeddings=False, ignore_mismatched_sizes=True)


def test_a_saved_head_outlasts_a_tie_as_it_does_when_dense(checkpoint, tmp_path):
    load_compressed(checkpoint(), embeddings=True).save_pretrained(tmp_path)
    found, dense = (hf_sparse.load(f, tie_word_embeddings=True) for f in (tmp_path, checkpoint()))
    assert_same_bits(outputs(found), outputs(dense))


def test_named_weights_that_differ_cannot_share_a_payload(checkpoint):
    with pytest.raises(CheckpointError, match="they differ.*embeddings=True"):
        load_compressed(
            checkpoint(), loading={"tie_word_embeddings": True}, targets=["lm_head", EMBEDDING]
        )


@pytest.mark.parametrize("compressed", [(True, False), (False, True), (True, True)], ids=str)
def test_a_dense_model_with_compressed_parts_reloads(compressed, checkpoint, tmp_path):
    def joined(encoder, decoder):
        parts = {}
        for side, cls, wanted in (
            ("encoder", tf.BertModel, encoder),
            ("decoder", tf.BertLMHeadModel, decoder),
        ):
            torch.manual_seed(0)
            options = dict.fromkeys(("is_decoder", "add_cross_attention"), side == "decoder")
            options |= {"quantization_config": SparseConfig()} if wanted else {}
            parts[side] = cls.from_pretrained(checkpoint("masked_bert"), **options)
        return tf.EncoderDecoderModel(**parts).eval()

    model = joined(*compressed)
    model.save_pretrained(tmp_path / "a")
    hf_sparse.load(tmp_path / "a").save_pretrained(tmp_path / "b")
    for reloaded in (hf_sparse.load(tmp_path / "a"), hf_sparse.load(tmp_path / "b")):
        assert formats(reloaded) == formats(model) != {}
        assert_same_bits(outputs(reloaded), outputs(model))


def test_saving_one_tower_does_not_spoil_saving_the_whole(checkpoint, tmp_path):
    model = load_compressed(checkpoint("gemma3"), model_class("gemma3"))
    model.model.language_model.save_pretrained(tmp_path / "tower")
    model.save_pretrained(tmp_path / "whole")
    assert len(formats(hf_sparse.load(tmp_path / "tower"))) == 14
    assert_same_bits(outputs(hf_sparse.load(tmp_path / "whole")), outputs(model))
