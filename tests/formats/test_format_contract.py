"""What every format must do on every backend."""

import random

import pytest
import torch

from hf_sparse import FormatError, compress
from hf_sparse.bits.views import as_bits, count_nonzero, matrix_shape
from hf_sparse.formats import FORMATS, Quantized, Spec, Stored, compress_quantized
from hf_sparse.kernels.narrowing import likely_dtypes
from tests.support.marks import MAY_GROW
from tests.support.tensors import (
    FORMAT_DTYPES,
    allowed,
    any_bits,
    assert_same_bits,
    expected_back,
    fitted,
    is_two_four,
    normal,
)

pytestmark = MAY_GROW

SHAPES = [(), (1, 1), (1, 4), (7,), (0, 8), (8, 0), (0,), (3, 0, 4), (5, 3), (3, 12), (2, 3, 20)]
SHAPES += [(67, 331), (70, 576), (1, 1100), (2, 4500), (600, 8), (256, 512)]


def assert_few_payloads(packed, most):
    """Each is a copy when offloading. NCCL cannot broadcast int16, and `.to` would cast floats."""
    assert 1 <= len(packed.payloads) <= most
    assert {payload.dtype for payload in packed.payloads.values()} <= {torch.int32, torch.int64}


def round_trip(format, tensor, device):
    packed = compress(tensor.to(device), format)
    assert (packed.format, packed.shape, packed.dtype) == (format, tensor.shape, tensor.dtype)
    assert {payload.device.type for payload in packed.payloads.values()} == {device.type}
    assert_few_payloads(packed, 2)
    stored = {part: Spec(p.dtype, tuple(p.shape)) for part, p in packed.payloads.items()}
    matrix = Spec(tensor.dtype, matrix_shape(tensor.shape))
    FORMATS[format].check_stored(matrix, stored)
    if tensor.dim() > 1:
        Stored.describing(packed).check_structure(packed.payloads)
    if FORMATS[format].narrows:
        matrix = matrix._replace(dtype=likely_dtypes(tensor.contiguous())[0])
    assert packed.nbytes >= FORMATS[format].least_nbytes(matrix, count_nonzero(tensor))

    back = packed.decompress()
    assert back.is_contiguous() and back.device.type == device.type
    assert_same_bits(back, expected_back(format, tensor))
    return packed


@pytest.mark.parametrize(
    ("format", "shape"), [(f, s) for f in FORMATS for s in SHAPES if allowed(f, s)], ids=str
)
def test_any_shape(format, shape, device):
    round_trip(format, fitted(format, normal(shape)), device)


@pytest.mark.parametrize(("format", "dtype"), FORMAT_DTYPES, ids=str)
def test_any_bits_of_any_dtype(format, dtype, device):
    tensor = any_bits((9, 268), dtype)
    as_bits(tensor)[:, ::5] = torch.iinfo(as_bits(tensor).dtype).min  # -0.0, NaN or -128
    round_trip(format, fitted(format, tensor), device)


@pytest.mark.parametrize(("density", "format"), [(1, "plain"), (0.2, "bitmask")])
@pytest.mark.parametrize("has_zero_point", [False, True])
def test_8_bit_weights_add_one_payload(density, format, has_zero_point):
    codes = fitted("bitmask", any_bits((33, 64), torch.int8), density)
    scale, zero_point = normal((33, 1)), torch.randint(-3, 3, (33, 1)).bfloat16() * has_zero_point
    weight = Quantized(codes, scale, zero_point if has_zero_point else None, (1, 64))
    packed = compress_quantized(weight, "auto")
    assert packed.format == format
    assert_few_payloads(packed, len(packed.unscaled().payloads) + 1)
    assert_few_payloads(packed.unscaled(), 1)
    assert torch.equal(packed.decompress(), (codes.bfloat16() - zero_point) * scale)


@pytest.mark.parametrize("format", FORMATS)
def test_all_65536_bf16_patterns(format, device):
    patterns = torch.arange(-32768, 32768).to(torch.int16)
    tensor = patterns.view(-1, 256)
    if is_two_four(format):
        tensor = torch.stack([tensor, torch.zeros_like(tensor)], -1).view(-1, 256)
    round_trip(format, tensor.view(torch.bfloat16), device)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [0.0, -0.0, 1.0, float("nan")])
def test_one_value(format, value, device):
    tensor = torch.full((300, 64), value, dtype=torch.bfloat16)
    round_trip(format, fitted(format, tensor, density=1), device)


@pytest.mark.parametrize("format", FORMATS)
def test_non_contiguous_input_and_parameters(format, device):
    tensor = fitted(format, normal((12, 40))).to(device)
    for view in (tensor.t().contiguous().t(), tensor[::2, 4:24], tensor[:1].expand(5, -1)):
        assert not view.is_contiguous()
        assert_same_bits(compress(view, format).decompress(), view.contiguous())
    back = compress(torch.nn.Parameter(tensor), format).decompress()
    assert_same_bits(back, tensor)
    assert not back.requires_grad


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("seed", range(6))
def test_random_tensors_encode_as_the_reference_does(format, seed, device, monkeypatch):
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    rows, cols = chooser.randint(1, 150), chooser.randint(1, 600)
    cols += -cols % 4 if is_two_four(format) else 0
    scales = 2.0 ** (torch.randn(rows, 1) * chooser.choice([0, 2, 20]))
    tensor = fitted(format, (torch.randn(rows, cols) * scales).bfloat16(), chooser.random())
    packed = round_trip(format, tensor, device)
    monkeypatch.setenv("HF_SPARSE_BACKEND", "reference")
    for part, payload in compress(tensor, format).payloads.items():
        assert_same_bits(packed.payloads[part], payload)


@pytest.mark.parametrize("format", FORMATS)
def test_payloads_share_no_memory_with_input_or_output(format, device):
    tensor = fitted(format, normal((8, 64))).to(device)
    original = tensor.clone()
    packed = compress(tensor, format)
    tensor.fill_(3)
    first, second = packed.decompress(), packed.decompress()
    first.fill_(5)
    assert_same_bits(second, original)
    assert_same_bits(packed.decompress(), original)


@pytest.mark.parametrize("format", FORMATS)
def test_decode_passes_opcheck(format, device):
    packed = compress(fitted(format, normal((4, 16))).to(device), format)
    args = (list(packed.payloads.values()), format, packed.version, packed.shape, packed.dtype)
    results = torch.library.opcheck(torch.ops.hf_sparse.decode.default, args)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("format", FORMATS)
def test_another_dtype_is_refused_with_the_remedy(format):
    with pytest.raises(FormatError, match=r"not float64.*dtype=torch.bfloat16, which rounds"):
        compress(torch.zeros(4, 4, dtype=torch.float64), format)


@pytest.mark.parametrize("format", FORMATS)
def test_bytes_do_not_depend_on_the_thread_count(format):
    tensor, threads = fitted(format, normal((700, 1000))), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone = compress(tensor, format)
        assert_same_bits(alone.decompress(), tensor)
    finally:
        torch.set_num_threads(threads)
    for part, payload in compress(tensor, format).payloads.items():
        assert_same_bits(alone.payloads[part], payload)


@pytest.mark.parametrize("format", FORMATS)
def test_chunked_encoding_joins_up(format, device, monkeypatch):
    monkeypatch.setattr("hf_sparse.bits.views._CHUNK_ELEMENTS", 100)
    round_trip(format, fitted(format, normal((23, 28))), device)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(70, 12), (40, 300), (5, 19, 276), (3, 128, 256)], ids=str)
def test_selected_rows_or_matrices(format, shape, device):
    tensor = normal(shape)
    tensor.view(-1)[::97] = 1e30  # Escapes.
    tensor[1] = 0
    tensor = fitted(format, tensor)
    packed = compress(tensor.to(device), format)
    index = torch.tensor([len(tensor) - 1, -1, 1, 0, len(tensor), 2, 0], device=device)
    found, wanted = packed.select(index), [0, 2, 3, 5, 6]
    assert_same_bits(found[wanted], tensor[index.cpu()[wanted]])
    assert packed.select(index[:0]).shape == (0, *shape[1:])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
def test_selecting_writes_nothing_else(format, backend, device, monkeypatch):
    """Not the skipped entry, and in a stacked format not most of the kept values."""
    packed, outs = compress(fitted(format, normal((20, 8, 256))).to(device), format), []

    def marking(allocate):
        def marked(*args, **kwargs):
            out = allocate(*args, **kwargs)
            if out.dtype == torch.bfloat16 and out.numel():
                outs.append(out.fill_(7))
            return out

        return marked

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", marking(torch.empty))
        patch.setattr(torch.Tensor, "new_empty", marking(torch.Tensor.new_empty))
        found = packed.select(torch.tensor([-1, 9], device=device))
    assert (found[0] == 7).all() and (found[1] != 7).all()
    assert len(outs) == (1 if backend == "cpu" else len(format.split("+")))
    assert all((kept == 7).float().mean() > 0.7 for kept in outs[1:])


@pytest.mark.parametrize("format", FORMATS)
def test_select_passes_opcheck(format, device):
    packed = compress(fitted(format, normal((4, 16))).to(device), format)
    index = torch.tensor([3, 0], device=device)
    args = (packed.ordered_payloads(), format, packed.version, packed.shape, packed.dtype, index)
    results = torch.library.opcheck(torch.ops.hf_sparse.select.default, args)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("format", "dtype"), [own for own in FORMAT_DTYPES if own[1].itemsize > 1], ids=str
)
@pytest.mark.parametrize("shape", [(8, 16), (64, 64), (4096, 12), (512, 1024)], ids=str)
def test_the_size_planned_for_is_enough(format, dtype, shape):
    tensor = fitted(format, normal(shape, dtype))
    ample = FORMATS[format].ample_nbytes(Spec(tensor.dtype, shape), count_nonzero(tensor))
    assert compress(tensor, format).nbytes <= ample
    if shape == (512, 1024):
        assert ample < (1.1 if dtype == torch.bfloat16 else 1.15) * compress(tensor, format).nbytes
