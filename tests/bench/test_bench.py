"""That the benchmarks run and add up. No test judges a speed."""

import json

import pytest
import torch

from hf_sparse import BackendError
from hf_sparse.bench import display, models, timing, weights
from hf_sparse.bench.layers import LayerBench
from hf_sparse.cli.main import main
from hf_sparse.formats import FORMATS
from hf_sparse.nn.binding import Binding
from tests.support.models import load_compressed
from tests.support.tensors import FUSED_FORMATS

QUICK = ["--working-set-mb", "1", "--seconds", "0", "--tokens", "2", "--runs", "1"]
CPU = torch.device("cpu")


def run_bench(folder, *args):
    assert main(["bench", *map(str, args), *QUICK, "--output", str(folder)]) == 0
    assert (folder / "bench.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((folder / "bench.json").read_text())


def test_layers_and_a_given_model(checkpoint, tmp_path, capsys):
    shapes = ["--shapes", "512x256", "256x512", "--batches", "8", "1"]
    results = run_bench(tmp_path, checkpoint(), *shapes)
    assert [row["format"] for row in results["decode"]] == ["copy", *FORMATS] * 2
    variants = 1 + len(FORMATS) + len(FUSED_FORMATS)
    assert len(results["matmul"]) == 2 * 2 * len(results["generate"]) == 4 * variants
    dense, last = results["matmul"][-len(results["generate"])], results["matmul"][-1]
    assert last["speed"] == dense["seconds"] / last["seconds"]
    peaks = {(row["format"], row["matmul"]): row["peak_bytes"] for row in results["generate"]}
    assert peaks["2:4", "fused"] <= peaks["2:4", "exact"] < peaks["dense", "exact"]
    assert f"{last['speed']:.2f}x\nA dash means" in capsys.readouterr().out
    assert [row["fused_share"] for row in results["generate"][:3]] == [0, 0, 1]
    assert "eager_seconds" not in last


@pytest.mark.parametrize("has_fast_matmul", [True, False])
def test_a_batch_that_would_run_exact_is_not_called_fused(has_fast_matmul, monkeypatch):
    monkeypatch.setattr(weights, "limits", lambda backend, dtype: (4, has_fast_matmul))
    layer = LayerBench((64, 256), ["huffman"], CPU, working_set=1, seconds=0)
    assert [row["matmul"] for row in layer.multiplying(4)[1:]] == ["exact", "fused"]
    rows = layer.multiplying(5)
    assert ("fused" in [row["matmul"] for row in rows]) != has_fast_matmul
    assert ("/     -" in display._matmul_table(rows)) == has_fast_matmul


def test_a_weight_without_a_fused_kernel_is_not_called_fused(monkeypatch):
    monkeypatch.setattr(weights, "why_not_fused", lambda *args: "the card is too old")
    layer = LayerBench((64, 256), ["huffman"], CPU, working_set=1, seconds=0)
    assert [row["matmul"] for row in layer.multiplying(1)] == ["exact", "exact"]


@pytest.mark.filterwarnings("ignore::hf_sparse.SparseWarning")
def test_a_model_is_called_fused_only_as_far_as_it_is(checkpoint, monkeypatch):
    def rows_without_kernels_for(*widths):
        def why_exact(layer):
            return "no kernel" if layer.in_features in widths else None

        monkeypatch.setattr("hf_sparse.nn.layers.CompressedLayer.why_exact", why_exact)
        return list(models.generating(str(checkpoint()), ["huffman"], CPU, 1, 1))

    assert [row["matmul"] for row in rows_without_kernels_for(64, 144)] == ["exact", "exact"]
    assert "79% fused" in display._generate_table("model", rows_without_kernels_for(144))


def test_eager_times_stand_beside_replayed_ones(monkeypatch):
    for module in ("layers", "timing"):
        monkeypatch.setattr(f"hf_sparse.bench.{module}.replays_graphs", lambda device: True)
    monkeypatch.setattr(timing, "_graph_timer", lambda calls, device: lambda: 7.0)
    rows = LayerBench((64, 256), ["huffman"], CPU, working_set=1, seconds=0).multiplying(1)
    assert [(row["seconds"], row["speed"]) for row in rows] == [(7, 1)] * 3
    assert rows[2]["eager_speed"] == rows[0]["eager_seconds"] / rows[2]["eager_seconds"]
    eager, replayed = display._matmul_table(rows).splitlines()[2:4]
    assert "eager" in eager and eager.endswith(f"{rows[2]['eager_speed']:.2f}x")
    assert "replayed" in replayed and "7000.000" in replayed


def test_a_timed_layer_binds_once(monkeypatch):
    layer, bound = LayerBench((64, 256), ["huffman"], CPU, working_set=1, seconds=0), []
    bind = Binding.__init__
    monkeypatch.setattr(Binding, "__init__", lambda *args: bound.append(1) or bind(*args))
    assert len(layer.multiplying(1)) - 1 == len(bound) == 2


def test_the_model_is_warm_before_its_peak_is_measured(checkpoint, monkeypatch):
    model, calls = load_compressed(checkpoint()), []
    monkeypatch.setattr(model, "generate", lambda *args, **options: calls.append(options))
    monkeypatch.setattr(models, "_peak_bytes", lambda run, device: 10**9 * len(calls))
    assert models._measure(model, tokens=2, runs=1)["peak_bytes"] > 10**9


def test_a_random_model_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "hf_sparse.cli.commands.bench.random_model", lambda layers: models.random_model(1)
    )
    results = run_bench(tmp_path, "--only", "model", "--formats", "fixed12")
    assert (results["model"], len(results["generate"]), results["matmul"]) == (
        "a random model",
        3,
        [],
    )


def test_a_compressed_model_is_compared_with_its_dense_self(checkpoint, tmp_path):
    load_compressed(checkpoint()).save_pretrained(tmp_path / "saved")
    options = ["--only", "model", "--formats", "huffman"]
    given, original = (run_bench(tmp_path, s, *options) for s in (tmp_path / "saved", checkpoint()))
    assert given["generate"][0]["peak_bytes"] == original["generate"][0]["peak_bytes"]


def test_the_working_set_is_separate_memory():
    layer = LayerBench((64, 256), ["huffman"], CPU, working_set=100_000, seconds=0)
    assert len({weight.data_ptr() for weight in layer.dense}) == 4
    assert len({copy.payloads["raw"].data_ptr() for copy in layer.packed["huffman"]}) == 4


def test_a_time_is_the_median_for_one_call(monkeypatch):
    now, costs = [0.0], iter([100, 1, 1, 9, 9, 2, 4])  # A warm-up, then three passes of two calls.
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    calls = [lambda: now.__setitem__(0, now[0] + next(costs))] * 2
    assert timing.median_seconds({"rival": calls}, CPU, seconds=0) == {"rival": 3}


def test_peak_memory_counts_what_is_alive_at_once():
    def run():
        for _ in range(5):
            torch.zeros(1000).view(10, 100).neg_().abs()

    assert models._peak_bytes(run, CPU) == 8000


@pytest.mark.parametrize("flags", [["--shapes", "4096"], ["--batches", "0"], ["--formats", "zip"]])
def test_bad_flags(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags])
    assert flags[1] in capsys.readouterr().err


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_wrong_kernel_is_not_timed(is_fused, monkeypatch):
    def multiply(*args):
        return torch.zeros(3, 64, dtype=torch.bfloat16) if args[-1] == is_fused else None

    monkeypatch.setattr("hf_sparse.nn.binding.Binding.multiply", multiply)
    with pytest.raises(BackendError, match="huffman kernels give wrong results"):
        LayerBench((64, 256), ["huffman"], CPU, working_set=1, seconds=0)


def test_a_bad_shape_fails_first_and_a_bad_model_keeps_the_layers(checkpoint, tmp_path, capsys):
    command = ["bench", *QUICK, "--output", str(tmp_path), "--formats", "2:4", "--batches", "1"]
    assert main([*command, "--shapes", "512x256", "64x30"]) == 1
    assert "multiple of 4" in capsys.readouterr().err and not any(tmp_path.iterdir())
    assert main(["bench", str(checkpoint("bert")), *command[1:], "--shapes", "512x256"]) == 1
    assert len(json.loads((tmp_path / "bench.json").read_text())["matmul"]) == 3
