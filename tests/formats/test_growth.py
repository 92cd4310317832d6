"""A format that is asked for by name warns, once, if it makes tensors larger."""

import re

import pytest
import transformers as tf
from torch import nn

import hf_sparse
from hf_sparse import SparseConfig, SparseWarning
from tests.support.tensors import assert_same_bits, normal

ALL_LAYERS = r"bitmask makes model\.layers\S+ larger than dense: .* 14 tensors grow: .*\"auto\""


def the_warning(action):
    with pytest.warns(SparseWarning) as told:
        result = action()
    (text,) = (str(own.message) for own in told if own.category is SparseWarning)
    return result, text


def test_a_tensor():
    weight = normal((1000, 1))
    packed, text = the_warning(lambda: hf_sparse.compress(weight, "fixed12"))
    sizes = f"{packed.nbytes / 1000:.1f} kB for 2.0 kB"
    assert f"fixed12 makes this bfloat16[1000, 1] larger than dense: {sizes}" in text
    assert_same_bits(packed.decompress(), weight)
    assert hf_sparse.compress(weight).nbytes == weight.nbytes


def test_compress_model_counts_only_the_layers_that_grow():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    model[0].weight.data[:, ::2] = 0
    _, text = the_warning(lambda: hf_sparse.compress_model(model, SparseConfig("bitmask")))
    assert "makes 1 larger" in text and "2 tensors grow" in text and "for 32.8 kB" in text


def test_a_load_warns_and_a_load_of_what_it_saved_does_not(checkpoint, tmp_path):
    load, config = tf.AutoModelForCausalLM.from_pretrained, SparseConfig("bitmask")
    model, text = the_warning(lambda: load(checkpoint(), quantization_config=config))
    assert re.search(ALL_LAYERS, text)
    model.save_pretrained(tmp_path)
    load(tmp_path)


@pytest.mark.filterwarnings("always::hf_sparse.SparseWarning")
def test_the_command(checkpoint, run, tmp_path):
    errors = run("compress", checkpoint(), tmp_path / "a", "--format", "bitmask").err
    assert len(re.findall(f"warning: {ALL_LAYERS}", errors)) == 1
    assert "larger" not in run("compress", tmp_path / "a", tmp_path / "b").err
