"""The state of `torch.optim`'s Adam, AdamW, SGD, RMSprop and Muon, in both directions."""

from collections.abc import Mapping
from typing import Any

import torch

from nybble.formats.state.codecs import codec_of
from nybble.formats.state.rules import RULES, Momentum, Rule
from nybble.functional.state_codes import decode_nibbles, decode_state
from nybble.optim.engine.sharding import local_part, sharding_of
from nybble.optim.engine.state import State

_ALL_KEYS = {"sum", *(key for rule in RULES.values() for key in rule.torch_keys)}


def from_torch(saved: State, rule: Rule) -> State | None:
    """Return PyTorch's state under nybble's keys, or None if `saved` is not PyTorch's."""
    if not (found := saved.keys() & _ALL_KEYS):
        return None
    keys = rule.torch_keys
    if foreign := sorted(found - set(keys)):
        raise ValueError(f"it holds PyTorch's {foreign[0]}, which {rule.name} cannot take over")
    state = {key: value for key, value in saved.items() if key not in keys}
    for slot, key in zip(rule.slots, keys, strict=True):
        if saved.get(key) is not None:
            state[slot.values_key] = saved[key]
    if "grad_avg" in found:  # PyTorch keeps the mean square, and nybble the variance
        state["state1"] = (state["state1"] - state["state3"].square()).clamp_(min=0)
    # SGD counts no steps. All that matters is whether it has taken one.
    return {"step": int("state1" in state), **state}


def to_torch(
    by_param: Mapping[torch.Tensor, State], param_groups: list[dict[str, Any]], rule: Rule
) -> dict[str, Any]:
    states, groups, index = {}, [], 0
    for group in param_groups:
        indices = list(range(index, index := index + len(group["params"])))
        for position, param in zip(indices, group["params"], strict=True):
            if state := by_param.get(param):
                states[position] = _decoded(state, param, rule)
        dropped: tuple[str, ...] = (
            ("betas",) if rule.beta_names else ("alpha", "t_alpha", "t_beta3")
        )
        dropped += ("eps",) * isinstance(rule, Momentum)
        groups.append(
            {key: group[key] for key in group if key not in dropped} | {"params": indices}
        )
    return {"state": states, "param_groups": groups}


def _decoded(state: State, param: torch.Tensor, rule: Rule) -> State:
    codec, sharding = codec_of(state), sharding_of(param)
    step = torch.tensor(float(state["step"]), device="cpu")
    decoded = {"step": step} if any(slot.is_square for slot in rule.slots) else {}
    for slot, key in zip(rule.slots, rule.torch_keys, strict=True):
        if (values := state.get(slot.values_key)) is None:
            continue
        if not codec.is_quantized:
            values = values.clone()
        else:
            scales, qmap = (
                state[name].to(values.device) for name in (codec.scales_key(slot), slot.map_key)
            )
            if codec.is_packed:
                values = decode_nibbles(values, scales, qmap, local_part(param).shape)
            else:
                values = decode_state(values, scales, qmap, codec.blocksize)
        if sharding is not None:
            values = sharding.wrap(values, param.shape, False)
        elif not param.is_contiguous():  # PyTorch's fused kernels assume the parameter's layout
            values = torch.empty_like(param, dtype=values.dtype, device=values.device).copy_(values)
        decoded[key] = values
    if "grad_avg" in decoded:
        decoded["square_avg"] += decoded["grad_avg"].square()
    return decoded
