"""`huffman` and the stacked formats in each float dtype, and the narrower types they store."""

import random

import pytest
import torch

from hf_sparse import CheckpointError, compress
from hf_sparse.bits.views import as_bits
from hf_sparse.formats import FORMATS, Quantized, compress_quantized
from hf_sparse.kernels.exponents import END
from tests.support.fuzzing import mutate_values
from tests.support.marks import MAY_GROW
from tests.support.tensors import (
    E4M3,
    NARROWINGS,
    assert_same_bits,
    check_payloads,
    every_value,
    expected_back,
    fitted,
    normal,
    plan_of,
    sections_of,
)

pytestmark = MAY_GROW

FP32, FP16, BF16, E5M2 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2
AS_THEY_ARE = [(dtype, dtype) for dtype in (FP32, FP16, E4M3, E5M2)]
STACKED = ["bitmask+huffman", "2:4+huffman"]


def trained(shape, dtype, stored):
    """Weights in `stored`, saved as `dtype`. 8-bit ones are scaled up, as a quantizer does."""
    return (torch.randn(shape) * (50 if stored.itemsize == 1 else 0.02)).to(stored).to(dtype)


def stored_dtype(packed):
    return FORMATS[packed.format].stored_dtype(plan_of(packed))


@pytest.mark.parametrize(("dtype", "stored"), AS_THEY_ARE + NARROWINGS, ids=str)
def test_auto_spends_under_3_bits_on_the_exponent_of_the_narrowest_type(dtype, stored):
    tensor = trained((256, 576), dtype, stored)
    packed = compress(tensor)
    others = {FP32: 24, FP16: 11, BF16: 8, E4M3: 4, E5M2: 4}[stored]
    assert (packed.format, packed.dtype, stored_dtype(packed)) == ("huffman", dtype, stored)
    assert others + 2 < 8 * packed.nbytes / tensor.numel() < others + 2.9
    assert_same_bits(packed.decompress(), tensor)


@pytest.mark.parametrize(("dtype", "stored"), AS_THEY_ARE + NARROWINGS, ids=str)
@pytest.mark.parametrize("format", ["huffman", *STACKED])
def test_any_shape_encodes_as_the_reference_does(format, dtype, stored, device, monkeypatch):
    for shape in ((5, 12), (3, 332), (2, 2112)):
        tensor = trained(shape, FP32, stored)
        if stored.itemsize > 1:  # The last row has so many exponents that some escape.
            tensor[-1, ::12] *= torch.logspace(-18, 17, len(tensor[-1, ::12]), base=2)
        tensor = tensor.to(stored).to(dtype).to(stored).to(dtype)
        tensor = expected_back(format, fitted(format, tensor))
        packed = compress(tensor.to(device), format)
        assert stored_dtype(packed) == stored
        check_payloads(packed)
        assert_same_bits(packed.decompress(), tensor)
        assert_same_bits(packed.select(torch.tensor([1], device=device)), tensor[1:2])
        with monkeypatch.context() as patch:
            patch.setenv("HF_SPARSE_BACKEND", "reference")
            for part, payload in compress(tensor, format).payloads.items():
                assert_same_bits(packed.payloads[part], payload)


@pytest.mark.parametrize(("dtype", "stored"), NARROWINGS, ids=str)
def test_every_value_of_a_narrower_type_widens_to_its_own_bits(dtype, stored, device):
    tensor = every_value(stored, dtype)
    packed = compress(tensor.to(device), "huffman")
    assert stored_dtype(packed) == stored
    assert_same_bits(packed.decompress(), tensor)


@pytest.mark.parametrize(("dtype", "stored"), NARROWINGS, ids=str)
def test_flushing_subnormals_changes_no_weight(dtype, stored):
    tensor = every_value(stored, dtype)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        back = compress(tensor, "huffman").decompress()
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(back, tensor)


def test_all_65536_fp16_patterns(device):
    tensor = torch.arange(-32768, 32768).to(torch.int16).view(FP16).view(-1, 256)
    assert_same_bits(compress(tensor.to(device), "huffman").decompress(), tensor)


@pytest.mark.parametrize(("dtype", "stored"), NARROWINGS, ids=str)
@pytest.mark.parametrize("misfit", ["the last bit", "a NaN"])
def test_one_value_that_does_not_fit_keeps_the_matrix_wide(dtype, stored, misfit, monkeypatch):
    monkeypatch.setattr("hf_sparse.bits.views._CHUNK_ELEMENTS", 5000)
    tensor = trained((64, 256), dtype, stored)
    tensor[-1, -2] = 1.0 if misfit == "the last bit" else torch.nan  # No sample has this place.
    as_bits(tensor)[-1, -2] |= misfit == "the last bit"
    packed = compress(tensor)
    assert stored_dtype(packed) == dtype
    assert_same_bits(packed.decompress(), tensor)


@pytest.mark.parametrize("dtype", [FP32, FP16])
def test_escapes_have_all_their_bits(dtype, device):
    tensor = normal((96, 512), dtype)
    rare = tensor.view(-1)[7::2501]
    rare.copy_(-1.7509765625 * 2.0 ** torch.arange(15, 15 - len(rare), -1))
    packed = compress(tensor.to(device), "huffman")
    assert sections_of(packed)["escape_starts"][-1] > 0
    assert_same_bits(packed.decompress(), tensor)


def test_stored_bytes_of_the_planes():
    def planes(bits, dtype):
        packed = compress(
            torch.tensor([bits]).to(as_bits(normal(1, dtype)).dtype).view(dtype), "huffman"
        )
        return packed.payloads["raw"].view(torch.uint8).flatten().tolist()

    halves = [0x3C01, 0xBD02, 0x3E03, 0x3C04, 0x3C05, 0x3C06, 0xBF07]
    # Weights 1 and 6 are negative, and 1, 2 and 6 have 1, 2 and 3 as m9 m8.
    assert planes(halves, FP16) == [*range(1, 8), *[0] * 9, 0, 1, 2 | 3 << 2, 0, 0x20, 1, 0, 0]
    words = [0xBF81_0203, 0x3F84_0506]
    assert planes(words, FP32) == [0x81, 4, *[0] * 14, 3, 2, 6, 5, *[0] * 28]
    assert planes([0x39, 0xBA, 0x47], E4M3) == [0xA1, 7, *[0] * 6]


def test_a_raw_payload_of_another_dtypes_width_is_refused():
    narrow, wide = (compress(normal((8, 64), dtype), "huffman") for dtype in (BF16, FP16))
    narrow.payloads["raw"] = wide.payloads["raw"]
    with pytest.raises(CheckpointError, match=r"raw is int32\[8, 22\], where int32\[8, 16\]"):
        check_payloads(narrow)


def test_an_escape_among_8_bit_weights_is_refused():
    """A decoder would write its 16 bits past the end of the output."""
    packed = compress(trained((8, 64), E4M3, E4M3), "huffman")
    parts = sections_of(packed)
    parts["tail"][:2], parts["escape_starts"][-1] = torch.tensor([511 << 16, END]), 1
    with pytest.raises(CheckpointError, match="8-bit weights never have"):
        check_payloads(packed)


@pytest.mark.parametrize("dtype", [FP32, FP16, E4M3])
def test_whatever_passes_the_check_decodes_as_the_reference_does(dtype, monkeypatch):
    packed, accepted = compress(trained((9, 331), dtype, dtype), "huffman"), 0
    sound = {part: payload.clone() for part, payload in packed.payloads.items()}
    parts = {name: own for name, own in sections_of(packed).items() if own.numel()}
    for chooser in map(random.Random, range(100)):
        for part, payload in packed.payloads.items():
            payload.copy_(sound[part])
        mutate_values(chooser, parts[chooser.choice(sorted(parts))].view(-1))
        try:
            check_payloads(packed)
        except CheckpointError:
            continue
        accepted += 1
        with monkeypatch.context() as patch:
            patch.setenv("HF_SPARSE_BACKEND", "reference")
            expected = packed.decompress()
        assert_same_bits(packed.decompress(), expected)
    assert 20 < accepted < 90


def test_fp8_codes_under_a_scale_are_entropy_coded():
    weight = normal((576, 576), FP32)
    scale = (weight.abs().amax(1, keepdim=True) / 448).bfloat16()
    codes = (weight / scale).clamp(-448, 448).to(E4M3)
    packed = compress_quantized(Quantized(codes, scale, None, (1, 576)), "auto")
    assert packed.format == "huffman" and 8 * packed.nbytes / codes.numel() < 6.8
    assert_same_bits(packed.decompress(), codes.bfloat16() * scale)
