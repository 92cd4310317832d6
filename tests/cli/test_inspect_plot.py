import sys

import pytest

import hf_sparse
from tests.support.models import load_compressed

layer_plot = pytest.importorskip("hf_sparse.cli.layer_plot")


def test_the_bars_are_each_layers_bits_and_zeros(checkpoint):
    sizes = hf_sparse.report(load_compressed(checkpoint(), prune=0.75, targets="re:.*mlp"))
    bits, zeros = (
        [bar.get_height() for bar in sorted(sum(panel.containers, ()), key=lambda bar: bar.get_x())]
        for panel in layer_plot.draw_layers(sizes, "model").axes
    )
    assert bits == [layer.bits_per_weight for layer in sizes.layers] and min(bits) < 6
    assert zeros == [100 * layer.sparsity for layer in sizes.layers] and max(zeros) == 75


def test_a_model_without_zeros_has_no_panel_for_them(checkpoint):
    sizes = hf_sparse.report(load_compressed(checkpoint()))
    assert sizes.layers[0].sparsity  # The embedding has a row of zeros for padding.
    (bits,) = layer_plot.draw_layers(sizes, "model").axes
    assert bits.get_xticklabels()[0].get_text() == "model.embed_tokens"


@pytest.mark.parametrize(("name", "start"), [("a.PNG", b"\x89PNG"), ("new/é.svg", b"<?xml")])
def test_the_command_counts_a_dense_models_zeros(name, start, dense, run, tmp_path):
    source = dense.rename(tmp_path / "$not^^maths$")
    assert "?" not in run("inspect", source, "--plot", tmp_path / name).out
    assert (tmp_path / name).read_bytes().startswith(start)


def test_mistakes(dense, fails, monkeypatch):
    assert ".png" in fails("inspect", dense, "--plot", dense / "config.json", status=2)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delitem(sys.modules, layer_plot.__name__)
    assert "pip install matplotlib" in fails("inspect", dense, "--plot", dense / "a.png")
