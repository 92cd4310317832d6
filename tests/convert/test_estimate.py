"""`inspect` on a dense model: its estimate against a real load, and what it takes from the Hub."""

import json
import os
import pickle
import shutil

import pytest
import torch
import transformers as tf
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save_file

import hf_sparse
from tests.support.hub_server import READER
from tests.support.models import edit_config, edit_tensors

REPO = "me/model"
KEYS = {False: "estimated_nbytes", True: "estimated_nbytes_with_embeddings"}
SIZES = {"vocab_size": 2048, "hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}


def built(config, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return tf.AutoModelForCausalLM.from_config(config, dtype=dtype)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """It takes 7 MB, so that its config and header are a small share."""
    config = tf.LlamaConfig(**SIZES, intermediate_size=1024, tie_word_embeddings=True)
    built(config).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def shown(run):
    return lambda *args: json.loads(run("inspect", *args, "--json").out)


def fetched_share(hub):
    return sum(hub.sent) / sum(map(len, hub.files(REPO).values()))


def assert_as_loaded(found, folder):
    for embeddings, key in KEYS.items():
        config = hf_sparse.SparseConfig(embeddings=embeddings)
        sizes = hf_sparse.report(hf_sparse.load(folder, quantization_config=config))
        assert found[key] == pytest.approx(sizes.nbytes, rel=0.02)
        assert found["loaded_dense_nbytes"] == sizes.dense_nbytes


def with_head(folder, change):
    edit_tensors(
        folder, lambda t: t.update({"lm_head.weight": change(t["model.embed_tokens.weight"])})
    )


def as_pickle(folder, **options):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()


def resaved(folder, model, **options):
    shutil.rmtree(folder)
    model.save_pretrained(folder, **options)


def pruned_shards(folder):
    model = hf_sparse.load(folder)
    for block, sparsity in zip(model.model.layers, (0.3, 0.6, 0.9), strict=True):
        hf_sparse.prune(block, "magnitude", sparsity)
    resaved(folder, model, max_shard_size="3MB")


def two_four_gpt2_with_masks(folder):
    hf_sparse.prune(model := built(tf.GPT2Config(**SIZES)), "magnitude", "2:4")
    resaved(folder, model)
    masks = {f"transformer.h.{i}.attn.bias": torch.ones(1, 1, 512, 512) for i in range(3)}
    edit_tensors(folder, lambda tensors: tensors.update(masks))


def experts(folder):
    config = tf.MixtralConfig(**SIZES, intermediate_size=256, num_key_value_heads=4)
    config.num_local_experts = 4
    resaved(folder, built(config))


VARIANTS = {
    "a tied head saved twice": lambda folder: with_head(folder, torch.clone),
    "a head of its own": lambda folder: with_head(folder, torch.neg),
    "a wider config": lambda folder: edit_config(folder, lambda c: c.update(dtype="float32")),
    "pruned shards": pruned_shards,
    "2:4 GPT-2 with masks": two_four_gpt2_with_masks,
    "experts": experts,
    "a pickle": as_pickle,
    "an old pickle": lambda folder: as_pickle(folder, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_estimate_is_close_and_cheap(variant, llama, hub, shown, tmp_path):
    VARIANTS[variant](folder := shutil.copytree(llama, tmp_path / "dense"))
    hub.add(REPO, folder)
    found = shown(REPO)
    assert fetched_share(hub) < 0.02
    assert_as_loaded(found, folder)
    assert found == shown(folder) and found["estimated_from"] == "samples"


def test_the_tables(llama, run, shown):
    lines = [" ".join(line.split()) for line in run("inspect", llama).out.splitlines()]
    row = "model.layers.{0-2}.mlp.up_proj dense bfloat16 3 x 1024 x 256 ? 1,572,864 16.00"
    assert row in lines and "0 of 22 layers compressed. Total 7.3 MB." in lines
    found = shown(llama)
    assert lines[-2].startswith(f"Compressed {found['estimated_nbytes'] / 1e6:.1f} MB")
    assert found["decoding_nbytes"] == 2 * 1024 * 256 * 2
    assert found["decoding_nbytes_with_embeddings"] == 2 * 2048 * 256 * 2
    assert run("inspect", llama, "--all").out.count("mlp.up_proj") == 3


def test_files_without_a_model(llama, hub, run, shown, tmp_path):
    (folder := tmp_path / "bare").mkdir()
    file = shutil.copy(llama / "model.safetensors", folder / "net.safetensors")
    hub.add(REPO, folder)
    assert (found := shown(REPO)) == shown(file) and fetched_share(hub) < 0.02
    run("compress", folder, tmp_path / "small")
    written = shown(tmp_path / "small")
    assert found[KEYS[True]] == pytest.approx(written["totals"]["nbytes"], rel=0.02)
    hub.add("me/small", tmp_path / "small")
    assert shown("me/small") == written and "net.safetensors" not in hub.downloads


@pytest.mark.parametrize("head", [torch.clone, torch.neg])
def test_a_compressed_model_needs_only_its_headers(head, llama, hub, run, shown, tmp_path):
    with_head(folder := shutil.copytree(llama, tmp_path / "dense"), head)
    run("compress", folder, tmp_path / "small", "--embeddings")
    hub.add(REPO, tmp_path / "small")
    assert (found := shown(REPO)) == shown(tmp_path / "small") and KEYS[False] not in found
    assert fetched_share(hub) < 0.02
    hub.allows_ranges = False
    assert "huffman" in (told := run("inspect", REPO)).out and "ignores" in told.err


def test_so_does_one_that_a_model_saved(llama, hub, shown, tmp_path):
    model = hf_sparse.load(llama, quantization_config=hf_sparse.SparseConfig())
    model.save_pretrained(tmp_path / "saved", max_shard_size="3MB")
    hub.add(REPO, tmp_path / "saved")
    assert shown(REPO) == shown(tmp_path / "saved") and fetched_share(hub) < 0.02


def test_a_server_that_ignores_ranges(llama, hub, run):
    hub.add(REPO, llama)
    hub.allows_ranges = False
    told = run("inspect", REPO, "--json")
    found = json.loads(told.out)
    assert "dtypes alone" in told.err and found["estimated_from"] == "dtypes"
    assert fetched_share(hub) < 0.25  # The sockets' buffers fill before the client hangs up.
    assert_as_loaded(found, llama)


@pytest.mark.filterwarnings("default:hf_sparse. offline:hf_sparse.SparseWarning")
def test_tokens_revisions_and_the_cache(llama, hub, shown, fails, monkeypatch):
    hub.add(REPO, llama, branch="v2", subfolder="inner")
    hub.repositories[REPO].gated = True
    place, expected = (REPO, "--revision", "v2", "--subfolder", "inner"), shown(llama)
    assert "HF_TOKEN" in fails("inspect", *place)
    monkeypatch.setenv("HF_TOKEN", READER)
    assert shown(*place) == expected
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "not all in the cache" in fails("inspect", *place)

    snapshot_download(REPO, revision="v2")
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        hub.requests.clear()
        assert shown(*place) == expected
        assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_damaged_files_on_the_hub(llama, hub, fails, tmp_path):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = shutil.copytree(llama, tmp_path / "dense")
    save_file({"a.weight": torch.ones(8, 8)}, file := folder / "model.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    hub.add(REPO, folder)
    assert "Cannot read me/model/model.safetensors" in fails("inspect", REPO)
    file.rename(folder / "pytorch_model.bin").write_bytes(pickle.dumps(Command()))
    hub.add("me/pickle", folder)
    assert "mkdir, which is no plain tensor" in fails("inspect", "me/pickle")
    assert not (tmp_path / "made").exists()
