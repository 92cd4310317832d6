"""Compresses a dense checkpoint's weights one at a time, as Transformers reads them."""

from collections import Counter
from typing import Any, NoReturn

import torch
from transformers.core_model_loading import ConversionOps, WeightConverter

from hf_sparse.errors import CheckpointError, FormatError
from hf_sparse.formats import FORMATS, try_compress
from hf_sparse.integration.config import SparseConfig
from hf_sparse.integration.selection import (
    Target,
    linear_layers,
    note_dense,
    select_targets,
    warn,
    why_dense,
)
from hf_sparse.nn.functional import FUSED
from hf_sparse.nn.layers import compress_layer, compressed_layers, is_transposed, payload_name
from hf_sparse.pruning.magnitude import prune_by_magnitude, why_unprunable


class _Failure(dict[str, torch.Tensor]):
    """A result that raises when read.

    Transformers catches what an op raises, reads the rest of the checkpoint, and then reports only
    "some issues during automatic conversion". It reads the result outside that handler.
    """

    def __init__(self, error: Exception) -> None:
        self.error = error

    def items(self) -> NoReturn:
        raise self.error


class CompressWeights(ConversionOps):
    """Prunes and encodes each target, and turns its layer into a compressed one."""

    def __init__(self, hf_quantizer: Any, model: Any, config: SparseConfig) -> None:
        self.hf_quantizer = hf_quantizer  # Without it, Transformers may cast the op's input.
        self._matmul = config.matmul
        self._targets = select_targets(model, config)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._wanted = set(self._targets)
        self._unpruned: list[str] = []
        self._error: Exception | None = None
        for target in self._targets.values():
            note_dense(target.layer, "not in the checkpoint")

    def wants(self, name: str) -> bool:
        return name in self._wanted

    def watch_splits(self, conversions: list[Any]) -> None:
        """Transformers asks only about the first piece of a tensor that it splits, such as QKV."""
        for conversion in conversions:
            if isinstance(conversion, WeightConverter):
                first, *others = conversion.target_patterns
                for other in others:
                    self._wanted |= {n.replace(other, first) for n in self._targets if other in n}

    def convert(  # type: ignore[override]
        self, input_dict: dict[str, Any], missing_keys: set[str], **kwargs: Any
    ) -> dict[str, torch.Tensor]:
        results = {}
        try:
            for name, value in input_dict.items():
                stored = self._store(name, value[0] if isinstance(value, list) else value)
                if name not in stored:
                    missing_keys.discard(name)
                results.update(stored)
        except Exception as error:
            self._error = error
            return _Failure(error)
        return results

    def _store(self, name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        check_shape(name, weight.shape, self._shapes.get(name, weight.shape))
        if name not in self._targets:
            return {name: weight}
        target = self._targets[name]
        transposed = is_transposed(target.layer)
        matrix = self._prune(name, weight.t() if transposed else weight, target)
        try:
            compressed = try_compress(matrix, target.format, self._matmul == FUSED)
        except FormatError as error:
            layer_name = name.removesuffix(".weight")
            raise FormatError(
                f"Cannot compress {layer_name}: {error} "
                f'To leave this layer dense, pass ignore=["{layer_name}"].'
            ) from None
        if compressed is None:
            note_dense(target.layer, _why_no_gain(matrix.dtype))
            return {name: (matrix.t() if transposed else matrix).contiguous()}
        note_dense(target.layer, None)
        # Transformers places the payloads itself, on a device or on disk.
        compress_layer(target.layer, compressed.to("meta"), weight.dtype, self._matmul)
        return {payload_name(name, part): payload for part, payload in compressed.payloads.items()}

    def _prune(self, name: str, matrix: torch.Tensor, target: Target) -> torch.Tensor:
        if target.prune is None:
            return matrix
        if reason := why_unprunable(matrix, target.prune):
            self._unpruned.append(f"{name.removesuffix('.weight')} ({reason})")
            return matrix
        return prune_by_magnitude(matrix, target.prune)

    def finish(self, model: Any) -> None:
        if self._error is not None:  # In case a later Transformers never reads the _Failure.
            raise self._error
        if self._unpruned:
            warn(f"{len(self._unpruned)} layers were not pruned, first {self._unpruned[0]}.")
        if not compressed_layers(model):
            reasons = Counter(map(why_dense, linear_layers(model).values())).most_common()
            told = "; ".join(f"{count} of its layers: {reason}" for reason, count in reasons)
            warn(f"nothing was compressed. {told or 'The model has no Linear or Conv1D layers'}.")


def check_shape(name: str, found: torch.Size, expected: torch.Size) -> None:
    if found != expected:
        raise CheckpointError(
            f"{name} has shape {list(found)} in the checkpoint, but the config asks for "
            f"{list(expected)}. Use the config that belongs to these weights. To replace a layer, "
            "list it in ignore; that, or a new head, needs a Transformers later than 5.17."
        )


def _why_no_gain(dtype: torch.dtype) -> str:
    if dtype in FORMATS["huffman"].dtypes:
        return "no format is smaller"
    return f"too few zeros, and huffman needs dtype=torch.bfloat16 (which rounds), not {dtype}"
