import itertools

import numpy as np
import pytest
import torch

from hf_sparse import packbits, segment_packbits, unpackbits

both_orders = pytest.mark.parametrize("bitorder", ["big", "little"])


def assert_equal(found, expected, device):
    assert found.device.type == device.type
    np.testing.assert_array_equal(found.cpu().numpy(), expected, strict=True)


@both_orders
@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 4096, 33001])
def test_packbits_and_unpackbits_equal_numpy(count, bitorder, device):
    flags = torch.rand(count) < 0.5
    packed = packbits(flags.to(device), bitorder)
    expected = np.packbits(flags.numpy(), bitorder=bitorder)
    assert_equal(packed, expected, device)
    assert_equal(unpackbits(packed, bitorder), np.unpackbits(expected, bitorder=bitorder), device)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_any_nonzero_integer_is_a_one_and_any_layout_is_flattened(dtype, device):
    x = (torch.randint(-2, 3, (6, 10)) * 128).to(dtype)
    for view in (lambda x: x, lambda x: x.t(), lambda x: x[0, ::3], lambda x: x[1, 1]):
        assert_equal(packbits(view(x.to(device))), np.packbits(view(x).numpy()), device)


@pytest.mark.parametrize("count", [0, 5, 24, 30, -3, -24])
def test_unpackbits_count(count, device):
    x = torch.tensor([200, 0, 77, 0, 5, 0], dtype=torch.uint8)
    expected = np.unpackbits(x[::2].numpy(), count=count)
    assert_equal(unpackbits(x.to(device)[::2], count=count), expected, device)


@both_orders
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    "bounds",
    [[0], [0, 0, 0], [0, 1], [0, 0, 3, 3, 3, 11, 27, 27], [5, 9, 40], [0, 6000, 6000, 6001], None],
    ids=str,
)
def test_segment_packbits_equals_numpy_on_each_segment(bounds, dtype, bitorder, device):
    flags = torch.rand(6001) < 0.5
    bounds = bounds or sorted(torch.randint(0, 3000, (900,)).tolist())
    pieces = [
        np.packbits(flags[a:b].numpy(), bitorder=bitorder) for a, b in itertools.pairwise(bounds)
    ]
    indptr = torch.tensor(bounds, dtype=dtype, device=device)
    packed, new_indptr = segment_packbits(flags.to(device), indptr, bitorder)
    assert_equal(packed, np.concatenate([np.empty(0, np.uint8), *pieces]), device)
    assert new_indptr.tolist() == [0, *itertools.accumulate(map(len, pieces))]
    assert new_indptr.dtype == dtype


def test_ops_pass_opcheck(device):
    flags, ops = torch.rand(20, device=device) < 0.5, torch.ops.hf_sparse
    bounds, byte_bounds = torch.tensor([[0, 3, 20], [0, 1, 4]], device=device)
    for op, args in (
        (ops.packbits, (flags, True)),
        (ops.unpackbits, (flags.byte(), False)),
        (ops.segment_packbits, (flags, bounds, byte_bounds, 4, True)),
    ):
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: packbits(x.float()), TypeError, "x != 0"),
        (lambda x: packbits(x, "middle"), ValueError, "'big' or 'little'"),
        (lambda x: unpackbits(x), TypeError, "takes uint8"),
        (lambda x: unpackbits(x.byte(), count=-65), ValueError, "more than the 64 bits"),
        (lambda x: segment_packbits(x, torch.tensor([0, 9])), ValueError, "between 0 and 8"),
        (lambda x: segment_packbits(x, torch.tensor([-1, 2])), ValueError, "between 0 and 8"),
        (lambda x: segment_packbits(x, torch.tensor([0, 5, 4])), ValueError, "never decrease"),
        (lambda x: segment_packbits(x, torch.tensor([0.0, 4.0])), ValueError, "int32 or int64"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(8, dtype=torch.bool))
