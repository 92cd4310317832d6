"""Lets Transformers' server take an adapter, whose folder lacks the files that it reads first."""

import json
import os
from collections.abc import Callable
from typing import Any

import transformers

from hf_sparse.convert.loading import tokenizer_place
from hf_sparse.convert.source import MERGE_FIRST, Source
from hf_sparse.hosts.transformers.adapters import is_a_prompt
from hf_sparse.patches import wrap_class_method

# The server may load its model in a new process, which inherits the environment.
_VARIABLE = "HF_SPARSE_SERVED_ADAPTER"


def serve_over_its_base(source: Source) -> None:
    """Has this process, and those that it starts, read those files from the adapter's model."""
    assert source.adapter is not None
    base, words = source.whole_model.location, tokenizer_place(source)
    if source.adapter.is_compressed:
        source.refuse_adapter("Restore it with `hf-sparse decompress`, and serve the result.")
    if is_a_prompt(source.adapter):
        source.refuse_adapter("The server takes no learned prompt. Use `hf-sparse generate`.")
    if not source.whole_model.is_local and source.place.get("revision") != base.hub.get("revision"):
        source.refuse_adapter(f"The server would read both at one revision. {MERGE_FIRST}")
    places = {"AutoConfig": base, "GenerationConfig": base}
    places |= {"AutoProcessor": words, "AutoTokenizer": words}
    moves = {owner: [place.name, place.hub.get("revision")] for owner, place in places.items()}
    os.environ[_VARIABLE] = json.dumps({"adapter": source.name, "moves": moves})
    follow_the_parent()


def follow_the_parent() -> None:
    """Does nothing unless an adapter is being served."""
    if _VARIABLE in os.environ:
        served = json.loads(os.environ[_VARIABLE])
        for owner, (name, revision) in served["moves"].items():
            reader = _redirected(served["adapter"], name, revision)
            wrap_class_method(getattr(transformers, owner), "from_pretrained", reader)


def _redirected(adapter: str, other: str, revision: str | None) -> Callable[..., Any]:
    def read_elsewhere(
        read: Callable[..., Any], cls: type, name: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if str(name) == adapter != other:
            name, kwargs = other, kwargs | {"revision": revision or "main"}
        return read(cls, name, *args, **kwargs)

    return read_elsewhere
