import itertools

import pytest
import torch

from hf_sparse import FormatError, compress
from tests.support.marks import MAY_GROW
from tests.support.tensors import assert_same_bits, normal, sections_of

pytestmark = MAY_GROW


def test_bitmask_stored_bytes_of_a_worked_example():
    parts = sections_of(compress(torch.tensor([[1, 0, 0, 2, 0, 3, 0, 0, 4, 0]]).char(), "bitmask"))
    assert parts["mask"].tolist() == [[0x29, 0x01]]
    assert parts["values"][:12].tolist() == [1, 2, 3, 4] + [0] * 8
    assert not parts["values"][12:].any()


def test_two_four_stored_bytes_of_a_worked_example():
    parts = sections_of(compress(torch.tensor([[0, 1, 0, 2, 3, 0, 0, 0]]).char(), "2:4"))
    assert parts["values"].tolist() == [[1, 2, 3, 0]]
    assert parts["positions"].tolist() == [[0x4D]]


def test_bitmask_without_zeros_fills_its_16_bit_offsets(device):
    tensor = torch.rand(260, 256).add(1).bfloat16()
    packed = compress(tensor.to(device), "bitmask")
    parts = sections_of(packed)
    assert parts["offsets"].min() < 0 and len(parts["bases"]) == 2
    assert_same_bits(packed.decompress(), tensor)


def test_two_four_takes_every_group_with_two_nonzeros_or_fewer(device):
    groups = [flags for flags in itertools.product((0, 1), repeat=4) if sum(flags) <= 2]
    tensor = (torch.tensor(groups) * torch.tensor([1, 2, 3, 4])).bfloat16()
    assert_same_bits(compress(tensor.to(device), "2:4").decompress(), tensor)


def test_two_four_names_the_first_bad_group(device, monkeypatch):
    monkeypatch.setattr("hf_sparse.bits.views._CHUNK_ELEMENTS", 32)
    tensor = torch.zeros(8, 16, dtype=torch.bfloat16)
    tensor[5, 8:11] = torch.tensor([1, float("nan"), 1e-40])
    tensor[5, 12:], tensor[7] = 1, 1
    with pytest.raises(FormatError, match=r"row 5, group 2 \(inputs 8 to 11\) has 3 nonzeros"):
        compress(tensor.to(device), "2:4")


def test_two_four_refuses_a_width_that_has_no_whole_groups():
    with pytest.raises(FormatError, match="multiple of 4, not 6.*bitmask"):
        compress(torch.zeros(4, 6), "2:4")


@pytest.mark.parametrize("format", ["bitmask", "2:4"])
def test_negative_zeros_left_by_a_mask_count_as_zeros(format, device):
    tensor = normal((16, 256)) * torch.tensor([1, 0, 0, 1] * 64)
    assert (tensor.view(torch.int16) == -32768).any()
    packed = compress(tensor.to(device), format)
    assert 8 * packed.nbytes / tensor.numel() < 9.6
    assert_same_bits(packed.decompress(), tensor + 0.0)
