"""What people do with any model."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse import SparseConfig, report
from tests.support.models import QUERY, build, formats, load_compressed, model_class, outputs
from tests.support.tensors import assert_same_bits


@pytest.fixture(params=["tied_llama", "gemma3", "gpt_oss"])
def twins(request, checkpoint):
    cls, folder = model_class(request.param), checkpoint(request.param)
    model = load_compressed(folder, cls, embeddings=True)
    assert len(formats(model)) > 12
    return cls.from_pretrained(folder), model


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_whole_and_independent(clone, twins, tmp_path):
    dense, model = twins
    twin = clone(model)
    assert report(twin) == report(model)
    twin.save_pretrained(tmp_path)
    assert_same_bits(outputs(twin), outputs(dense))
    assert_same_bits(outputs(twin.dequantize()), outputs(model))
    assert formats(model) == formats(hf_sparse.load(tmp_path)) and not formats(twin)


def test_modes_devices_and_dtypes(twins):
    dense, model = twins
    with torch.inference_mode():
        assert_same_bits(outputs(model), outputs(dense))
    assert all(p.is_meta for p in copy.deepcopy(model).to("meta").parameters())
    assert_same_bits(outputs(model.to("cpu", torch.float32)), outputs(dense.to(torch.float32)))
    assert (model.dtype, model.device) == (dense.dtype, dense.device)


def test_weights_read_as_dense_ones_and_printing_shows_formats(twins):
    dense, model = twins
    for name, expected in dense.named_parameters():
        owner, _, attribute = name.rpartition(".")
        found = getattr(model.get_submodule(owner), attribute)
        assert (found.dtype, found.shape, found.stride()) == (
            expected.dtype,
            expected.shape,
            expected.stride(),
        )
        assert torch.equal(found, expected)
    assert "CompressedLinear(in_features=64, out_features=64, bias=" in str(model)
    assert all(
        "format=huffman" in line for line in str(model).splitlines() if "CompressedL" in line
    )


def test_several_threads_on_one_model(twins):
    dense, model = twins
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(outputs, [model] * 12):
            assert_same_bits(found, outputs(dense))


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_takes_other_weights_in_the_same_formats(assign, checkpoint, tmp_path):
    other = build("tied_llama")
    for parameter in other.parameters():
        parameter.data *= 2.0 ** torch.randint(-3, 1, parameter.shape)
    other.save_pretrained(tmp_path)
    model, given = (
        load_compressed(f, embeddings=True) for f in (checkpoint("tied_llama"), tmp_path)
    )
    assert report(model).nbytes != report(given).nbytes
    model.load_state_dict(given.state_dict(), assign=assign)
    assert_same_bits(outputs(model), outputs(other))


def test_load_state_dict_never_mixes_two_weights(checkpoint):
    model, dense = load_compressed(checkpoint()), build("llama")
    raw = f"{QUERY}.weight_raw"
    for state, message in (
        (dense.state_dict() | model.state_dict(), "both dense and compressed"),
        ({raw: torch.zeros_like(model.state_dict()[raw])}, "lacks data"),
    ):
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state, strict=False)
    assert_same_bits(outputs(model), outputs(dense))


def test_pipeline(dense, tmp_path):
    def generate(pipe):
        return pipe("w7 w8", max_new_tokens=4, do_sample=False)

    expected = generate(tf.pipeline("text-generation", str(dense)))
    settings = {"quantization_config": SparseConfig()}
    pipe = tf.pipeline("text-generation", str(dense), model_kwargs=settings)
    assert len(formats(pipe.model)) == 14 and generate(pipe) == expected
    tf.pipeline("text-generation", pipe.model, tokenizer=str(dense)).save_pretrained(tmp_path)
    pipe = tf.pipeline("text-generation", str(tmp_path))
    assert len(formats(pipe.model)) == 14 and generate(pipe) == expected


def live_tensor_bytes():
    gc.collect()
    tensors = (o for o in gc.get_objects() if type(o) in (torch.Tensor, torch.nn.Parameter))
    return sum(tensor.nbytes for tensor in tensors if tensor.is_cpu and not tensor.is_sparse)


def test_memory_stays_flat(checkpoint, tmp_path):
    model = load_compressed(checkpoint("gpt_oss"), embeddings=True)
    model.save_pretrained(tmp_path)
    outputs(model)
    before, loaded = live_tensor_bytes(), weakref.WeakSet()
    for _ in range(100):
        outputs(model)
    for _ in range(10):
        loaded |= {
            hf_sparse.load(tmp_path),
            load_compressed(checkpoint("gpt_oss"), embeddings=True),
        }
    assert live_tensor_bytes() <= before and not loaded
