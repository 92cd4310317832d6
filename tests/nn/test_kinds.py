"""The registry of layer kinds."""

import copy
import pickle

import pytest
import torch
from torch import nn

from hf_sparse import NormObserver, compress, compress_model
from hf_sparse.nn import kinds
from hf_sparse.nn.kinds import LayerKind, kind_of, register
from hf_sparse.nn.slots import Slot, compressed_slots, weight_slots
from tests.support.layers import KINDS, twins
from tests.support.tensors import assert_same_bits, normal


class Projection(nn.Module):
    """A layer that hf_sparse does not know, with an [inputs, outputs] weight."""

    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(normal((48, 20)))
        self.gain = nn.Parameter(normal((20,)))

    def forward(self, x):
        return x @ self.kernel * self.gain


class ProjectionKind(LayerKind):
    dense_class = Projection

    def weight_names(self, module):
        return ["kernel"]

    def is_transposed(self, module):
        return True


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(kinds, "_KINDS", list(kinds._KINDS))


def compress_slot(slot):
    matrix = slot.weight.detach().mT if slot.is_transposed else slot.weight.detach()
    slot.compress(compress(matrix.contiguous(), "huffman"), torch.bfloat16, "exact")


def test_a_new_kind_is_compressed_and_restored():
    dense, x = nn.Sequential(Projection()), normal((3, 48))
    model = copy.deepcopy(dense)
    assert not weight_slots(model)  # It is too small to be taken for a weight by itself.

    register(ProjectionKind)
    slot = weight_slots(model)["0.kernel"]
    assert slot.is_replaceable and not (slot.is_linear or slot.is_embedding or slot.is_compressed)
    compress_slot(slot)
    assert compressed_slots(model) == {"0.kernel": slot} and slot.stored.shape == (20, 48)
    assert "0.kernel" not in model.state_dict() and slot.route == "decode"
    assert_same_bits(model(x), dense(x))
    assert_same_bits(pickle.loads(pickle.dumps(model))(x), dense(x))
    for own in (model, dense):
        own[0].kernel.data[0] = 1
    assert_same_bits(model(x), dense(x))

    slot.restore()
    assert type(slot.module) is Projection and vars(slot.module).keys() == vars(dense[0]).keys()
    assert list(model.state_dict()) == list(dense.state_dict())
    assert_same_bits(slot.weight, dense[0].kernel)


def test_a_later_kind_can_claim_a_subclass_of_linear():
    layer, x = Doubling(48, 20, dtype=torch.bfloat16), normal((3, 48))
    expected = layer(x)
    assert Slot(layer).is_linear and isinstance(kind_of(layer), kinds.LinearKind)

    @register
    class DoublingKind(LayerKind):
        dense_class, is_linear = Doubling, True

    assert isinstance(kind_of(layer), DoublingKind)
    compress_slot(Slot(layer))
    assert_same_bits(layer(x), expected)
    assert isinstance(kind_of(nn.Linear(1, 1)), kinds.LinearKind)


@pytest.mark.parametrize("kind", KINDS)
def test_an_observer_finds_the_width_of_a_dense_or_compressed_layer(kind):
    assert [NormObserver(layer).width for layer in twins(kind)] == [48, 48]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda z: z.conj() * 2j,
        lambda z: z.conj().resolve_conj(),
        lambda z: z.conj().imag + 1,
        lambda z: z.conj()[3:5].conj() * 2j,
        lambda z: z.mH @ z,
    ],
)
def test_a_conjugate_view_keeps_its_sign(use, mode):
    dense = nn.Module()
    dense.filter = nn.Parameter(torch.randn(64, 32, 2))
    module = compress_model(copy.deepcopy(dense))
    assert compressed_slots(module)
    with mode():
        assert torch.equal(*(use(torch.view_as_complex(own.filter)) for own in (module, dense)))
