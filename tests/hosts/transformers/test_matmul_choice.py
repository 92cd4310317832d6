"""Any load can run fused: by its argument, by its `SparseConfig`, or by HF_SPARSE_MATMUL."""

import warnings

import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse import SparseConfig, SparseWarning
from tests.support.commands import word_tokenizer
from tests.support.models import QUERY, build, formats, load_compressed, outputs

VARIABLE = "HF_SPARSE_MATMUL"


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    model = load_compressed(checkpoint(), matmul="exact")
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    hf_sparse.save_model(model, folder / "own.file")
    return folder


def asking(matmul):
    return {} if matmul is None else {"quantization_config": SparseConfig(matmul=matmul)}


def filled(folder, matmul):
    hf_sparse.load_model(model := build("llama"), folder / "own.file", matmul=matmul)
    return model


LOADS = {
    "auto": lambda _, saved, m: tf.AutoModelForCausalLM.from_pretrained(saved, **asking(m)),
    "class": lambda _, saved, m: tf.LlamaForCausalLM.from_pretrained(saved, **asking(m)),
    "pipeline": lambda _, saved, m: (
        tf.pipeline("text-generation", str(saved), device="cpu", model_kwargs=asking(m)).model
    ),
    "load": lambda _, saved, m: hf_sparse.load(saved, matmul=m),
    "load with a config": lambda _, saved, m: hf_sparse.load(saved, **asking(m)),
    "dense": lambda dense, _, m: load_compressed(dense, matmul=m),
    "compress_model": lambda _, __, m: hf_sparse.compress_model(
        build("llama"), *asking(m).values()
    ),
    "load_model": lambda _, saved, m: filled(saved, m),
}


@pytest.mark.parametrize("way", LOADS)
def test_the_variable_is_the_default_and_a_choice_beats_it(way, checkpoint, folder, monkeypatch):
    cases = [("fused", None, "fused"), ("fused", "exact", "exact")]
    for variable, asked, expected in [*cases, ("", "fused", "fused"), ("", None, "exact")]:
        monkeypatch.setenv(VARIABLE, variable)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "You passed `quantization_config`")
            warnings.filterwarnings("error", ".*cannot apply")
            model = LOADS[way](checkpoint(), folder, asked)
        monkeypatch.setenv(VARIABLE, "fast")
        assert model.get_submodule(QUERY).matmul == expected
        assert model.hf_quantizer.quantization_config.matmul == expected
    with pytest.raises(ValueError, match="HF_SPARSE_MATMUL is 'fast'. Set it to exact or fused"):
        LOADS[way](checkpoint(), folder, None)


def test_the_variable_compresses_nothing_and_is_not_saved(
    checkpoint, folder, tmp_path, monkeypatch
):
    monkeypatch.setenv(VARIABLE, "fused")
    assert not formats(hf_sparse.load(checkpoint()))
    hf_sparse.load(folder).save_pretrained(tmp_path)
    assert (tmp_path / "config.json").read_text() == (folder / "config.json").read_text()


def test_settings_that_come_too_late_are_named_and_change_nothing(checkpoint, folder):
    with pytest.warns(SparseWarning, match="so embeddings=True, prune=0.9 cannot apply"):
        model = load_compressed(folder, prune=0.9, embeddings=True)
    assert model.config.quantization_config.prune is None
    assert torch.equal(outputs(model), outputs(hf_sparse.load(checkpoint())))
