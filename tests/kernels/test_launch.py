"""A layer keeps its compiled Triton kernel, and calls it directly only where that is the same."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

from hf_sparse import compress
from hf_sparse.nn.slots import Slot
from tests.support.marks import MAY_GROW
from tests.support.tensors import assert_same_bits, small_integers

pytestmark = [
    MAY_GROW,
    pytest.mark.compiled,
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
    pytest.mark.parametrize("matmul", ["exact", "fused"]),
]


@pytest.fixture
def layers(matmul, device, monkeypatch):
    """A compressed layer that has not been called, and its dense twin."""
    from hf_sparse.kernels.on_gpu import decoding, products

    monkeypatch.setenv("HF_SPARSE_SELF_TEST", "0")
    decoding.tile_decoder.cache_clear()
    products._arrange.cache_clear()
    layer, dense = (nn.Linear(128, 24, device=device, dtype=torch.bfloat16) for _ in range(2))
    dense.weight.data.copy_(small_integers((24, 128)))
    layer.bias.data = dense.bias.data.copy_(small_integers((24,)))
    Slot(layer).compress(compress(dense.weight, "fixed12"), torch.bfloat16, matmul)
    with torch.no_grad():
        yield layer, dense


def ordinary_launches(layers, x=None):
    """How many one call takes. Its result must be right."""
    import triton

    layer, dense = layers
    x = small_integers((2, 128)).to(dense.weight) if x is None else x
    with mock.patch.object(
        triton.JITFunction, "run", autospec=True, side_effect=triton.JITFunction.run
    ) as run:
        assert_same_bits(layer(x), dense(x))
    return run.call_count


def test_only_the_first_call_is_an_ordinary_launch(layers):
    assert [ordinary_launches(layers) for _ in range(3)] == [1, 0, 0]


def test_a_pointer_that_is_not_aligned_gets_its_own_kernel(layers, matmul):
    layer, dense = layers
    odd = small_integers((257,)).to(dense.weight)[1:].view(2, 128)
    assert ordinary_launches(layers, odd) == 1
    # An exact layer's kernel never sees the input.
    assert ordinary_launches(layers) == (matmul == "fused")
    assert ordinary_launches(layers, odd) == (matmul == "fused")
    data = layer.weight_data
    data.data = data.new_empty(len(data) + 1)[1:].copy_(data)
    assert ordinary_launches(layers) == 1


def test_an_unknown_triton_is_launched_as_usual(layers, monkeypatch):
    monkeypatch.setattr("hf_sparse.kernels.on_gpu.launch._KNOWS_LAUNCHER", False)
    assert [ordinary_launches(layers) for _ in range(2)] == [1, 1]


def test_a_profiler_sees_every_launch(layers, monkeypatch):
    import triton

    ordinary_launches(layers)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [lambda launch: None])
    assert ordinary_launches(layers) == 1


def test_a_tensor_on_another_card_takes_that_cards_kernel(matmul, backend, monkeypatch):
    import triton

    from hf_sparse.kernels.on_gpu.launch import Launch

    events, launch = [], Launch(mock.Mock(arg_names=[]), 1)
    launch._kept = {n: (lambda stream, *_, n=n: events.append((n, stream)), ()) for n in (0, 1)}
    monkeypatch.setattr(triton.runtime.driver.active, "get_current_device", lambda: 0)
    monkeypatch.setattr(triton.runtime.driver.active, "get_current_stream", {0: 70, 1: 71}.get)
    monkeypatch.setattr(torch.cuda, "device", lambda n: events.append(n) or nullcontext())
    for number in (1, 0):
        launch(mock.Mock(data_ptr=lambda: 16, get_device=lambda n=number: n))
    assert events == [1, (1, 71), (0, 70)]


def test_each_call_takes_the_current_stream(layers, matmul, monkeypatch):
    import triton

    layer, dense = layers
    x, driver = small_integers((2, 128)).to(dense.weight), triton.runtime.driver.active
    layer(x)
    prepared = layer.bound("weight")[0]._on_gpu
    launch = prepared._decoder if matmul == "exact" else prepared._products[x.shape, True][0]
    ((device, (_, arguments)),), launcher = launch._kept.items(), mock.Mock()
    launch._kept[device] = launcher, arguments
    with monkeypatch.context() as patch:
        for stream in (5, 6):
            patch.setattr(driver, "get_current_stream", {device: stream}.get)
            layer(x)
    assert [call.args[0] for call in launcher.call_args_list] == [5, 6]
    launch._kept.clear()
