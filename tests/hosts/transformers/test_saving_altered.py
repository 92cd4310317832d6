"""A model that differs from what its class builds is saved so that it loads, or is refused."""

import copy
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrize

import hf_sparse
from hf_sparse import SparseWarning
from tests.support.models import build, load_compressed, model_class, outputs
from tests.support.steps import is_tidy, visible
from tests.support.tensors import assert_same_bits


def without(model, part):
    return {key: own for key, own in model.state_dict().items() if part not in key}


def add_a_block(model):
    model.model.layers.append(copy.deepcopy(model.model.layers[0]))


def untie_the_config(model):
    model.config.tie_word_embeddings = False


FAULTS = {
    "lacks 1 of its tensors, first model.norm.weight": lambda m: without(m, "model.norm"),
    "lacks 9 of its tensors, first model.layers.1": lambda m: m.model.layers.__delitem__(1),
    "has no place for model.layers.2": add_a_block,
    "model.embed_tokens.weight": lambda m: setattr(m.config, "vocab_size", 97),
    "mlp": lambda m: setattr(m.config, "intermediate_size", 128),
    "remove_parametrizations": lambda m: (
        parametrize.register_parametrization(m.lm_head, "weight", nn.Identity()) and None
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_would_not_load_leaves_the_source_alone(fault, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    model, old = load_compressed(folder), visible(folder)
    with pytest.raises(ValueError, match=f"would not load.*{fault}"):
        model.save_pretrained(folder, state_dict=FAULTS[fault](model))
    assert visible(folder) == old and is_tidy(folder)


@pytest.mark.parametrize(
    ("architecture", "head"), [("vit", "classifier"), ("llama", "lm_head"), ("bert", "bert.pooler")]
)
def test_a_removed_head_is_reported_by_each_load(architecture, head, checkpoint, run, tmp_path):
    cls = model_class(architecture)
    model = load_compressed(checkpoint(architecture), cls)
    whole = model.get_submodule(head)
    model.set_submodule(head, nn.Identity())
    model.save_pretrained(folder := tmp_path / "a")
    run("compress", folder, tmp_path / "b")
    for name in "ab":
        loaded, info = hf_sparse.load(tmp_path / name, output_loading_info=True)
        assert type(loaded) is cls and info["missing_keys"]
        assert all(key.startswith(head) for key in info["missing_keys"])
        loaded.set_submodule(head, nn.Identity())
        assert_same_bits(outputs(loaded), outputs(model))
    loaded.set_submodule(head, whole)
    loaded.save_pretrained(folder)
    assert "left_out" not in (folder / "config.json").read_text()


def test_a_head_of_another_size_saves_with_a_warning(checkpoint, tmp_path):
    model = load_compressed(checkpoint("bert"), cls := model_class("bert"))
    model.classifier = nn.Linear(64, 5, dtype=model.dtype)
    with pytest.warns(SparseWarning, match="classifier.* has another size.*num_labels"):
        model.save_pretrained(tmp_path)
    assert_same_bits(outputs(cls.from_pretrained(tmp_path, num_labels=5)), outputs(model))


@pytest.mark.parametrize("is_given", [False, True])
def test_compiled_parts_save_as_they_would_without(is_given, checkpoint, tmp_path):
    model = load_compressed(checkpoint())
    model.save_pretrained(tmp_path / "plain")
    layers = model.model.layers
    layers[0].mlp = torch.compile(layers[0].mlp, backend="eager")
    layers[0] = torch.compile(layers[0], backend="eager")
    names = list(state := model.state_dict())
    model.save_pretrained(tmp_path / "compiled", state_dict=state if is_given else None)
    assert visible(tmp_path / "compiled") == visible(tmp_path / "plain")
    assert list(model.state_dict()) == names


@pytest.mark.parametrize("embeddings", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "tied_llama"])
def test_shared_weights_that_the_config_does_not_tie(
    architecture, embeddings, checkpoint, tmp_path
):
    model = load_compressed(checkpoint(architecture), embeddings=embeddings)
    if architecture == "llama":
        model.lm_head.weight = model.model.embed_tokens.weight
    untie_the_config(model)
    places = {key: own.data_ptr() for key, own in model.named_parameters(remove_duplicate=False)}
    model.save_pretrained(tmp_path)
    assert_same_bits(outputs(hf_sparse.load(tmp_path)), outputs(model))
    assert places == {k: p.data_ptr() for k, p in model.named_parameters(remove_duplicate=False)}


def test_tied_payloads_are_still_saved_once(checkpoint, tmp_path):
    load_compressed(checkpoint("tied_llama"), embeddings=True).save_pretrained(tmp_path)
    keys = load_file(tmp_path / "model.safetensors").keys()
    assert "model.embed_tokens.weight_data" in keys and "lm_head.weight_data" not in keys


class Wrapper(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer

    def forward(self, inputs):
        return self.base_layer(inputs)


class WrapsItself(tf.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        mlp = self.model.layers[0].mlp
        mlp.up_proj = Wrapper(mlp.up_proj)


class CompilesItself(tf.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm = torch.compile(self.model.norm, backend="eager")


class NeedsMore(tf.LlamaForCausalLM):
    def __init__(self, config, has_norm=True):
        super().__init__(config)
        self.model.norm = self.model.norm if has_norm else nn.Identity()


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [(WrapsItself, {}), (CompilesItself, {}), (NeedsMore, {"has_norm": False})],
)
def test_what_a_class_builds_itself_is_saved_as_it_is(cls, arguments, tmp_path):
    cls(build("llama").config, **arguments).bfloat16().save_pretrained(tmp_path / "dense")
    model = load_compressed(tmp_path / "dense", cls, arguments)
    model.save_pretrained(tmp_path / "small")
    assert_same_bits(outputs(cls.from_pretrained(tmp_path / "small", **arguments)), outputs(model))


def test_saving_draws_no_random_numbers(checkpoint, tmp_path):
    model, before = load_compressed(checkpoint("mamba")), torch.get_rng_state()
    model.save_pretrained(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
