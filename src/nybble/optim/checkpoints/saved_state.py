"""One parameter's state, to and from the form that `state_dict` has."""

import copy
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nybble.formats.scales import check_sized
from nybble.formats.state import nibbles
from nybble.formats.state.codecs import BLOCKSIZE, CODECS, codec_of
from nybble.formats.state.rules import RULES, Rule
from nybble.formats.state.settings import Settings
from nybble.formats.state.slots import NESTING_KEY, VECTOR_SIZES, Slot
from nybble.formats.untrusted import brief, stored_number, stored_tensor
from nybble.optim.checkpoints.saved_slot import SavedSlot, for_runs_of, owned
from nybble.optim.checkpoints.torch_state import from_torch
from nybble.optim.engine.sharding import local_part, sharding_of
from nybble.optim.engine.state import Allocator, State

_KINDS = "state", "qmap", "new_max", *filter(None, (codec.scales_name for codec in CODECS.values()))
_SLOT_KEYS = {f"{kind}{number}": number for kind in _KINDS for number in (1, 2, 3)}
TENSOR_KEYS = {*_SLOT_KEYS, *VECTOR_SIZES}
_LISTED = "betas", "ns_coefficients"
_SETTINGS = {*Settings._fields, *(name for rule in RULES.values() for name in rule.beta_names)}


def _keyed_slots(rule: Rule) -> list[Slot]:
    return [slot for slot in rule.slots if not slot.row]


def nested(state: State) -> State:
    """Put the tensors under the key that keeps FSDP1 from reshaping them as the parameter."""
    tensors = {key: value for key, value in state.items() if key in TENSOR_KEYS}
    rest = {key: value for key, value in state.items() if key not in TENSOR_KEYS}
    return rest | {NESTING_KEY: tensors} if tensors else rest


def flattened(saved: object) -> State:
    if not isinstance(saved, Mapping) or not isinstance(saved.get(NESTING_KEY, {}), Mapping):
        raise TypeError("it is not a dictionary")
    rest = {key: value for key, value in saved.items() if key != NESTING_KEY}
    return rest | dict(saved.get(NESTING_KEY, {}))


def exported(state: State, param: Tensor, rule: Rule) -> State:
    """The state of a shard becomes DTensors, which distributed checkpoints can reshard."""
    sharding, codec = sharding_of(param), codec_of(state)
    if isinstance(state.get("step"), Tensor):
        state = state | {"step": int(state["step"])}
    if sharding is None:
        return nested(state)
    state, local = dict(state), local_part(param)
    for slot in _keyed_slots(rule):
        stacked, key = slot.row is not None, codec.scales_key(slot)
        if (values := state.get(slot.values_key)) is not None:
            shape: tuple[int, ...] = param.shape
            if codec.is_packed:  # by rows, so that no byte belongs to two ranks
                values, shape = _packed_by_rows(values, local.shape, sharding.rows(param.shape))
            state[slot.values_key] = sharding.wrap(values, shape, stacked)
        if key in state and codec.blocksize and sharding.is_cut:
            run, shape = sharding.runs(param.shape)
            scales = for_runs_of(run, state[key], BLOCKSIZE, local.numel())
            scales = scales.reshape(*scales.shape[:-1], *local.shape[: len(shape) - 1], shape[-1])
            state[key] = sharding.wrap(scales, shape, stacked)
    return state


def _packed_by_rows(
    pairs: Tensor, local: torch.Size, rows: tuple[int, ...]
) -> tuple[Tensor, tuple[int, ...]]:
    """Return this rank's bytes, and the shape of all ranks'."""
    *lead, width = rows
    if width % 2:
        pairs = nibbles.packed(nibbles.unpacked(pairs, local.numel()).view(-1, width))
    return pairs.view(*local[: len(lead)], (width + 1) // 2), (*lead, (width + 1) // 2)


def keep_rate_tensors(rates: list[Any], groups: list[dict[str, Any]]) -> None:
    """Put the loaded learning rates into the tensors that the groups had: users write to those."""
    filled: set[int] = set()
    for rate, group in zip(rates, groups, strict=True):
        if isinstance(rate, Tensor):
            loaded = torch.full_like(rate, float(group["lr"]))
            is_taken = id(rate) in filled and not torch.equal(rate, loaded)
            group["lr"] = loaded if is_taken else rate.copy_(loaded)
            filled.add(id(rate))


def check_group(saved: Mapping[str, Any]) -> None:
    """Raise unless a saved group's settings are plain enough for `Settings` to judge them."""
    for index in saved["params"]:
        if not (isinstance(index, str) or _is_plain(index)) or len(str(index)) > 1000:
            raise ValueError(f"a group's params must be numbers or names, got {brief(index)}")
    for key in _SETTINGS & saved.keys():
        value = saved[key]
        if key == "adjust_lr_fn" and isinstance(value, str) and len(value) < 100:
            continue
        is_listed = key in _LISTED and isinstance(value, list | tuple) and len(value) <= 3
        for item in value if is_listed else [value]:
            if not (item is None or _is_plain(stored_number(key, item))):
                raise ValueError(f"{key} cannot be {brief(value)}")
    try:
        copy.deepcopy(saved)  # as PyTorch is about to
    except RecursionError:
        raise ValueError("a group's settings are nested too deeply") from None


def _is_plain(value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) < 2**64
    return isinstance(value, numbers.Number) or type(value).__module__ == "numpy"


def shaped_like_state(param: Tensor, saved: State, rule: Rule) -> Tensor:
    """Return `param`, or a stand-in for it if the saved state has another shape."""
    slot = rule.slots[0]
    if slot.values_key not in saved:
        return param
    shape = stored_tensor(slot.values_key, saved[slot.values_key]).shape[slot.row is not None :]
    if codec_of(saved).is_packed:  # of which only the size can be told
        is_own = sharding_of(param) or shape == codec_of(saved).stored_shape(param.shape)
        shape = param.shape if is_own else torch.Size([2 * shape.numel()])
    return param if shape == param.shape else torch.empty((), device=param.device).expand(shape)


def adopted(
    saved: State, param: Tensor, rule: Rule, settings: Settings, allocator: Allocator
) -> State:
    """Return checked state for `param` that shares no tensor with `saved`.

    It is stored as `settings` ask if it is PyTorch's, or if either side has 4 bits. Otherwise it
    stays as it was stored, as in bitsandbytes.
    """
    codec, wanted = codec_of(saved), settings.codec_for(param.numel())
    if (converted := from_torch(saved, rule)) is not None:
        saved, codec = converted, wanted
    if codec.is_packed or wanted.is_packed:
        codec = wanted
    if not saved:
        return {}
    state = {
        key: owned(stored_tensor(brief(key), value)) if type(value) is Tensor else value
        for key, value in saved.items()
        if key not in TENSOR_KEYS
    }
    state["step"] = _step_of(saved.get("step"))
    slots = _keyed_slots(rule)
    if unused := [key for key in saved if _SLOT_KEYS.get(key, 0) > len(slots)]:
        raise ValueError(f"it holds {unused[0]}, for which {rule.name} has no use")
    for slot in slots:
        if slot.values_key in saved:
            state |= SavedSlot(saved, slot, param).stored_as(codec, allocator)
        elif state["step"] and not slot.optional:
            raise ValueError(f"it lacks {slot.values_key}, which {rule.name} needs")
    for key, size in VECTOR_SIZES.items():
        if key in saved:
            vector = stored_tensor(key, saved[key])
            check_sized(key, vector, torch.float32, size, "as bitsandbytes stores it")
            state[key] = owned(vector).view(size)
    return state


def _step_of(step: Any) -> int:
    step = stored_number("step", step)
    if not (
        isinstance(step, numbers.Real | int) and not step < 0 and step < 2**53 and not step % 1
    ):
        raise ValueError(f"step must be a whole number of at least 0, got {brief(step)}")
    return int(float(step))
