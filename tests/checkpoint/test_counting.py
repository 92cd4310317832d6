"""Too many tensors are refused before any header is parsed."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import hf_sparse
from hf_sparse import CheckpointError, SparseConfig, limits
from hf_sparse.checkpoint import reader
from hf_sparse.checkpoint.counting import check_tensor_count
from tests.support.foreign import read_folder, write_folder

INDEX = "model.safetensors.index.json"
MOST = 30


@pytest.fixture(params=["one file", "shards", "index"])
def crowded(request, checkpoint, tmp_path, monkeypatch):
    tensors, config = read_folder(checkpoint())
    spare = {f"spare{i}": torch.ones(1) for i in range(MOST + 1 - len(tensors))}
    in_files = tensors if request.param == "index" else tensors | spare
    folder = write_folder(tmp_path / "m", in_files, config, 1 if request.param == "one file" else 3)
    if request.param != "one file":
        names = [*tensors, *spare] if request.param == "index" else tensors
        places = {name: f"{i % 3}.safetensors" for i, name in enumerate(names)}
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    monkeypatch.setattr(limits, "TENSORS", MOST)
    monkeypatch.setattr(reader, "_open_file", lambda file: pytest.fail(f"{file} was parsed"))
    return folder


def test_loading(crowded):
    with pytest.raises(CheckpointError, match=f"Tensors .*: {MOST + 1}, "):
        hf_sparse.load(crowded)
    with pytest.raises(CheckpointError, match=f"Tensors .*: {MOST + 1}, "):
        tf.AutoModelForCausalLM.from_pretrained(crowded, quantization_config=SparseConfig())


def test_the_commands(crowded, fails, tmp_path):
    for arguments in (["inspect", crowded], ["compress", crowded, tmp_path / "out"]):
        assert f"at most {MOST}." in fails(*arguments)


def test_a_model_in_a_subfolder(crowded, fails, tmp_path_factory):
    assert f"at most {MOST}." in fails(
        "compress", crowded.parent, tmp_path_factory.mktemp("o") / "o"
    )


def test_words_in_the_metadata_are_no_tensors(tmp_path, monkeypatch):
    save_file({"a": torch.ones(1)}, tmp_path / "a", {"note": '{"data_offsets": [0, 1]}' * 3})
    monkeypatch.setattr(limits, "TENSORS", 1)
    check_tensor_count([tmp_path / "a"])
    with pytest.raises(CheckpointError, match=": 2, "):
        check_tensor_count([tmp_path / "a"] * 2)
