"""Without the plugin no flag gives random weights, and with it the guard is not in the way."""

import json
import shutil

import pytest
import transformers as tf

import hf_sparse
from hf_sparse.checkpoint.names import NOTICE
from tests.support.files import contents
from tests.support.models import edit_config, load_compressed, model_class, outputs, run_python
from tests.support.tensors import assert_same_bits

_WITHOUT_THE_PLUGIN = """
import sys, transformers as tf
for name, folder in zip(sys.argv[1::2], sys.argv[2::2]):
    tf.AutoConfig.from_pretrained(folder)
    try:
        getattr(tf, name).from_pretrained(folder, num_labels=3, ignore_mismatched_sizes=True)
        print("loaded")
    except ValueError as error:
        print("refused" if "import hf_sparse" in str(error) else error)
assert "hf_sparse" not in sys.modules
"""


def test_without_the_plugin_only_a_dense_model_loads(checkpoint, run, tmp_path):
    bert, gemma = checkpoint("masked_bert"), checkpoint("gemma3")
    model = load_compressed(bert, tf.BertForMaskedLM)
    for name in ("saved", "edited"):
        model.save_pretrained(tmp_path / name)
    tf.AutoConfig.from_pretrained(tmp_path / "edited").save_pretrained(tmp_path / "edited")
    run("compress", bert, tmp_path / "command")
    load_compressed(gemma, model_class("gemma3")).save_pretrained(tmp_path / "towers")
    hf_sparse.load(tmp_path / "saved").dequantize().save_pretrained(tmp_path / "dequantized")
    run("decompress", tmp_path / "saved", tmp_path / "decompressed")

    names = ("saved", "edited", "command", "dequantized", "decompressed")
    tries = [("AutoModelForSequenceClassification", name) for name in names]
    tries += [("Gemma3TextModel", "towers"), ("SiglipVisionModel", "towers")]
    arguments = [part for cls, name in tries for part in (cls, tmp_path / name)]
    result = run_python("-c", _WITHOUT_THE_PLUGIN, *arguments)
    assert result.stdout.split() == ["refused"] * 3 + ["loaded"] * 2 + ["refused"] * 2, (
        result.stderr
    )


def test_a_config_that_was_read_unaided_loads_with_the_plugin(checkpoint, tmp_path):
    cls = model_class("gemma3")
    (model := load_compressed(checkpoint("gemma3"), cls)).save_pretrained(tmp_path)
    config = cls.config_class(**json.loads((tmp_path / "config.json").read_text()))
    assert config.transformers_weights == config.text_config.transformers_weights == NOTICE
    for reloaded in (cls.from_pretrained(tmp_path, config=config), cls.from_pretrained(tmp_path)):
        assert_same_bits(outputs(reloaded), outputs(model))
        assert NOTICE not in reloaded.config.to_json_string()


def test_with_the_plugin_the_flag_gives_a_tower_its_own_weights(checkpoint, tmp_path):
    (model := load_compressed(checkpoint("gemma3"), model_class("gemma3"))).save_pretrained(
        tmp_path
    )
    names = {r"^(model\.)?language_model\.(model\.)?": ""}
    tower = tf.Gemma3TextModel.from_pretrained(
        tmp_path, key_mapping=names, ignore_mismatched_sizes=True
    )
    tower.save_pretrained(tmp_path / "tower", save_original_format=False)
    for candidate in (tower, hf_sparse.load(tmp_path / "tower")):
        assert_same_bits(outputs(candidate), outputs(model.model.language_model))


@pytest.mark.parametrize("flag", [False, True])
def test_a_config_without_the_settings_takes_the_checkpoints(flag, checkpoint, run, hub, tmp_path):
    run("compress", checkpoint("gemma3"), tmp_path / "small")
    hub.add("me/small", tmp_path / "small")
    expected = outputs(hf_sparse.load(checkpoint("gemma3")).model.language_model)
    given = {"key_mapping": {r"^(model\.)?language_model\.(model\.)?": ""}}
    for name in (tmp_path / "small", "me/small"):
        whole = tf.AutoConfig.from_pretrained(name)
        for config in (whole.text_config, tf.Gemma3TextConfig.from_pretrained(name)):
            tower = tf.Gemma3TextModel.from_pretrained(
                name, config=config, ignore_mismatched_sizes=flag, **given
            )
            assert_same_bits(outputs(tower), expected)
            assert not hasattr(config, "quantization_config")


def test_a_config_that_cannot_take_the_settings_is_refused(checkpoint, run, tmp_path):
    run("compress", checkpoint(), tmp_path / "converted")
    load_compressed(checkpoint()).save_pretrained(tmp_path / "saved")
    for name in ("converted", "saved"):
        with pytest.raises(hf_sparse.CheckpointError, match="no quantization_config"):
            tf.LlamaForCausalLM.from_pretrained(
                tmp_path / name, config=str(checkpoint()), ignore_mismatched_sizes=True
            )


def test_the_wrappers_take_no_name_from_the_caller(checkpoint):
    names = {"build": 1, "read": 1, "load": 1}
    assert tf.LlamaConfig.from_dict({}, return_unused_kwargs=True, **names)[1] == names
    _, unused = tf.AutoConfig.from_pretrained(checkpoint(), return_unused_kwargs=True, **names)
    assert names.items() <= unused.items()


def test_a_compressed_models_config_still_serves_dense_weights(checkpoint, tmp_path):
    (model := load_compressed(checkpoint())).save_pretrained(tmp_path)
    del (config := tf.AutoConfig.from_pretrained(tmp_path)).quantization_config
    dense = tf.AutoModelForCausalLM.from_pretrained(checkpoint(), config=config)
    assert_same_bits(outputs(dense), outputs(model))


@pytest.mark.parametrize("load", [hf_sparse.load, tf.AutoModelForCausalLM.from_pretrained])
def test_a_source_that_names_its_weights_keeps_that_name(load, checkpoint, run, tmp_path):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    (source / "model.safetensors").rename(source / "my weights.safetensors")
    edit_config(source, lambda config: config.update(transformers_weights="my weights.safetensors"))
    run("compress", source, tmp_path / "small")
    assert NOTICE in (tmp_path / "small/config.json").read_text()
    assert_same_bits(outputs(load(tmp_path / "small")), outputs(load(source)))
    run("decompress", tmp_path / "small", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(source)
