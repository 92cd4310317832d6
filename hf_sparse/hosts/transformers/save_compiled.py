"""Saves the parts that `torch.compile` has wrapped under the names that their class gives them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel

from hf_sparse.hosts.transformers.save_check import empty_twin
from hf_sparse.hosts.transformers.save_internals import COMPILED


@contextlib.contextmanager
def uncompiled(model: PreTrainedModel, options: dict[str, Any]) -> Iterator[None]:
    """Takes the wrappers off meanwhile, and out of the names of any `state_dict` in `options`."""
    paths = [name for name, _ in model.named_modules(remove_duplicate=False)]
    wrapped = [path for path in paths if path.endswith(f".{COMPILED}")]
    given = options.get("state_dict") or {}
    if wrapped or any(COMPILED in key for key in given):
        twin = empty_twin(model, lambda: model.config)
        # A class that compiles its own parts expects their names so.
        if twin is not None and any(COMPILED in key for key in twin.state_dict()):
            wrapped = []
        elif given:
            options["state_dict"] = {k.replace(f"{COMPILED}.", ""): v for k, v in given.items()}
    with contextlib.ExitStack() as stack:
        for path in reversed(wrapped):  # An inner one is found through the outer one's wrapper.
            owner, _, name = path.removesuffix(f".{COMPILED}").rpartition(".")
            parent, inner = model.get_submodule(owner), model.get_submodule(path)
            stack.callback(parent.register_module, name, parent.get_submodule(name))
            parent.register_module(name, inner)
        yield
