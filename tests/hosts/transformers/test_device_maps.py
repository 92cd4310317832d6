"""Transformers' own planner, on weightless models of real sizes and cards that are not there."""

import collections
import contextlib

import pytest
import torch
import transformers as tf
from transformers import modeling_utils
from transformers.integrations import accelerate as planner

from hf_sparse import SparseConfig
from tests.support.models import formats, load_compressed, outputs
from tests.support.tensors import assert_same_bits

GIB = 2**30
BALANCED = ["auto", "balanced", "balanced_low_0"]
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
# The class, its config, the settings, and twice the bytes of the largest module when dense.
MODELS = {
    "mixtral": (tf.MixtralForCausalLM, {}, {}, 2 * 2 * 8 * 3 * 4096 * 14336),
    "llama": (tf.LlamaForCausalLM, LLAMA_70B, {"embeddings": True}, 2 * 2 * 128256 * 8192),
}


@pytest.fixture
def planned(monkeypatch):
    """Stops a load once it has its device map, and gives the bytes on each device."""
    held, get_device_map = collections.Counter(), modeling_utils._get_device_map

    def stop(model, strategy, max_memory, quantizer):
        sizes = planner.compute_module_sizes(model, quantizer, only_modules=False)[0]
        for name, place in get_device_map(model, strategy, max_memory, quantizer).items():
            held[place] += sizes[name]
        raise KeyboardInterrupt

    def bytes_by_device(load, how, cards):
        held.clear()
        memory = dict(enumerate(cards)) | {"cpu": 1000 * GIB}
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(modeling_utils, "_get_device_map", stop)
            patch.setattr(planner, "accelerate_max_memory", lambda given: dict(given or memory))
            load(device_map=how)
        return dict(held)

    return bytes_by_device


def loader(name):
    cls, sizes, settings, _ = MODELS[name]
    given = {"config": cls.config_class(**sizes), "state_dict": {}, "dtype": torch.bfloat16}
    given["quantization_config"] = SparseConfig(**settings)
    return lambda **more: cls.from_pretrained(None, **given, **more)


@pytest.mark.parametrize("how", BALANCED)
@pytest.mark.parametrize("name", MODELS)
def test_eight_cards_hold_it_all_evenly_and_with_room(name, how, planned):
    held = planned(loader(name), how, [24 * 10**9] * 8)
    assert held.keys() <= set(range(8)) and len(held) >= 6
    assert max(held.values()) <= 24 * 10**9 - MODELS[name][3]
    assert max(held.values()) < 1.35 * sum(held.values()) / (7 if how == "balanced_low_0" else 8)
    assert how != "balanced_low_0" or 0 not in held


@pytest.mark.parametrize("how", ["auto", "balanced_low_0"])
@pytest.mark.parametrize(
    "gibs", [[24] * 4, [48, 24, 12, 8], [24] * 2], ids=["tight", "unequal", "too small"]
)
def test_no_more_is_offloaded_than_must_be(gibs, how, planned):
    cards = [size * GIB for size in gibs]
    held, filled = (planned(loader("mixtral"), way, cards) for way in (how, "sequential"))
    assert held.get("cpu") == filled.get("cpu") and ("cpu" in held) == (len(gibs) == 2)
    for index, size in enumerate(cards):
        assert held.get(index, 0) <= size - MODELS["mixtral"][3]


@pytest.mark.parametrize("how", BALANCED)
def test_a_saved_model_is_balanced_too(how, planned, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = tf.MixtralConfig(vocab_size=96, num_key_value_heads=2, num_hidden_layers=8, **sizes)
    tf.MixtralForCausalLM(config).bfloat16().save_pretrained(tmp_path / "dense")
    load_compressed(tmp_path / "dense").save_pretrained(tmp_path / "saved")

    def load(**more):
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", **more)

    room = 2 * 2 * 8 * 3 * 64 * 128
    held = planned(load, how, [3 * room] * 4)
    assert held.keys() <= set(range(4)) and len(held) >= 3 and max(held.values()) <= 2 * room


@pytest.mark.filterwarnings("ignore::hf_sparse.SparseWarning")
def test_a_pruned_weight_that_stays_dense_is_offloaded_pruned(checkpoint, tmp_path):
    folder = checkpoint("llama", torch.float64)
    loading = {"device_map": {"model": "disk", "lm_head": "cpu"}, "offload_folder": tmp_path}
    held, offloaded = (load_compressed(folder, loading=own, prune=0.02) for own in ({}, loading))
    assert not formats(held)
    assert_same_bits(outputs(offloaded), outputs(held))
