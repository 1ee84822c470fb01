"""Checkpoints hold each expert's matrices apart, where transformers' models stack them."""

import collections
import re
from collections.abc import Sequence

import torch

from nybble.formats.groups import Groups
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.grouped import grouped

_KEY = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
_GATE, _UP, _DOWN = range(3)
_ROLES = {"gate_proj": _GATE, "up_proj": _UP, "down_proj": _DOWN}
_ROLES |= {"w1": _GATE, "w3": _UP, "w2": _DOWN}


def stack_experts(weights: dict[str, PackedWeight]) -> None:
    """Replace the experts' matrices by `gate_up_proj` and `down_proj`, one stack at a time."""
    stacks: dict[str, dict[tuple[int, int], str]] = collections.defaultdict(dict)
    for key in weights:
        if (match := _KEY.fullmatch(key)) and (role := _ROLES.get(match[3])) is not None:
            name = f"{match[1]}.{'down_proj' if role == _DOWN else 'gate_up_proj'}"
            stacks[name][int(match[2]), role] = key
    for name, keys in stacks.items():
        roles, count = sorted({role for _, role in keys}), max(keys)[0] + 1
        if len(keys) != count * len(roles):
            lacking = next(x for x in range(count) if any((x, role) not in keys for role in roles))
            raise ValueError(f"{name} lacks a quantized weight of expert {lacking}")
        parts = [[weights.pop(keys[expert, role]) for role in roles] for expert in range(count)]
        weights[name.replace("gate_up", "up") if roles == [_UP] else name] = stacked(name, parts)


def stacked(name: str, experts: Sequence[Sequence[PackedWeight]]) -> PackedWeight:
    """Return a stack, each of whose matrices has the rows of one expert's parts in turn."""
    parts = [Groups.of(part) for expert in experts for part in expert]
    first, each = parts[0], len(experts[0])
    tensors = {key: [getattr(part, key) for part in parts] for key in Groups.TENSORS}
    if len({part.zero_point for part in parts}) > 1 or _any(tensors["zero_points"]):
        tensors["zero_points"] = [
            torch.full_like(part.scales, part.zero_point, dtype=torch.uint8) if x is None else x
            for part, x in zip(parts, tensors["zero_points"], strict=True)
        ]
    kinds = {(x.rows, x.columns, x.bits, x.is_float, x.group_size, x.scales.dtype) for x in parts}
    orders = tensors.pop("order")
    if len(kinds) > 1 or any(_any(held) and _lacks(held) for held in tensors.values()):
        raise ValueError(f"the parts of {name} differ in their sizes or in their format")
    joined = {key: torch.cat(held) for key, held in tensors.items() if _any(held)}
    if _any(orders):
        plain = torch.arange(first.columns, dtype=torch.int32)[None]
        order = torch.cat([plain if x is None else x for x in orders]).unflatten(0, (-1, each))
        if (order != order[:, :1]).any():
            raise ValueError(f"the gate and the up of {name} have different activation orders")
        joined["order"] = order[:, 0]
    zero_point = 0 if "zero_points" in joined else first.zero_point
    shape = len(experts), each * first.rows, first.columns
    return grouped(shape, first.bits, first.group_size, first.is_float, zero_point, **joined)


def _any(tensors: Sequence[object]) -> bool:
    return any(tensor is not None for tensor in tensors)


def _lacks(tensors: Sequence[object]) -> bool:
    return any(tensor is None for tensor in tensors)
