import math

import pytest
import torch

from hf_sparse import first_violation, make_mask, random_sparse
from hf_sparse.patterns import parse_sparsity
from tests.support.tensors import assert_same_bits

DEVICES = ["cpu", *([pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available())]
ZEROS = {0.0: 0, 0.3: 0.3, "2:4": 0.5, "1:4": 0.75, "4:8": 0.5, "3:20": 0.85, "4x4:0.6": 0.6}


def keep_best(scores, kept):
    """By Python's stable sort, so that the earlier of equals stays."""
    best = set(sorted(range(len(scores)), key=lambda i: -scores[i])[:kept])
    return [i in best for i in range(len(scores))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int32])
@pytest.mark.parametrize("levels", [2, 100])
def test_masks_equal_a_stable_sort(levels, dtype, device, monkeypatch):
    monkeypatch.setattr("hf_sparse.bits.views._CHUNK_ELEMENTS", 100)
    scores = (torch.randint(levels, (12, 40)).to(dtype) * torch.randn(12, 40).sign()).to(dtype)
    for sparsity, kept, size in [(0.3, 336, 480), ("2:4", 2, 4), ("3:5", 3, 5), ("7:20", 7, 20)]:
        expected = [keep_best(group, kept) for group in scores.view(-1, size).tolist()]
        assert make_mask(scores.to(device), sparsity).view(-1, size).tolist() == expected
    by_row = make_mask(scores.to(device), 0.25, by_row=True)
    assert by_row.tolist() == [keep_best(row, 30) for row in scores.tolist()]

    sums = scores.double().view(3, 4, 10, 4).sum((1, 3)).flatten().tolist()
    blocks = torch.tensor(keep_best(sums, 12)).view(3, 1, 10, 1).expand(3, 4, 10, 4)
    assert torch.equal(make_mask(scores.to(device), "4x4:60%").cpu(), blocks.reshape(12, 40))


def test_a_fraction_by_row_is_even_and_adds_up_exactly():
    zeros = (~make_mask(torch.rand(50, 7), 0.3, by_row=True)).sum(1)
    assert set(zeros.tolist()) == {2, 3} and zeros.sum() == 105


@pytest.mark.parametrize("sparsity", [0.5, "2:4"])
def test_nan_of_either_sign_ranks_highest(sparsity):
    scores = torch.tensor([math.inf, math.nan, -math.inf, -math.nan])
    assert make_mask(scores, sparsity).tolist() == [False, True, False, True]


@pytest.mark.parametrize("sparsity", ZEROS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("device", DEVICES)
def test_random_tensors_have_exactly_the_pattern_and_follow_the_seed(sparsity, dtype, device):
    state = torch.get_rng_state()
    tensor = random_sparse((2, 20, 80), sparsity, 5, dtype, device)
    assert (tensor.shape, tensor.dtype, tensor.device.type) == ((2, 20, 80), dtype, device)
    assert (tensor.float() == 0).sum() == round(ZEROS[sparsity] * 3200)
    assert first_violation(tensor, sparsity) is None
    assert_same_bits(tensor, random_sparse((2, 20, 80), sparsity, 5, dtype))
    assert not torch.equal(tensor.float().cpu(), random_sparse((2, 20, 80), sparsity, 6).float())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("sparsity", "place", "told"),
    [
        ("2:4", (5, 8, 4), "row 5, group 2 (inputs 8 to 11) has 4 nonzeros"),
        ("3:8", (5, 8, 8), "row 5, group 1 (inputs 8 to 15) has 8 nonzeros"),
        (0.95, (5, 13, 1), "row 5, input 13 is nonzero, beyond the 6 allowed"),
        ("4x4:0.75", (4, 12, 8), "block at row 4, input 12 is nonzero, beyond the 2 allowed"),
    ],
)
def test_the_first_violation_is_named(sparsity, place, told, monkeypatch):
    monkeypatch.setattr("hf_sparse.bits.views._CHUNK_ELEMENTS", 32)
    tensor = torch.full((8, 16), -0.0)
    tensor[0, 0], tensor[5, 8:], tensor[7, 12:] = math.nan, 1e-45, -1
    violation = first_violation(tensor, sparsity)
    assert violation[:3] == place and told in str(violation)
    assert first_violation(torch.zeros(8, 16), sparsity) is None


def test_counts_do_not_wrap_in_a_wide_group():
    assert first_violation(torch.ones(2, 256), "1:256").nonzeros == 256


@pytest.mark.parametrize("sparsity", [0.5, "2:4", "4x4:0.5"])
def test_an_empty_tensor_has_every_pattern(sparsity):
    assert first_violation(random_sparse((0, 8), sparsity), sparsity) is None


@pytest.mark.parametrize("call", [make_mask, first_violation])
def test_a_width_that_does_not_divide_is_an_error(call):
    with pytest.raises(ValueError, match="input width, 6, is not a multiple of 4.*Conv1D"):
        call(torch.ones(4, 6), "2:4")
    with pytest.raises(ValueError, match="output width, 6, is not a multiple of 4"):
        call(torch.ones(6, 4), "4x4:0.5")


def test_spellings():
    spellings = {
        "7%": 0.07,
        " 50 % ": 0.5,
        "0.5": 0.5,
        0: 0.0,
        "2 : 4": "2:4",
        "8X8:50%": "8x8:0.5",
    }
    assert {text: parse_sparsity(text).setting for text in spellings} == spellings


@pytest.mark.parametrize(
    "bad",
    [1, -0.1, 124, True, None, math.nan, "", "%", "4:2", "0:4", "100%", "4x8:0.5", "4x4", "0x0:0"],
)
def test_bad_spellings_are_told_the_good_ones(bad):
    with pytest.raises(ValueError, match='Cannot prune to .*"2:4".*"16x16:0.5"'):
        parse_sparsity(bad)
