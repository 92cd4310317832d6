"""`load_state_dict` takes a weight dense or in any layout, and loads it whole or not at all."""

import copy

import pytest
import torch
from torch import nn

import hf_sparse
from hf_sparse import SparseConfig, SparseWarning
from hf_sparse.formats import Quantized, compress_quantized
from hf_sparse.formats.tensor import encode_as
from hf_sparse.nn.slots import Slot
from hf_sparse.pruning.magnitude import prune_by_magnitude
from tests.support.models import build, formats, load_compressed, outputs
from tests.support.tensors import assert_same_bits

SHAPE = (96, 128)
BOTH_WAYS = pytest.mark.parametrize("assign", [False, True])


def values(dtype=torch.bfloat16, sparsity=None):
    weight = (torch.randn(SHAPE) / 50).to(dtype)
    return weight if sparsity is None else prune_by_magnitude(weight, sparsity)


def tied_pair(weight):
    model = nn.ModuleDict({"table": nn.Embedding(*SHAPE), "head": nn.Linear(1, 1, bias=False)})
    model.table.weight = model.head.weight = nn.Parameter(weight)
    return hf_sparse.compress_model(model, SparseConfig(embeddings=True))


def state_of(weight, owners=("table", "head")):
    """`weight` is a dense tensor or a compressed one."""
    parts = getattr(weight, "payloads", None)
    own = {f"weight_{part}": t for part, t in parts.items()} if parts else {"weight": weight}
    return {f"{owner}.{key}".lstrip("."): t.detach() for owner in owners for key, t in own.items()}


def assert_both_hold(model, weight):
    assert_same_bits(model.table(torch.arange(len(weight))), weight)
    assert_same_bits(model.head.weight.clone(), weight)
    assert [*map(id, model.table.parameters())][1:] == [*map(id, model.head.parameters())][1:]


@BOTH_WAYS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("earlier", "sparsity", "today"),
    [(None, None, "huffman"), ("bitmask", 0.5, "bitmask+huffman"), ("2:4", "2:4", "2:4+huffman")],
)
def test_what_auto_chose_before_it_coded_these_dtypes(earlier, sparsity, today, dtype, assign):
    model, weight = tied_pair(values(dtype, sparsity)), values(dtype, sparsity)
    state = state_of(hf_sparse.compress(weight, earlier) if earlier else weight)
    model.load_state_dict(state, assign=assign)
    assert_both_hold(model, weight)
    assert set(formats(model).values()) == {today}


@BOTH_WAYS
def test_plain_codes_keep_their_scales(assign):
    def quantized():
        codes = torch.randn(SHAPE).to(torch.float8_e4m3fn)
        weight = Quantized(codes, torch.rand(96, 1).bfloat16(), None, (1, 128))
        return codes, compress_quantized(weight, "auto")

    (_, held), (codes, other), layer = quantized(), quantized(), nn.Linear(128, 96, bias=False)
    Slot(layer).compress(held, torch.bfloat16, "exact")
    plain = encode_as(codes, "plain", codes.shape)
    plain.payloads["scales"] = other.payloads["scales"]
    layer.load_state_dict(state_of(plain, [""]), assign=assign)
    assert_same_bits(layer.weight.clone(), other.decompress())
    assert (layer.compressed.format, layer.compressed.scaling) == ("huffman", held.scaling)

    layer.load_state_dict(state_of(hf_sparse.compress(weight := values()), [""]), assign=assign)
    assert_same_bits(layer.weight.clone(), weight)
    with pytest.raises(RuntimeError, match="Cannot load weight: it has scales"):
        layer.load_state_dict(state_of(other, [""]), assign=assign)


@BOTH_WAYS
def test_a_narrower_type_inside_changes_the_payloads_and_spares_an_earlier_state(assign):
    wide, narrow = values(torch.float32), values().float()
    model = tied_pair(wide)
    earlier, state = model.state_dict(), state_of(hf_sparse.compress(narrow))
    assert earlier["head.weight_raw"].shape != state["head.weight_raw"].shape
    model.load_state_dict(state, assign=assign)
    assert_both_hold(model, narrow)
    model.load_state_dict(earlier, assign=assign)
    assert_both_hold(model, wide)


@pytest.mark.parametrize("as_given", [torch.clone, hf_sparse.compress])
def test_one_name_of_a_tied_weight_is_copied_to_both_but_assigned_to_one(as_given):
    model, first, second = tied_pair(values(sparsity="2:4")), values(), values()
    result = model.load_state_dict(state_of(as_given(first), ["head"]), strict=False)
    assert result.missing_keys == ["table.weight_data", "table.weight_raw"]
    assert_both_hold(model, first)
    model.load_state_dict(state_of(as_given(second), ["head"]), strict=False, assign=True)
    assert_same_bits(model.table.weight.clone(), first)
    assert_same_bits(model.head.weight.clone(), second)


def test_a_dense_weight_is_cast_or_assigned_as_torch_does():
    model, weight = tied_pair(values()), values(torch.float32)
    model.load_state_dict(state_of(weight))
    assert_both_hold(model, weight.bfloat16())
    model.to("meta").load_state_dict(state_of(weight), assign=True)
    assert_both_hold(model, weight)


@BOTH_WAYS
def test_a_convolution_takes_a_dense_weight_and_another_format(assign):
    def compressed(layer, format="auto"):
        return hf_sparse.compress_model(copy.deepcopy(layer), SparseConfig(format))

    own, first, second = (nn.Conv2d(32, 64, 3, dtype=torch.bfloat16) for _ in range(3))
    model, x = compressed(own), torch.randn(1, 32, 4, 4).bfloat16()
    model.load_state_dict(first.state_dict(), assign=assign)
    assert_same_bits(model(x), first(x))
    model.load_state_dict(compressed(second, "fixed12").state_dict(), assign=assign)
    assert_same_bits(model(x), second(x))
    assert Slot(model).stored.format == "huffman"


@BOTH_WAYS
def test_what_is_no_whole_weight_changes_nothing(assign):
    model = tied_pair(weight := values(sparsity=0.5))
    sound = hf_sparse.compress(values(sparsity=0.5), "bitmask")
    damaged = copy.deepcopy(sound)
    damaged.payloads["data"][:8] ^= -1
    for state, message in (
        (state_of(values().T), r"size mismatch for table.weight: .*\[128, 96\]"),
        (state_of(values()[0]), "size mismatch"),
        (state_of(values().to("meta")), "no values"),
        ({"head.weight": [1.0]}, "a list, where a tensor belongs"),
        (state_of(damaged), "Cannot load table.weight: its values and their places disagree"),
        (state_of(hf_sparse.compress(values(torch.float16, 0.5), "bitmask")), "is not that of a"),
        (state_of(hf_sparse.compress(values(sparsity=0.5).T, "bitmask")), "is not that of a"),
        (model.state_dict() | state_of(sound), "Cannot load table.weight"),
        (state_of(values()) | state_of(sound), "both dense and compressed"),
    ):
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state, strict=False, assign=assign)
        assert_both_hold(model, weight)


def test_copying_to_a_weight_without_values_warns():
    with pytest.warns(SparseWarning, match="weight is offloaded or not loaded"):
        tied_pair(values()).to("meta").load_state_dict(state_of(values()))


def test_a_layers_own_hook_may_rename_the_weight():
    def rename(module, state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "kernel")

    head = tied_pair(values()).head
    head.register_load_state_dict_pre_hook(rename)
    head.load_state_dict({"kernel": (weight := values())})
    assert_same_bits(head.weight.clone(), weight)


@BOTH_WAYS
@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_a_model_takes_a_dense_state_dict_and_then_saves(
    architecture, assign, checkpoint, tmp_path
):
    dense = build(architecture, torch.float32)
    for parameter in dense.parameters():
        parameter.data *= 1.5
    model = load_compressed(checkpoint(architecture, torch.float32), embeddings=True)
    before = formats(model)
    model.load_state_dict(dense.state_dict(), assign=assign)
    model.save_pretrained(tmp_path)
    assert formats(model) == before
    assert model.num_parameters() == dense.num_parameters()
    assert_same_bits(outputs(hf_sparse.load(tmp_path)), outputs(dense))


def test_a_weight_that_stayed_dense_takes_payloads(checkpoint):
    dense = build("llama")
    for parameter in dense.model.layers[0].mlp.parameters():  # No format makes noise smaller.
        parameter.data.view(torch.int16).random_()
    model, other = hf_sparse.compress_model(dense), load_compressed(checkpoint())
    assert len(formats(model)) == len(formats(other)) - 3
    model.load_state_dict(other.state_dict())
    assert_same_bits(outputs(model), outputs(other))
