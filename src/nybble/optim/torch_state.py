"""The state of `torch.optim`'s Adam, AdamW and SGD, in both directions."""

from typing import TYPE_CHECKING, Any

import torch

from nybble.formats.optimizer_state import BLOCKSIZE, BLOCKWISE, FLOAT, SLOTS, storage_of
from nybble.functional.state_codes import decode_state
from nybble.functional.update_settings import RULES
from nybble.optim.sharding import sharding_of
from nybble.optim.state import State

if TYPE_CHECKING:
    from nybble.optim.optimizer import RuleOptimizer

# PyTorch's name for each slot.
_KEYS = {"adam": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), "momentum": ("momentum_buffer",)}
_ALL_KEYS = {"square_avg", "sum", *(key for keys in _KEYS.values() for key in keys)}


def from_torch(saved: State, name: str) -> State | None:
    """Return PyTorch's state under nybble's keys, or None if `saved` is not PyTorch's."""
    if not (found := saved.keys() & _ALL_KEYS):
        return None
    keys = _KEYS.get(RULES[name], ())
    if foreign := sorted(found - set(keys)):
        raise ValueError(f"it holds PyTorch's {foreign[0]}, which {name} cannot take over")
    state = {key: value for key, value in saved.items() if key not in keys}
    for slot, key in zip(SLOTS[RULES[name]], keys, strict=True):
        if saved.get(key) is not None:
            state[slot.values_key] = saved[key]
    # SGD counts no steps. All that matters is whether it has taken one.
    return {"step": int("state1" in state), **state}


def to_torch_state_dict(optimizer: "RuleOptimizer") -> dict[str, Any]:
    """Return a `state_dict`, in float32, for `torch.optim.AdamW`, `Adam` or `SGD`."""
    rule = RULES.get(getattr(optimizer, "optimizer_name", ""))
    if rule not in _KEYS:
        raise TypeError(f"{type(optimizer).__name__} is not one of nybble's Adam or SGD optimizers")
    optimizer.wait_for_paged_state()
    states, groups, index = {}, [], 0
    for group in optimizer.refreshed_groups():
        indices = list(range(index, index := index + len(group["params"])))
        for position, param in zip(indices, group["params"], strict=True):
            if state := optimizer.state.get(param):
                states[position] = _decoded(state, param, rule)
        dropped = ("alpha", "t_alpha", "t_beta3") if rule == "adam" else ("betas", "eps")
        groups.append(
            {key: group[key] for key in group if key not in dropped} | {"params": indices}
        )
    return {"state": states, "param_groups": groups}


def _decoded(state: State, param: torch.Tensor, rule: str) -> State:
    storage, sharding = storage_of(state), sharding_of(param)
    decoded = {"step": torch.tensor(float(state["step"]), device="cpu")} if rule == "adam" else {}
    for slot, key in zip(SLOTS[rule], _KEYS[rule], strict=True):
        if (values := state.get(slot.values_key)) is None:
            continue
        if storage == FLOAT:
            values = values.clone()
        else:
            scales, qmap = (
                state[name].to(values.device) for name in (slot.scales_key(storage), slot.map_key)
            )
            values = decode_state(values, scales, qmap, BLOCKSIZE if storage == BLOCKWISE else None)
        if sharding is not None:
            values = sharding.wrap(values, param.shape, False)
        elif not param.is_contiguous():  # PyTorch's fused kernels assume the parameter's layout
            values = torch.empty_like(param, dtype=values.dtype, device=values.device).copy_(values)
        decoded[key] = values
    return decoded
