"""Lets a whole model that an earlier release pickled find the classes that have moved since."""

import pkgutil
import sys
from types import ModuleType
from typing import Any

from hf_sparse.hosts.transformers import peft
from hf_sparse.hosts.transformers.conv1d import CompressedConv1D
from hf_sparse.nn import layers

_HERE = "hf_sparse.hosts.transformers"

# For each old module, this has the new place of each name that a pickle may ask it for.
_MOVED = {
    "integration": {},
    "integration.adapters": {"_ExpertGuard": f"{_HERE}.peft:_ExpertGuard"},
    "integration.config": {"SparseConfig": f"{_HERE}.config:SparseConfig"},
    "integration.files": {"Location": "hf_sparse.checkpoint.location:Location"},
    "integration.manifest": {"Dense": "hf_sparse.checkpoint.manifest:Dense"},
    "integration.quantizer": {"SparseQuantizer": f"{_HERE}.quantizer:SparseQuantizer"},
    "integration.saving": {
        "drop_guards": f"{_HERE}.save:drop_guards",
        "guard_when_nested": f"{_HERE}.save:guard_when_nested",
    },
    "integration.uploading": {"_push": "hf_sparse.hub.upload:push_saved"},
    "nn.experts": {"CompressedExperts": f"{_HERE}.experts:CompressedExperts"},
}


class _ExpertGuard:
    """A forward hook of earlier releases. Its check now comes when an adapter is added."""

    def __init__(self, *_: Any) -> None: ...

    def __call__(self, *_: Any) -> None: ...


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if place := _MOVED[self.__name__.removeprefix("hf_sparse.")].get(name):
            return pkgutil.resolve_name(place)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


for _name in _MOVED:
    sys.modules[f"hf_sparse.{_name}"] = _OldModule(f"hf_sparse.{_name}")
# These have left modules that are still there.
vars(layers)["CompressedConv1D"] = CompressedConv1D
vars(peft)["_ExpertGuard"] = _ExpertGuard
