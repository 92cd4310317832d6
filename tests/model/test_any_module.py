"""`compress_model`, `save_model`, `load_model` and `load_file`, on plain modules and on models."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import hf_sparse
from hf_sparse import CheckpointError, FormatError, SparseConfig, compress_model
from tests.support.files import contents, flip_a_bit
from tests.support.foreign import assert_same_model
from tests.support.models import build, formats, load_compressed, model_class, outputs
from tests.support.tensors import assert_same_bits

TOKENS = torch.arange(12).view(2, 6)


class Plain(nn.Module):
    """It has a tie, a layer that is used twice, buffers, and attention that reads `.weight`."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(96, 64)
        self.attention = nn.MultiheadAttention(64, 2, batch_first=True)
        shared = nn.Linear(64, 64)
        self.mlp = nn.Sequential(shared, nn.GELU(), shared, nn.Linear(64, 64, bias=False))
        self.norm, self.head = nn.BatchNorm1d(6), nn.Linear(64, 96)
        self.head.weight = self.table.weight
        self.norm.running_mean.normal_()
        self.bfloat16().eval()

    def forward(self, tokens):
        hidden = self.table(tokens)
        return self.head(self.norm(self.mlp(self.attention(hidden, hidden, hidden)[0])))


@pytest.fixture
def dense():
    return Plain()


@pytest.fixture
def model(dense):
    return compress_model(copy.deepcopy(dense), SparseConfig(embeddings=True))


@pytest.fixture
def file(model, tmp_path):
    hf_sparse.save_model(model, tmp_path / "plain.safetensors", {"author": "me"})
    return tmp_path / "plain.safetensors"


def test_a_plain_module_shrinks_in_place_and_computes_the_same(dense, model):
    attention = {"attention.in_proj_weight", "attention.out_proj"}
    assert set(formats(model)) == {"table", *attention, "mlp.0", "mlp.3"}
    assert hf_sparse.report(model).dense_nbytes == hf_sparse.report(dense).nbytes
    assert_same_bits(model(TOKENS), dense(TOKENS))
    assert compress_model(dense) is dense and "table" not in formats(dense)


def test_a_lone_layer(tmp_path):
    layer, x = nn.Linear(256, 64).bfloat16(), torch.randn(3, 256).bfloat16()
    expected, other = layer(x), nn.Linear(256, 64).bfloat16()
    hf_sparse.save_model(compress_model(layer), tmp_path / "a.safetensors")
    hf_sparse.load_model(other, tmp_path / "a.safetensors")
    assert other.format == "huffman"
    assert_same_bits(other(x), expected)


def test_a_weight_that_does_not_fit_changes_nothing(dense):
    with pytest.raises(FormatError, match="Cannot compress mlp.3"):
        compress_model(dense, SparseConfig(overrides={"mlp.3": "2:4"}))
    assert formats(dense) == {}


def test_what_cannot_be_compressed_or_saved_says_why(model, tmp_path):
    with torch.device("meta"):
        empty = Plain()
    with pytest.raises(ValueError, match="already compressed"):
        compress_model(model)
    with pytest.raises(ValueError, match="not loaded"):
        compress_model(empty)
    with pytest.raises(ValueError, match="no values to save"):
        hf_sparse.save_model(empty, tmp_path / "a.safetensors")
    with pytest.raises(TypeError, match="must be a SparseConfig"):
        compress_model(Plain(), "huffman")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("start", ["dense", "meta", "compressed"])
def test_load_model_fills_a_module_and_leaves_it_compressed(start, dense, model, file):
    with torch.device("meta" if start == "meta" else "cpu"):
        other = Plain()
    if start == "compressed":
        compress_model(other, SparseConfig("fixed12"))
    assert hf_sparse.load_model(other, file) == ([], [])
    file.write_bytes(b"")  # The module must not be a view of it.
    assert formats(other) == formats(model)
    assert hf_sparse.report(other).nbytes == hf_sparse.report(model).nbytes
    assert_same_bits(other(TOKENS), dense(TOKENS))


def test_a_saved_file_decompresses_to_one_that_the_library_loads(dense, file, run, tmp_path):
    run("decompress", file, tmp_path / "back.safetensors")
    tensors = safetensors.torch.load_file(tmp_path / "back.safetensors")
    assert hf_sparse.load_file(file).keys() == tensors.keys()
    for name, tensor in hf_sparse.load_file(file).items():
        assert_same_bits(tensor, dense.state_dict()[name])
    safetensors.torch.load_model(other := Plain(), tmp_path / "back.safetensors")
    assert_same_bits(other(TOKENS), dense(TOKENS))


def test_load_model_takes_a_dense_file_and_what_the_command_makes_of_it(dense, run, tmp_path):
    safetensors.torch.save_model(dense, str(tmp_path / "a.safetensors"))
    run("compress", tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    for name in "ab":
        hf_sparse.load_model(other := Plain(), tmp_path / f"{name}.safetensors")
        assert bool(formats(other)) == (name == "b")
        assert_same_bits(other(TOKENS), dense(TOKENS))


def test_a_file_that_does_not_fit_or_is_damaged_changes_nothing(file):
    other = Plain()
    before = other(TOKENS)
    other.extra = nn.Linear(2, 2, bias=False)
    with pytest.raises(CheckpointError, match="lacks extra.weight.*strict=False"):
        hf_sparse.load_model(other, file)
    assert hf_sparse.load_model(copy.deepcopy(other), file, strict=False) == (["extra.weight"], [])
    del other.extra
    wider = copy.deepcopy(other)
    wider.mlp[3] = nn.Linear(64, 65, bias=False)
    with pytest.raises(CheckpointError, match=r"mlp.3.weight has shape \[64, 64\]"):
        hf_sparse.load_model(wider, file)
    flip_a_bit(file, "mlp.3.weight_raw")
    with pytest.raises(CheckpointError, match="fails its checksum"):
        hf_sparse.load_model(other, file)
    assert formats(other) == formats(wider) == {}
    assert_same_bits(other(TOKENS), before)


@pytest.mark.parametrize("architecture", ["tied_llama", "gpt2", "t5", "wide_mixtral", "gemma3"])
def test_a_model_in_memory_saves_as_if_it_had_been_loaded_so(architecture, checkpoint, tmp_path):
    cls, source = model_class(architecture), checkpoint(architecture)
    load_compressed(source, cls, embeddings=True).save_pretrained(tmp_path / "loaded")
    models = {"later": cls.from_pretrained(source), "built": build(architecture)}
    for name, model in models.items():
        compress_model(model, SparseConfig(embeddings=True)).save_pretrained(tmp_path / name)
        assert_same_model(hf_sparse.load(tmp_path / name), build(architecture))
    assert contents(tmp_path / "later") == contents(tmp_path / "loaded")
    assert_same_bits(outputs(models["later"].dequantize()), outputs(cls.from_pretrained(source)))


@pytest.mark.parametrize("architecture", ["tied_llama", "gpt2", "gpt_oss"])
def test_a_model_goes_through_one_file(architecture, checkpoint, tmp_path):
    cls, file = model_class(architecture), tmp_path / "a.safetensors"
    model = load_compressed(checkpoint(architecture), cls, embeddings=True)
    hf_sparse.save_model(model, file)
    other = cls.from_pretrained(checkpoint(architecture))
    for parameter in other.parameters():
        parameter.data.zero_()
    hf_sparse.load_model(other, file)
    other.save_pretrained(tmp_path / "saved")
    for found in (other, hf_sparse.load(tmp_path / "saved")):
        assert formats(found) == formats(model)
        assert_same_bits(outputs(found), outputs(model))


def test_load_file_needs_all_of_what_save_pretrained_wrote(checkpoint, tmp_path):
    model = load_compressed(checkpoint())
    model.save_pretrained(tmp_path / "one")
    for name, tensor in hf_sparse.load_file(tmp_path / "one/model.safetensors").items():
        assert_same_bits(tensor, build("llama").state_dict()[name])
    model.save_pretrained(tmp_path / "many", max_shard_size="50KB")
    with pytest.raises(CheckpointError, match="cannot be read by itself"):
        hf_sparse.load_file(sorted((tmp_path / "many").glob("*.safetensors"))[1])
