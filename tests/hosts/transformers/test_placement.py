"""A compressed model is refused on a device without kernels. The devices here are mocks."""

import copy

import pytest
import torch
import transformers as tf
from torch.overrides import TorchFunctionMode

import hf_sparse
from hf_sparse import BackendError, SparseConfig
from hf_sparse.hosts.transformers.devices import check_device_map
from tests.support.models import QUERY, build, formats, load_compressed, outputs
from tests.support.tensors import assert_same_bits

REFUSAL = 'no kernels for mps.*device="cpu"'


class OnDevice(torch.Tensor):
    """A CPU tensor that claims to be on another device."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = property(lambda self: self.claimed)


class MockDevices(TorchFunctionMode):
    """Lets `Tensor.to` name devices that are not here, and counts the bytes sent to them."""

    moved = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to:
            places = (*args[1:], (kwargs or {}).get("device"))
            named = [torch.device(p) for p in places if isinstance(p, str | torch.device)]
            if named and named[0].type in ("mps", "xpu"):
                self.moved += args[0].nbytes
                tensor = args[0].detach().as_subclass(OnDevice)
                tensor.claimed = named[0]
                return tensor
        return function(*args, **kwargs or {})


@pytest.fixture
def devices():
    with MockDevices() as mock:
        yield mock


@pytest.fixture
def mac(monkeypatch, devices):
    """Transformers and Accelerate find MPS, and no other accelerator."""
    memory = {"mps": 2**30}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr("transformers.pipelines.base.is_torch_mps_available", lambda: True)
    monkeypatch.setattr(
        "transformers.integrations.accelerate.get_max_memory", lambda given=None: given or memory
    )
    return devices


@pytest.fixture
def saved(dense, tmp_path):
    load_compressed(dense).save_pretrained(tmp_path / "saved")
    tf.AutoTokenizer.from_pretrained(dense).save_pretrained(tmp_path / "saved")
    return str(tmp_path / "saved")


@pytest.mark.parametrize(
    "device_map", ["mps", torch.device("mps:0"), 0, "auto", {"model": "cpu", "lm_head": "mps"}]
)
def test_loading_is_refused(device_map, dense, saved, mac):
    with pytest.raises(BackendError, match=REFUSAL):
        load_compressed(dense, loading={"device_map": device_map})
    for load in (tf.AutoModelForCausalLM.from_pretrained, hf_sparse.load):
        with pytest.raises(BackendError, match=REFUSAL):
            load(saved, device_map=device_map)
    assert mac.moved == 0


def test_loading_on_the_default_device_is_refused(saved, monkeypatch):
    finder = "transformers.modeling_utils.get_torch_context_manager_or_global_device"
    monkeypatch.setattr(finder, lambda: torch.device("mps"))
    with pytest.raises(BackendError, match=REFUSAL):
        hf_sparse.load(saved)


def test_a_foreign_checkpoint_is_refused(dense, run, tmp_path):
    run("export", dense, tmp_path / "theirs", "--to", "dfloat11")
    with pytest.raises(BackendError, match=REFUSAL):
        hf_sparse.load(tmp_path / "theirs", device_map="mps")


def test_a_pipeline_is_refused_and_both_remedies_work(dense, saved, mac):
    with pytest.raises(BackendError, match=REFUSAL):
        tf.pipeline("text-generation", saved)
    with pytest.raises(BackendError, match=REFUSAL):
        settings = {"quantization_config": SparseConfig()}
        tf.pipeline("text-generation", str(dense), model_kwargs=settings)
    with pytest.raises(ValueError, match=REFUSAL):  # Transformers wraps any error of loading.
        tf.pipeline("text-generation", saved, device_map="auto")
    assert mac.moved == 0
    pipe = tf.pipeline("text-generation", saved, device="cpu")
    assert_same_bits(outputs(pipe.model), outputs(hf_sparse.load(saved, device_map="cpu")))
    assert len(formats(pipe.model)) == 14


@pytest.mark.parametrize("device", ["mps", "xpu:1"])
@pytest.mark.parametrize("part", ["", "model", QUERY])
def test_a_refused_move_changes_nothing(part, device, checkpoint, devices):
    model = copy.deepcopy(load_compressed(checkpoint()))
    with pytest.raises(BackendError, match=f"no kernels for {device[:3]}"):
        model.get_submodule(part).to(device, torch.float16)
    assert devices.moved == 0
    assert_same_bits(outputs(model), outputs(build("llama")))


def test_dense_models_still_move(checkpoint, devices):
    model = load_compressed(checkpoint()).dequantize()
    assert model.to("mps") is model
    assert devices.moved >= sum(parameter.nbytes for parameter in model.parameters())


def test_the_reference_backend_goes_anywhere(checkpoint, devices, monkeypatch):
    model = load_compressed(checkpoint())
    monkeypatch.setenv("HF_SPARSE_BACKEND", "reference")
    check_device_map({"": "mps"})
    model.to("mps")
    assert devices.moved >= sum(parameter.nbytes for parameter in model.parameters())


def test_only_the_device_without_kernels_is_named(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    places = {"a": 1, "b": "cuda:0", "c": "cpu", "d": "disk", "e": torch.device("meta"), "f": "xpu"}
    with pytest.raises(BackendError, match="no kernels for xpu"):
        check_device_map(places)
