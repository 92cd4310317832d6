"""The commands that rewrite a model hold little of it, and lose nothing."""

import errno
import json
import os
import shutil
import signal
import sys
import tempfile
import weakref

import psutil
import pytest
import torch

import hf_sparse
from hf_sparse.checkpoint import reader, spill
from hf_sparse.checkpoint.writer import Writer
from hf_sparse.formats import CompressedTensor
from hf_sparse.kernels.on_cpu import heap
from hf_sparse.model import encoding
from tests.support.files import contents, flip_a_bit
from tests.support.models import (
    QUERY,
    build,
    edit_tensors,
    load_compressed,
    outputs,
    run_python,
    without_routes,
)
from tests.support.tensors import assert_same_bits

COMMANDS = [["compress"], ["decompress"], ["export", "--to", "dfloat11"]]


@pytest.fixture
def compressed(dense, run, tmp_path):
    run("compress", dense, tmp_path / "compressed")
    return tmp_path / "compressed"


@pytest.mark.parametrize("architecture", ["tied_llama", "gpt_oss", "wide_mixtral"])
def test_weights_pass_through_memory_one_at_a_time(
    architecture, checkpoint, run, tmp_path, monkeypatch
):
    live, most = weakref.WeakSet(), []

    def watching(function, storage_of):
        def watched(*args):
            result = function(*args)
            live.add(storage_of(result).untyped_storage())
            most.append(len(live))
            return result

        return watched

    monkeypatch.setattr(spill, "_LEAST_SPILLED_BYTES", 1)
    encode = watching(encoding.try_compress, lambda stored: stored.payloads["raw"])
    monkeypatch.setattr(encoding, "try_compress", encode)
    monkeypatch.setattr(
        CompressedTensor, "decompress", watching(CompressedTensor.decompress, lambda t: t)
    )
    run("compress", checkpoint(architecture), tmp_path / "a")
    run("decompress", tmp_path / "a", tmp_path / "b")
    run("export", tmp_path / "a", tmp_path / "c", "--to", "dfloat11")
    run("verify", tmp_path / "a", "--against", tmp_path / "b")
    assert len(most) >= 5 * 12 and max(most) <= 3
    assert contents(tmp_path / "b") == contents(checkpoint(architecture))
    assert_same_bits(
        outputs(hf_sparse.load(tmp_path / "c")), outputs(hf_sparse.load(tmp_path / "b"))
    )


def test_inspect_reads_no_weight(dense, run, tmp_path, monkeypatch):
    run("compress", dense, tmp_path / "a", "--prune", "0.5", "--embeddings")
    expected, read = without_routes(hf_sparse.report(hf_sparse.load(tmp_path / "a"))).to_dict(), []
    lazy = reader.Lazy
    monkeypatch.setattr(
        reader,
        "Lazy",
        lambda spec, own, **kw: lazy(spec, lambda: read.append(spec) or own(), **kw),
    )
    assert json.loads(run("inspect", tmp_path / "a", "--json").out) == json.loads(
        json.dumps(expected)
    )
    assert {spec.dtype for spec in read} == {torch.uint8}  # These are the records.
    assert "?" in run("inspect", dense).out


def test_compress_checks_what_it_wrote(dense, run, fails, tmp_path, monkeypatch):
    def faulty(matrix, *args, encode=encoding.try_compress):
        return encode(matrix * (1 + (matrix == matrix[3, 3])), *args)

    monkeypatch.setattr(encoding, "try_compress", faulty)
    for flags in ([], ["--prune", "0.01"]):
        assert "does not decode to its source" in fails("compress", dense, tmp_path / "a", *flags)
    assert not (tmp_path / "a").exists()
    run("compress", dense, tmp_path / "a", "--no-verify")


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize("mishap", ["full disk", "SIGINT", "SIGTERM", "SIGHUP"])
def test_a_mishap_leaves_everything_as_it_was(
    mishap, command, dense, compressed, run, tmp_path, monkeypatch
):
    def strike(descriptor):
        if mishap == "full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        signal.raise_signal(getattr(signal, mishap))

    if mishap != "full disk" and signal.getsignal(getattr(signal, mishap)) == signal.SIG_IGN:
        pytest.skip("under nohup, or in a shell's background")
    old = shutil.copytree(compressed, tmp_path / "old")
    source, before = dense if command == ["compress"] else compressed, contents(tmp_path)
    monkeypatch.setattr(os, "fsync", strike)
    run(
        command[0], source, old, "--force", *command[1:], status=1 if mishap == "full disk" else 130
    )
    assert contents(tmp_path) == before and not list(tmp_path.glob(".*"))


def test_a_pruned_model_may_have_new_zeros_only_where_it_was_pruned(
    dense, fails, tmp_path, monkeypatch
):
    def faulty(matrix, *args, encode=encoding.try_compress):
        return encode(matrix * (matrix != matrix[3, 3]), *args)

    monkeypatch.setattr(encoding, "try_compress", faulty)
    told = fails("compress", dense, tmp_path / "a", "--prune", "0.5", "--embeddings")
    assert "lm_head.weight does not decode" in told


def test_a_destination_that_fills_meanwhile_is_kept_and_so_is_the_result(
    dense, fails, tmp_path, monkeypatch
):
    (tmp_path / "out").mkdir()
    monkeypatch.setattr(os, "fsync", lambda file: (tmp_path / "out/notes.txt").write_text("mine"))
    told = fails("compress", dense, tmp_path / "out")
    (kept,) = tmp_path.glob("out-*")
    assert str(kept) in told and (tmp_path / "out/notes.txt").read_text() == "mine"
    assert_same_bits(outputs(hf_sparse.load(kept)), outputs(hf_sparse.load(dense)))


def test_neither_a_linked_source_nor_the_current_folder_is_replaced(
    dense, fails, tmp_path, monkeypatch
):
    for name in ("links", "empty"):
        (tmp_path / name).mkdir()
    for path in dense.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    assert "holds the source" in fails("compress", tmp_path / "links", dense, "--force")
    monkeypatch.chdir(tmp_path / "empty")
    assert "current folder" in fails("compress", dense, ".")


def test_whoever_may_read_the_config_may_read_the_weights(compressed):
    modes = {(compressed / name).stat().st_mode for name in ("LICENSE", "model.safetensors")}
    assert len(modes) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's limit")
def test_a_file_larger_than_memory(dense, run, tmp_path):
    """Most of it is a hole, in a buffer that the model no longer reads and an export leaves out."""
    path, hole = dense / "model.safetensors", 2 * psutil.virtual_memory().total // 8 * 8
    original, whole = outputs(hf_sparse.load(dense)), path.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    header, data = json.loads(whole[8:start]), whole[start:]
    header["model.rotary_emb.inv_freq"] = {
        "dtype": "U8", "shape": [hole], "data_offsets": [len(data), len(data) + hole],
    }  # fmt: skip
    text = json.dumps(header).encode().ljust(1 << 14)
    with path.open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text + data) + hole)
    run("export", dense, tmp_path / "out", "--to", "dfloat11")
    path.unlink()
    assert_same_bits(outputs(hf_sparse.load(tmp_path / "out")), original)


def test_a_kill_leaves_nothing_that_loads(dense, tmp_path):
    script = """
import os, sys
from hf_sparse.checkpoint.writer import Writer
from hf_sparse.cli.main import main
finish = Writer.finish
Writer.finish = lambda writer: (finish(writer), os.kill(os.getpid(), 9))
main(["compress", *sys.argv[1:], "--max-shard-size", "50KB"])
"""
    before = contents(dense)
    assert run_python("-c", script, dense, tmp_path / "out").returncode == -signal.SIGKILL
    assert contents(dense) == before and not (tmp_path / "out").exists()
    (left,) = tmp_path.glob(".hf-sparse-*/new/out")
    assert list(left.glob("*.safetensors"))
    with pytest.raises(ValueError, match="config.json"):
        hf_sparse.load(left)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_the_same_bytes_on_any_number_of_threads(command, dense, compressed, run, tmp_path):
    source, threads = dense if command == ["compress"] else compressed, torch.get_num_threads()
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            run(command[0], source, tmp_path / f"é {count}", *command[1:])
    finally:
        torch.set_num_threads(threads)
    assert contents(tmp_path / "é 1") == contents(tmp_path / "é 2")


def test_names_from_a_checkpoint_stay_plain_text(dense, run, fails, tmp_path):
    edit_tensors(dense, lambda held: held.update({"a\x1b[2J\nb.weight": torch.ones(2, 2)}))
    assert r"a\x1b[2J\nb  " in run("inspect", dense).out
    run("compress", dense, tmp_path / "out")
    flip_a_bit(tmp_path / "out/model.safetensors", "a\x1b[2J\nb.weight")
    told = fails("verify", tmp_path / "out")
    assert "[2J" in told and "\x1b" not in told


def test_a_source_in_pytorchs_own_format(dense, run, tmp_path):
    (dense / "model.safetensors").unlink()
    torch.save(build("llama").state_dict(), dense / "pytorch_model.bin")
    run("compress", dense, tmp_path / "out")
    assert hf_sparse.load(tmp_path / "out").get_submodule(QUERY).format == "huffman"


def test_compress_needs_room_for_its_result_once(dense, run, tmp_path, monkeypatch):
    sizes, finish = [], Writer.finish

    def measured(writer):
        sizes.append(sum(map(len, contents(tmp_path / "out").values())))
        return finish(writer)

    monkeypatch.setattr(Writer, "finish", measured)
    monkeypatch.delattr(tempfile, "NamedTemporaryFile")  # A nameless file would not be counted.
    run("compress", dense, tmp_path / "out/a", "--max-shard-size", "50KB")
    weights = sum(path.stat().st_size for path in (tmp_path / "out/a").glob("*.safetensors"))
    assert len(sizes) > 3 and weights / 2 < max(sizes) <= weights


def test_kernels_run_where_no_cache_can_be_written(monkeypatch):
    from numba.core import caching

    from hf_sparse.kernels.on_cpu.threads import serial_kernel

    def read_only(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", read_only)
    assert serial_kernel(_doubled)(4) == 8


def _doubled(x):
    return 2 * x


def test_freed_memory_goes_back_to_the_system(checkpoint, tmp_path, monkeypatch):
    trims = []
    monkeypatch.setattr(heap, "_trim", trims.append)
    monkeypatch.setattr(heap, "_BYTES_BETWEEN_TRIMS", 1)
    load_compressed(checkpoint())
    spill.spill(torch.zeros(1 << 16), tmp_path)
    assert len(trims) == 14 + 1
