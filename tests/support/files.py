"""Folders as their bytes, and safetensors files that the library itself would not write."""

import json

import torch

from hf_sparse.checkpoint.header import DTYPES


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def entry_of(tensor):
    """Its dtype's name, its shape and its bytes."""
    name = next(name for name, dtype in DTYPES.items() if dtype == tensor.dtype)
    return name, list(tensor.shape), bytes(tensor.flatten().view(torch.uint8).tolist())


def write_by_hand(path, entries, **json_options):
    """The data is in the entries' order and the header in the opposite one. Nothing is aligned."""
    header, data = {}, b""
    for name, (dtype, shape, own) in entries.items():
        offsets = [len(data), len(data) + len(own)]
        header = {name: {"shape": shape, "data_offsets": offsets, "dtype": dtype}} | header
        data += own
    text = json.dumps(header | {"__metadata__": {"z": "é", "a": "1"}}, **json_options).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def flip_a_bit(path, name, at=0):
    """Changes one bit of that tensor's bytes, and nothing else in the file."""
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    data[start + json.loads(data[8:start])[name]["data_offsets"][0] + at] ^= 1
    path.write_bytes(data)
