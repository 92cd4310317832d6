"""Uploads and downloads, by the real client."""

import copy
import json
import pickle
import re
import shutil

import pytest
import torch
import transformers as tf
from huggingface_hub import constants

import hf_sparse
from hf_sparse import CheckpointError, SparseWarning
from tests.support.hub_server import READER, WRITER
from tests.support.models import edit_config, formats, load_compressed, outputs

BASE, REPO = "maker/tiny", "me/small"
BASE_CARD = """---
license: apache-2.0
language: [fr]
tags: [chat]
base_model: maker/pretrained
model-index: [{name: tiny, results: []}]
---
Trained on café menus.
"""


@pytest.fixture
def base(hub, dense):
    (dense / "README.md").write_text(BASE_CARD, "utf-8")
    hub.add(BASE, dense)
    return dense


@pytest.fixture
def logged_in(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WRITER)


def load_as_the_card_says(card):
    (code,) = re.findall(r"```python\n(.*?)```", card.text, re.DOTALL)
    assert len(code.splitlines()) == 2
    exec(code, names := {})
    return names["model"]


def assert_same(model, expected):
    assert formats(model) and torch.equal(outputs(model), outputs(expected))


def assert_no_local_path(hub, tmp_path):
    assert not [name for name, data in hub.files(REPO).items() if tmp_path.name.encode() in data]


@pytest.mark.parametrize("route", ["push_to_hub", "save_pretrained", "command"])
def test_an_upload_is_complete_and_has_a_card(route, hub, base, logged_in, run, tmp_path):
    model = load_compressed(BASE)
    if route == "push_to_hub":
        model.push_to_hub("small")
    elif route == "save_pretrained":
        model.save_pretrained(tmp_path / "small", push_to_hub=True)
    else:
        result = run("compress", BASE, tmp_path / "out", "--push-to-hub", "small", "--json")
        assert json.loads(result.out)["url"] == f"{hub.url}/{REPO}"

    card = hub.card(REPO)
    assert card.data.to_dict() == {
        "base_model": BASE,
        "base_model_relation": "quantized",
        "language": ["fr"],
        "library_name": "transformers",
        "license": "apache-2.0",
        "tags": ["chat", "hf_sparse"],
    }
    sizes = hf_sparse.report(model)
    for fact in (BASE, "lossless", "café menus", *set(formats(model).values())):
        assert fact in card.text
    told = re.search(r"take ([\d.]+) kB, .* of the dense ([\d.]+) kB", card.text).groups()
    assert [1e3 * float(size) for size in told] == pytest.approx(
        [sizes.nbytes, sizes.dense_nbytes], abs=100
    )
    assert_same(load_as_the_card_says(card), hf_sparse.load(base))
    tokenizer = tf.AutoTokenizer.from_pretrained(REPO)
    assert tokenizer("w7").input_ids == [7] and set(tokenizer.chat_template) == {"default", "tools"}
    assert hub.files(REPO)["LICENSE"] == b"terms" and "pytorch_model.bin" not in hub.files(REPO)
    assert_no_local_path(hub, tmp_path)


@pytest.mark.parametrize("route", ["push_to_hub", "command"])
def test_a_second_push_replaces_only_what_it_must(route, hub, base, logged_in, run, tmp_path):
    load_compressed(BASE).push_to_hub(REPO)
    edited = hub.files(REPO)["README.md"].replace(b"apache-2.0", b"mit") + b"\nMy notes.\n"
    hub.repositories[REPO].commit("main", hub.files(REPO) | {"README.md": edited})
    pruned = load_compressed(BASE, prune="2:4")
    if route == "push_to_hub":
        pruned.push_to_hub(REPO, max_shard_size="50KB", tags=["mine"])
        assert "mine" in hub.card(REPO).data.tags
    else:
        flags = ("--prune", "2:4", "--max-shard-size", "50KB", "--push-to-hub", REPO)
        run("compress", BASE, tmp_path / "out", *flags)

    card = hub.card(REPO)
    assert [card.text.count(text) for text in ("import hf_sparse", "café", "My notes")] == [1] * 3
    assert "lossy" in card.text and "lossless" not in card.text
    assert card.data.license == "mit" and card.data.tags.count("hf_sparse") == 1
    assert "model.safetensors" not in hub.files(REPO)
    assert_same(load_as_the_card_says(card), pruned)


def test_a_pushed_tokenizer_is_kept(hub, base, logged_in):
    tokenizer = tf.AutoTokenizer.from_pretrained(BASE)
    tokenizer.add_tokens(["new"])
    tokenizer.push_to_hub(REPO)
    load_compressed(BASE).push_to_hub(REPO)
    assert tf.AutoTokenizer.from_pretrained(REPO)("new").input_ids == [96]
    assert "More Information Needed" not in hub.card(REPO).text


def test_a_form_that_was_filled_in_is_kept(hub, base, logged_in):
    tf.AutoTokenizer.from_pretrained(BASE).push_to_hub(REPO)
    card = hub.files(REPO)["README.md"].replace(b"[More Information Needed]", b"Our team", 1)
    hub.repositories[REPO].commit("main", hub.files(REPO) | {"README.md": card})
    load_compressed(BASE).push_to_hub(REPO)
    assert "Our team" in hub.card(REPO).text and "import hf_sparse" in hub.card(REPO).text


def test_prune_uploads_a_local_model_privately(hub, base, logged_in, run, tmp_path):
    (base / ".env").write_text("secret")
    flags = ("--method", "magnitude", "--sparsity", "0.5", "--push-to-hub", REPO, "--private")
    assert f"Uploaded it to {hub.url}/{REPO}" in run("prune", base, tmp_path / "out", *flags).out
    card = hub.card(REPO)
    assert hub.repositories[REPO].private and ".env" not in hub.files(REPO)
    assert "lossy" in card.text and f"`{base.name}`" in card.text
    assert card.data.base_model is None and card.data.license == "apache-2.0"
    assert_no_local_path(hub, tmp_path)


def test_the_base_is_remembered_by_saved_and_copied_models(hub, base, logged_in, tmp_path):
    load_compressed(BASE).save_pretrained(tmp_path / "saved")
    model = hf_sparse.load(tmp_path / "saved")
    pickle.loads(pickle.dumps(copy.deepcopy(model))).push_to_hub(REPO)
    assert hub.card(REPO).data.base_model == BASE


def test_a_name_from_a_checkpoint_stays_plain_text(hub, base, logged_in, tmp_path):
    load_compressed(BASE).save_pretrained(tmp_path / "saved")
    name = "a`\n# [b](c) <i>"
    edit_config(tmp_path / "saved", lambda c: c["quantization_config"].update(base_model=name))
    hf_sparse.load(tmp_path / "saved").push_to_hub(REPO)
    assert "`a___ _b__c_ _i_`" in hub.card(REPO).text and hub.card(REPO).data.base_model is None


@pytest.mark.parametrize("is_local", [False, True])
def test_a_base_out_of_reach_is_reported(is_local, hub, base, logged_in, tmp_path):
    model = load_compressed(base if is_local else BASE)
    del hub.repositories[BASE]
    base.rename(tmp_path / "moved")
    with pytest.warns(SparseWarning, match="Push the tokenizer yourself"):
        model.push_to_hub(REPO)
    assert_same(load_as_the_card_says(hub.card(REPO)), model)


def test_a_dense_copy_has_no_such_card(hub, base, logged_in, run, tmp_path):
    model = load_compressed(BASE)
    model.push_to_hub(REPO)
    run("decompress", REPO, tmp_path / "out")
    model.dequantize()
    for name in (REPO, "me/dense"):
        model.push_to_hub(name)
        assert "hf_sparse" not in str(hub.card(name))
    card = (tmp_path / "out/README.md").read_text("utf-8")
    assert "hf_sparse" not in card and "apache-2.0" in card and "café" in card


@pytest.mark.parametrize(
    ("token", "flags", "message"),
    [
        (None, ["--push-to-hub", REPO], "hf auth login"),
        ("hf_expired", ["--push-to-hub", REPO], "hf auth login"),
        (READER, ["--push-to-hub", "me/public"], "a token that may write"),
        (WRITER, ["--push-to-hub", "others/small"], "a token that may write"),
        (WRITER, ["--push-to-hub", "a/b/c"], "OWNER/NAME"),
        (WRITER, ["--push-to-hub", "me/public", "--private"], "is public"),
        (WRITER, ["--push-to-hub", "source"], "is the source"),
        (WRITER, ["--private"], "Add --push-to-hub"),
    ],
)
def test_a_refusal_comes_first(token, flags, message, hub, dense, fails, monkeypatch, tmp_path):
    hub.add("me/source", dense)
    hub.create("me/public")
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    assert message in fails("compress", "me/source", tmp_path / "out", *flags)
    assert "model.safetensors" not in hub.downloads and not (tmp_path / "out").exists()


def test_the_folder_survives_a_failed_upload(hub, base, logged_in, fails, tmp_path):
    hub.accepts_commits, out = False, tmp_path / "out"
    assert f"hf upload {REPO} {out}" in fails("compress", base, out, "--push-to-hub", REPO)
    assert_same(hf_sparse.load(out), hf_sparse.load(base))
    assert REPO in (out / "README.md").read_text("utf-8")


def test_a_push_to_a_private_branch_loads_with_its_token(hub, base):
    model = load_compressed(BASE)
    model.push_to_hub(REPO, revision="v2", private=True, token=WRITER)
    assert 'revision="v2"' in hub.card(REPO, "v2").text and "config.json" not in hub.files(REPO)
    with pytest.raises(OSError, match="token"):
        tf.AutoModelForCausalLM.from_pretrained(REPO, revision="v2")
    assert_same(tf.AutoModelForCausalLM.from_pretrained(REPO, revision="v2", token=READER), model)


@pytest.fixture(params=["native", "dfloat11", "compressed-tensors"])
def hidden(request, hub, dense, run, tmp_path):
    """The model in a subfolder of a private branch, with another at the top of main."""
    folder = tmp_path / "native"
    run("compress", dense, folder, "--prune", "0.5", "--max-shard-size", "50KB")
    if request.param != "native":
        folder = tmp_path / "foreign"
        run("export", tmp_path / "native", folder, "--to", request.param)
    (folder / "LICENSE").unlink()
    hub.add(REPO, dense, private=True)
    hub.add(REPO, folder, branch="v2", subfolder="inner/most")
    return hf_sparse.load(tmp_path / "native")


def test_load_finds_a_model_by_name(hidden, hub, monkeypatch, tmp_path):
    place = {"revision": "v2", "subfolder": "inner/most"}
    with pytest.raises(OSError, match="token"):
        hf_sparse.load(REPO, **place)
    with pytest.raises(OSError, match="not in the cache"):
        hf_sparse.load(REPO, local_files_only=True, **place)
    with pytest.raises(OSError, match="v3"):
        hf_sparse.load(REPO, token=READER, revision="v3")
    with pytest.raises(CheckpointError, match="no config.json in the subfolder 'outer'"):
        hf_sparse.load(REPO, token=READER, subfolder="outer")
    place["cache_dir"] = tmp_path / "own cache"
    assert_same(hf_sparse.load(REPO, token=READER, **place), hidden)
    assert all(path.startswith("inner/most/") for path in hub.downloads)

    hub.requests.clear()
    assert_same(hf_sparse.load(REPO, local_files_only=True, **place), hidden)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(hf_sparse.load(REPO, **place), hidden)
    assert not hub.requests


def test_a_model_from_a_subfolder_is_pushed_whole(hidden, hub):
    model = hf_sparse.load(REPO, revision="v2", subfolder="inner/most", token=READER)
    assert READER.encode() not in pickle.dumps(model)
    model.push_to_hub("me/copy", token=WRITER)
    assert {"LICENSE", "tokenizer.json"} <= set(hub.files("me/copy"))
    assert_same(load_as_the_card_says(hub.card("me/copy")), hidden)


@pytest.mark.filterwarnings("default:hf_sparse. offline:hf_sparse.SparseWarning")
def test_commands_find_a_model_by_name(hidden, hub, run, fails, monkeypatch, tmp_path):
    place = ("--revision", "v2", "--subfolder", "inner/most")
    assert "HF_TOKEN" in fails("inspect", REPO, *place)
    monkeypatch.setenv("HF_TOKEN", READER)
    texts = []
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        hub.requests.clear()
        out = tmp_path / f"out {offline}"
        run("decompress", REPO, out, *place)
        texts.append(run("generate", REPO, "w5", "--max-new-tokens", "3", *place).out)
        assert torch.equal(outputs(hf_sparse.load(out)), outputs(hidden))
        for name in ("LICENSE", "tokenizer.json", "1_Pooling/config.json"):
            assert (out / name).exists()
        assert bool(hub.requests) != offline
    assert texts[0] == texts[1] and texts[0].startswith("w")
    assert not {"model.safetensors", "pytorch_model.bin"} & set(hub.downloads)


def test_a_local_subfolder_is_read_but_has_no_revisions(dense, run, fails, tmp_path):
    run("compress", tmp_path, tmp_path / "out", "--subfolder", dense.name)
    assert_same(hf_sparse.load(tmp_path / "out"), hf_sparse.load(dense))
    assert "Leave out --revision" in fails("inspect", dense, "--revision", "v2")
    assert "is or holds the source" in fails(
        "compress", tmp_path, dense, "--subfolder", dense.name, "--force"
    )


def test_dfloat11_without_a_config_loads_offline(hub, base, run, monkeypatch, tmp_path):
    run("export", base, tmp_path / "units", "--to", "dfloat11")
    config = tf.AutoConfig.from_pretrained(tmp_path / "units")
    (tmp_path / "units/config.json").unlink()
    hub.add(REPO, tmp_path / "units")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert_same(hf_sparse.load(REPO, config=config), hf_sparse.load(base))


@pytest.mark.parametrize("config", ["none", "dense", "dfloat11"])
def test_pickles_are_refused_unread(config, hub, dense, fails, tmp_path):
    (folder := tmp_path / "old").mkdir()
    for name in ("layer_0.pkl", "lm_head.pkl"):
        (folder / name).write_bytes(pickle.dumps({}))
    if config != "none":
        shutil.copy(dense / "config.json", folder)
    if config == "dfloat11":
        edit_config(folder, lambda saved: saved.update(dfloat11_config={"version": "0.1.0"}))
    hub.add(REPO, folder)
    with pytest.raises(CheckpointError, match="pickles"):
        hf_sparse.load(REPO)
    assert "pickles" in fails("decompress", REPO, tmp_path / "out")
    assert not [path for path in hub.requests if path.endswith(".pkl")]
