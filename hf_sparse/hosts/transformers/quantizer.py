"""The hooks through which Transformers loads, saves and dequantizes a compressed model."""

import copy
import dataclasses
import sys
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer, register_quantizer

from hf_sparse.checkpoint.checksums import TABLE, verify
from hf_sparse.checkpoint.location import open_dense, open_shards
from hf_sparse.checkpoint.mismatches import check_shape
from hf_sparse.checkpoint.payloads import Found, check_structures
from hf_sparse.errors import CheckpointError, warn
from hf_sparse.formats import Spec, Stored
from hf_sparse.hosts.transformers import conv1d, experts  # noqa: F401 (they register their kinds)
from hf_sparse.hosts.transformers.config import QUANT_METHOD, SparseConfig
from hf_sparse.hosts.transformers.config_checks import check_fit
from hf_sparse.hosts.transformers.devices import check_device_map, guard_moves
from hf_sparse.hosts.transformers.key_mapping import model_names, without_converters
from hf_sparse.hosts.transformers.load_compressed import (
    expect_unused,
    find_weights,
    make_room,
    planned_dtype,
)
from hf_sparse.hosts.transformers.load_dense import CompressWeights
from hf_sparse.hosts.transformers.nested_models import compressed_parts, contents_of
from hf_sparse.hosts.transformers.old_layouts import upgrade_weights
from hf_sparse.hosts.transformers.peft import guard_experts
from hf_sparse.hosts.transformers.save import (
    checksum_table,
    describe,
    drop_guards,
    guard_tensors,
    guard_when_nested,
)
from hf_sparse.hosts.transformers.tensor_parallel import (
    Reslicing,
    follow_class_changes,
    is_distributed,
)
from hf_sparse.hosts.transformers.ties import differing_ties, restore_weights, submodels, untie
from hf_sparse.hub.origin import origin_of, public_name
from hf_sparse.hub.upload import add_card_on_push
from hf_sparse.model.dense_reasons import note_dense
from hf_sparse.model.memory import decoding_nbytes, estimated_nbytes
from hf_sparse.model.old_state_dicts import accept_old_payloads
from hf_sparse.nn.functional import FUSED
from hf_sparse.nn.slots import compressed_slots, weight_slots


@dataclasses.dataclass
class _Loading:
    """What lasts only while a model loads."""

    model: Any
    files: list[str]
    expected: dict[str, Spec]
    op: CompressWeights | None = None
    reslicing: Reslicing | None = None
    found: dict[str, Found] = dataclasses.field(default_factory=dict)
    is_prepared: bool = False


@register_quantizer(QUANT_METHOD)
class SparseQuantizer(HfQuantizer):
    quantization_config: SparseConfig

    def __init__(self, quantization_config: SparseConfig, **kwargs: Any) -> None:
        # A copy, because the manifest is set on it and callers reuse theirs.
        super().__init__(copy.deepcopy(quantization_config), **kwargs)
        self._loading: _Loading | None = None
        self._is_distributed = False

    @property
    def _op(self) -> CompressWeights | None:
        return self._loading and self._loading.op  # type: ignore[return-value]

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        check_device_map(kwargs.get("device_map"))

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config, files = self.quantization_config, kwargs.get("checkpoint_files") or []
        expected = {name: Spec(p.dtype, p.shape) for name, p in model.state_dict().items()}
        self._loading = _Loading(model, files, expected)
        self._is_distributed, origin = is_distributed(model), origin_of(model.name_or_path, files)
        add_card_on_push(model, origin)
        if self._is_distributed:
            follow_class_changes(model)
        if not self.pre_quantized:
            config.base_model = public_name(origin)
            # Before any is compressed, which Transformers' own look at them would come after.
            is_tied = config.embeddings and files and model.all_tied_weights_keys
            untie(model, _differing_in(files, model) if is_tied else config._untied)
            self._loading.op = CompressWeights(self, model, config)
        elif config.manifest is None:
            raise CheckpointError(
                "The model's config names hf_sparse but has no manifest of compressed weights. To "
                "compress a dense model, pass quantization_config=SparseConfig() instead."
            )
        elif not files:
            raise CheckpointError("A compressed model loads from files. Pass its folder or name.")

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> Any:
        """Key names are settled only once the conversions are known."""
        loading, manifest = self._loading, self.quantization_config.manifest or {}
        if loading is None or loading.is_prepared:
            return weight_conversions
        loading.is_prepared = True
        if loading.op is not None:
            loading.op.watch_splits(weight_conversions)
            return weight_conversions
        stored = open_shards(loading.files, loading.model.name_or_path)
        contents = contents_of(loading.model.config, manifest, stored)
        manifest = contents.manifest
        found = loading.found = find_weights(loading.model, manifest, stored, weight_conversions)
        # These read the files themselves, so offloaded weights are covered.
        if contents.has_checksums and self.quantization_config._verifies:
            verify(stored, manifest)
        check_structures(found)
        if found:  # Otherwise the files' tensors may yet be split or merged.
            check_fit(loading.model, contents, weight_conversions)
        if self._is_distributed:
            loading.reslicing = Reslicing(loading.model, found)
            payloads = [key for weight in found.values() for key in weight.keys]
            expect_unused(loading.model, payloads, weight_conversions)
        else:
            make_room(loading.model, found, self.quantization_config.matmul)
        is_converted = any(isinstance(entry, Stored) for entry in manifest.values())
        return without_converters(weight_conversions) if is_converted else weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if self._op is None or param_name not in self._op.targets or not param.numel():
            return param.element_size()
        target, fused = self._op.targets[param_name], self.quantization_config.matmul == FUSED
        shape = param.mT.shape if target.slot.is_transposed else param.shape
        return estimated_nbytes(target, Spec(param.dtype, tuple(shape)), fused) / param.numel()

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        """Keeps room to decode in, on each device that computes."""
        if self._loading is None:
            return max_memory
        slots = compressed_slots(self._loading.model)
        slots |= (
            {name: target.slot for name, target in self._op.targets.items()} if self._op else {}
        )
        # A saved embedding decodes only a few rows. On the fly it arrives whole.
        whole = (name for name, slot in slots.items() if self._op or not slot.is_embedding)
        room = decoding_nbytes((slots[name], self._loading.expected[name]) for name in whole)
        computing = [key for key in max_memory if key not in ("cpu", "disk")] or ["cpu"]
        return {k: max(0, v - room) if k in computing else v for k, v in max_memory.items()}

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._op is not None and self._op.wants(param_name)

    def get_quantize_ops(self) -> CompressWeights | None:
        return self._op

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loading, self._loading = self._loading, None
        assert loading is not None
        if loading.op is not None:
            loading.op.finish(model)
        if loading.reslicing is not None:
            loading.reslicing.finish(model, self.quantization_config.matmul)
        upgrade_weights(model, loading.found)
        self._settle_dense_tensors(model, loading.expected)
        accept_old_payloads(model)

        modules = dict.fromkeys(slot.module for slot in compressed_slots(model).values())
        if modules:
            model._weight_conversions = without_converters(model._weight_conversions)
            for part in submodels(model):  # So that `model.base_model` saves properly too.
                if part is not model and compressed_slots(part):
                    part.hf_quantizer, part._weight_conversions = self, []
            guard_experts(model)
            guard_moves()
            model.register_state_dict_post_hook(guard_when_nested)
            model.register_load_state_dict_pre_hook(drop_guards)
        for _, config in list(compressed_parts(model.config)):  # The whole has the manifest now.
            del config.quantization_config
        for part in submodels(model):
            # Some models take this to mean that `.weight` is unusable, and compute another way.
            vars(part.config).pop("_is_quantized", None)
        if reasons := [why for module in modules if (why := module.why_exact())]:
            warn(f"{len(reasons)} layers run exact: {reasons[0]}.")
        self.quantization_config.manifest = describe(model)
        return model

    def _settle_dense_tensors(self, model: Any, specs: dict[str, Spec]) -> None:
        """With a quantizer, Transformers 5.17 checks no shapes and casts no renamed tensor."""
        for name, tensor in model.state_dict(keep_vars=True).items():
            if expected := specs.get(name):
                check_shape(name, tensor.shape, torch.Size(expected.shape))
                if self.pre_quantized and tensor.is_floating_point():
                    dtype = planned_dtype(model, name, expected.dtype)
                    if tensor.dtype != dtype:
                        tensor.data = tensor.data.to(dtype)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        self._refuse_if_distributed("saved")
        arguments = sys._getframe(1).f_locals  # save_pretrained's, which it never shows.
        given, renamed = arguments.get("state_dict"), arguments.get("save_original_format", True)
        # Described again, since layers may have been removed or renamed after loading.
        model.config.quantization_config = copy.copy(self.quantization_config)
        model.config.quantization_config.manifest = manifest = describe(model, renamed)
        state = {**(model.state_dict() if given is None else given), **guard_tensors(model)}
        if not getattr(model, "_hf_peft_config_loaded", False):  # Then only the adapter is saved.
            state[TABLE] = checksum_table(model, state, manifest, renamed)
        return state, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """Restores the dense layers. With a `dtype`, then casts the whole model to it."""
        self._refuse_if_distributed("dequantized")
        slots = compressed_slots(model).values()
        if any(slot.stored.device.type == "meta" for slot in slots):
            raise RuntimeError(
                "An offloaded model cannot be dequantized. Load it without offloading first."
            )
        restore_weights(model)
        for slot in weight_slots(model).values():
            note_dense(slot, None)
        for part in submodels(model):
            self.remove_quantization_config(part)
            vars(part).pop("_weight_conversions", None)
        return model if dtype is None else model.to(dtype)

    def _refuse_if_distributed(self, done: str) -> None:
        if self._is_distributed:
            raise RuntimeError(
                f"A compressed model cannot be {done} under tensor parallelism, where each rank "
                "has only its own slices. Load it in one process for that."
            )

    def is_serializable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _differing_in(files: list[str], model: Any) -> list[str]:
    tensors = open_dense(files)
    names = model_names(model, tensors, get_model_conversion_mapping(model), model.state_dict())
    return differing_ties(model, {names[key]: lazy for key, lazy in tensors.items()})


def compress_loaded(model: Any, config: SparseConfig) -> None:
    """Compresses a dense model in place, as if `from_pretrained` had been given `config`."""
    untie(model, model.get_expanded_tied_weights_keys(True).keys() - model.all_tied_weights_keys)
    quantizer = SparseQuantizer(config, pre_quantized=False)
    quantizer.preprocess_model(model)
    op: Any = quantizer.get_quantize_ops()
    for name, target in op.targets.items():
        if target.slot.is_compressed:  # With the weight that it is tied to.
            continue
        for key, tensor in op.convert({name: target.slot.weight.detach()}, set()).items():
            owner, _, attribute = key.rpartition(".")
            if key != name:
                setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(tensor, False))
    model.tie_weights()
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
