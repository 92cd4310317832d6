import pytest
import torch

import hf_sparse
from hf_sparse import SparseWarning
from hf_sparse.formats import CompressedTensor
from hf_sparse.nn.binding import Binding
from tests.support.foreign import read_folder
from tests.support.models import PRUNING, formats, load_compressed, notes, outputs, prune_like
from tests.support.tensors import assert_same_bits

MODELS = ["wide_mixtral", "qwen3_moe", "gpt_oss"]
IMPLEMENTATIONS = ["eager", "grouped_mm", "batched_mm"]
EXPERTS = "model.layers.0.mlp.experts"


def twins(folder, implementation=None, device="cpu", **settings):
    loading = {"experts_implementation": implementation, "device_map": device}
    return hf_sparse.load(folder, **loading), load_compressed(folder, loading=loading, **settings)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("architecture", MODELS)
@torch.no_grad()
def test_identical_for_any_number_of_tokens(architecture, implementation, checkpoint, tmp_path):
    dense, model = twins(checkpoint(architecture), implementation)
    model.save_pretrained(tmp_path)
    reloaded = hf_sparse.load(tmp_path, experts_implementation=implementation)
    assert len(formats(reloaded)) == 12
    assert reloaded.config._experts_implementation == implementation
    for count in (1, 2, 3, 40):
        tokens = torch.randint(96, (1, count))
        for found in (model, reloaded):
            assert_same_bits(found(tokens).logits, dense(tokens).logits)


@pytest.mark.parametrize("architecture", ["wide_mixtral", "gpt_oss"])
@torch.no_grad()
def test_a_step_decodes_only_the_experts_that_it_uses(
    architecture, checkpoint, device, monkeypatch
):
    dense, model = (m.get_submodule(EXPERTS) for m in twins(checkpoint(architecture), None, device))
    select, asked = CompressedTensor.select, []
    monkeypatch.setattr(CompressedTensor, "select", lambda *a: asked.append(a[1]) or select(*a))
    monkeypatch.delattr(CompressedTensor, "decompress")
    monkeypatch.setattr(Binding, "multiply", lambda *args, **named: None)  # It would decode none.
    chosen = torch.tensor([[6, 1], [1, 4]], device=device)
    x, shares = (torch.rand(2, n, dtype=torch.bfloat16, device=device) for n in (64, 2))
    assert_same_bits(model(x, chosen, shares), dense(x, chosen, shares))
    assert [index.tolist() for index in asked] == [[1, 4, 6, -1]] * 2
    assert model.down_proj.shape == dense.down_proj.shape and "down_proj=huffman" in repr(model)


@pytest.mark.parametrize("format", PRUNING)
@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_every_format_and_pruning_along_the_inputs(architecture, format, checkpoint):
    dense, model = twins(checkpoint(architecture), format=format, prune=PRUNING[format])
    assert list(formats(model).values()) == [format] * 12
    expected = prune_like(dense, formats(model), PRUNING[format])
    assert_same_bits(outputs(model), outputs(expected))
    assert_same_bits(*(m(torch.tensor([[5]])).logits for m in (model, expected)))


def test_choosing_experts_by_name(checkpoint):
    dense, model = twins(checkpoint("gpt_oss"), ignore=[f"{EXPERTS}.down_proj", "re:.*1.mlp"])
    assert len(formats(model)) == 9 and notes(model)[f"{EXPERTS}.down_proj"] == "in ignore"
    assert_same_bits(*(m(torch.tensor([[5]])).logits for m in (model, dense)))
    assert len(formats(twins(checkpoint("gpt_oss"), targets="GptOssExperts")[1])) == 4
    with pytest.warns(SparseWarning, match="2 layers run exact: experts"):
        twins(checkpoint("gpt_oss"), matmul="fused")


def test_an_export_has_the_originals_tensors(checkpoint, run, tmp_path):
    twins(checkpoint("qwen3_moe"))[1].save_pretrained(tmp_path / "ours")
    for source, name in ((tmp_path / "ours", "a"), (checkpoint("qwen3_moe"), "b")):
        run("export", source, tmp_path / name, "--to", "dfloat11")
    a, b = (read_folder(tmp_path / name)[0] for name in "ab")
    assert {key: t.shape for key, t in a.items() if "mantissa" in key or "weight" in key} == {
        key: t.shape for key, t in b.items() if "mantissa" in key or "weight" in key
    }
