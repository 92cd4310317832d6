import torch

from hf_sparse import compress
from tests.support.marks import MAY_GROW
from tests.support.tensors import assert_same_bits, fitted, normal, sections_of

pytestmark = MAY_GROW


def test_stored_bytes_of_a_worked_example():
    # The exponents 111 to 125 twice each, then -0.0, and 1.0, whose exponent is the 16th.
    common = (torch.arange(111, 126).repeat(2) << 7).to(torch.int16).view(torch.bfloat16)
    parts = sections_of(compress(torch.cat([common, common.new_tensor([-0.0, 1.0])]), "fixed12"))
    assert parts["table"].view(torch.uint8).tolist() == [0, *range(56, 63), *range(183, 191)]
    assert parts["codes"].view(torch.uint8)[0, [0, 1, 15]].tolist() == [0x18, 0x29, 0x00]
    assert parts["raw"].view(torch.uint8)[0, 30:].tolist() == [0x80, 0x00]
    assert parts["tail"][:2].tolist() == [31 << 16 | 0x3F80, 2**63 - 1]
    assert not parts["tail"][2:].any()
    assert parts["escape_starts"].tolist() == [0, 1]


def test_zeros_never_escape():
    tensor = fitted("bitmask", normal((256, 512)))
    packed = compress(tensor, "fixed12")
    assert 8 * packed.nbytes / tensor.numel() < 12.05
    assert_same_bits(packed.decompress(), tensor)
