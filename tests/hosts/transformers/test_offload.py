import contextlib
from types import SimpleNamespace

import accelerate
import pytest
import torch
import transformers as tf
from transformers import modeling_utils

import hf_sparse
from hf_sparse import SparseConfig, report
from tests.support.models import PRUNING, QUERY, build, formats, load_compressed, outputs
from tests.support.tensors import assert_same_bits


@pytest.mark.parametrize("saved", [False, True], ids=["on the fly", "saved"])
@pytest.mark.parametrize("ends", ["cpu", "disk"])
@pytest.mark.parametrize("architecture", ["llama", "tied_llama", "gpt_oss", "wide_mixtral"])
def test_disk_offload_moves_compressed_bytes(architecture, ends, saved, checkpoint, tmp_path):
    places = {"model.embed_tokens": ends, "lm_head": ends, "model.layers.0": "disk"}
    places |= {"model.layers.1": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    loading = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    whole = load_compressed(checkpoint(architecture), embeddings=True)
    whole.save_pretrained(tmp_path / "saved")
    if saved:
        model = hf_sparse.load(tmp_path / "saved", **loading)
    else:
        model = load_compressed(checkpoint(architecture), loading=loading, embeddings=True)
    assert formats(model).items() >= formats(whole).items()
    layer, moved = model.get_submodule(QUERY), []
    layer._old_forward = lambda x, run=layer._old_forward: (
        moved.append(sum(p.nbytes for p in layer.compressed.payloads.values() if p.is_cpu))
        or run(x)
    )
    for _ in range(2):
        assert_same_bits(outputs(model), outputs(build(architecture)))
    assert moved == [whole.get_submodule(QUERY).compressed.nbytes] * 2
    assert layer.compressed.device.type == "meta"
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(outputs(hf_sparse.load(tmp_path / "again")), outputs(whole))


@pytest.mark.parametrize("format", PRUNING)
def test_offloading_makes_at_most_two_copies_for_a_weight(format, checkpoint, monkeypatch):
    move, copies = accelerate.hooks.set_module_tensor_to_device, []

    def counted(module, name, device, *args, **kwargs):
        copies[-1] += str(device) != "meta"
        return move(module, name, device, *args, **kwargs)

    model = load_compressed(checkpoint(), format=format, prune=PRUNING[format])
    for own in (build("llama"), model):
        accelerate.cpu_offload(own, execution_device="cpu")
        copies.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(accelerate.hooks, "set_module_tensor_to_device", counted)
            outputs(own)
    assert len(formats(model)) < copies[0] <= copies[1] <= copies[0] + len(formats(model))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Folders of a dense and a compressed model that is large beside its largest layer."""
    folder, sizes = tmp_path_factory.mktemp("large"), {"hidden_size": 256, "intermediate_size": 512}
    config = tf.LlamaConfig(vocab_size=96, num_hidden_layers=12, num_attention_heads=4, **sizes)
    tf.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "dense")
    load_compressed(folder / "dense").save_pretrained(folder / "saved")
    return folder / "dense", folder / "saved"


@pytest.fixture
def plan(monkeypatch):
    """The device map that `from_pretrained` makes for GPUs that are not there."""
    planned, get_device_map = [], modeling_utils._get_device_map

    def stop(*args):
        planned.append(get_device_map(*args))
        raise KeyboardInterrupt

    def device_map(folder, budgets, how="auto", **loading):
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(modeling_utils, "_get_device_map", stop)
            patch.setattr("transformers.integrations.accelerate.get_max_memory", dict)
            hf_sparse.load(folder, device_map=how, max_memory=budgets | {"cpu": 10**9}, **loading)
        return planned.pop()

    return device_map


@pytest.mark.parametrize(
    "settings", [None, {}, {"format": "fixed12"}, {"prune": "2:4"}, {"prune": 0.7}], ids=str
)
def test_plans_go_by_compressed_sizes_and_keep_room_to_decode(settings, large, plan):
    dense, saved = large
    model = hf_sparse.load(saved) if settings is None else load_compressed(dense, **settings)
    folder = saved if settings is None else dense
    loading = {} if settings is None else {"quantization_config": SparseConfig(**settings)}
    needed, largest = report(model).nbytes, 2 * 256 * 512
    ample = int(1.2 * needed) + 2 * largest  # Transformers keeps room for one more block.
    assert set(plan(dense, {0: ample}).values()) == {0, "cpu"}
    assert set(plan(folder, {0: ample}, **loading).values()) == {0}
    assert "cpu" in plan(folder, {0: needed + largest // 2}, **loading).values()

    for how in ("auto", "sequential"):
        places = plan(folder, {0: needed // 3, 1: needed // 3}, how, **loading)
        for gpu in (0, 1):
            modules = [model.get_submodule(name) for name in places if places[name] == gpu]
            held = sum(p.nbytes for module in modules for p in module.parameters())
            assert 0 < held <= needed // 3 - largest


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_card_layers_come_from_the_cpu(large):
    model = hf_sparse.load(large[1], device_map="auto", max_memory={0: "6MB", "cpu": "1GB"})
    assert set(model.hf_device_map.values()) == {0, "cpu"}
    assert_same_bits(outputs(model), outputs(hf_sparse.load(large[0], device_map=0)))


def test_a_kernel_launches_on_its_tensors_device(monkeypatch):
    triton = pytest.importorskip("triton")
    from hf_sparse.kernels.on_gpu import launch

    current, seen = [], []

    class Kernel(triton.JITFunction):
        def __init__(self):
            self.arg_names = []

        def __getitem__(self, grid):
            return lambda *args, **options: seen.extend(current)

    @contextlib.contextmanager
    def on_device(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(launch, "_options_for_target", lambda *_: {})
    second = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 1), data_ptr=lambda: 0)
    launch.Launch(Kernel(), 1)(second)
    assert seen == [torch.device("cuda", 1)]
