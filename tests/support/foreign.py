"""Plain, slow writers of other projects' formats, for what our own writers never produce."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from hf_sparse.bits.views import as_bits
from tests.support.tensors import assert_same_bits


def read_folder(folder):
    files = folder.glob("*.safetensors")
    tensors = {name: t.clone() for file in files for name, t in load_file(file).items()}
    return tensors, json.loads((folder / "config.json").read_text())


def write_folder(folder, tensors, config, shards=1):
    """Tensors are dealt out in turn, so the parts of one lie in different shards."""
    folder.mkdir(exist_ok=True)
    files = [f"{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    places = {name: files[i % shards] for i, name in enumerate(sorted(tensors))}
    for file in files:
        own = {name: tensors[name].contiguous().clone() for name in places if places[name] == file}
        save_file(own, folder / file)
    if shards > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_same_model(found, expected, by_value=False):
    """`found` may be compressed."""
    for name, tensor in expected.state_dict().items():
        owner, _, attribute = name.rpartition(".")
        own = getattr(found.get_submodule(owner), attribute).clone()
        assert_same_bits(*((t + 0 if by_value else t) for t in (own, tensor)))


def sparse_parts(owner, tensor, two_four=False):
    kept = tensor.float() != 0
    if two_four:  # Groups run over the flattened tensor, and may keep a zero.
        best = tensor.float().abs().view(-1, 4).argsort(1, descending=True)[:, :2]
        kept = torch.zeros(len(best), 4, dtype=torch.bool).scatter(1, best, True).view(tensor.shape)
    values, counts = as_bits(tensor)[kept].view(tensor.dtype), kept.sum(-1)
    parts = {
        "shape": torch.tensor(tensor.shape).view((2, 1) if two_four else -1),
        "compressed": values.view(len(tensor), -1) if two_four else values,
        "bitmask": torch.from_numpy(np.packbits(kept.numpy(), -1, "little")),
        **({} if two_four else {"row_offsets": counts.cumsum(0) - counts}),
    }
    return {f"{owner}.{part}": stored for part, stored in parts.items()}


def deep_code(exponents):
    """Not canonical, and up to 32 bits long: the first 31 codes are 1, 01, 001 and so on."""
    assert len(exponents) <= 32
    lengths = [1, 2, *range(32, 2, -1)]
    return {e: "0" * (length - 1) + "1" for e, length in zip(exponents, lengths, strict=False)}


def dfloat11_unit(unit, weights, window=64, per_block=512):
    bits = torch.cat([as_bits(weight).flatten() for weight in weights]).numpy().astype(np.uint16)
    exponents = (bits >> 7 & 0xFF).tolist()
    code = deep_code(sorted(set(exponents), key=exponents.count, reverse=True))
    luts = np.zeros((5, 256), np.uint8)
    luts[:3, 0] = 255, 254, 253
    for exponent, text in code.items():
        level, last = divmod(len(text) - 1, 8)
        luts[level, 1 << 7 - last : 2 << 7 - last], luts[4, exponent] = exponent, len(text)

    stream = "".join(code[exponent] for exponent in exponents)
    starts = np.cumsum([0, *(len(code[exponent]) for exponent in exponents)])
    starts = starts if len(stream) % 8 else starts[:-1]  # The end marker starts a code too.
    bounds = np.arange(-(-len(stream) // (window * per_block)) * per_block) * window
    firsts = np.searchsorted(starts, bounds[bounds <= starts[-1]])
    gaps = [*(starts[firsts] - bounds[: len(firsts)]), *[0] * (len(bounds) - len(firsts))]
    parts = {
        "luts": luts,
        "encoded_exponent": np.packbits(list(map(int, stream))),
        "sign_mantissa": (bits >> 8 & 0x80 | bits & 0x7F).astype(np.uint8),
        "gaps": np.packbits([int(bit) for gap in gaps for bit in f"{gap:05b}"]),
        "output_positions": np.array([*firsts[::per_block], len(bits)], "<u4").view(np.uint8),
        "split_positions": np.cumsum([weight.numel() for weight in weights])[:-1],
    }
    return {f"{unit}.{part}": torch.from_numpy(array) for part, array in parts.items()}
