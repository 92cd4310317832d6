"""Compresses a dense checkpoint's weights one at a time, as Transformers reads them."""

from collections import Counter
from typing import Any, NoReturn

import torch
from transformers.core_model_loading import ConversionOps, WeightConverter

from hf_sparse.bits.views import as_bits
from hf_sparse.checkpoint.mismatches import check_shape, untied_error
from hf_sparse.checkpoint.writer import spill
from hf_sparse.errors import FormatError, warn
from hf_sparse.formats import (
    AUTO,
    FORMATS,
    CompressedTensor,
    Quantized,
    compress_quantized,
    try_compress,
)
from hf_sparse.hosts.transformers.config import SparseConfig
from hf_sparse.hosts.transformers.ties import tie_payloads
from hf_sparse.kernels.on_cpu.heap import note_temporary
from hf_sparse.model.dense_reasons import note_dense, why_dense, why_no_gain
from hf_sparse.model.selection import SHARDED, Target, is_sharded, select_targets
from hf_sparse.nn.functional import FUSED
from hf_sparse.nn.module import payload_name
from hf_sparse.nn.slots import Slot, compressed_slots, weight_slots
from hf_sparse.patterns import parse_sparsity
from hf_sparse.pruning.magnitude import prune_by_magnitude


class _Failure(dict[str, torch.Tensor]):
    """A result that raises when read.

    Transformers catches what an op raises, reads the rest of the checkpoint, and then reports only
    "some issues during automatic conversion". It reads the result outside that handler.
    """

    def __init__(self, error: Exception) -> None:
        self.error = error

    def items(self) -> NoReturn:
        raise self.error


class StillQuantized:
    """Passes for a tensor on its way through Transformers, which would cast the codes."""

    def __init__(self, weight: Quantized, dtype: torch.dtype | None = None) -> None:
        self.weight, self.shape = weight, weight.codes.shape
        self.dtype = dtype or weight.scale.dtype

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> "StillQuantized":
        codes, scale, zero_point, block = self.weight
        zero_point = None if zero_point is None else zero_point.to(device)
        moved = Quantized(codes.to(device), scale.to(device), zero_point, block)
        return StillQuantized(moved, dtype or self.dtype)


class CompressWeights(ConversionOps):
    """Prunes and encodes each target, and turns its layer into a compressed one."""

    def __init__(self, hf_quantizer: Any, model: Any, config: SparseConfig) -> None:
        self.hf_quantizer = hf_quantizer  # Without it, Transformers may cast the op's input.
        self._model, self._matmul = model, config.matmul
        self._tied: dict[tuple[str, ...], CompressedTensor] = {}
        self.targets = select_targets(model, config)
        self._wanted = set(self.targets)
        self._spill_folder = config._spill_folder
        if self._spill_folder is not None:
            matrices = ((n, p) for n, p in model.named_parameters() if p.dim() > 1)
            self._wanted |= {name for name, p in matrices if p.dtype == model.config.dtype}
        self._unpruned: list[str] = []
        self._error: Exception | None = None
        for target in self.targets.values():
            note_dense(target.slot, "not in the checkpoint")

    def wants(self, name: str) -> bool:
        return name in self._wanted

    def watch_splits(self, conversions: list[Any]) -> None:
        """Transformers asks only about the first piece of a tensor that it splits, such as QKV."""
        for conversion in conversions:
            if isinstance(conversion, WeightConverter):
                first, *others = conversion.target_patterns
                for other in others:
                    self._wanted |= {n.replace(other, first) for n in self.targets if other in n}

    def convert(  # type: ignore[override]
        self, input_dict: dict[str, Any], missing_keys: set[str], **kwargs: Any
    ) -> dict[str, torch.Tensor]:
        results = {}
        try:
            for name, value in input_dict.items():
                stored = self._store(name, value[0] if isinstance(value, list) else value)
                if name not in stored:
                    missing_keys.difference_update(self.targets[name].group)
                results.update(self._spilled(stored))
        except Exception as error:
            self._error = error
            return _Failure(error)
        return results

    def _spilled(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if self._spill_folder is None:
            return tensors
        return {name: spill(tensor, self._spill_folder) for name, tensor in tensors.items()}

    def _store(self, name: str, weight: Any) -> dict[str, torch.Tensor]:
        if name not in self.targets:
            return {name: weight}  # Its shape is checked with the other dense tensors'.
        target = self.targets[name]
        slots = [self.targets[key].slot for key in target.group]
        if any(map(is_sharded, slots)) and any(slot.is_embedding for slot in slots):
            return self._leave_dense(name, weight, slots, SHARDED)
        empty: Any = target.slot.weight
        check_shape(
            name, weight.shape, (empty.to_local() if is_sharded(target.slot) else empty).shape
        )
        if target.group in self._tied:
            _check_tied(weight, self._tied[target.group], target.group)
            return {}
        try:
            if isinstance(weight, StillQuantized):
                compressed: CompressedTensor | None = _with_codes(weight.weight, target)
            else:
                matrix = self._prune(
                    name, weight.mT if target.slot.is_transposed else weight, target
                )
                compressed = try_compress(matrix, target.format, self._wants_fused(slots))
        except FormatError as error:
            layer_name = name.removesuffix(".weight")
            raise FormatError(
                f"Cannot compress {layer_name}: {error} "
                f'To leave this layer dense, pass ignore=["{layer_name}"].'
            ) from None
        if compressed is None:
            pruned = (matrix.mT if target.slot.is_transposed else matrix).contiguous()
            return self._leave_dense(name, pruned, slots, why_no_gain(matrix.dtype))
        for slot in slots:
            note_dense(slot, None)
            # Transformers places the payloads itself, on a device or on disk.
            slot.compress(compressed.to("meta"), weight.dtype, self._matmul)
        if len(slots) > 1:
            self._tied[target.group] = compressed
            tie_payloads(self._model)
        note_temporary(compressed.shape.numel() * compressed.dtype.itemsize)
        payloads = compressed.payloads.items()
        return {payload_name(key, part): data for key in target.group for part, data in payloads}

    def _wants_fused(self, slots: list[Slot]) -> bool:
        return self._matmul == FUSED and any(slot.is_linear for slot in slots)

    @staticmethod
    def _leave_dense(name: str, weight: Any, slots: list[Slot], reason: str) -> dict[str, Any]:
        for slot in slots:
            note_dense(slot, reason)
        return {name: weight}

    def _prune(self, name: str, matrix: torch.Tensor, target: Target) -> torch.Tensor:
        if target.prune is None:
            return matrix
        if is_sharded(target.slot):
            raise FormatError("a rank cannot prune its own slice. Prune and save the model first.")
        if reason := parse_sparsity(target.prune).why_unfit(*matrix.shape[-2:]):
            self._unpruned.append(f"{name.removesuffix('.weight')} ({reason})")
            return matrix
        if matrix.dim() == 2:
            return prune_by_magnitude(matrix, target.prune)
        pruned = matrix.new_empty(matrix.shape)
        for expert, own in zip(matrix, pruned, strict=True):
            own.copy_(prune_by_magnitude(expert, target.prune))
        return pruned

    def finish(self, model: Any) -> None:
        if self._error is not None:  # In case a later Transformers never reads the _Failure.
            raise self._error
        if self._unpruned:
            warn(f"{len(self._unpruned)} layers were not pruned, first {self._unpruned[0]}.")
        if not compressed_slots(model):
            reasons = Counter(filter(None, map(why_dense, weight_slots(model).values())))
            told = [f"{count} layers stay dense: {why}" for why, count in reasons.most_common(1)]
            warn(f"nothing was compressed. {''.join(told) or 'It has no Linear or Conv1D layers'}.")


def _with_codes(weight: Quantized, target: Target) -> CompressedTensor:
    if target.prune is not None:
        raise FormatError("an 8-bit weight cannot be pruned. Decompress the model first.")
    if target.format != AUTO and weight.codes.dtype not in FORMATS[target.format].dtypes:
        raise FormatError(f'{target.format} cannot hold 8-bit weights. Use format="auto".')
    return compress_quantized(weight.t() if target.slot.is_transposed else weight, target.format)


def _check_tied(weight: torch.Tensor, held: CompressedTensor, group: tuple[str, ...]) -> None:
    decoded = held.decompress().to(weight.device)
    if not ((as_bits(decoded) == as_bits(weight)) | (decoded == weight)).all():
        raise untied_error(group)
