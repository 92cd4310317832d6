"""Checkpoints and state dicts in version 1 of the layouts, which are converted as they load."""

import json
import pickle

import accelerate
import pytest
import torch
import transformers as tf

import hf_sparse
from hf_sparse import CheckpointError, report
from hf_sparse.model.ties import tied_groups
from hf_sparse.nn.slots import Slot, compressed_slots
from tests.support.foreign import read_folder, write_folder
from tests.support.frozen import HASHES, VERSION_1, digest, saved_weights
from tests.support.fuzzing import reseal
from tests.support.marks import MAY_GROW
from tests.support.models import QUERY, RELEASED, formats, load_compressed, outputs
from tests.support.tensors import any_bits, assert_same_bits, normal

UP = "model.layers.0.mlp.up_proj.weight"
WHOLLY_OURS = [name for name in VERSION_1 if name != "nested"]


def versions(model):
    return {slot.stored.version for slot in compressed_slots(model).values()}


def dense_twin(name):
    return hf_sparse.load(RELEASED / name, dequantize=True)


def assert_saves_as_version_2(model, name, folder):
    model.save_pretrained(folder)
    old, new = saved_weights(RELEASED / name), saved_weights(folder)
    assert {key: (t.format, 2) for key, t in old.items()} == {
        key: (t.format, t.version) for key, t in new.items()
    }
    assert digest(hf_sparse.load(folder)) == HASHES[name]


def assert_head_is_tied(model):
    head, table = (Slot(m).stored for m in (model.lm_head, model.get_input_embeddings()))
    assert [*map(id, head.payloads.values())] == [*map(id, table.payloads.values())]


@pytest.mark.parametrize("name", VERSION_1)
def test_it_becomes_version_2_and_saves_as_that(name, tmp_path):
    assert {weight.version for weight in saved_weights(RELEASED / name).values()} == {1}
    model, info = hf_sparse.load(RELEASED / name, output_loading_info=True)
    assert not any(info.values()), info
    assert (versions(model), digest(model)) == ({2}, HASHES[name])
    assert_saves_as_version_2(model, name, tmp_path)
    assert report(hf_sparse.load(tmp_path)) == report(model)
    assert digest(model.dequantize()) == HASHES[name]


@pytest.mark.parametrize("name", VERSION_1)
@MAY_GROW
def test_converting_gives_the_bytes_that_compressing_does(name):
    for old in saved_weights(RELEASED / name).values():
        new = old.upgraded()
        assert_same_bits(new.decompress(), old.decompress())
        if old.format != "plain":
            fresh = hf_sparse.compress(old.unscaled().decompress(), old.format)
            for part, payload in fresh.payloads.items():
                assert_same_bits(new.payloads[part], payload)


@pytest.mark.parametrize("name", ["huffman", "bitmask-huffman", "mixtral"])
def test_tied_weights_stay_one(name):
    model = tf.AutoModelForCausalLM.from_pretrained(RELEASED / name)
    assert_head_is_tied(model)
    model.tie_weights()
    assert_head_is_tied(model)
    assert digest(model) == HASHES[name]
    assert model.dequantize().lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("name", ["llama", "mixtral", "nested", "conv1d-float32"])
def test_outputs_are_identical(name):
    expected = outputs(dense_twin(name))
    assert expected.isfinite().all()
    assert_same_bits(outputs(hf_sparse.load(RELEASED / name)), expected)


def test_other_ways_to_load():
    folder, dense = RELEASED / "llama", dense_twin("llama")
    base = tf.AutoModel.from_pretrained(folder)
    assert versions(base) == {2}
    assert_same_bits(outputs(base), outputs(dense.model))
    fused = hf_sparse.load(folder, matmul="fused")
    assert fused.get_submodule(QUERY).matmul == "fused"
    torch.testing.assert_close(outputs(fused), outputs(dense), rtol=0, atol=0.02)
    wide = hf_sparse.load(folder, dtype=torch.float32)
    assert_same_bits(wide.get_submodule(QUERY).weight, dense.get_submodule(QUERY).weight.float())


@pytest.fixture
def offloads_to_cpu(monkeypatch):
    """accelerate offloads to the CPU only if its main device is not the string "cpu"."""

    def dispatch(model, **options):
        accelerate.dispatch_model(model, main_device=torch.device("cpu"), **options)
        model.model.norm._hf_hook.weights_map.dataset.device = "cpu"  # As safetensors wants it.

    monkeypatch.setattr("transformers.integrations.accelerate.dispatch_model", dispatch)


def offloaded(name, folder, layers, ends):
    places = {"model.embed_tokens": ends, "lm_head": ends, "model.layers": layers}
    places |= {"model.norm": "disk", "model.rotary_emb": "cpu"}
    return hf_sparse.load(RELEASED / name, device_map=places, offload_folder=folder)


def check_offloaded(model, name):
    for _ in range(2):  # Some have outliers that overflow.
        assert_same_bits(outputs(model).nan_to_num(), outputs(dense_twin(name)).nan_to_num())
    assert (versions(model), digest(model)) == ({2}, HASHES[name])
    assert {p.device.type for p in model.get_submodule(QUERY).parameters()} == {"meta"}


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("ends", ["cpu", "disk"])
@pytest.mark.parametrize("name", ["llama", "mixtral", "escapes", "experts", "8-bit", "2-4-huffman"])
def test_disk_offload(name, ends, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_sparse.checkpoint.spill._LEAST_SPILLED_BYTES", 1)
    model = offloaded(name, tmp_path / "offloaded", "disk", ends)
    assert_saves_as_version_2(model, name, tmp_path / "again")
    check_offloaded(model, name)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("name", ["llama", "mixtral", "8-bit"])
def test_cpu_offload(name, offloads_to_cpu, tmp_path):
    model = offloaded(name, tmp_path / "offloaded", "cpu", "cpu")
    assert {slot.stored.device.type for slot in compressed_slots(model).values()} == {"meta"}
    check_offloaded(model, name)
    if not model.config.tie_word_embeddings:  # Transformers cannot save those from the CPU.
        assert_saves_as_version_2(model, name, tmp_path / "again")


def test_offloading_says_when_it_has_no_room_to_convert(tmp_path, monkeypatch):
    def fail(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr("hf_sparse.hosts.transformers.old_layouts.spill", fail)
    with pytest.raises(OSError, match="No space left.*Pass an offload_folder"):
        offloaded("llama", tmp_path, "disk", "cpu")


@pytest.mark.parametrize("name", VERSION_1)
def test_the_commands_read_it(name, run, tmp_path):
    folder, old = RELEASED / name, saved_weights(RELEASED / name)
    run("decompress", folder, tmp_path / "dense")
    assert digest(hf_sparse.load(tmp_path / "dense")) == HASHES[name]
    assert "OK" in run("verify", folder).out
    assert json.loads(run("verify", folder, "--against", tmp_path / "dense", "--json").out)["ok"]
    layers = json.loads(run("inspect", folder, "--json").out)["layers"]
    found = [(own["format"], own["nbytes"]) for own in layers if own["format"] != "dense"]
    assert sorted(found) == sorted((weight.format, weight.nbytes) for weight in old.values())


def old_state_dict(name, model):
    """What `state_dict()` gave in version 1, where a tied weight is under each of its names."""
    state = {key: t for key, t in model.state_dict().items() if t.is_floating_point()}
    in_files = saved_weights(RELEASED / name)
    for key, weight in in_files.items():
        key = key.replace("block_sparse_moe", "mlp")
        for tied in tied_groups(model).get(f"{key}_data", [f"{key}_data"]):
            state |= {tied.removesuffix("data") + p: t for p, t in weight.payloads.items()}
    return state


def emptied(model):
    """With zeros for its compressed weights, so that a load that does nothing shows."""
    for slot in compressed_slots(model).values():
        held = slot.stored.unscaled()
        if held.format != "plain":
            zeros = hf_sparse.compress(torch.zeros(held.shape, dtype=held.dtype), held.format)
            for part, payload in zeros.payloads.items():
                held.payloads[part].data = payload
    return model


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", VERSION_1)
@MAY_GROW
def test_a_state_dict_is_converted(name, assign, tmp_path):
    model = emptied(hf_sparse.load(RELEASED / name))
    assert digest(model) != HASHES[name]
    state = old_state_dict(name, model)
    keys = list(state)
    model.load_state_dict(state, assign=assign)
    assert (versions(model), list(state)) == ({2}, keys)
    assert_saves_as_version_2(model, name, tmp_path)


@pytest.mark.parametrize("name", WHOLLY_OURS)
@MAY_GROW
def test_the_files_load_as_a_state_dict(name):
    model = emptied(hf_sparse.load(RELEASED / name))
    tensors = {
        k.replace("block_sparse_moe", "mlp"): t for k, t in read_folder(RELEASED / name)[0].items()
    }
    assert not model.load_state_dict(tensors, strict=False).unexpected_keys
    assert digest(model) == HASHES[name]


def zeroed_and_compressed(name, folder, **settings):
    dense = dense_twin(name)
    for parameter in dense.parameters():
        parameter.data.zero_()
    dense.save_pretrained(folder)
    return load_compressed(folder, embeddings=True, **settings)


@pytest.mark.parametrize("name", ["huffman", "fixed12", "bitmask", "2-4", "2-4-huffman", "experts"])
@pytest.mark.parametrize("format", ["huffman", "bitmask+huffman"])
@MAY_GROW
def test_a_state_dict_may_have_other_formats_than_auto_now_chooses(name, format, tmp_path):
    model = zeroed_and_compressed(name, tmp_path, format=format)
    model.load_state_dict(old_state_dict(name, hf_sparse.load(RELEASED / name)))
    assert (set(formats(model).values()), digest(model)) == ({format}, HASHES[name])


def test_a_state_dict_that_does_not_fit_the_format_gets_another(tmp_path):
    model = zeroed_and_compressed("huffman", tmp_path, format="2:4")
    model.load_state_dict(old_state_dict("huffman", hf_sparse.load(RELEASED / "huffman")))
    assert "2:4" not in formats(model).values()
    assert digest(model) == HASHES["huffman"]


@pytest.mark.parametrize("name", ["huffman", "experts", "conv1d-float16"])
def test_a_state_dict_may_have_payloads_for_a_weight_that_now_stays_dense(name, tmp_path):
    dense, state = dense_twin(name), old_state_dict(name, hf_sparse.load(RELEASED / name))
    for parameter in dense.parameters():  # No format makes noise smaller.
        parameter.data = any_bits(parameter.shape, parameter.dtype)
    dense.save_pretrained(tmp_path)
    with pytest.warns(hf_sparse.SparseWarning, match="nothing was compressed"):
        model = load_compressed(tmp_path, embeddings=True)
    model = pickle.loads(pickle.dumps(model))
    model.load_state_dict(state)
    assert digest(model) == HASHES[name]

    damaged = next(key for key in state if key.endswith("_bases"))
    with pytest.raises(RuntimeError, match=f"Cannot load {damaged.removesuffix('_bases')}: its"):
        model.load_state_dict(state | {damaged: state[damaged] - 1})
    del state[damaged]
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(state)


def test_a_state_dict_with_part_of_a_weight_or_two_versions_is_refused():
    model = hf_sparse.load(RELEASED / "llama")
    old, new = old_state_dict("llama", model), model.state_dict()
    for state, message in (
        ({key: t for key, t in old.items() if key != f"{UP}_table"}, "lacks table"),
        ({k: t for k, t in old.items() if k not in (f"{UP}_offsets", f"{UP}_bases")}, "lacks off"),
        (old | {f"{UP}_data": new[f"{UP}_data"]}, "it has data, but"),
        ({f"{UP}_raw": old[f"{UP}_raw"]}, "lacks data"),
        ({key: t.to("meta") for key, t in old.items()}, "no values to convert"),
    ):
        with pytest.raises(RuntimeError, match=f"Cannot load .*{message}"):
            model.load_state_dict(state, strict=False)
    assert digest(model) == HASHES["llama"]


@pytest.mark.parametrize(
    ("name", "part", "index", "value"),
    [
        ("huffman", "offsets", -1, 30000),
        ("huffman", "bases", 0, -1),
        ("huffman", "table", 0, 0),
        ("huffman", "table", 1, 7),
        ("huffman", "codes", slice(None), -1),
        ("huffman", "escapes", -1, 0),
        ("huffman", "escapes", 0, 2**62),
        ("fixed12", "escape_starts", 0, 9),
        ("bitmask", "mask", slice(None), 255),
        ("bitmask", "offsets", -1, -1),
        ("2-4", "positions", 5, 0x45),
        ("2-4-huffman", "values_offsets", 3, 0),
        ("bitmask-huffman", "bases", 0, 2**62),
    ],
)
def test_a_right_checksum_does_not_excuse_a_wrong_structure(
    name, part, index, value, fails, tmp_path
):
    tensors, config = read_folder(RELEASED / name)
    tensors[f"{UP}_{part}"].view(-1)[index] = value
    reseal(tensors, config)
    with pytest.raises(CheckpointError, match=f"Cannot load {UP} from .*: its "):
        hf_sparse.load(write_folder(tmp_path, tensors, config))
    assert UP in fails("verify", tmp_path)
    with pytest.raises(RuntimeError, match=f"Cannot load {UP}: its "):
        hf_sparse.load(RELEASED / name).load_state_dict(tensors)


def test_a_changed_bit_fails_its_checksum(tmp_path):
    tensors, config = read_folder(RELEASED / "huffman")
    tensors[f"{UP}_raw"][3, 0] ^= 1
    with pytest.raises(CheckpointError, match=f"{UP} in .* fails its checksum"):
        hf_sparse.load(write_folder(tmp_path, tensors, config))


@pytest.mark.parametrize("name", ["huffman", "fixed12", "bitmask", "2-4", "2-4-huffman"])
def test_a_pickled_tensor_still_decodes_and_multiplies(name):
    old = saved_weights(RELEASED / name)[f"{QUERY}.weight"]
    del vars(old)["version"]  # It had no such field.
    old, weight = pickle.loads(pickle.dumps(old)), dense_twin(name).get_submodule(QUERY).weight
    assert_same_bits(old.decompress(), weight)
    assert_same_bits(old.select(torch.tensor([9, 2])), weight[[9, 2]])
    x = normal((3, 16))
    expected = torch.nn.functional.linear(x, weight)
    assert_same_bits(hf_sparse.linear(x, old), expected)
    with pytest.warns(hf_sparse.SparseWarning, match="version 1 of .* runs exact"):
        assert_same_bits(hf_sparse.linear(x, old, matmul="fused"), expected)


def test_a_pickled_model_runs_as_it_is_and_converts_when_saved(tmp_path):
    model, current = hf_sparse.load(RELEASED / "llama"), hf_sparse.load(RELEASED / "llama")
    Slot(model.get_submodule(QUERY)).replace(saved_weights(RELEASED / "llama")[f"{QUERY}.weight"])
    with pytest.warns(hf_sparse.SparseWarning, match="pickled with an earlier.*save_pretrained"):
        model = pickle.loads(pickle.dumps(model))
    model.load_state_dict(model.state_dict())
    model.load_state_dict(current.state_dict())
    assert_same_bits(outputs(model), outputs(current))
    model.save_pretrained(tmp_path)
    converted = hf_sparse.load(tmp_path)
    assert (versions(model), versions(converted)) == ({1, 2}, {2})
    assert digest(converted) == HASHES["llama"]
