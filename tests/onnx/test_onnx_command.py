"""`hf-sparse onnx`: its output, its files and its errors."""

import functools
import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.onnx_models import (
    TensorProto,
    assert_same,
    evaluate,
    linear,
    model,
    node,
    onnx,
    random,
    save,
    stored,
    tensor,
    two_four,
)

A, B, ODD = random(8, 8, seed=1), random(8, 6, seed=2), random(6, 4, seed=3)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(run):
    return functools.partial(run, "onnx")


@pytest.fixture
def fails(run):
    def error_line(*args):
        before = files()
        captured = run(*args, status=1)
        assert files() == before and not captured.out
        (line,) = captured.err.splitlines()
        assert line.startswith("hf-sparse: error:")
        return line

    return error_line


def files(folder="."):
    return {str(p): p.is_file() and p.read_bytes() for p in Path(folder).rglob("*")}


def three_layers():
    nodes = [
        node("MatMul", "x a", "h"),
        node("Constant", "", "b", value=tensor("b", B)),
        node("MatMul", "h b", "g"),
        node("MatMul", "g odd", "y"),
    ]
    return model(nodes, a=A, odd=ODD)


def save_external(path, **options):
    Path(path).parent.mkdir(exist_ok=True)
    options |= {"size_threshold": 0, "convert_attribute": True}
    onnx.save(three_layers(), path, save_as_external_data=True, **options)


def external(name, shape, **entries):
    result = TensorProto(name=name, dims=shape, data_type=TensorProto.FLOAT)
    result.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        result.external_data.add(key=key, value=str(value))
    return result


def entries_of(path):
    weight = onnx.load(path, load_external_data=False).graph.initializer[0]
    return {entry.key: entry.value for entry in weight.external_data}


def assert_runs_pruned(path):
    x = random(3, 8)
    expected = x @ two_four(A, 0) @ two_four(B, 0) @ ODD
    np.testing.assert_allclose(evaluate(path, x=x), expected, atol=1e-4)


def test_check_prune_check(run):
    save(three_layers(), Path("dense.onnx"))
    before = run("check", "dense.onnx", status=1).out.splitlines()
    assert before[1].split()[:6] == ["a", "float32", "[8,", "8]", "0", "not"]
    assert before[-1] == "Weights: 2 not 2:4 (112 values), 1 skipped (24 values)."
    pruned = run("prune", "dense.onnx", "new/modèle.onnx")
    assert "lossy" in pruned.out and "skipped: its reduction width, 6," in pruned.out
    assert not pruned.err
    assert "2 2:4" in run("check", "new/modèle.onnx").out
    assert_runs_pruned("new/modèle.onnx")
    assert "lossy" not in run("prune", "new/modèle.onnx", "again.onnx").out


@pytest.mark.filterwarnings("default::hf_sparse.SparseWarning")
def test_json_and_the_skip_list(run):
    save(three_layers(), Path("dense.onnx"))
    captured = run("prune", "dense.onnx", "out.onnx", "--json", "--skip", "a", "typo")
    assert captured.err.startswith("hf-sparse: warning: 'typo' in the skip list matches no")
    weights = {weight.pop("name"): weight for weight in json.loads(captured.out)["weights"]}
    assert weights["a"]["reason"] == "the skip list has 'a'"
    assert weights["b"] == {
        "dtype": "float32", "shape": [8, 6], "axis": 0, "status": "pruned", "reason": None,
    }  # fmt: skip
    assert_same(stored("out.onnx")["a"], A)
    assert json.loads(run("check", "out.onnx", "--json", status=1).out)["ok"] is False
    assert json.loads(run("check", "out.onnx", "--json", "--skip", "a").out)["ok"] is True


@pytest.mark.parametrize("folder", ["source", "other"])
@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(run, folder, one_file):
    save_external("source/m.onnx", all_tensors_to_one_file=one_file, location="weights")
    before = files()
    run("check", "source/m.onnx", status=1)
    run("prune", "source/m.onnx", f"{folder}/out.onnx")
    assert before.items() <= files().items()
    suffixes = ["", ".data"] if one_file else ["", ".data", ".data.1", ".data.2"]
    written = files().keys() - before.keys() - {folder}
    assert written == {f"{folder}/out.onnx{suffix}" for suffix in suffixes}
    for name in before.keys() - {"source"}:
        Path(name).unlink()
    run("check", f"{folder}/out.onnx")
    assert_runs_pruned(f"{folder}/out.onnx")


@pytest.mark.parametrize("length", [{}, {"length": A.nbytes}])
def test_only_the_weights_bytes_change_in_a_data_file(run, length):
    Path("sub").mkdir()
    Path("sub/data").write_bytes(b"head" * 4 + A.tobytes() + b"tail")
    entries = {"offset": 16, "checksum": "old", "prepacked_0": "dense copy", **length}
    save(linear(external("w", A.shape, location="sub/data", **entries)), Path("m.onnx"))
    run("prune", "m.onnx", "out.onnx")
    expected = b"head" * 4 + two_four(A, 0).tobytes() + b"tail"
    assert Path("out.onnx.data").read_bytes() == expected
    assert entries_of("out.onnx") == {
        "location": "out.onnx.data",
        "offset": "16",
        "checksum": hashlib.sha1(expected).hexdigest(),
        **{key: str(value) for key, value in length.items()},
    }


def test_tensors_that_share_their_bytes_part_ways(run):
    Path("data").write_bytes(A.tobytes())
    weights = {name: external(name, A.shape, location="data") for name in ("a", "b", "bias")}
    nodes = [node("MatMul", "x a", "h"), node("Gemm", "h b bias", "y", transB=1)]
    save(model(nodes, **weights), Path("m.onnx"))
    run("prune", "m.onnx", "out.onnx")
    for name, expected in {"a": two_four(A, 0), "b": two_four(A, 1), "bias": A}.items():
        assert_same(stored("out.onnx")[name], expected)


def test_a_model_that_is_linked_as_in_the_hubs_cache(run):
    save_external("snapshot/m.onnx", location="weights")
    Path("blobs").mkdir()
    for number, file in enumerate(sorted(Path("snapshot").iterdir())):
        file.rename(f"blobs/{number}")
        file.symlink_to(f"../blobs/{number}")
    before = files("blobs")
    run("prune", "snapshot/m.onnx", "out.onnx")
    assert_runs_pruned("out.onnx")
    assert files("blobs") == before


@pytest.mark.parametrize("location", ["../outside", "link", "{folder}/outside"])
def test_data_outside_the_models_folder_is_refused(fails, location):
    Path("outside").write_bytes(A.tobytes())
    weight = external("w", A.shape, location=location.format(folder=Path.cwd()))
    save(linear(weight), Path("source/m.onnx"))
    Path("source/link").symlink_to("../outside")
    assert "stays in the model's folder" in fails("prune", "source/m.onnx", "out.onnx")
    assert "stays in the model's folder" in fails("check", "source/m.onnx")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone"}, "'gone', which is missing"),
        ({"offset": 4, "length": 256}, "up to byte 260, but that file has 256"),
        ({"offset": -4}, "offset '-4'"),
        ({"offset": 4}, "has 252 bytes"),
    ],
)
def test_damaged_external_data(fails, entries, cause):
    Path("data").write_bytes(A.tobytes())
    save(linear(external("w", A.shape, **{"location": "data", **entries})), Path("m.onnx"))
    assert cause in fails("prune", "m.onnx", "out.onnx")


@pytest.mark.parametrize("destination", ["m.onnx", "link.onnx", "w.onnx.data", "w.onnx"])
def test_the_source_is_never_replaced(fails, destination):
    save_external("m.onnx", location="w.onnx.data")
    Path("link.onnx").symlink_to("m.onnx")
    assert "is the source or its data" in fails("prune", "m.onnx", destination, "--force")


@pytest.mark.parametrize("taken", ["out.onnx", "out.onnx.data"])
def test_replacing_needs_force(run, fails, taken):
    save_external("m.onnx", location="weights")
    Path(taken).write_text("earlier")
    assert f"{taken} already exists. Pass --force" in fails("prune", "m.onnx", "out.onnx")
    run("prune", "m.onnx", "out.onnx", "--force")
    assert_runs_pruned("out.onnx")


@pytest.mark.parametrize("failing", range(4))
def test_a_failure_while_replacing_restores_the_old_files(fails, monkeypatch, failing):
    save_external("m.onnx", location="weights")
    Path("out.onnx").write_text("old model")
    Path("out.onnx.data").write_text("old data")
    rename, calls = Path.rename, []

    def flaky_rename(start, end):
        calls.append(start)
        if len(calls) == failing + 1:
            raise OSError("disk trouble")
        return rename(start, end)

    monkeypatch.setattr(Path, "rename", flaky_rename)
    assert "disk trouble" in fails("prune", "m.onnx", "out.onnx", "--force")


@pytest.mark.parametrize(
    "content", [b"", b'{"json": 1}', linear(A).SerializeToString()[:99]], ids=len
)
def test_a_file_that_is_not_onnx(fails, content):
    Path("m.onnx").write_bytes(content)
    assert "m.onnx is not an ONNX model" in fails("check", "m.onnx")
    assert "m.onnx is not an ONNX model" in fails("prune", "m.onnx", "out.onnx")


def test_wrong_arguments(fails):
    save(linear(A), Path("folder/m.onnx"))
    assert "gone.onnx does not exist" in fails("check", "gone.onnx")
    assert "folder is a folder" in fails("check", "folder")
    assert "folder is a folder" in fails("prune", "folder/m.onnx", "folder", "--force")
    assert "not a regular expression" in fails("check", "folder/m.onnx", "--skip", "re:(")


def test_without_onnx_the_error_names_the_extra(fails, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    for name in ("hf_sparse.onnx", "hf_sparse.cli.commands.onnx"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert 'pip install "hf-sparse[onnx]"' in fails("check", "m.onnx")


@pytest.mark.hub
def test_a_real_export(run):
    from huggingface_hub import hf_hub_download

    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    run("check", source, status=1)
    weights = json.loads(run("prune", source, "out.onnx", "--json").out)["weights"]
    assert [weight["status"] for weight in weights] == ["pruned"] * 36  # Six in each of six layers.
    run("check", "out.onnx")

    expected = onnx.load(source)
    factors = {node.input[1] for node in expected.graph.node if node.op_type == "MatMul"}
    for weight in expected.graph.initializer:
        if weight.name in factors:
            weight.raw_data = two_four(onnx.numpy_helper.to_array(weight), 0).tobytes()
    is_same = Path("out.onnx").read_bytes() == expected.SerializeToString()
    assert is_same  # Not compared here, where pytest would print a diff of 90 MB.

    ids = np.array([[101, 1996, 4937, 2938, 2006, 1996, 13523, 1012, 102]])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    dense, sparse = (evaluate(path, **inputs).mean(1)[0] for path in (source, "out.onnx"))
    assert 0.3 < dense @ sparse / np.linalg.norm(dense) / np.linalg.norm(sparse) < 0.999
