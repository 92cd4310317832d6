"""The check that a Triton kernel passes before it is trusted.

Most tests put a dense stand-in in the kernels' place, since the interpreter takes seconds.
"""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from hf_sparse import BackendError, compress
from hf_sparse.bench.weights import linear_layer
from hf_sparse.bits.views import Spec, as_bits
from hf_sparse.formats import CURRENT, FORMATS, first_use, known_answers
from hf_sparse.formats.first_use import ensure_proven
from hf_sparse.formats.torch_encoding import encode_in_torch
from tests.support.models import run_python

KERNELS = ("decode", "select", "multiply", "multiply_chosen")
BF16, CPU, FIXED12 = torch.bfloat16, torch.device("cpu"), FORMATS["fixed12"]

on_triton = pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def _nothing_is_known(monkeypatch):
    monkeypatch.delenv(first_use.VARIABLE, raising=False)
    monkeypatch.setattr(first_use, "_proven", set())
    monkeypatch.setattr(first_use, "_failures", {})


@pytest.fixture
def stand_in(monkeypatch):
    """Records each kernel's calls, and passes its results through `spoil`."""
    state = SimpleNamespace(calls=[], spoil=lambda out: None)
    kernels = {
        "decode": lambda format, p, matrix: p[0].clone(),
        "select": lambda format, p, matrix, index, height: (
            p[0].unflatten(0, (-1, height))[index].flatten(0, 1)
        ),
        "multiply": lambda format, p, matrix, x, bias: (
            x.double() @ p[0].double().T + (0 if bias is None else bias)
        ).to(x.dtype),
        "multiply_chosen": lambda format, p, matrix, x, chosen, experts: (
            p[0].unflatten(0, (experts, -1))[chosen].double() @ x.double()[..., None]
        )[..., 0].to(x.dtype),
    }

    def recording(name):
        def call(*args):
            state.calls.append(name)
            state.spoil(out := kernels[name](*args))
            return out

        return call

    monkeypatch.setenv("HF_SPARSE_BACKEND", "triton")
    monkeypatch.setattr(first_use, "encode_in_torch", lambda format, matrix: [matrix])
    for name in kernels:
        monkeypatch.setattr(first_use, f"_{name}", recording(name))
    return state


def flip_last_bit(out):
    as_bits(out).view(-1)[-1] ^= 1


def prove(kernel="decode"):
    return ensure_proven(FIXED12, kernel, BF16, CPU)


@on_triton
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "format", [pytest.param(f, marks=[pytest.mark.compiled] * (f != "2:4")) for f in FORMATS]
)
def test_the_kernels_pass(format, kernel, device):
    assert ensure_proven(FORMATS[format], kernel, BF16, device, BF16)
    assert len(first_use._proven) == 1


@on_triton
@pytest.mark.compiled
@pytest.mark.parametrize("format", ["2:4", "bitmask"])
def test_the_kernels_pass_in_other_dtypes(format, device):
    for dtype in (torch.float32, torch.float8_e4m3fn):
        assert ensure_proven(FORMATS[format], "decode", dtype, device)
    assert ensure_proven(FORMATS[format], "multiply", torch.float16, device)


@on_triton
@pytest.mark.compiled
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, BF16, torch.float8_e4m3fnuz], ids=str
)
def test_huffmans_kernels_pass_for_every_stored_dtype(dtype, device):
    for format in ("huffman", "2:4+huffman"):
        for kernel in ("decode", "multiply") if dtype.itemsize == 2 else ("decode",):
            assert ensure_proven(FORMATS[format], kernel, dtype, device)


@on_triton
def test_a_layer_proves_only_the_dtype_that_it_stores(device, monkeypatch):
    proven = []
    monkeypatch.setattr(first_use, "find_failure", lambda *key: proven.append(key))
    weight = torch.randn(4, 32, device=device).half().float()
    with torch.no_grad():
        linear_layer(compress(weight, "huffman"))(weight)
    assert [(key[2], key[4]) for key in proven] == [(torch.float32, torch.float16)]


@on_triton
def test_a_triton_kernel_that_is_broken_on_purpose_is_refused(device, monkeypatch):
    format, decode = FORMATS["2:4"], FORMATS["2:4"].decode
    monkeypatch.setattr(format, "decode", lambda *args: (decode(*args), flip_last_bit(args[1])))
    packed = compress(torch.eye(8, dtype=BF16, device=device), "2:4")
    with pytest.raises(BackendError, match=f"decode kernel of 2:4 .* on {device}.*self-test"):
        packed.decompress()
    monkeypatch.setenv(first_use.VARIABLE, "0")
    assert packed.decompress()[0, 0] == 1


@on_triton
@pytest.mark.parametrize("kernel", ["decode", "multiply"])
def test_a_reader_that_loses_its_place_between_tiles_is_refused(kernel, device, monkeypatch):
    from hf_sparse.formats.bitmask import gpu
    from tests.support.broken_reader import read_without_advancing

    monkeypatch.setattr(gpu, "READER", dataclasses.replace(gpu.READER, read=read_without_advancing))
    with pytest.raises(BackendError, match=f"{kernel} kernel of bitmask"):
        ensure_proven(FORMATS["bitmask"], kernel, BF16, device)


def test_on_amd_only_a_products_last_bit_is_forgiven(stand_in, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "any")
    stand_in.spoil = flip_last_bit
    assert prove("multiply")
    with pytest.raises(BackendError):
        prove("decode")
    stand_in.spoil = lambda out: out.mul_(1.03)
    with pytest.raises(BackendError):
        prove("multiply_chosen")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_card_a_capture_puts_it_off():
    card = torch.device("cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        is_proven = ensure_proven(FIXED12, "decode", BF16, torch.ones(1, device=card).device)
    assert not is_proven and ensure_proven(FIXED12, "decode", BF16, card)


@pytest.mark.parametrize("kernel", KERNELS)
def test_it_runs_once(kernel, stand_in):
    assert prove(kernel) and prove(kernel)
    assert stand_in.calls == [kernel] * 2


def test_without_a_stored_dtype_it_proves_them_all(stand_in):
    stand_in.spoil = lambda out: len(stand_in.calls) == 8 and flip_last_bit(out)
    with pytest.raises(BackendError, match="wrong float32 results from stored float16 on cpu"):
        ensure_proven(FORMATS["huffman"], "decode", torch.float32, CPU)
    assert ensure_proven(FORMATS["huffman"], "decode", torch.float32, CPU, BF16)


@pytest.mark.parametrize("wrong_call", [1, 2], ids=["whole", "ragged"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_one_wrong_bit_is_refused_on_every_use(kernel, wrong_call, stand_in):
    stand_in.spoil = lambda out: len(stand_in.calls) == wrong_call and flip_last_bit(out)
    for _ in range(2):
        with pytest.raises(BackendError, match=f"The {kernel} kernel of fixed12 .* cpu: 1 of"):
            prove(kernel)
    assert len(stand_in.calls) == wrong_call


def test_an_exception_is_no_verdict(stand_in):
    stand_in.spoil = lambda out: 1 / 0
    with pytest.raises(ZeroDivisionError):
        prove()
    stand_in.spoil = lambda out: None
    assert prove()


@pytest.mark.parametrize("setting", [(first_use.VARIABLE, "0"), ("HF_SPARSE_BACKEND", "cpu")])
def test_it_is_skipped_only_while_a_variable_says_so(setting, stand_in, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv(*setting)
        assert prove() and not stand_in.calls
    assert prove() and stand_in.calls


def test_a_format_without_kernels_has_nothing_to_prove(stand_in):
    assert ensure_proven(CURRENT["plain"], "decode", torch.int8, CPU) and not stand_in.calls


def test_a_capture_puts_it_off(stand_in, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert not ensure_proven(FIXED12, "decode", BF16, torch.device("cuda", 0))
    assert not stand_in.calls


def _in_fake_mode(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: torch.compile(f, backend="eager", fullgraph=True)(x),
        lambda f, x: torch.jit.trace(f, x, check_trace=False),
        lambda f, x: make_fx(f)(x),
        lambda f, x: torch.vmap(f)(x),
        _in_fake_mode,
    ],
    ids=["compile", "jit", "make_fx", "vmap", "fake"],
)
def test_a_trace_puts_it_off(trace, stand_in):
    answers = []

    def function(x):
        answers.append(prove())
        return x + 1

    trace(function, torch.ones(2))
    assert (answers, stand_in.calls) == ([False], [])
    assert prove()


def test_other_threads_wait_for_the_verdict(stand_in):
    started, may_end = threading.Event(), threading.Event()
    stand_in.spoil = lambda out: (started.set(), may_end.wait(10), flip_last_bit(out))
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(prove)
        started.wait(10)
        second = pool.submit(prove)
        threading.Timer(0.05, may_end.set).start()
    assert [type(call.exception()) for call in (first, second)] == [BackendError] * 2
    assert len(stand_in.calls) == 1


@pytest.mark.parametrize("kernel", KERNELS)
def test_it_ignores_and_keeps_torchs_settings(kernel, stand_in, monkeypatch):
    def encode(format, matrix):
        assert encode_in_torch(format, matrix)[0].is_cpu
        return [matrix]

    monkeypatch.setattr(first_use, "encode_in_torch", encode)
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu", torch.float16):
            assert all(ensure_proven(own, kernel, BF16, CPU, BF16) for own in FORMATS.values())
            assert torch.is_inference_mode_enabled() and torch.empty(1).is_meta
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_the_weights_fit_and_are_stored_as_compress_stores_them(format):
    for dtype in format.dtypes[:4]:
        for case in first_use.cases_for(format, "decode", dtype):
            matrix = first_use.weights_for(format, "decode", dtype, case)
            pairs = zip(encode_in_torch(format, matrix), format.encode(matrix), strict=True)
            assert all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("2:4", "bitmask")])
def test_every_weight_is_stored_as_meant_and_has_escapes(name, kernel):
    format = FORMATS[name]
    for dtype in format.fused_dtypes if "multiply" in kernel else format.dtypes[:4]:
        for stored in first_use.stored_dtypes(format, dtype):
            for case in first_use.cases_for(format, kernel, stored):
                matrix = first_use.weights_for(format, kernel, dtype, case)
                payloads = encode_in_torch(format, matrix)
                plan = format.plan(Spec(dtype, tuple(matrix.shape)), payloads)
                assert format.stored_dtype(plan) == stored
                assert stored.itemsize == 1 or plan.views(payloads)["escape_starts"][-1] >= 3
                if "+" in name and stored == BF16:
                    assert payloads[1].shape[1] == 8 * (8 if case.is_ragged else 7)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("batch", [1, 4, 7])
def test_a_known_product_is_exact_in_any_order(batch, dtype):
    """Float32 holds every partial sum if the terms' magnitudes sum to under 2^24 of their unit."""
    settings, stored = (
        (FIXED12, dtype, (40, 1024), 0, True),
        first_use.stored_dtypes(FORMATS["huffman"], dtype),
    )
    weight = torch.cat(
        [known_answers.weights_to_multiply(*settings, own) for own in stored]
    ).double()
    x = known_answers.inputs(batch, 1024, dtype, 0).double()
    terms = (x[:, None] * weight).abs()
    whole = (terms * 2**24).long()
    assert torch.equal(whole.double(), terms * 2**24)
    units = (whole & -whole).where(whole > 0, 2**24).amin(-1).clamp(max=2**24) / 2**24
    assert (terms.sum(-1) + 3 < 2**24 * units).all()
    assert terms.sum(-1).max() < torch.finfo(dtype).max
    assert batch == 1 or x.abs().sum(0).eq(1).all()


@pytest.mark.slow
def test_it_needs_no_numba():
    script = (
        "import sys, torch; from hf_sparse.formats import FORMATS, first_use as f\n"
        "for own in FORMATS.values(): f.encode_in_torch(own, torch.eye(64).bfloat16())\n"
        "print('numba' in sys.modules)"
    )
    assert run_python("-c", script).stdout.strip() == "False"
