"""Imports go one way."""

import ast
import pkgutil

import pytest

from tests.support.models import ROOT

PACKAGE = ROOT / "hf_sparse"
_BELOW_FORMATS = {"errors", "text", "limits", "backend", "kernels", "bits", "patterns"}
MAY_IMPORT = {
    "errors": set(),
    "text": set(),
    "limits": {"errors"},
    "backend": {"errors"},
    "kernels": {"errors", "backend", "bits"},
    "bits": {"errors", "backend", "kernels"},
    "patterns": {"bits"},
    "pruning": _BELOW_FORMATS,
    "formats": _BELOW_FORMATS,
    "nn": _BELOW_FORMATS | {"formats"},
    "interop": _BELOW_FORMATS | {"formats"},
    "onnx": {"errors", "text"},
    "integration": _BELOW_FORMATS | {"formats", "nn", "pruning", "interop"},
    "bench": _BELOW_FORMATS | {"formats", "nn", "pruning", "interop", "integration"},
    "cli": _BELOW_FORMATS | {"formats", "nn", "pruning", "interop", "integration", "bench", "onnx"},
    "api": _BELOW_FORMATS | {"formats", "nn", "pruning", "interop", "integration"},
}
SOURCES = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or path.name[0] != "_"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_go_downwards(layer):
    paths = [p for p in SOURCES if p.relative_to(PACKAGE).parts[0].removesuffix(".py") == layer]
    names = [name.split(".") for path in paths for name in imports(path)]
    assert paths
    parts = {name[1] for name in names if name[0] == "hf_sparse" and len(name) > 1}
    assert parts <= MAY_IMPORT[layer] | {layer, "__version__"}


def test_every_part_has_a_place():
    assert {p.relative_to(PACKAGE).parts[0].removesuffix(".py") for p in SOURCES} == set(MAY_IMPORT)


def test_only_the_table_imports_a_format():
    """But for the one kernel that is made of two formats' readers."""
    joined = PACKAGE / "formats" / "stacked" / "gpu.py"
    for folder in (path.parent for path in PACKAGE.glob("formats/*/layout.py")):
        prefix = f"hf_sparse.formats.{folder.name}."
        users = [p for p in SOURCES if any(name.startswith(prefix) for name in imports(p))]
        assert [p.name for p in users if p.parent != folder and p != joined] == ["table.py"]


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_what_a_benchmark_imports_exists(path):
    """Most take too long to run in a test, and need their peers."""
    for name in (name for name in imports(path) if name.startswith(("hf_sparse", "benchmarks"))):
        assert pkgutil.resolve_name(name) is not None
