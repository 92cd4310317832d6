"""Only a new head may start from random numbers, and nothing else does so unnoticed."""

import shutil

import pytest
import torch
import transformers as tf
from torch import nn

import hf_sparse
from hf_sparse import CheckpointError, SparseConfig, SparseWarning
from tests.support.models import (
    QUERY,
    edit_config,
    edit_tensors,
    formats,
    load_compressed,
    model_class,
    outputs,
)
from tests.support.tensors import assert_same_bits

FINE_TUNING = {"num_labels": 3, "ignore_mismatched_sizes": True}


class Retriever(tf.BertModel):
    def __init__(self, config):
        super().__init__(config)
        self.linear = nn.Linear(config.hidden_size, 8)
        self.post_init()


class SpanTagger(tf.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert, self.span_encoder = tf.BertModel(config), nn.Linear(config.hidden_size, 8)
        self.post_init()


class Twins(tf.BertModel):
    def __init__(self, config):
        super().__init__(config)
        self.twin = nn.Sequential(tf.BertModel(config))
        self.post_init()


class Gated(tf.BertModel):
    def __init__(self, config):
        super().__init__(config)
        self.encoder.layer[0].gate = nn.Linear(config.hidden_size, 1)
        self.post_init()


@pytest.fixture
def without(checkpoint, tmp_path):
    def folder_without(architecture, *prefixes):
        folder = shutil.copytree(checkpoint(architecture), tmp_path / "damaged")

        def drop(tensors):
            assert [tensors.pop(key) for key in list(tensors) if key.startswith(prefixes)]

        edit_tensors(folder, drop)
        return folder

    return folder_without


@pytest.mark.parametrize("loading", [{}, FINE_TUNING], ids=["plain", "fine-tuning"])
@pytest.mark.parametrize(
    ("architecture", "cls", "lost"),
    [
        ("llama", tf.AutoModelForCausalLM, QUERY),
        ("llama", tf.AutoModelForSequenceClassification, "model.norm"),
        ("llama", tf.AutoModel, "model.layers.0"),
        ("llama", tf.AutoModel, "model.layers"),
        ("tied_llama", tf.AutoModelForCausalLM, "model.embed_tokens"),
        ("masked_bert", tf.AutoModel, "bert.embeddings"),
        ("bert", tf.AutoModelForSequenceClassification, "bert.pooler"),
        ("bert", tf.AutoModel, "bert.pooler.dense.weight"),
        ("t5", tf.AutoModelForSeq2SeqLM, "decoder"),
        ("bert", Retriever, "bert.embeddings.LayerNorm"),
        ("whisper", tf.WhisperForAudioClassification, "model.encoder.conv1"),
        ("gemma3", tf.AutoModel, "multi_modal_projector"),
        ("mixtral", tf.AutoModelForCausalLM, "model.layers.0.block_sparse_moe.experts.1.w1"),
    ],
)
def test_a_gap_in_the_backbone_is_refused(architecture, cls, lost, loading, without):
    with pytest.raises(CheckpointError, match="damaged.*download it again"):
        load_compressed(without(architecture, lost), cls, loading)


@pytest.mark.parametrize("cls", [tf.LlamaForCausalLM, tf.MistralForCausalLM])
def test_the_head_that_was_saved_is_not_new(cls, without):
    with pytest.raises(CheckpointError, match="first lm_head.weight"):
        load_compressed(without("llama", "lm_head"), cls)


@pytest.mark.parametrize(
    ("architecture", "cls", "first"),
    [("bert", Twins, "twin.0"), ("llama", tf.Qwen3ForCausalLM, "model.layers.0.self_attn.k_norm")],
)
def test_a_backbone_that_the_saving_class_lacks_is_not_new(architecture, cls, first, checkpoint):
    with pytest.raises(CheckpointError, match=f"first {first}"):
        load_compressed(checkpoint(architecture), cls)


def test_what_may_be_new_or_lost_gives_a_warning(checkpoint, without):
    with pytest.warns(SparseWarning, match="random, first encoder.layer.0.gate"):
        load_compressed(checkpoint("bert"), Gated)
    folder = without("llama", "lm_head")
    edit_config(folder, lambda config: config.pop("architectures"))
    with pytest.warns(SparseWarning, match="random, first lm_head.weight.*new or lost"):
        load_compressed(folder)


def test_a_saved_model_gets_no_random_biases(checkpoint, run, tmp_path):
    load_compressed(checkpoint()).save_pretrained(tmp_path / "saved")
    run("compress", checkpoint(), tmp_path / "converted")
    for folder in ("saved", "converted"):
        for cls in (tf.AutoModelForCausalLM, tf.AutoModel):
            with pytest.raises(CheckpointError, match="k_proj.bias.*compress_model"):
                cls.from_pretrained(tmp_path / folder, attention_bias=True)
        with pytest.raises(CheckpointError, match="layers.2.*ignore_mismatched_sizes"):
            tf.AutoModel.from_pretrained(tmp_path / folder, num_hidden_layers=3)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("architecture", "cls", "loading", "new"),
    [
        ("llama", tf.AutoModelForSequenceClassification, {}, "score"),
        ("masked_bert", tf.AutoModelForSequenceClassification, FINE_TUNING, "bert.pooler"),
        ("masked_bert", tf.AutoModel, {}, "pooler"),
        ("masked_bert", tf.BertForPreTraining, {}, "cls.seq_relationship"),
        ("masked_bert", tf.BertLMHeadModel, {"is_decoder": True, "add_cross_attention": True}, ""),
        ("bert", tf.AutoModelForMaskedLM, {}, "cls.predictions"),
        ("bert", tf.AutoModelForSequenceClassification, FINE_TUNING, "classifier"),
        ("whisper", tf.WhisperForAudioClassification, FINE_TUNING, "projector"),
        ("bert", Retriever, {}, "linear"),
        ("bert", SpanTagger, {}, "span_encoder"),
        ("t5", tf.T5ForQuestionAnswering, {}, "qa_outputs"),
        ("vit", tf.ViTForMaskedImageModeling, {"encoder_stride": 8}, "vit.embeddings.mask_token"),
    ],
)
def test_new_heads_start_as_they_do_on_the_dense_model(
    architecture, cls, loading, new, is_saved, checkpoint, tmp_path
):
    folder, loading = checkpoint(architecture), loading | {"output_loading_info": True}
    dense, expected = cls.from_pretrained(folder, **loading)
    if is_saved:
        load_compressed(folder, model_class(architecture)).save_pretrained(tmp_path)
        model, info = cls.from_pretrained(tmp_path, **loading)
    else:
        model, info = load_compressed(folder, cls, loading)
    fresh = {*info["missing_keys"], *(key for key, _, _ in info["mismatched_keys"])}
    assert any(name.startswith(new) for name in fresh) and formats(model)
    assert info["mismatched_keys"] == expected["mismatched_keys"]
    assert info["missing_keys"] == expected["missing_keys"]
    for name in fresh:
        found, wanted = model.get_parameter(name), dense.get_parameter(name)
        assert (found.shape, found.dtype, found.device) == (
            wanted.shape,
            wanted.dtype,
            wanted.device,
        )


@pytest.mark.parametrize(
    ("change", "first"),
    [({"num_hidden_layers": 3}, "model.layers.2"), ({"vocab_size": 99}, "model.embed_tokens")],
)
def test_a_backbone_that_is_changed_on_purpose_gives_a_warning(change, first, checkpoint):
    with pytest.raises(CheckpointError, match=first):
        load_compressed(checkpoint(), loading=change)
    with pytest.warns(SparseWarning, match=f"random, first {first}"):
        model = load_compressed(checkpoint(), loading=change | {"ignore_mismatched_sizes": True})
    assert outputs(model).shape[-1] == model.config.vocab_size


@pytest.fixture(params=["dfloat11", "compressed-tensors"])
def foreign(request, checkpoint, run, tmp_path):
    """The folders of another project's checkpoint, and of the dense model that it stands for."""
    run("compress", checkpoint(), tmp_path / "pruned", "--prune", "2:4")
    run("decompress", tmp_path / "pruned", tmp_path / "dense")
    run("export", tmp_path / "pruned", tmp_path / "theirs", "--to", request.param)
    return tmp_path / "theirs", tmp_path / "dense"


def test_from_pretrained_compresses_a_foreign_checkpoint(foreign, hub):
    theirs, dense = foreign
    hub.add("me/theirs", theirs)
    for name in (theirs, "me/theirs"):
        for cls in (tf.AutoModelForCausalLM, tf.LlamaForCausalLM, tf.AutoModel):
            model = load_compressed(name, cls, {"dtype": torch.bfloat16}, format="fixed12")
            assert list(formats(model).values()) == ["fixed12"] * 14
            assert_same_bits(outputs(model), outputs(cls.from_pretrained(dense)))
    model = load_compressed(theirs, tf.AutoModelForSequenceClassification, {"num_labels": 3})
    assert model.score.out_features == 3


def test_what_from_pretrained_cannot_recognise_names_load(foreign, hub):
    theirs, _ = foreign
    edit_config(theirs, lambda config: config.pop("model_type"))
    with pytest.raises(CheckpointError, match="does not say what model.*hf_sparse.load"):
        load_compressed(theirs)

    def unmark(config):
        config["model_type"] = "llama"
        assert config.pop("dfloat11_config", None) or config.pop("quantization_config")

    edit_config(theirs, unmark)
    hub.add("me/theirs", theirs)
    is_seen = not list(theirs.glob("model_*"))  # Transformers never opens DFloat11's units.
    with pytest.raises(CheckpointError, match="hf_sparse.load" if is_seen else "would be random"):
        load_compressed("me/theirs")


@pytest.mark.parametrize("count", [{"num_labels": 10**8}, {"num_hidden_layers": 10**8}], ids=str)
def test_an_absurd_count_is_refused(count, checkpoint, fails, tmp_path):
    load_compressed(checkpoint()).save_pretrained(saved := tmp_path / "saved")
    dense = shutil.copytree(checkpoint(), tmp_path / "dense")
    loads = [lambda **more: hf_sparse.load(dense, **more)]
    for cls in (tf.AutoModelForCausalLM, tf.LlamaForCausalLM):
        loads.append(lambda cls=cls, **more: cls.from_pretrained(saved, **more))
        loads.append(lambda cls=cls, **more: load_compressed(dense, cls, more))
    told = f"{next(iter(count))} is 100,000,000"
    for load in loads:
        with pytest.raises(CheckpointError, match=f"the arguments: {told}"):
            load(**count)
    for folder in (saved, dense):
        edit_config(folder, lambda config: config.update(count))
    for load in loads:
        with pytest.raises(CheckpointError, match=f"config.json.*{told}"):
            load()
    assert told in fails("generate", saved, "w5")


def test_another_model_keeps_its_own_limits_and_errors(checkpoint):
    assert tf.AutoConfig.from_pretrained(checkpoint(), num_hidden_layers=20_000)
    with pytest.raises(KeyError):
        tf.AutoModel.from_pretrained(checkpoint(), hidden_act="swishy")


def test_a_bare_key_is_explained(checkpoint, fails, tmp_path):
    load_compressed(checkpoint()).save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(hidden_act="swishy"))
    for load in (hf_sparse.load, tf.AutoModel.from_pretrained, tf.LlamaModel.from_pretrained):
        with pytest.raises(CheckpointError, match="no entry 'swishy'.*config.json"):
            load(tmp_path)
    with pytest.raises(CheckpointError, match="no entry 'swishy'"):
        tf.AutoModel.from_pretrained(
            checkpoint(), hidden_act="swishy", quantization_config=SparseConfig()
        )
    assert "no entry 'swishy'" in fails("generate", tmp_path, "w5")


def test_packed_weights_that_no_quantizer_reads_are_refused(checkpoint, tmp_path):
    shutil.copytree(checkpoint(), tmp_path, dirs_exist_ok=True)
    name = f"{QUERY}.weight"
    edit_tensors(tmp_path, lambda own: own.update({f"{name}_packed": own.pop(name).int()}))
    with pytest.raises(CheckpointError, match="weight_packed, but its config.json"):
        hf_sparse.load(tmp_path)


@pytest.mark.parametrize("change", [{"architectures": ["LlamaConfig"]}, {"auto_map": [1]}])
def test_a_config_that_names_no_class_says_so(change, checkpoint, tmp_path):
    shutil.copytree(checkpoint(), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, lambda config: config.update(change))
    with pytest.raises(CheckpointError, match="config.json"):
        hf_sparse.load(tmp_path)
