"""The notebooks run, and are committed with their outputs. `make notebooks` renews those."""

import pytest

from tests.support.models import ROOT

nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")

pytestmark = pytest.mark.parametrize("name", ["lossless", "pruning", "lora"])


def read(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def has_plot(notebook):
    return any("image/png" in output.get("data", ()) for output in outputs_of(notebook))


def test_it_was_run_from_the_top_without_a_warning(name):
    notebook = read(name)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)) and has_plot(notebook)
    assert [output for output in outputs_of(notebook) if output.get("name") == "stderr"] == []


@pytest.mark.slow
@pytest.mark.hub
def test_it_runs(name, smol, tmp_path):
    """Each asserts its own claims, and a failing cell raises."""
    client = nbclient.NotebookClient(read(name), resources={"metadata": {"path": tmp_path}})
    assert has_plot(client.execute())
