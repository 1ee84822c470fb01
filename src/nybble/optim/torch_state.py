"""The state of `torch.optim`'s Adam, AdamW and SGD, in both directions."""

from typing import TYPE_CHECKING, Any

import torch

from nybble.formats.state.codecs import codec_of
from nybble.formats.state.rules import RULES, Rule
from nybble.functional.state_codes import decode_state
from nybble.optim.sharding import sharding_of
from nybble.optim.state import State

if TYPE_CHECKING:
    from nybble.optim.optimizer import RuleOptimizer

_ALL_KEYS = {"square_avg", "sum", *(key for rule in RULES.values() for key in rule.torch_keys)}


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
    # SGD counts no steps. All that matters is whether it has taken one.
    return {"step": int("state1" in state), **state}


def to_torch_state_dict(optimizer: "RuleOptimizer") -> dict[str, Any]:
    """Return a `state_dict`, in float32, for `torch.optim.AdamW`, `Adam` or `SGD`."""
    rule = RULES.get(getattr(optimizer, "optimizer_name", ""))
    if rule is None or not rule.torch_keys:
        raise TypeError(f"{type(optimizer).__name__} is not one of nybble's Adam or SGD optimizers")
    optimizer.wait_for_paged_state()
    states, groups, index = {}, [], 0
    for group in optimizer.refreshed_groups():
        indices = list(range(index, index := index + len(group["params"])))
        for position, param in zip(indices, group["params"], strict=True):
            if state := optimizer.state.get(param):
                states[position] = _decoded(state, param, rule)
        dropped = ("betas", "eps") if rule.beta_names else ("alpha", "t_alpha", "t_beta3")
        groups.append(
            {key: group[key] for key in group if key not in dropped} | {"params": indices}
        )
    return {"state": states, "param_groups": groups}


def _decoded(state: State, param: torch.Tensor, rule: Rule) -> State:
    codec, sharding = codec_of(state), sharding_of(param)
    step = torch.tensor(float(state["step"]), device="cpu")
    decoded = {"step": step} if rule.can_correct_bias else {}
    for slot, key in zip(rule.slots, rule.torch_keys, strict=True):
        if (values := state.get(slot.values_key)) is None:
            continue
        if not codec.is_quantized:
            values = values.clone()
        else:
            scales, qmap = (
                state[name].to(values.device) for name in (codec.scales_key(slot), slot.map_key)
            )
            values = decode_state(values, scales, qmap, codec.blocksize)
        if sharding is not None:
            values = sharding.wrap(values, param.shape, False)
        elif not param.is_contiguous():  # PyTorch's fused kernels assume the parameter's layout
            values = torch.empty_like(param, dtype=values.dtype, device=values.device).copy_(values)
        decoded[key] = values
    return decoded
