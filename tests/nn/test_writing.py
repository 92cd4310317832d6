"""Writes to a compressed weight, against the same writes to the dense one."""

import copy

import pytest
import torch
from torch import nn

import hf_sparse
from hf_sparse import FormatError, SparseConfig
from hf_sparse.formats import FORMATS, CompressedTensor
from hf_sparse.nn.slots import Slot
from tests.support.layers import twins
from tests.support.tensors import assert_same_bits, fitted, normal

WRITES = [
    "layer.weight.add_(1)",
    "layer.weight += 1",
    "layer.weight.data += new",
    "layer.weight.data = new",
    "layer.weight.data.copy_(new)",
    "layer.weight.data.clamp_(-0.01, 0.01)",
    "layer.weight = nn.Parameter(new)",
    "layer.register_parameter('weight', nn.Parameter(new))",
    "layer.weight[0] = 0",
    "layer.weight[new > 0] = 0",
    "layer.weight[1].copy_(layer.weight[2])",
    "layer.weight.detach().t()[1].zero_()",
    "layer.weight.reshape(-1)[5:70].zero_()",
    "layer.weight.view(torch.int16).bitwise_and_(-2)",
    "a, b = layer.weight.data.chunk(2); a.zero_(); b.add_(a + 1)",
    "for row in layer.weight.data: row.mul_(2)",
    "torch.add(new, new, out=layer.weight)",
    "torch._foreach_add_([layer.weight[0], layer.weight[1]], 1)",
    "layer.weight.mul_(3).add_(new)",
    "layer.weight.data.apply_(abs)",
    "torch.manual_seed(1); layer.weight.normal_()",
    # Aliases see a write in place, and keep the old values when the weight is replaced.
    "view = layer.weight[0]; layer.weight.mul_(2); layer.weight[1] = view",
    "w = layer.weight; layer.weight.data = new; w.mul_(2)",
    "old = layer.weight.data; layer.weight.data = new; layer.weight.data = old * 2",
    "old = layer.weight; layer.weight = nn.Parameter(new); layer.weight = old; old.add_(1)",
    "w = layer.weight; old = w.data; w.data = old.clone(); w.zero_(); w.data = old + 1",
]


def make(matrix, format, **settings):
    dense = nn.Linear(*matrix.shape[::-1], dtype=matrix.dtype)
    dense.weight.data = matrix
    return dense, hf_sparse.compress_model(copy.deepcopy(dense), SparseConfig(format, **settings))


def assert_alike(layer, dense):
    assert Slot(layer).is_compressed
    assert_same_bits(layer.weight.clone(), dense.weight.detach())
    width = dense.weight.shape[0 if Slot(dense).is_transposed else 1]
    x = normal((3, width), dense.weight.dtype).to(dense.weight.device)
    assert_same_bits(layer(x), dense(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["linear", "conv1d"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_gives_the_dense_weight(write, kind, mode):
    dense, layer = twins(kind)
    before, new = dense.weight.clone(), normal(dense.weight.shape).flip(0)
    for own in (dense, layer):
        with mode() if own is layer else torch.no_grad():
            exec(write, {"torch": torch, "nn": nn, "layer": own, "new": new.clone()})
    assert not torch.equal(dense.weight, before)
    assert_alike(layer, dense)
    assert not any(parameter.is_inference() for parameter in layer.parameters())


@pytest.mark.parametrize("format", FORMATS)
def test_the_format_is_kept_while_it_suits_and_then_gives_way(format, device):
    dense, layer = make(fitted(format, normal((64, 256))).to(device), format)
    for own in (dense, layer):
        own.weight.data *= 2
    assert layer.format == format
    assert_alike(layer, dense)
    noise = normal((64, 256)).to(device).abs() * 8 + 0.001
    for own in (dense, layer):
        own.weight.data += noise
    assert layer.format == ("fixed12" if format == "fixed12" else "huffman")
    assert layer.compressed.nbytes < dense.weight.nbytes
    assert_alike(layer, dense)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_weight_that_no_format_shrinks_is_still_held(dtype):
    dense, layer = make(fitted("2:4", normal((64, 256), dtype)), "2:4")
    for own in (dense, layer):
        own.weight.data += 1
    assert_alike(layer, dense)


def test_a_widened_layer_keeps_every_bit_of_a_write_and_no_more_than_it_needs():
    dense, layer = (own.to(torch.float32) for own in twins())
    for change, stored in ((2, torch.bfloat16), (1.0001, torch.float32)):
        for own in (dense, layer):
            own.weight.data *= change
        assert layer.compressed.dtype == stored
        assert_alike(layer, dense)


def test_data_of_another_shape_and_dtype():
    dense, layer = twins("linear without bias")
    weight, new = layer.weight, normal((7, 32), torch.float16)
    dense.weight.data = weight.data = new
    assert (weight.shape, weight.dtype) == (new.shape, next(layer.parameters()).dtype)
    assert_alike(layer, dense)


def test_a_write_that_changes_nothing_encodes_nothing(monkeypatch):
    dense, layer = twins()
    monkeypatch.delattr("hf_sparse.nn.writing.try_compress")
    layer.weight.data.clamp_(-100, 100)
    assert_alike(layer, dense)


def test_a_loop_over_the_rows_decodes_once(monkeypatch):
    dense, layer = twins()
    decompress, calls = CompressedTensor.decompress, []
    monkeypatch.setattr(CompressedTensor, "decompress", lambda s: calls.append(s) or decompress(s))
    assert [row.sum() for row in layer.weight] == [row.sum() for row in dense.weight]
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("write", "is_shared"),
    [
        ("head.weight.data += 1", True),
        ("table.weight.data = new", True),
        ("table.weight = head.weight = nn.Parameter(new); head.weight[0] = 1", True),
        ("head.weight = nn.Parameter(new)", False),
        ("head.weight = nn.Parameter(new); head.weight = table.weight; table.weight[0] = 1", True),
    ],
)
@torch.no_grad()
def test_tied_weights_change_as_dense_ones_do_and_a_copy_does_not(write, is_shared):
    dense = nn.ModuleDict({"table": nn.Embedding(40, 64), "head": nn.Linear(64, 40)}).bfloat16()
    dense.head.weight = dense.table.weight
    original = hf_sparse.compress_model(copy.deepcopy(dense), SparseConfig(embeddings=True))
    model, before, new = copy.deepcopy(original), dense.head.weight.clone(), normal((40, 64))
    for own in (dense, model):
        exec(write, {"nn": nn, "new": new.clone(), **own})
    for name in ("table", "head"):
        assert_same_bits(model[name].weight.clone(), dense[name].weight.detach())
        assert_same_bits(original[name].weight.clone(), before)
    assert (model.head.weight_data is model.table.weight_data) == is_shared
    assert (model.head.weight.data_ptr() == model.table.weight.data_ptr()) == is_shared


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        ("layer.weight.requires_grad = True", RuntimeError, "cannot be trained"),
        ("layer.weight.requires_grad_()", RuntimeError, "cannot be trained"),
        ("layer.weight.t_()", RuntimeError, "change its shape"),
        ("layer.weight.set_(new)", RuntimeError, "change its shape"),
        ("layer.weight[0].data = new[0]", RuntimeError, "one of its views"),
        ("int(layer.weight.data_ptr())", RuntimeError, "no dense memory"),
        ("layer.weight = None", TypeError, "NoneType"),
        ("layer.weight.data = new[0]", RuntimeError, "with 2 axes"),
        ("layer.weight.data = new.long()", RuntimeError, "float values"),
        ("layer.weight.data = new.double() / 3", FormatError, "float64"),
        ("layer.weight.add_(new.t())", RuntimeError, "size"),
        ("w = layer.weight.data; layer.weight.data = w.clone(); w.zero_()", RuntimeError, "again"),
        ("w = layer.weight; layer.float(); w.zero_()", RuntimeError, "again"),
        ("copy.deepcopy(layer).to('meta').weight.zero_()", RuntimeError, "offloaded"),
    ],
)
def test_a_write_that_cannot_land_raises_and_changes_nothing(write, error, message):
    dense, layer = twins()
    with pytest.raises(error, match=message):
        exec(write, {"copy": copy, "layer": layer, "new": normal((20, 48))})
    assert_alike(layer.bfloat16(), dense)


def compiled_step(write):
    torch.compiler.reset()
    exec(
        f"def step(layer, x):\n w = layer.weight\n {write}\n return layer(x)",
        names := {"torch": torch},
    )
    return torch.compile(names["step"], backend="eager")


@pytest.mark.parametrize(
    "write",
    [
        *("w.data.clamp_(0, 1)", "w[0].zero_()", "w.T.mul_(2)", "w += 1", "w.chunk(2)[0].zero_()"),
        *("w.permute(1, 0).mul_(2)", "w.contiguous().mul_(2)"),
        "torch.t(w).zero_()",
    ],
)
@torch.no_grad()
def test_a_write_in_place_raises_in_compiled_code(write):
    dense, layer = twins()
    with pytest.raises(RuntimeError, match="Compiled code cannot write"):
        compiled_step(write)(layer, normal((3, 48)))
    assert_alike(layer, dense)


def test_compiled_code_reads_the_weight_in_one_graph():
    def read(layer, x):
        w = layer.weight
        size = w.shape[0] + w.size(1) + w.dim() + len(w) + isinstance(w, torch.Tensor)
        products = [
            x.to(w.device, w.dtype) @ w.T,
            nn.functional.linear(x, w.data),
            x @ w.t() * size,
        ]
        products += [torch.einsum("bi,oi->bo", x, w), x.type_as(w).matmul(w.detach().mT)]
        pieces = [w.float(), w[2:5], torch.cat(w.chunk(2)), w.view(-1).unsqueeze(0), w.contiguous()]
        return [
            own * 1
            for own in (
                *products,
                *pieces,
                w.float().add_(1),
                w.new_zeros(2).add_(1),
                x.clone().mul_(w[0]),
            )
        ]

    torch.compiler.reset()
    (dense, layer), x = twins(), normal((3, 48)).requires_grad_()
    found = torch.compile(read, backend="aot_eager", fullgraph=True)(layer, x)
    for own, expected in zip(found, read(dense, x), strict=True):
        assert type(own) is torch.Tensor
        assert_same_bits(own, expected)


@torch.no_grad()
def test_an_assignment_lands_in_compiled_code():
    dense, layer = twins()
    dense.weight *= 2
    x = normal((3, 48))
    assert_same_bits(compiled_step("layer.weight = w * 2")(layer, x), dense(x))
    assert_alike(layer, dense)
