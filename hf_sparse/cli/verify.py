"""`hf-sparse verify`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

from hf_sparse.bits.views import as_bits, dtype_name, is_nonzero
from hf_sparse.cli.source import (
    describe_unused,
    open_model,
    open_original,
    read_config,
    require_compressed,
)
from hf_sparse.errors import CheckpointError, FormatError
from hf_sparse.formats import FORMATS, compress
from hf_sparse.integration.loading import saved_settings
from hf_sparse.nn.layers import CompressedLayer, compressed_layers, payload_name


def verify(args: Namespace) -> None:
    require_compressed(args.source, args.trust_remote_code)
    if args.against and saved_settings(read_config(args.against, args.trust_remote_code)):
        raise CheckpointError(f"{args.against} is compressed. Give --against the dense model.")
    model = open_model(args.source, args.trust_remote_code)
    layers = compressed_layers(model)
    checking = tqdm(layers.items(), desc="Decoding")
    faults = {name: "its payloads disagree" for name, layer in checking if not _is_sound(layer)}
    unused: list[str] = []
    remedy = "Compress the original again"
    if args.against:
        dense, unused = open_original(args.against, args.trust_remote_code, args.dtype)
        faults |= dict(_differences(model, layers, dense.state_dict()))
        if model.config.quantization_config.prune:
            remedy = "It was pruned when compressed"
        elif model.dtype != dense.dtype:
            remedy = f"It was cast: to compare after that, pass --dtype {dtype_name(model.dtype)}"

    if args.json:
        result = {"ok": not faults, "compressed_layers": len(layers), "against": args.against}
        print(json.dumps({**result, "faults": faults, "left_out": unused}, indent=2))
    if faults:
        name, fault = next(iter(faults.items()))
        raise CheckpointError(f"{len(faults)} tensors fail, first {name}: {fault}. {remedy}.")
    if args.json:
        return
    if args.against:
        print(f"OK: {len(layers)} compressed layers and all other weights equal the original's.")
    else:
        print(
            f"OK: {len(layers)} compressed layers are well formed. --against checks their values."
        )
    if unused:
        print(describe_unused(model, unused))


def _is_sound(layer: CompressedLayer) -> bool:
    """Whether the payloads are what encoding their own weight gives."""
    stored = layer.compressed
    try:
        again = compress(stored.decompress(), stored.format).payloads
    except FormatError:
        return False
    return all(torch.equal(payload, again[part]) for part, payload in stored.payloads.items())


def _differences(
    model: Any, layers: dict[str, CompressedLayer], dense: dict[str, torch.Tensor]
) -> Iterator[tuple[str, str]]:
    tensors = {**model.state_dict(), **{name: layer.weight for name, layer in layers.items()}}
    for name, layer in layers.items():
        for part in layer.compressed.payloads:
            del tensors[payload_name(name, part)]
    for name in tqdm(sorted({*tensors, *dense}), desc="Comparing"):
        if name not in tensors or name not in dense:
            yield name, "only one of the models has it"
        elif tensors[name].shape != dense[name].shape:
            yield name, f"shape {list(tensors[name].shape)}, not {list(dense[name].shape)}"
        elif tensors[name].dtype != dense[name].dtype:
            yield name, f"dtype {tensors[name].dtype}, not {dense[name].dtype}"
        else:
            found, expected = tensors[name].clone(), dense[name]
            differs = as_bits(found) != as_bits(expected)
            if name in layers and not FORMATS[layers[name].format].keeps_negative_zero:
                differs &= is_nonzero(found) | is_nonzero(expected)
            if count := int(differs.count_nonzero()):
                yield name, f"{count} of {differs.numel()} values differ"
