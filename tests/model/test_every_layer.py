"""Convolutions and modules of unknown classes, whose own code reads the compressed weights."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from hf_sparse import SparseConfig, compress_model, load_file, load_model, report, save_model
from hf_sparse.formats import CompressedTensor
from hf_sparse.nn.slots import compressed_slots
from tests.support.models import notes
from tests.support.tensors import assert_same_bits


class Product(nn.Linear):
    def forward(self, x):
        return x.transpose(0, 1) @ self.weight.T  # A strided batch takes mm or bmm.


class Stack(nn.Module):
    """It has weights of two dtypes around a small one, and a name that a layer kind has too."""

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(8, 48, 48))
        self.gain = nn.Parameter(torch.randn(48))
        self.choice = nn.Parameter(torch.randn(64, 48, dtype=torch.float16))

    def route(self, x):
        return (x.half() @ self.choice.T).float().sum()

    def forward(self, x):
        assert isinstance(self.up, nn.Parameter) and self.choice.dtype == torch.float16
        return (
            x @ self.up[5] * self.gain + self.up.data[torch.tensor([-1, 2])].sum() + self.route(x)
        )


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x + 1, x + 2)[0]


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.position_table = nn.Parameter(torch.randn(1, 64, 48))


IMAGES, TOKENS = (2, 16, 6, 6), (3, 5, 48)
LAYERS = {
    "conv1d": (lambda: weight_norm(nn.Conv1d(16, 32, 5), dim=2), (2, 16, 9)),
    "conv2d": (lambda: nn.Conv2d(16, 32, 3, padding=1, padding_mode="reflect"), IMAGES),
    "conv3d": (lambda: nn.Conv3d(16, 32, 2), (1, 16, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(16, 32, 3, stride=2), IMAGES),
    "subclass": (lambda: Product(48, 64), TOKENS),
    "stack": (Stack, TOKENS),
    "attention": (lambda: Attention(48, 2, batch_first=True), TOKENS),
}


def twins(name, **settings):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    dense = nn.Sequential(make())
    return dense, compress_model(copy.deepcopy(dense), SparseConfig(**settings)), torch.randn(shape)


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_gradients_and_files_are_the_dense_module_s(name, tmp_path):
    dense, model, x = twins(name)
    assert report(model).nbytes < 0.95 * report(dense).nbytes
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_same_bits(model(x).detach(), dense(x).detach())
    found, wanted = (torch.autograd.grad(m(x.requires_grad_()).sum(), x)[0] for m in (model, dense))
    assert_same_bits(found, wanted)

    save_model(model, tmp_path / "file")
    for key, tensor in load_file(tmp_path / "file").items():
        assert_same_bits(tensor, dense.state_dict()[key])
    load_model(other := nn.Sequential(LAYERS[name][0]()), tmp_path / "file")
    assert compressed_slots(other).keys() == compressed_slots(model).keys()
    assert_same_bits(other(x).detach(), dense(x).detach())

    for slot in reversed(compressed_slots(model).values()):
        slot.restore()
    assert list(model.state_dict()) == list(dense.state_dict())
    assert vars(model[0]).keys() == vars(dense[0]).keys()
    assert_same_bits(model(x).detach(), dense(x).detach())


@pytest.mark.filterwarnings("ignore:`torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["conv2d", "subclass", "attention"])
def test_it_compiles_traces_and_pickles(name):
    dense, model, x = twins(name)
    with torch.no_grad():
        assert_same_bits(pickle.loads(pickle.dumps(model))(x), dense(x))
        for run in (
            torch.compile(model, backend="eager", fullgraph=True),
            torch.jit.trace(model, x),
        ):
            torch.testing.assert_close(run(x), dense(x))


@torch.no_grad()
def test_a_convolution_follows_its_memory_format_and_takes_writes():
    dense, model, x = twins("conv2d")
    steps = (
        lambda own: own.to(memory_format=torch.channels_last),
        lambda own: own[0].weight[3, :, 1].mul_(2),
        lambda own: own.load_state_dict({k: v.contiguous() for k, v in dense.state_dict().items()}),
        lambda own: own.to(memory_format=torch.contiguous_format),
        lambda own: setattr(own[0].weight, "data", own[0].weight[:, :, :2].clone()),
    )
    for step in steps:
        step(dense), step(model)
        assert model[0].weight.stride() == dense[0].weight.stride()
        assert_same_bits(model(x), dense(x))
    strided = compress_model(copy.deepcopy(dense.to(memory_format=torch.channels_last)))
    assert strided[0].weight.clone().stride() == dense[0].weight.stride()
    assert compressed_slots(model)["0.weight"].stored.shape == (32, 16 * 2 * 3)


@torch.no_grad()
def test_one_expert_is_decoded_without_the_others(monkeypatch):
    dense, model, _ = twins("stack")
    monkeypatch.delattr(CompressedTensor, "decompress")
    for pick in (
        lambda up: up[7] + 0,
        lambda up: up.view(16, 24, 48)[torch.tensor(5)].T + 0,
        lambda up: up[torch.tensor([[1, -1]])],
        lambda up: up.index_select(0, torch.tensor([4])),
    ):
        assert_same_bits(pick(model[0].up), pick(dense[0].up))
    with pytest.raises(IndexError):
        model[0].up[torch.tensor([8])]


@pytest.mark.parametrize(
    ("targets", "is_pruned"), [(None, False), ("re:.*", False), ("Conv2d", True), ("0", True)]
)
def test_a_convolution_is_pruned_only_if_it_is_named(targets, is_pruned):
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Linear(64, 64))
    compress_model(model, SparseConfig("2:4", targets, prune="2:4"))
    row = report(model).layers[0]
    assert (row.format, row.sparsity) == (("2:4", 0.5) if is_pruned else ("huffman", 0))


@pytest.mark.parametrize("format", ["2:4", "bitmask", "fixed12"])
@pytest.mark.parametrize("name", ["conv2d", "stack"])
def test_a_format_that_does_not_suit_gives_way(name, format):
    assert {row.format for row in report(twins(name, format=format)[1]).layers} == {"huffman"}


def test_the_report_says_why_a_weight_stays_dense():
    clashing = Product(48, 64)
    clashing.matmul = torch.matmul
    model = nn.Sequential(Positions(), nn.LSTM(48, 48), clashing, nn.Linear(64, 64))
    found = notes(compress_model(model))
    assert found["0.position_table"] == "embedding" and "one buffer" in found["1.weight_ih_l0"]
    assert "its own `matmul`" in found["2"] and clashing.matmul is torch.matmul
    assert compressed_slots(compress_model(Positions(), SparseConfig(embeddings=True)))
