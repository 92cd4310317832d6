"""`compress` with "auto", and what it returns."""

import pytest
import torch

from hf_sparse import FormatError, compress
from hf_sparse.formats import FORMATS
from tests.support.marks import MAY_GROW
from tests.support.tensors import any_bits, assert_same_bits, fitted, normal, sections_of

SHAPE = (128, 256)
CASES = {
    "dense bf16": (lambda: normal(SHAPE), "huffman"),
    "an eighth zeros": (lambda: fitted("bitmask", normal(SHAPE), 0.88), "bitmask+huffman"),
    "a twentieth zeros": (lambda: fitted("bitmask", normal(SHAPE), 0.95), "huffman"),
    "half zeros": (lambda: fitted("bitmask", normal(SHAPE)), "bitmask+huffman"),
    "half zeros, fp16": (
        lambda: fitted("bitmask", normal(SHAPE, torch.float16)),
        "bitmask+huffman",
    ),
    "2:4": (lambda: fitted("2:4", normal(SHAPE)), "2:4+huffman"),
    "2:4 and sparser": (lambda: fitted("2:4", normal(SHAPE), 0.2), "bitmask+huffman"),
    "2:4 and small": (lambda: fitted("2:4", normal((8, 32))), "2:4"),
    "2:4 fp32": (lambda: fitted("2:4", normal(SHAPE, torch.float32)), "2:4+huffman"),
    "dense fp16": (lambda: normal(SHAPE, torch.float16), "huffman"),
    "dense fp32": (lambda: normal(SHAPE, torch.float32), "huffman"),
    "bf16 as fp32": (lambda: fitted("bitmask", normal(SHAPE)).float(), "bitmask+huffman"),
    "int8": (lambda: any_bits(SHAPE, torch.int8), "dense"),
    "noise": (lambda: any_bits(SHAPE, torch.bfloat16), "dense"),
    "tiny": (lambda: normal((2, 3)), "dense"),
    "empty": (lambda: normal((0, 4)), "dense"),
    "float64": (lambda: torch.zeros(SHAPE, dtype=torch.float64), "dense"),
}


@pytest.mark.parametrize("case", CASES)
@MAY_GROW
def test_auto_takes_the_smallest(case):
    make, expected = CASES[case]
    tensor = make()
    sizes = [tensor.nbytes]
    for format in FORMATS:
        try:
            sizes.append(compress(tensor, format).nbytes)
        except FormatError:
            continue
    packed = compress(tensor)
    assert (packed.format, packed.nbytes) == (expected, min(sizes))
    assert_same_bits(packed.decompress(), tensor)


def test_a_dense_result_is_a_copy():
    tensor = torch.ones(2, 2)
    packed = compress(tensor)
    tensor.zero_()
    packed.decompress().zero_()
    assert packed.decompress().eq(1).all()


def test_to_moves_payloads_and_refuses_a_dtype():
    packed = compress(normal(SHAPE))
    moved = packed.to("meta")
    assert (moved.device.type, packed.device.type, moved.nbytes) == ("meta", "cpu", packed.nbytes)
    assert moved.decompress().shape == SHAPE
    with pytest.raises(TypeError, match="cannot be cast"):
        packed.to(torch.float32)


@pytest.mark.parametrize(
    ("tensor", "format", "error", "message"),
    [
        (torch.zeros(4), "zip", ValueError, "no format 'zip'.*'huffman'"),
        ([0.0], "auto", TypeError, "not list"),
        (torch.zeros(4, device="meta"), "auto", ValueError, "needs a tensor's values"),
        (torch.zeros(4).to_sparse(), "auto", ValueError, "to_dense"),
    ],
)
def test_bad_input(tensor, format, error, message):
    with pytest.raises(error, match=message):
        compress(tensor, format)


@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("format", ["huffman", "bitmask"])
def test_positions_past_32_bits(format, device):
    """Moves what the index points at far into a buffer whose other pages are never touched."""
    tensor = fitted(format, normal((5, 300), torch.bfloat16))
    packed = compress(tensor.to(device), format)
    data, near = packed.payloads["data"], sections_of(packed)
    skipped = 2**29 + 64  # In words.
    if format == "huffman":
        near["tier_bases"] += skipped * data.new_tensor([[32], [64 // data.shape[1]]])
        moved = near["tail"][int(near["escape_starts"][-1]) + 1 :]
    else:
        near["bases"] += skipped * 4
        moved = near["values"]
    far = data.new_empty(skipped + data.numel())
    far[skipped:] = data.view(-1)
    moved.zero_()
    far[: data.numel()] = data.view(-1)
    packed.payloads["data"] = far.view(-1, *data.shape[1:])
    assert_same_bits(packed.decompress(), tensor)
