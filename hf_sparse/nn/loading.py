"""What `load_state_dict` does to a compressed module.

A weight may come dense, or as the payloads of any layout, since other values or another release
lead "auto" to another choice. It loads whole or not at all: a mix of payloads decodes to neither.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hf_sparse.bits.views import dtype_name
from hf_sparse.errors import CheckpointError, FormatError, warn
from hf_sparse.formats import PARTS, CompressedTensor, Stored, upgrade
from hf_sparse.nn.marker import MARKER, settle_marker
from hf_sparse.nn.state import NO_VALUES, Payloads, identify, payload_name, why_unidentified
from hf_sparse.nn.writing import Tie, assign, hand_over, tie_of

# A weight that has been checked: payloads in the layout that the module holds, or dense values.
Arrival = CompressedTensor | torch.Tensor

# For tied weights, this has the module that was last assigned a new one, and that weight's name.
_SUCCESSORS: "weakref.WeakKeyDictionary[Tie, tuple[Any, str]]" = weakref.WeakKeyDictionary()


def load_module(
    module: Any,
    load_as_torch: Callable[..., None],
    state_dict: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Loads the compressed weights, and leaves the module's other tensors to torch."""
    assigns, dealt_with = metadata.get("assign_to_params_buffers", False), set()

    def take_weights(_: Any, state_dict: dict[str, Any], *rest: Any) -> None:
        dealt_with.update(_load_weights(module, state_dict, prefix, assigns, errors))

    # As the last hook it sees the keys as the module's own code has renamed them.
    absent: list[str] = []
    with module.register_load_state_dict_pre_hook(take_weights):
        load_as_torch(state_dict, prefix, metadata, strict, absent, unexpected, errors)
    payloads = {key for name in dealt_with for _, key in module._payload_names[name]}
    missing += [key for key in absent if key.removeprefix(prefix) not in {MARKER, *payloads}]
    module._bindings = {}
    settle_marker(module)


def is_guard(value: object) -> bool:
    """Returns whether this is the stand-in that our files have under a compressed weight's name."""
    return isinstance(value, torch.Tensor) and value.dtype == torch.uint8 and value.dim() < 2


def _load_weights(
    module: Any, state_dict: dict[str, Any], prefix: str, assigns: bool, errors: list[str]
) -> list[str]:
    """Takes the weights out of the module's own copy of the dict, and returns their names."""
    found: dict[str, Arrival] = {}
    for name in module._held:  # All are checked before any is changed.
        try:
            if (arrival := _take(module, name, state_dict, prefix, assigns)) is not None:
                found[name] = arrival
        except CheckpointError as error:
            raise RuntimeError(f"Cannot load {prefix}{name}: {error}.") from None
    shapes = {name: module.dense_weight(name).shape for name in found}
    misfits = [
        f"size mismatch for {prefix}{name}: copying a param with shape {arrival.shape} from "
        f"checkpoint, the shape in current model is {shapes[name]}."
        for name, arrival in found.items()
        if isinstance(arrival, torch.Tensor) and arrival.shape != shapes[name]
    ]
    errors += misfits
    for name, arrival in {} if misfits else found.items():
        if assigns:
            _assign(module, name, arrival)
        elif _has_values(module, name):
            _write(module, name, arrival)
        elif arrival.device.type != "meta":
            warn(
                f"{prefix}{name} is offloaded or not loaded, so copying to it does nothing. Load "
                "the model without offloading, or pass assign=True."
            )
    return list(found)


def _take(
    module: Any, name: str, state_dict: dict[str, Any], prefix: str, assigns: bool
) -> Arrival | None:
    """Removes the weight's keys, and returns what they hold, if there are any."""
    others = {*module._parameters, *module._buffers} - {*dict(module._payload_names[name]).values()}
    keys = {part: key for part in PARTS if (key := payload_name(name, part)) not in others}
    given = {p: state_dict.pop(prefix + k) for p, k in keys.items() if prefix + k in state_dict}
    if prefix + name in state_dict and not is_guard(state_dict[prefix + name]):
        if given:
            raise CheckpointError("the state dict has it both dense and compressed. Keep only one")
        return _from_dense(module, name, state_dict.pop(prefix + name), assigns)
    return _from_payloads(module, name, given, assigns) if given else None


def _check_tensors(values: Iterable[object], needs_values: bool) -> None:
    for value in values:
        if not isinstance(value, torch.Tensor):
            raise CheckpointError(f"it has a {type(value).__name__}, where a tensor belongs")
        if needs_values and value.is_meta:
            raise CheckpointError(NO_VALUES)


def _has_values(module: Any, name: str) -> bool:
    return bool(module.stored(name).device.type != "meta")


def _from_dense(module: Any, name: str, dense: torch.Tensor, assigns: bool) -> Arrival:
    _check_tensors([dense], needs_values=assigns or _has_values(module, name))
    if assigns and not (dense.is_floating_point() and module.can_hold_dtype(dense.dtype)):
        raise CheckpointError(
            f"it is {dtype_name(dense.dtype)}, and assigning cannot give this compressed module "
            "that dtype. Cast the model with .to(dtype) first, or pass assign=False"
        )
    return dense.detach()


def _from_payloads(module: Any, name: str, given: Payloads, assigns: bool) -> Arrival:
    _check_tensors(given.values(), needs_values=not assigns and _has_values(module, name))
    held = module._held[name]
    if (weight := identify(given, held, module.dtype_of(name))) is None:
        raise CheckpointError(why_unidentified(given, held))
    found = Stored.describing(weight)
    if found == held:
        return weight
    if held.is_current and (found.matrix, found.scaling) == (held.matrix, held.scaling):
        with contextlib.suppress(FormatError):  # Only 2:4 refuses some values.
            return upgrade(weight, held.format).to(weight.device)
    decoded = upgrade(weight).to(weight.device).decompress()
    return module.arrangement(name).to_dense(decoded, module.dtype_of(name))


def _write(module: Any, name: str, arrival: Arrival) -> None:
    """Does what copying to a parameter does, so that a tied module gets the values too."""
    old = module.stored(name)
    if isinstance(arrival, torch.Tensor):
        module.dense_weight(name).reference.write(arrival.to(old.device, module.dtype_of(name)))
        return
    pairs = [(payload, arrival.payloads[part].detach()) for part, payload in old.payloads.items()]
    if all(payload.shape == new.shape for payload, new in pairs):
        for payload, new in pairs:
            payload.detach().copy_(new)
        return
    # Sizes depend on the values. All move, or an alias of the old ones would be left with a mix.
    with torch.inference_mode(False):
        copies = [new.new_empty(new.shape, device=old.device).copy_(new) for _, new in pairs]
        for (payload, _), new in zip(pairs, copies, strict=True):
            payload.data = new


def _assign(module: Any, name: str, arrival: Arrival) -> None:
    """Gives this module alone a new weight. Tied ones that get the same values are tied again."""
    tie = module._ties.get(name) or tie_of(module.stored(name))
    if isinstance(arrival, torch.Tensor):
        assign(module, name, arrival)
    else:
        hand_over([(module, name)], arrival, module.dtype_of(name))
    if tie in _SUCCESSORS:
        other, own = _SUCCESSORS[tie][0](), _SUCCESSORS[tie][1]
        is_held = own in getattr(other, "_held", ())  # It may be gone, or dense again.
        if is_held and _are_equal(other.stored(own), module.stored(name)):
            hand_over([(module, name)], other.stored(own), module.dtype_of(name))
    _SUCCESSORS[tie] = weakref.ref(module), name


def _are_equal(one: CompressedTensor, other: CompressedTensor) -> bool:
    return (
        (Stored.describing(one), one.device) == (Stored.describing(other), other.device)
        and one.device.type != "meta"
        and all(torch.equal(own, other.payloads[part]) for part, own in one.payloads.items())
    )
