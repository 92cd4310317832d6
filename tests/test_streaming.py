"""The commands that rewrite a model hold little of it, and lose nothing."""

import errno
import json
import os
import shutil
import signal
import weakref

import pytest
import torch

import hf_sparse
from hf_sparse.bits.on_cpu import heap
from hf_sparse.formats import CompressedTensor
from hf_sparse.integration import compressing
from hf_sparse.interop import tensors, writing
from tests.models import QUERY, build, edit_tensors, load_compressed, outputs, run_python
from tests.tensors import assert_same_bits

COMMANDS = [["compress"], ["decompress"], ["export", "--to", "dfloat11"]]


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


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

    monkeypatch.setattr(writing, "_LEAST_SPILLED_BYTES", 1)
    encode = watching(compressing.try_compress, lambda stored: stored.payloads["raw"])
    monkeypatch.setattr(compressing, "try_compress", encode)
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
    expected, read = hf_sparse.report(hf_sparse.load(tmp_path / "a")).to_dict(), []
    lazy = tensors.Lazy
    monkeypatch.setattr(
        tensors,
        "Lazy",
        lambda spec, own, **kw: lazy(spec, lambda: read.append(spec) or own(), **kw),
    )
    assert json.loads(run("inspect", tmp_path / "a", "--json").out) == json.loads(
        json.dumps(expected)
    )
    assert "?" in run("inspect", dense).out
    assert [spec.dtype for spec in read] == [torch.uint8]  # The table of checksums.


def test_compress_checks_what_it_wrote(dense, run, fails, tmp_path, monkeypatch):
    def faulty(matrix, *args, encode=compressing.try_compress):
        return encode(matrix * (1 + (matrix == matrix[3, 3])), *args)

    monkeypatch.setattr(compressing, "try_compress", faulty)
    for flags in ([], ["--prune", "0.01"]):
        assert "does not decode to its source" in fails("compress", dense, tmp_path / "a", *flags)
    assert not (tmp_path / "a").exists()
    run("compress", dense, tmp_path / "a", "--no-verify")


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize("mishap", ["full disk", "SIGINT", "SIGTERM"])
def test_a_mishap_leaves_everything_as_it_was(
    mishap, command, dense, compressed, run, tmp_path, monkeypatch
):
    def strike(descriptor):
        if mishap == "full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        signal.raise_signal(getattr(signal, mishap))

    old = shutil.copytree(compressed, tmp_path / "old")
    source, before = dense if command == ["compress"] else compressed, contents(tmp_path)
    monkeypatch.setattr(os, "fsync", strike)
    run(
        command[0], source, old, "--force", *command[1:], status=1 if mishap == "full disk" else 130
    )
    assert contents(tmp_path) == before and not list(tmp_path.glob(".*"))


def test_a_kill_leaves_nothing_that_loads(dense, tmp_path):
    script = """
import os, sys, transformers.modeling_utils as saving
from hf_sparse.cli.main import main
save = saving.safe_save_file
saving.safe_save_file = lambda *args, **kwargs: (save(*args, **kwargs), os.kill(os.getpid(), 9))
main(["compress", *sys.argv[1:], "--max-shard-size", "50KB"])
"""
    before = contents(dense)
    assert run_python("-c", script, dense, tmp_path / "out").returncode == -signal.SIGKILL
    assert contents(dense) == before and not (tmp_path / "out").exists()
    (left,) = tmp_path.glob(".hf-sparse-*/new")
    with pytest.raises(OSError, match="model.safetensors"):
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
    assert "\x1b" not in fails("compress", dense, tmp_path / "out")


def test_a_source_in_pytorchs_own_format(dense, run, tmp_path):
    (dense / "model.safetensors").unlink()
    torch.save(build("llama").state_dict(), dense / "pytorch_model.bin")
    run("compress", dense, tmp_path / "out")
    assert hf_sparse.load(tmp_path / "out").get_submodule(QUERY).format == "huffman"


def test_kernels_run_where_no_cache_can_be_written(monkeypatch):
    from numba.core import caching

    from hf_sparse.bits.on_cpu.threads import serial_kernel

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
    writing.spill(torch.zeros(1 << 16), tmp_path)
    assert len(trims) == 14 + 1
