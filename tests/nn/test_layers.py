"""Compressed layers against the dense layers that they replace."""

import contextlib
import copy
import pickle
import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import hf_sparse
from hf_sparse.formats import FORMATS, CompressedTensor
from hf_sparse.nn.slots import Slot
from tests.support.layers import KINDS, twins
from tests.support.tensors import assert_same_bits, fitted, normal, plan_of

MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


class Products(TorchDispatchMode):
    """Records each matrix product, and the shapes and strides of its operands."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("linear", "matmul"):  # Whole, under inference_mode.
            with self:
                return op.decompose(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in ("mm", "addmm", "bmm", "mv", "addmv"):
            self.calls.append((op, [(arg.dtype, arg.shape, arg.stride()) for arg in args]))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", FORMATS)
def test_outputs_are_identical(kind, format, device):
    dense, layer = twins(kind, format, device)
    x = normal((2, 5, 48)).to(device)
    assert_same_bits(layer(x), dense(x))
    assert f"format={format}" in repr(layer) and isinstance(layer, type(dense))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", MODES)
def test_exact_calls_the_dense_op_with_the_same_shapes_and_strides(kind, mode):
    dense, layer = twins(kind)
    inputs = [normal((48,)), normal((1, 48)), normal((2, 5, 48)), normal((2, 5, 48))[:, -1:]]
    if kind != "conv1d":  # The dense Conv1D cannot take this either.
        inputs.append(normal((5, 2, 48)).transpose(0, 1))
    for x in inputs:
        with MODES[mode](), Products() as expected:
            dense_result = dense(x)
        with MODES[mode](), Products() as found:
            result = layer(x)
        assert found.calls == expected.calls and len(found.calls) == 1
        assert_same_bits(result, dense_result)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("matmul", ["exact", "fused"])
def test_forward_runs_on_fake_tensors_so_it_never_reads_a_value(kind, format, matmul):
    _, layer = twins(kind, format, matmul=matmul)
    with FakeTensorMode() as mode:
        fakes = {name: mode.from_tensor(p) for name, p in layer.named_parameters()}
        x = torch.empty(2, 5, 48, dtype=torch.bfloat16)
        assert torch.func.functional_call(layer, fakes, x).shape == (2, 5, 20)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("backend", [pytest.param("triton", marks=pytest.mark.gpu)], indirect=True)
def test_triton_launchers_read_no_value(format, device, monkeypatch):
    """The op's fake stands in for them above. Meta tensors have no values to wait for."""
    packed = hf_sparse.compress(fitted(format, normal((20, 64))).to(device), format).to("meta")
    for user in ("backend", "formats.base", "formats.stacked.layout"):
        monkeypatch.setattr(f"hf_sparse.{user}.backend_for", lambda _: "triton")
    launches = []
    launch = "hf_sparse.kernels.on_gpu.launch.Launch.__call__"
    monkeypatch.setattr(launch, lambda *args: launches.append(args))
    matrix = torch.empty(20, 64, dtype=packed.dtype, device="meta")
    FORMATS[format].decode(packed.ordered_payloads(), matrix)
    assert len(launches) == len(format.split("+"))
    launches.clear()
    if FORMATS[format].has_gpu_product(64):
        weight = plan_of(packed), packed.ordered_payloads()
        assert FORMATS[format].multiply(*weight, matrix[:3], None).shape == (3, 20)
        assert len(launches) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_are_identical_and_no_dense_weight_is_kept(kind, autocast, monkeypatch):
    decoded, decompress = [], CompressedTensor.decompress

    def watched(self):
        decoded.append(weakref.ref(matrix := decompress(self)))
        return matrix

    layers = twins(kind)
    monkeypatch.setattr(CompressedTensor, "decompress", watched)
    x, gradients = normal((2, 5, 48), torch.float32 if autocast else torch.bfloat16), []
    for layer in layers:
        own_x = x.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16) if autocast else contextlib.nullcontext():
            result = layer.to(x.dtype)(own_x).relu_()
        assert all(reference() is None for reference in decoded)
        decoded.clear()  # A forward pass may decode inside its kernel instead.
        inputs = [own_x] + [layer.bias] * (layer.bias is not None)
        gradients.append(torch.autograd.grad(result.square().sum(), inputs))
    assert len(decoded) == 1
    for expected, found in zip(*gradients, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", MODES)
def test_weight_reads_as_the_dense_one(kind, mode):
    dense, layer = twins(kind)
    for read in (
        lambda w: w * 1,
        lambda w: w.data.float(),
        lambda w: w.detach().t().contiguous(),
        lambda w: w.t().reshape(-1)[3:9],
        lambda w: w.view(torch.int16),
        lambda w: torch.cat(w.chunk(2)[::-1]),
        lambda w: torch.nn.functional.linear(w[:2], w),
        lambda w: copy.deepcopy(w),
        lambda w: pickle.loads(pickle.dumps(w)),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(float(f"{w[0, 0]:.3f}")),
    ):
        with MODES[mode]():
            assert torch.equal(read(layer.weight), read(dense.weight))


def test_weight_describes_itself_without_decoding(monkeypatch):
    dense, layer = twins("conv1d")
    monkeypatch.delattr(CompressedTensor, "decompress")
    for weight in (layer.weight, layer.weight.data, layer.weight.detach().to(torch.bfloat16)):
        assert (weight.shape, weight.dtype) == (dense.weight.shape, torch.bfloat16)
        assert weight.device.type == "cpu" and not weight.requires_grad


@pytest.mark.parametrize("kind", KINDS)
def test_casting_copying_and_restoring(kind):
    dense, layer = twins(kind)
    before = copy.deepcopy(layer.compressed.payloads)
    dense, layer = dense.to(torch.float32), pickle.loads(pickle.dumps(layer.to(torch.float32)))
    x = torch.randn(3, 48)
    assert_same_bits(layer(x), dense(x))
    assert layer.weight.dtype == torch.float32
    with pytest.raises(RuntimeError, match="would cast compressed bytes"):
        layer.type(torch.float16)
    for part, payload in layer.compressed.payloads.items():
        assert_same_bits(payload, before[part])

    Slot(layer).restore()
    assert type(layer) is type(dense) and vars(layer).keys() == vars(dense).keys()
    assert list(layer.state_dict()) == list(dense.state_dict())
    assert_same_bits(layer.weight, dense.weight)


@pytest.mark.parametrize("format", [*FORMATS, "auto"])
def test_linear_equals_torchs(format, device):
    shape = (2, 4) if format == "auto" else (20, 48)  # So small that it stays dense.
    weight = (normal(shape) if format == "auto" else fitted(format, normal(shape))).to(device)
    x, bias = normal((3, shape[1])).to(device), normal(shape[:1]).to(device)
    result = hf_sparse.linear(x, hf_sparse.compress(weight, format), bias)
    assert_same_bits(result, torch.nn.functional.linear(x, weight, bias))


def test_saved_parameters_open_as_plain_weights(tmp_path):
    layer = twins()[1]
    torch.save(dict(layer.named_parameters()), tmp_path / "parameters.pt")
    found = torch.load(tmp_path / "parameters.pt", weights_only=True)
    assert_same_bits(found["weight_data"], layer.weight_data)


def test_linear_refuses_bad_arguments():
    x = normal((4, 4))
    with pytest.raises(ValueError, match="'exact' or 'fused'"):
        hf_sparse.linear(x, hf_sparse.compress(x), matmul="fast")
    with pytest.raises(TypeError, match="what compress.. returns"):
        hf_sparse.linear(x, x)
    with pytest.raises(ValueError, match="outputs, inputs"):
        hf_sparse.linear(x, hf_sparse.compress(x.view(2, 2, 4)))
