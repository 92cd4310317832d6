"""`hf-sparse export`."""

import dataclasses
import functools
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from hf_sparse.checkpoint.staging import staged
from hf_sparse.checkpoint.tensors import Lazy, Tensors
from hf_sparse.cli.rewriting import open_source, shard_bytes
from hf_sparse.convert.cast import refuse_overflow
from hf_sparse.convert.dense_model import copy_description, dense_config, dense_tensors
from hf_sparse.convert.legacy_config import with_legacy_keys
from hf_sparse.formats import Spec
from hf_sparse.hosts.transformers.outline import Outline
from hf_sparse.hosts.transformers.ties import tied_groups
from hf_sparse.interop.compressed_tensors import writing as compressed_tensors
from hf_sparse.interop.dfloat11 import writing as dfloat11
from hf_sparse.model.selection import linear_layers
from hf_sparse.text import readable_size


def export(args: Namespace) -> None:
    source = open_source(args)
    outline, tensors = source.checkpoint.outline, dense_tensors(source)
    if args.dtype:
        refuse_overflow(tensors, getattr(torch, args.dtype))
        tensors = {key: _cast(lazy, getattr(torch, args.dtype)) for key, lazy in tensors.items()}
    config = dense_config(source, tensors)

    write = _to_dfloat11 if args.to == "dfloat11" else _to_compressed_tensors
    with staged(Path(args.destination), args.force) as folder:
        settings = write(tensors, outline, folder, shard_bytes(args))
        written = with_legacy_keys(json.loads(config.to_json_string())) | settings
        (folder / "config.json").write_text(json.dumps(written, indent=2))
        nbytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        copy_description(source, folder)
    dense = sum(lazy.spec.nbytes for lazy in tensors.values())
    if args.json:
        print(json.dumps({"to": args.to, "nbytes": nbytes, "dense_nbytes": dense, **settings}))
    else:
        sizes = f"{readable_size(nbytes)}, {nbytes / dense:.1%} of the dense {readable_size(dense)}"
        print(f"Wrote {args.destination} for {args.to}. Total {sizes}.")


def _cast(lazy: Lazy, dtype: torch.dtype) -> Lazy:
    if not lazy.spec.dtype.is_floating_point:
        return lazy
    return dataclasses.replace(
        lazy, spec=Spec(dtype, lazy.spec.shape), read=lambda: lazy.read().to(dtype)
    )


def _weights_of(kind: Any, tensors: Tensors, outline: Outline) -> list[str]:
    """Not tied ones. A matrix that Transformers now fuses or splits was a Linear layer's."""
    shared, keys = tied_groups(outline.model), []
    for key, lazy in tensors.items():
        if key.endswith(".weight") and len(lazy.spec.shape) == 2 and outline.shape_of(key):
            layer = outline.layer_of(key.removesuffix(".weight"))
            is_kind = issubclass(nn.Linear if layer is None else type(layer), kind)
            if is_kind and outline.own_name(key) not in shared:
                keys.append(key)
    return keys


def _to_dfloat11(tensors: Tensors, outline: Outline, folder: Path, size: int) -> dict[str, Any]:
    ends = outline.model.get_output_embeddings(), *_token_embedding(outline.model)
    tables = [
        key
        for key in _weights_of(nn.Linear | nn.Embedding, tensors, outline)
        if (layer := outline.layer_of(key.removesuffix(".weight"))) and layer in ends
    ]
    linears, progress = _weights_of(nn.Linear, tensors, outline), _progress("unit")
    return dfloat11.write(tensors, linears, tables, folder, size, progress)


def _token_embedding(model: Any) -> list[nn.Module]:
    try:
        return [model.get_input_embeddings()]
    except NotImplementedError:
        return []


def _to_compressed_tensors(
    tensors: Tensors, outline: Outline, folder: Path, size: int
) -> dict[str, Any]:
    layers = {k.removesuffix(".weight"): m for k, m in linear_layers(outline.model).items()}
    candidates = _weights_of((nn.Linear, *map(type, layers.values())), tensors, outline)
    in_files = {outline.own_name(key): key for key in tensors}
    classes = {key.removesuffix(".weight"): "Linear" for key in candidates}
    for name, layer in layers.items():
        name = in_files.get(f"{name}.weight", name).removesuffix(".weight")
        classes[name] = "Linear" if isinstance(layer, nn.Linear) else "Conv1D"
    return compressed_tensors.write(tensors, classes, candidates, folder, size, _progress("tensor"))


def _progress(unit: str) -> Any:
    return functools.partial(tqdm, desc="Exporting", unit=unit)
