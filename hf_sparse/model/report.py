"""`report`: what each layer of a model takes, and why some stayed dense."""

import dataclasses
import math
from typing import Any

import torch
from torch import nn

from hf_sparse.bits.views import count_nonzero, dtype_name
from hf_sparse.formats import DENSE
from hf_sparse.model.dense_reasons import why_dense
from hf_sparse.nn.marker import MARKER
from hf_sparse.nn.module import local_tensor
from hf_sparse.nn.slots import Slot, own_slots, weight_slots
from hf_sparse.text import readable_size, table

_HEADINGS = "Layer", "Format", "Dtype", "Shape", "Sparsity", "Bytes", "Bits/weight", "Route", "Note"


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """The row of one weight matrix.

    `sparsity` is the fraction of zeros. `route` is how a compressed weight is used for one token:
    "in-kernel", "decode", "fused" or "lookup". Both are None while the weight is offloaded.
    """

    name: str
    format: str
    shape: tuple[int, ...]
    dtype: str
    sparsity: float | None
    nbytes: int
    dense_nbytes: int
    note: str
    route: str | None = None

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / max(1, self.weights)


@dataclasses.dataclass(frozen=True)
class Report:
    """The sizes of a model, which print as a table. `other_nbytes` counts biases and norms."""

    layers: tuple[LayerReport, ...]
    other_nbytes: int

    @property
    def compressed_layers(self) -> tuple[LayerReport, ...]:
        return tuple(layer for layer in self.layers if layer.format != DENSE)

    @property
    def nbytes(self) -> int:
        return self.other_nbytes + sum(layer.nbytes for layer in self.layers)

    @property
    def dense_nbytes(self) -> int:
        return self.other_nbytes + sum(layer.dense_nbytes for layer in self.layers)

    @property
    def bits_per_weight(self) -> float | None:
        """The average over the compressed layers, or None if there are none."""
        weights = sum(layer.weights for layer in self.compressed_layers)
        nbytes = sum(layer.nbytes for layer in self.compressed_layers)
        return 8 * nbytes / weights if weights else None

    def to_dict(self) -> dict[str, Any]:
        layers = [
            {**dataclasses.asdict(layer), "bits_per_weight": layer.bits_per_weight}
            for layer in self.layers
        ]
        totals = {
            "compressed_layers": len(self.compressed_layers),
            "bits_per_weight": self.bits_per_weight,
            "nbytes": self.nbytes,
            "dense_nbytes": self.dense_nbytes,
        }
        return {"layers": layers, "totals": totals}

    def summary(self) -> str:
        count = f"{len(self.compressed_layers)} of {len(self.layers)} layers compressed"
        if self.bits_per_weight is None:
            return f"{count}. Total {readable_size(self.nbytes)}."
        layers = self.compressed_layers
        before = 8 * sum(row.dense_nbytes for row in layers) / sum(row.weights for row in layers)
        return (
            f"{count}, from {before:.0f} to {self.bits_per_weight:.2f} bits a weight. "
            f"Total {readable_size(self.nbytes)}, {self.nbytes / self.dense_nbytes:.1%} "
            f"of the dense {readable_size(self.dense_nbytes)}."
        )

    def __str__(self) -> str:
        rows = [_HEADINGS, *map(_cells, self.layers)]
        # Files have no routes, since nothing runs them.
        if not any(layer.route for layer in self.layers):
            rows = [(*row[:-2], row[-1]) for row in rows]
        return f"{table(rows, '<<<>>>><<'[: len(rows[0])])}\n\n{self.summary()}"

    __repr__ = __str__


def report(model: nn.Module) -> Report:
    """Describes each weight matrix of a dense or compressed model. Tied weights count once."""
    slots, layers, other_nbytes = weight_slots(model), [], 0
    seen: set[int] = set()
    for prefix, module in model.named_modules():
        for slot in (slot for slot in own_slots(module) if slot.is_compressed):
            payloads = {id(payload) for payload in slot.stored.payloads.values()}
            if not payloads <= seen:
                layers.append(_compressed_row(f"{prefix}.{slot.attribute}".lstrip("."), slot))
            seen |= payloads
        for name, tensor in module.named_parameters(prefix, recurse=False):
            if id(tensor) in seen or name.endswith(MARKER):
                continue
            seen.add(id(tensor))
            local = local_tensor(tensor)
            if tensor.dim() < 2:
                other_nbytes += local.nbytes
            else:
                layers.append(
                    _dense_row(name.removesuffix(".weight"), local, _note(slots.get(name)))
                )
    return Report(tuple(layers), other_nbytes)


def _note(slot: Slot | None) -> str:
    if slot is None:
        return "not a layer's weight, or too small"
    return why_dense(slot) or ("embedding" if slot.is_table else "")


def sparsity_of(tensor: torch.Tensor) -> float | None:
    if tensor.is_meta:
        return None
    return 1 - count_nonzero(tensor.detach()) / tensor.numel() if tensor.numel() else 0.0


def _dense_row(name: str, tensor: torch.Tensor, note: str) -> LayerReport:
    shape, dtype, nbytes = tuple(tensor.shape), dtype_name(tensor.dtype), tensor.nbytes
    return LayerReport(name, DENSE, shape, dtype, sparsity_of(tensor), nbytes, nbytes, note)


def _compressed_row(name: str, slot: Slot) -> LayerReport:
    compressed = slot.stored
    is_here = compressed.device.type != "meta"
    return LayerReport(
        name.removesuffix(".weight"),
        compressed.format,
        tuple(slot.weight.shape),
        dtype_name(compressed.unscaled().dtype),
        sparsity_of(compressed.decompress()) if is_here else None,
        compressed.nbytes,
        compressed.shape.numel() * compressed.dtype.itemsize,
        f"runs exact: {reason}" if (reason := slot.module.why_exact()) else "",
        slot.route if is_here else None,
    )


def _cells(layer: LayerReport) -> tuple[str, ...]:
    return (
        layer.name,
        layer.format,
        layer.dtype,
        " x ".join(map(str, layer.shape)),
        "?" if layer.sparsity is None else f"{layer.sparsity:.1%}",
        f"{layer.nbytes:,}",
        f"{layer.bits_per_weight:.2f}",
        layer.route or "",
        layer.note,
    )
