"""The layer kind of Transformers' fused experts, which hold all experts in one tensor per weight.

A step decodes only the experts that it uses. The model's own implementation then runs on a module
that seems to have only those. They keep their order, so it sorts and sums as it does when dense.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig
from transformers.integrations import moe

from hf_sparse.formats import CompressedTensor, ops
from hf_sparse.formats.ops import is_unobserved
from hf_sparse.hosts.transformers.internals import experts_implementation, is_expert_parallel
from hf_sparse.nn.functional import DECODE, FUSED, IN_KERNEL
from hf_sparse.nn.fused import MOST_ROWS_ON_GPU, runs_triton, why_not_fused
from hf_sparse.nn.kinds import LayerKind, register
from hf_sparse.nn.marker import MARKER
from hf_sparse.nn.module import (
    CompressedModule,
    joined_class,
    local_tensor,
    to_dense,
    weight_property,
)
from hf_sparse.nn.undecoded import Experts, Undecoded
from hf_sparse.torch_internals import forward_ad_level, is_any_autocast_enabled

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
# Decoding an expert and multiplying moves about four times the bytes of one fused product.
_MOST_FUSED_USES = 2


class ChosenExperts:
    """A weight as Transformers' `batched_mm` implementation sees it when it is fused on a GPU.

    That implementation gathers a matrix for each token and expert, and calls `bmm`. Here gathering
    only notes the experts' numbers, and `bmm` is one kernel that reads the compressed matrices.
    """

    def __init__(
        self, stored: CompressedTensor, transposed: bool, chosen: torch.Tensor | None = None
    ) -> None:
        self._stored, self._transposed, self._chosen = stored, transposed, chosen

    def __getitem__(self, chosen: torch.Tensor) -> "ChosenExperts":
        return ChosenExperts(self._stored, self._transposed, chosen)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.bmm or kwargs:
            raise NotImplementedError(
                f"This version of Transformers calls {func} on experts, for which there is no "
                'fused kernel. Use matmul="exact".'
            )
        left, right = args
        if isinstance(left, ChosenExperts):
            return left._multiply(right.squeeze(2), is_transposed=False).unsqueeze(2)
        return right._multiply(left.squeeze(1), is_transposed=True).unsqueeze(1)

    def _multiply(self, x: torch.Tensor, is_transposed: bool) -> torch.Tensor:
        """Runs the fused kernel after checking its operands, since the kernel checks nothing."""
        stored, chosen = self._stored, self._chosen
        if (
            chosen is None
            or is_transposed != self._transposed
            or x.shape != (*chosen.shape, stored.shape[2])
            or (x.dtype, x.device, chosen.device) != (stored.dtype, stored.device, stored.device)
        ):
            raise RuntimeError(
                f"Fused experts of {list(stored.shape)} {stored.dtype} on {stored.device} cannot "
                f'take {list(x.shape)} {x.dtype} on {x.device}. Use matmul="exact".'
            )
        payloads = stored.ordered_payloads()
        return ops.multiply_chosen(payloads, stored.format, x, chosen, stored.shape)


class _Subset:
    """A stand-in for an experts module, with some of its attributes replaced."""

    def __init__(self, module: nn.Module, replaced: dict[str, Any]) -> None:
        self._module, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._module, name)


class CompressedExperts(CompressedModule):
    """The base that goes before a model's own experts class once a weight is compressed."""

    num_experts: int
    config: PreTrainedConfig

    gate_up_proj, up_proj, down_proj = map(weight_property, _WEIGHTS)

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs:  # Models differ in what they call the arguments.
            args = inspect.signature(self._dense_class.forward).bind(self, *args, **kwargs).args[1:]
        stored, dense = {name: self.stored(name) for name in self._held}, self._dense_parameters()
        if torch.is_grad_enabled() and any(t.requires_grad for t in (*args, *dense.values())):
            # The backward pass decodes again, so that no dense weight is kept for it.
            return checkpoint(self._run, stored, {}, dense, *args, use_reentrant=False)
        if self._suits_fused(args[0], args[1]):
            weights = {name: ChosenExperts(own, self.transposed) for name, own in stored.items()}
            module: Any = _Subset(self, dense | weights)
            return moe.batched_mm_experts_forward(module, *args)
        return self._run(stored, self._for_kernels(stored, args[0]), dense, *args)

    def _suits_fused(self, hidden: torch.Tensor, chosen: torch.Tensor) -> bool:
        """Returns whether the fused kernel can run this step, and is likely to be faster.

        The kernel reads an expert once for each token, where decoding reads it once for all.
        """
        return (
            self.matmul == FUSED
            and 0 < len(hidden) <= MOST_ROWS_ON_GPU
            and chosen.numel() <= _MOST_FUSED_USES * self.num_experts
            and hidden.dtype == self.compute_dtype
            and forward_ad_level() < 0  # A kernel would drop the tangent.
            and not is_any_autocast_enabled()
            and not self.why_exact()
        )

    def _dense_parameters(self) -> dict[str, Any]:
        held = {key for names in self._payload_names.values() for _, key in names} | {MARKER}
        return {n: p for n, p in self._parameters.items() if p is not None and n not in held}

    def _for_kernels(
        self, stored: Mapping[str, CompressedTensor], hidden: torch.Tensor
    ) -> dict[str, Experts]:
        """Returns the weights that a CPU kernel may multiply without decoding them first."""
        if not is_unobserved(hidden):
            return {}
        bindings, dtype = {name: self.bound(name)[0] for name in stored}, self.dtype_for(hidden)
        return {
            name: Experts(weight, bindings[name], self.transposed)
            for name, weight in stored.items()
            if bindings[name].has_kernel and weight.dtype == dtype
        }

    def _run(
        self,
        stored: Mapping[str, CompressedTensor],
        for_kernels: Mapping[str, Experts],
        dense: Mapping[str, torch.Tensor],
        hidden: torch.Tensor,
        chosen: torch.Tensor,
        *rest: Any,
    ) -> torch.Tensor:
        forward, total = self._implementation(hidden, chosen), self.num_experts
        numbers = torch.arange(total, device=chosen.device)
        # The extra entry takes the index by which expert parallelism means another rank's expert.
        is_used = numbers.new_zeros(total + 1).index_fill(0, chosen.flatten().long(), 1)[:total]
        if is_expert_parallel(self):
            is_used = torch.ones_like(is_used)  # Its arithmetic may touch an unused one.
        elif 0 < chosen.numel() < total and not getattr(self, "has_post_expert_norm", False):
            numbers = is_used.argsort(descending=True, stable=True)[: chosen.numel()]
            renumbered = torch.cat([is_used.cumsum(0) - 1, numbers.new_full((1,), len(numbers))])
            chosen = renumbered[chosen].to(chosen.dtype)
            dense = {n: p[numbers] if p.shape[:1] == (total,) else p for n, p in dense.items()}

        wanted = torch.where(is_used[numbers] > 0, numbers, -1)
        replaced: dict[str, Any] = {**dense, "num_experts": len(numbers)}
        dtype = self.dtype_for(hidden)
        for name, weight in stored.items():
            if name in for_kernels:
                replaced[name] = Undecoded(for_kernels[name], wanted.tolist())
            else:
                replaced[name] = to_dense(weight.select(wanted), dtype, self.transposed)
        return forward(_Subset(self, replaced), hidden, chosen, *rest)

    def _implementation(self, hidden: torch.Tensor, chosen: torch.Tensor) -> Any:
        if experts_implementation(self.config) == "auto":  # It chooses by the number of experts.
            best = moe.get_best_experts_implementation(self, hidden, chosen)
            return moe.ALL_EXPERTS_FUNCTIONS[best]
        return self._dense_class.forward

    def route(self, name: str) -> str:
        """Finds the route by running one token, since only the model knows which ops it calls."""
        if self.matmul == FUSED and not self.why_exact():
            return FUSED
        stored = {own: self.stored(own) for own in self._held}
        if not self.bound(name)[0].has_kernel:
            return DECODE
        width = self.down_proj.shape[2 if self.transposed else 1]
        hidden = torch.zeros((1, width), dtype=self.compute_dtype, device="cpu")
        count = min(getattr(self.config, "num_experts_per_tok", None) or 1, len(self.down_proj))
        chosen = torch.arange(count, device="cpu")[None]
        for_kernels = self._for_kernels(stored, hidden)
        with torch.no_grad():
            dense = {n: local_tensor(p) for n, p in self._dense_parameters().items()}
            self._run(stored, for_kernels, dense, hidden, chosen, hidden.new_ones(chosen.shape))
        return DECODE if name not in for_kernels or for_kernels[name].was_decoded else IN_KERNEL

    def why_exact(self) -> str | None:
        if self.matmul != FUSED:
            return None
        for stored in map(self.stored, self._held):
            if not runs_triton(stored.device):
                return "experts have a fused kernel only on a GPU"
            if reason := why_not_fused(stored, self.compute_dtype):
                return reason
        if experts_implementation(self.config) == "eager":  # It may compute in float32, say.
            return 'the model asks for its own "eager" experts'
        return None

    def extra_repr(self) -> str:
        formats = (f"{name}={stored.format}" for name, stored in self._held.items())
        return f"num_experts={self.num_experts}, {', '.join(formats)}"


@register
class ExpertsKind(LayerKind):
    """The kind of any module that follows Transformers' interface for experts."""

    def matches(self, module: nn.Module) -> bool:
        has_interface = {"has_gate", "is_transposed", "num_experts"} <= vars(module).keys()
        return has_interface and bool(self.weight_names(module))

    def weight_names(self, module: nn.Module) -> list[str]:
        held, dense = vars(module).get("_held", ()), module._parameters
        return [n for n in _WEIGHTS if n in held or getattr(dense.get(n), "ndim", 0) == 3]

    def is_transposed(self, module: nn.Module) -> bool:
        return vars(module)["is_transposed"]

    def compressed_class(self, module: nn.Module) -> type[CompressedModule]:
        own = type(module)
        return joined_class(CompressedExperts, own, f"Compressed{own.__name__}")

    def on_compress(self, module: nn.Module, name: str, dense: torch.Tensor) -> None:
        if hasattr(dense, "device_mesh"):
            module.register_parameter(f"{name}_is_sliced", _sign_of_slicing(dense))


def _sign_of_slicing(weight: Any) -> nn.Parameter:
    """Returns an empty parameter that is sliced across the ranks as the DTensor `weight` was.

    Transformers adds up the ranks' outputs only if it finds a sliced parameter in the module.
    """
    from torch.distributed.tensor import DTensor, Shard

    mesh, nothing = weight.device_mesh, torch.empty(0, device=weight.device_mesh.device_type)
    placements = [own if own.is_replicate() else Shard(0) for own in weight.placements]
    return nn.Parameter(DTensor.from_local(nothing, mesh, placements), requires_grad=False)
