"""A pruned model says how it was pruned, whatever is done with it next."""

import json

import hf_sparse
from tests.support.commands import TOKENS, words
from tests.support.models import edit_config, load_compressed

KEY = "hf_sparse_pruned"


def entry_in(folder):
    return json.loads((folder / "config.json").read_text()).get(KEY)


def test_pruning_in_memory_is_recorded_through_every_step(dense, run, tmp_path):
    model = hf_sparse.load(dense)
    hf_sparse.prune(model, "magnitude", 0.3, progress=False)
    hf_sparse.prune(model, "wanda", "2:4", [model.dummy_inputs["input_ids"]], progress=False)
    model.save_pretrained(tmp_path / "pruned")
    hf_sparse.compress_model(model).save_pretrained(tmp_path / "saved")
    run("decompress", tmp_path / "saved", tmp_path / "back")
    run("compress", tmp_path / "back", tmp_path / "again")
    run("export", tmp_path / "again", tmp_path / "export", "--to", "dfloat11")
    for name in ("pruned", "saved", "back", "again", "export"):
        expected = {"method": "wanda", "sparsity": "2:4", "base_model": dense.name}
        assert entry_in(tmp_path / name) == expected
    assert "pruned to 2:4" in (tmp_path / "again" / "README.md").read_text()


def test_the_commands_record_it_in_the_dense_config_too(dense, run, tmp_path):
    (text := tmp_path / "text.txt").write_text(words(TOKENS))
    wanda = ["--method", "wanda", "--sparsity", "0.5", "--calibration", text, "--samples", "1"]
    run("prune", dense, tmp_path / "wanda", *wanda)
    run("compress", dense, tmp_path / "magnitude", "--prune", "0.5")
    for method in ("wanda", "magnitude"):
        run("verify", tmp_path / method)
        run("decompress", tmp_path / method, back := tmp_path / f"{method}-back")
        expected = {"method": method, "sparsity": 0.5, "base_model": dense.name}
        assert entry_in(tmp_path / method) == entry_in(back) == expected


def test_pruning_while_compressing_is_recorded(dense, tmp_path):
    in_place = hf_sparse.compress_model(hf_sparse.load(dense), hf_sparse.SparseConfig(prune=0.5))
    for model in (in_place, load_compressed(dense, prune=0.5)):
        model.dequantize().save_pretrained(tmp_path)
        expected = {"method": "magnitude", "sparsity": 0.5, "base_model": dense.name}
        assert entry_in(tmp_path) == expected
    assert not hasattr(load_compressed(dense).dequantize().config, KEY)


def test_an_earlier_releases_sparsity_is_passed_on(dense, run, tmp_path):
    load_compressed(dense, prune="2:4").save_pretrained(old := tmp_path / "old")
    edit_config(old, lambda config: config.pop(KEY))
    run("decompress", old, tmp_path / "back")
    expected = {"method": None, "sparsity": "2:4", "base_model": dense.name}
    assert entry_in(tmp_path / "back") == expected
    assert getattr(hf_sparse.load(old, dequantize=True).config, KEY) == expected
