"""The one file that uses torch's private names."""

import re
import runpy

import pytest
import torch
from torch.autograd import forward_ad

from hf_sparse import torch_internals
from tests.support.models import ROOT

# A name in quotes is one that torch writes into its files, which a new torch must go on reading.
PRIVATE = re.compile(r'(?<!")\b(torch|Tensor|forward_ad)(\.\w+)*\._[A-Za-z]|from torch\S* import _')


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C, "_is_tracing"),
        (torch.utils._pytree, "tree_map_only"),
        (forward_ad, "_current_level"),
    ],
    ids=["function", "import", "variable"],
)
def test_a_missing_name_is_reported_with_the_version_and_a_remedy(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    message = f"torch {re.escape(torch.__version__)} lacks .*{name}.*Upgrade hf-sparse"
    with pytest.raises(ImportError, match=message):
        runpy.run_path(torch_internals.__file__)


def test_the_forward_mode_level_is_read_on_each_call():
    with forward_ad.dual_level():
        assert torch_internals.forward_ad_level() == 0
    assert torch_internals.forward_ad_level() < 0


def test_no_other_file_uses_a_private_name():
    paths = (ROOT / "hf_sparse").rglob("*.py")
    users = [path.name for path in paths if PRIVATE.search(path.read_text())]
    assert users == ["torch_internals.py"]
