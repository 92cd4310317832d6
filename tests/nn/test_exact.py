"""`matmul="exact"` inside the CPU kernels: torch's bits always, and no decoding where it can."""

import copy
import os
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import linear as dense_linear

import hf_sparse
from hf_sparse import compress, report
from hf_sparse.bits.views import as_bits
from hf_sparse.formats import FORMATS, CompressedTensor
from hf_sparse.kernels.on_cpu import lanes, orders
from hf_sparse.kernels.on_cpu.products import Order, Product
from hf_sparse.nn.binding import Binding
from hf_sparse.nn.slots import Slot
from tests.support.marks import MAY_GROW
from tests.support.models import load_compressed, outputs
from tests.support.orders import cancelling, order_for, sum_in_float64, sum_in_lanes
from tests.support.tensors import allowed, any_bits, assert_same_bits, fitted, normal

pytestmark = MAY_GROW

FUSED = [(name, dtype) for name, format in FORMATS.items() for dtype in format.fused_dtypes]


@pytest.fixture
def known_order():
    """tests/kernels/test_processors.py limits any x86 machine to one whose order is known."""
    # torch hands only larger products to oneDNN, so a small one alone would not tell.
    for batch, size in ((1, 64), (8, 256)):
        if order_for(dense_linear, (batch, size), size) != Order(lanes):
            pytest.skip("torch does not add in 64 lanes on this processor")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def forbid_decoding(monkeypatch):
    monkeypatch.delattr(CompressedTensor, "decompress")


def layer_of(weight, format="huffman"):
    layer = nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    Slot(layer).compress(compress(weight, format), weight.dtype, "exact")
    return layer


def routes(model):
    return {layer.name: layer.route for layer in report(model).compressed_layers}


@pytest.mark.parametrize(("format", "dtype"), FUSED, ids=str)
@pytest.mark.parametrize(
    ("batch", "rows", "cols"),
    [((1,), 130, 2624), ((), 70, 580), ((3, 4), 67, 331), ((70,), 33, 96), ((5,), 1, 1)],
    ids=str,
)
def test_torchs_bits_on_terms_that_cancel(format, dtype, batch, rows, cols):
    cols += 0 if allowed(format, (cols,)) else -cols % 4
    x, weight = cancelling(batch, rows, cols, dtype, lambda weight: fitted(format, weight))
    for bias in (None, normal((rows,), dtype)):
        found = hf_sparse.linear(x, compress(weight, format), bias)
        assert_same_bits(found, dense_linear(x, weight, bias))


@pytest.mark.parametrize(("format", "dtype"), FUSED, ids=str)
def test_it_decodes_no_weight(format, dtype, known_order, monkeypatch):
    x, weight = cancelling((2,), 40, 340, dtype, lambda weight: fitted(format, weight))
    packed, bias = compress(weight, format), normal((40,), dtype)
    forbid_decoding(monkeypatch)
    assert_same_bits(hf_sparse.linear(x, packed, bias), dense_linear(x, weight, bias))


@pytest.mark.parametrize("cols", [128, 200, 1024])
def test_the_check_accepts_an_order_of_ours_and_no_other(cols):
    def summing(**changes):
        return lambda x, weight, bias: sum_in_lanes(x, weight, bias, **changes)

    assert order_for(summing(), (2, cols), 20) == Order(lanes)
    late = order_for(summing(rounds_before_bias=True), (2, cols), 20, has_bias=True)
    assert late == Order(lanes, rounds_before_bias=True)
    for wrong in (summing(lanes=32), summing(folds=False), summing(flushes=True), sum_in_float64):
        assert order_for(wrong, (2, cols), 20) is None


@pytest.mark.parametrize("rows", range(59, 123, 2))
def test_the_check_sees_an_order_that_only_the_last_row_takes(rows):
    def op(x, weight, bias):
        parts = sum_in_lanes(x, weight[:-1], bias), sum_in_lanes(x, weight[-1:], bias, lanes=32)
        return torch.cat(parts, -1)

    assert order_for(op, (1, 256), rows) is None


def test_a_wrong_kernel_is_caught_and_the_layer_decodes(monkeypatch):
    def backwards(self, source, x, bias, first=0):
        weight = kept[-1][: self._shape[-1]]
        return sum_in_lanes(x.flip(-1), weight.flip(-1), bias), False

    kept = []
    monkeypatch.setattr(orders, "dense_source", kept.append)
    monkeypatch.setattr(Product, "__call__", backwards)
    monkeypatch.setattr(orders, "_find", orders._find.__wrapped__)
    x, weight = cancelling((1, 1), 24, 200)
    layer = layer_of(weight)
    assert_same_bits(layer(x), dense_linear(x, weight))
    assert kept and routes(layer) == {"weight": "decode"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("where", ["weight", "x", "bias"])
@pytest.mark.parametrize("kind", ["subnormal", "infinite", "nan", "huge", "any"])
def test_unusual_values(kind, where, dtype):
    operands = {"x": normal((3, 192), dtype), "weight": normal((40, 192), dtype)}
    operands["bias"], limits = normal((40,), dtype) * (where == "bias"), torch.finfo(dtype)
    own = operands[where]
    if kind == "subnormal":
        own.copy_(torch.rand(own.shape).sub(0.5).double() * limits.tiny)
        operands["x" if where == "weight" else "weight"] *= 2**14
    elif kind == "any":
        own.copy_(any_bits(own.shape, dtype))
    else:
        value = {"infinite": torch.inf, "nan": torch.nan, "huge": limits.max}[kind]
        own.view(-1)[::13], own.view(-1)[::170] = value, -value
    x, weight, bias = operands.values()
    weight[weight == 0] = 0
    packed = compress(weight, "huffman" if dtype == torch.bfloat16 else "bitmask")
    assert_same_bits(hf_sparse.linear(x, packed, bias), dense_linear(x, weight, bias))


def test_zeros_keep_torchs_signs():
    weight, x = -normal((20, 70)).abs(), torch.zeros(2, 70, dtype=torch.bfloat16)
    for bias in (None, -x[0, :20]):
        found = hf_sparse.linear(x, compress(weight, "huffman"), bias)
        assert_same_bits(found, dense_linear(x, weight, bias))


def test_flushing_subnormals_is_torchs_to_do(threads):
    threads(1)
    weight = (as_bits(normal((20, 64))) & 0x7F).view(torch.bfloat16)
    x, layer = torch.full((1, 64), 2.0**60, dtype=torch.bfloat16), layer_of(weight)
    assert_same_bits(layer(x), dense_linear(x, weight))
    torch.set_flush_denormal(True)
    try:
        assert_same_bits(layer(x), dense_linear(x, weight))
        assert routes(layer) == {"weight": "decode"}
    finally:
        torch.set_flush_denormal(False)


def test_threads_that_change_after_loading(threads):
    x, weight = cancelling((1,), 300, 1088)
    layer = layer_of(weight)
    for count in (2, 1, 3, 7):
        threads(count)
        assert_same_bits(layer(x), dense_linear(x, weight))


def test_an_order_that_depends_on_the_threads_is_checked_again(threads):
    def op(x, weight, bias):
        return sum_in_lanes(x, weight, bias, lanes=64 // torch.get_num_threads())

    x, weight = cancelling((1,), 20, 256)
    layer = layer_of(weight)
    layer.dense_op = op
    for count, route in ((1, "in-kernel"), (2, "decode"), (1, "in-kernel")):
        threads(count)
        assert_same_bits(layer(x), op(x, weight, None))
        assert routes(layer) == {"weight": route}


def test_a_check_leaves_the_random_numbers_alone():
    state = torch.get_rng_state()
    order_for(lambda *operands: dense_linear(*operands), (1, 72), 9, has_bias=True)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("architecture", ["llama", "tied_llama"])
def test_a_model_and_its_head_decode_nothing(architecture, checkpoint, known_order, monkeypatch):
    model = load_compressed(checkpoint(architecture), embeddings=True)
    found = routes(model)
    assert found.pop("model.embed_tokens") == "lookup" and set(found.values()) == {"in-kernel"}
    assert model.lm_head.route("weight") == "in-kernel" and "in-kernel" in str(report(model))
    forbid_decoding(monkeypatch)
    assert_same_bits(outputs(model), outputs(hf_sparse.load(checkpoint(architecture))))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_experts_take_the_route_that_the_report_names(
    architecture, implementation, checkpoint, known_order, monkeypatch
):
    loading, name = {"experts_implementation": implementation}, "model.layers.0.mlp.experts"
    dense = hf_sparse.load(checkpoint(architecture), **loading).get_submodule(name)
    experts = load_compressed(checkpoint(architecture), loading=loading).get_submodule(name)
    named, select, asked = routes(experts), CompressedTensor.select, set()
    monkeypatch.setattr(CompressedTensor, "select", lambda *a: asked.add(a[0].shape) or select(*a))
    inputs = normal((1, 64)), torch.tensor([[6, 1]]), normal((1, 2))
    assert_same_bits(experts(*inputs), dense(*inputs))
    # torch picks its kernel by size, so the two weights may take different routes.
    shapes = {own: experts.stored(own).shape for own in ("gate_up_proj", "down_proj")}
    assert len(set(shapes.values())) == 2
    assert named == {n: "decode" if shape in asked else "in-kernel" for n, shape in shapes.items()}
    if architecture == "qwen3_moe" and implementation != "batched_mm":
        assert not asked


def test_other_routes_are_named(checkpoint, monkeypatch):
    model = load_compressed(checkpoint())
    assert set(routes(model.to(torch.float32)).values()) == {"decode"}
    assert set(routes(model.to("meta")).values()) == {None}
    assert set(routes(load_compressed(checkpoint(), matmul="fused")).values()) == {"fused"}
    monkeypatch.setenv("HF_SPARSE_BACKEND", "reference")
    assert set(routes(load_compressed(checkpoint())).values()) == {"decode"}


def test_a_layer_binds_once_and_again_after_a_change(monkeypatch):
    made, prepare = [], Binding.__init__
    monkeypatch.setattr(Binding, "__init__", lambda *args: made.append(1) or prepare(*args))
    x, weight, other = normal((1, 256)), normal((64, 256)), any_bits((64, 256), torch.bfloat16)
    layer = layer_of(weight)
    for _ in range(3):
        assert_same_bits(layer(x), dense_linear(x, weight))
    assert len(made) == 1
    layer.load_state_dict(layer_of(other).state_dict())
    assert_same_bits(layer(x), dense_linear(x, other))
    assert_same_bits(layer.to("cpu")(x), dense_linear(x, other))
    assert len(made) == 3


def test_a_binding_keeps_no_payload_and_follows_new_ones():
    """As when offloading swaps the parameters without telling the module."""
    x, first, second = normal((1, 256)), normal((64, 256)), normal((64, 256)) * 3
    layer = layer_of(first)
    layer(x)
    old = weakref.ref(layer.weight_raw)
    layer._parameters.update(layer_of(second)._parameters)
    assert old() is None
    assert_same_bits(layer(x), dense_linear(x, second))


def test_a_bound_layer_reads_no_environment(known_order, monkeypatch):
    x, weight = normal((1, 64)), normal((8, 64))
    layer = layer_of(weight)
    layer(x)
    monkeypatch.setitem(os.environ, "HF_SPARSE_BACKEND", "no such backend")
    assert_same_bits(layer(x), dense_linear(x, weight))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))])
def test_a_copy_binds_for_itself(clone):
    x, weight = normal((1, 64)), normal((8, 64))
    layer = layer_of(weight)
    layer(x)
    twin = clone(layer)
    assert not any(twin._bindings.values())
    assert_same_bits(twin(x), dense_linear(x, weight))
