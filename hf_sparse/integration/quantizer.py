"""The hooks through which Transformers loads, saves and dequantizes a compressed model."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

from hf_sparse.errors import CheckpointError
from hf_sparse.formats import Spec
from hf_sparse.integration.compressing import CompressWeights, check_shape
from hf_sparse.integration.config import QUANT_METHOD, SparseConfig
from hf_sparse.integration.manifest import Stored
from hf_sparse.integration.reloading import planned_dtype, prepare_for_checkpoint
from hf_sparse.integration.saving import (
    describe,
    drop_guards,
    guard_tensors,
    guard_when_nested,
    without_converters,
)
from hf_sparse.integration.selection import linear_layers, note_dense, warn
from hf_sparse.nn.layers import compressed_layers, restore_layer


@register_quantizer(QUANT_METHOD)
class SparseQuantizer(HfQuantizer):
    quantization_config: SparseConfig

    def __init__(self, quantization_config: SparseConfig, **kwargs: Any) -> None:
        # A copy, because the manifest is set on it and callers reuse theirs.
        super().__init__(copy.deepcopy(quantization_config), **kwargs)
        # These three last only while loading.
        self._op: CompressWeights | None = None
        self._prepare: Callable[[list[Any]], None] | None = None
        self._expected: dict[str, Spec] = {}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config, files = self.quantization_config, kwargs.get("checkpoint_files")
        self._expected = {n: Spec(p.dtype, p.shape) for n, p in model.state_dict().items()}
        if not self.pre_quantized:
            self._op = CompressWeights(self, model, config)
        elif config.manifest is None:
            raise CheckpointError(
                "The model's config names hf_sparse but has no manifest of compressed weights. To "
                "compress a dense model, pass quantization_config=SparseConfig() instead."
            )
        elif not files:
            raise CheckpointError("A compressed model loads from files. Pass its folder or name.")
        else:
            # Key names are settled only once the conversions are known.
            self._prepare = functools.partial(
                prepare_for_checkpoint, model, config.manifest, files, matmul=config.matmul
            )

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> Any:
        if self._op is not None:
            self._op.watch_splits(weight_conversions)
        elif self._prepare is not None:
            self._prepare(weight_conversions)
            self._prepare = None
            manifest = self.quantization_config.manifest or {}
            if any(isinstance(entry, Stored) for entry in manifest.values()):
                return without_converters(weight_conversions)
        return weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._op is not None and self._op.wants(param_name)

    def get_quantize_ops(self) -> CompressWeights | None:
        return self._op

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self._op is not None:
            self._op.finish(model)
        self._settle_dense_tensors(model)
        self._op, self._expected = None, {}

        layers = compressed_layers(model).values()
        if layers:
            model._weight_conversions = without_converters(model._weight_conversions)
            for part in _submodels(model):  # So that `model.base_model` saves properly too.
                if part is not model and compressed_layers(part):
                    part.hf_quantizer, part._weight_conversions = self, []
            model.register_state_dict_post_hook(guard_when_nested)
            model.register_load_state_dict_pre_hook(drop_guards)
        for part in _submodels(model):
            # Some models take this to mean that `.weight` is unusable, and compute another way.
            vars(part.config).pop("_is_quantized", None)
        if reasons := [why for layer in layers if (why := layer.why_exact())]:
            warn(f"{len(reasons)} layers run exact: {reasons[0]}.")
        self.quantization_config.manifest = describe(model)
        return model

    def _settle_dense_tensors(self, model: Any) -> None:
        """With a quantizer, Transformers 5.17 checks no shapes and casts no renamed tensor."""
        for name, tensor in model.state_dict(keep_vars=True).items():
            if expected := self._expected.get(name):
                check_shape(name, tensor.shape, torch.Size(expected.shape))
                if self.pre_quantized and tensor.is_floating_point():
                    dtype = planned_dtype(model, name, expected.dtype)
                    if tensor.dtype != dtype:
                        tensor.data = tensor.data.to(dtype)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        # Described again, since layers may have been removed or renamed after loading.
        model.config.quantization_config = copy.copy(self.quantization_config)
        model.config.quantization_config.manifest = describe(model)
        # save_pretrained replaces its `state_dict` argument with our result, and never shows it.
        given = sys._getframe(1).f_locals.get("state_dict")
        return {**(model.state_dict() if given is None else given), **guard_tensors(model)}, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """Restores the dense layers. With a `dtype`, then casts the whole model to it."""
        layers = compressed_layers(model).values()
        if any(layer.compressed.device.type == "meta" for layer in layers):
            raise RuntimeError(
                "An offloaded model cannot be dequantized. Load it without offloading first."
            )
        for layer in layers:
            restore_layer(layer)
        for dense in linear_layers(model).values():
            note_dense(dense, None)
        for part in _submodels(model):
            self.remove_quantization_config(part)
            vars(part).pop("_weight_conversions", None)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _submodels(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]
