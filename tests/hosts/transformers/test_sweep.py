"""A sample of `make sweep`, and proof that the sweep notices what it looks for."""

import pytest
import torch
import transformers as tf

from benchmarks.sweep.classes import sample
from benchmarks.sweep.comparison import file_differences
from benchmarks.sweep.dense import save_dense
from benchmarks.sweep.outcome import Outcome, Verdict
from benchmarks.sweep.summary import KNOWN_REFUSALS, is_acceptable, markdown
from benchmarks.sweep.trial import try_type
from benchmarks.sweep.workers import run_all
from hf_sparse.model import encoding
from tests.support.models import ROOT


# This seed draws text, vision, speech, hybrid and expert models, all of them quick.
@pytest.mark.parametrize("model_type", sample(12, seed=363))
def test_a_sampled_type_is_identical(model_type):
    outcome = try_type(model_type)
    if outcome.verdict in (Verdict.NOT_BUILT, Verdict.SAME_TENSORS):  # A new release may add one.
        pytest.skip(outcome.details[0])
    assert (outcome.verdict, outcome.details) == (Verdict.IDENTICAL, ())


def test_what_stays_in_float32_has_values_that_bfloat16_lacks(tmp_path):
    dense = save_dense("deepseek_v3", tmp_path)
    tensors = dense.model_class.from_pretrained(dense.folder).state_dict().values()
    kept = [tensor for tensor in tensors if tensor.dtype == torch.float32]
    assert kept and not any(torch.equal(tensor, tensor.bfloat16().float()) for tensor in kept)
    assert all(tensor.any() for tensor in tensors)


@pytest.fixture
def try_spoiled(monkeypatch):
    """Sweeps Llama, with `spoil` applied to each compressed model as it is loaded."""

    def try_llama(spoil):
        load = tf.LlamaForCausalLM.from_pretrained

        def load_spoiled(*args, **kwargs):
            model = load(*args, **kwargs)
            if getattr(model, "hf_quantizer", None):
                spoil(model)
            return model

        monkeypatch.setattr(tf.LlamaForCausalLM, "from_pretrained", load_spoiled, raising=False)
        return try_type("llama")

    return try_llama


def test_one_wrong_bit_in_a_compressed_weight_is_noticed(monkeypatch):
    compress = encoding.try_compress

    def compress_wrongly(matrix, *settings):
        matrix = matrix.clone()
        matrix.view(torch.int16)[-1, -1] ^= 1
        return compress(matrix, *settings)

    monkeypatch.setattr(encoding, "try_compress", compress_wrongly)
    outcome = try_type("llama")
    assert outcome.verdict is Verdict.WRONG
    for step in ("load", "reload"):
        fault = f"{step} with embeddings: model.embed_tokens.weight has other bits"
        assert any(detail.startswith(fault) for detail in outcome.details)


def test_a_wrong_dtype_is_noticed_though_the_values_are_equal(try_spoiled):
    outcome = try_spoiled(lambda model: model.model.rotary_emb.double())
    assert outcome.verdict is Verdict.WRONG
    assert "inv_freq is torch.float64, not torch.float32" in outcome.details[0]


def test_a_wrong_output_is_noticed_though_the_tensors_are_equal(try_spoiled):
    outcome = try_spoiled(lambda model: setattr(model.model.norm, "variance_epsilon", 0.1))
    assert outcome.verdict is Verdict.WRONG
    assert "load after compress: forward.logits has other bits" in outcome.details


def test_an_error_is_accepted_only_if_it_is_the_known_one(try_spoiled):
    outcome = try_spoiled(lambda model: 1 / 0)
    assert outcome.verdict is Verdict.REFUSED
    assert is_acceptable(outcome, {"llama": "division by zero"})
    assert not is_acceptable(outcome, {"llama": "another error"})
    assert not is_acceptable(outcome, {})
    assert "| `llama` | refused loudly | no | load: ZeroDivisionError" in markdown([outcome])


def test_a_silent_difference_is_never_accepted():
    assert not is_acceptable(Outcome("llama", Verdict.WRONG, ("other bits",)), {"llama": "bits"})


def test_changed_missing_and_extra_files_are_noticed(tmp_path):
    for path, text in {
        "a/x": "1",
        "a/y": "1",
        "a/z": "1",
        "b/w": "1",
        "b/x": "1",
        "b/y": "2",
    }.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    found = set(file_differences(tmp_path / "a", tmp_path / "b"))
    assert found == {"w is extra", "y has other bytes", "z is missing"}


def test_the_sweep_outlives_a_crash_and_a_hang():
    tasks = ["__import__('os')._exit(3)", "__import__('time').sleep(600)", "1 + 1"]
    crashed, hung, last = run_all(eval, tasks, processes=1, seconds=2)
    assert crashed.verdict is hung.verdict is Verdict.CRASHED
    assert "status 3" in crashed.details[0] and "within 2 s" in hung.details[0]
    assert last == 2


def test_the_manual_names_each_known_refusal():
    manual = (ROOT / "docs" / "compatibility.md").read_text()
    assert [name for name in KNOWN_REFUSALS if f"`{name}`" not in manual] == []
