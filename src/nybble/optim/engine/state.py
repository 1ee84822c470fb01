"""Creating one parameter's state, and putting it where a step needs it."""

import itertools
from typing import Any

import torch
from torch import Tensor

from nybble.formats.state.codecs import Codec, codec_of, dynamic_map
from nybble.formats.state.rules import Rule
from nybble.formats.state.settings import Settings
from nybble.formats.state.slots import HISTORY_LENGTH, VECTOR_SIZES, Slot
from nybble.functional.paging import GlobalPageManager, get_paged
from nybble.optim.engine.sharding import local_part

State = dict[str, Any]

MIN_PAGED_SIZE = 100_000
MAP_NAMES = {True: "dynamic", False: "udynamic"}
_PAGED_KEYS = {f"{kind}{number}" for kind in ("state", "absmax") for number in (1, 2, 3)}


def needed_keys(rule: Rule, settings: Settings) -> frozenset[str]:
    slots = itertools.compress(rule.slots, rule.uses(settings))
    keys = {"step", *(slot.values_key for slot in slots)}
    if settings.percentile_clipping < HISTORY_LENGTH:
        keys.add("gnorm_vec")
    if settings.max_unorm > 0:
        keys.add("unorm_vec")
    return frozenset(keys)


class Allocator:
    """Gives an optimizer's state its memory."""

    def __init__(self, is_paged: bool) -> None:
        self.is_paged = is_paged
        self._maps: dict[tuple[bool, torch.device], Tensor] = {}

    def map_on(self, signed: bool, device: torch.device) -> Tensor:
        """All states on a device share one copy."""
        if (signed, device) not in self._maps:
            source = dynamic_map(signed).clone()
            self._maps[signed, device] = source.to(device, non_blocking=True)
        return self._maps[signed, device]

    def pages(self, param: Tensor) -> bool:
        is_on_gpu = param.device.type in ("cuda", "xpu")
        return self.is_paged and is_on_gpu and param.numel() >= MIN_PAGED_SIZE

    def zeros(self, param: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not self.pages(param):
            return torch.zeros(shape, dtype=dtype, device=param.device)
        tensor = get_paged(*shape, dtype=dtype, device=param.device)
        GlobalPageManager.get_instance().register(tensor)
        return tensor

    def placed(self, param: Tensor, key: str, tensor: Tensor) -> Tensor:
        if not (key in _PAGED_KEYS and self.pages(param)):
            return tensor.to(param.device)
        if tensor.is_pinned() and getattr(tensor, "is_paged", False):
            return tensor
        return self.zeros(param, tensor.shape, tensor.dtype).copy_(tensor)

    def complete(self, state: State, param: Tensor, rule: Rule, settings: Settings) -> None:
        """Add what `settings` need and `state` lacks. New slots are stored as the old ones are."""
        codec = codec_of(state) if "state1" in state else settings.codec_for(param.numel())
        state.setdefault("step", 0)
        needed = needed_keys(rule, settings)
        for slot in rule.slots:
            if slot.values_key in needed - state.keys():
                state |= self._new_slot(param, slot, codec, rule.initial_value(settings))
        for key, size in VECTOR_SIZES.items():
            if key in needed - state.keys():
                state[key] = torch.zeros(size, dtype=torch.float32, device=param.device)

    def _new_slot(self, param: Tensor, slot: Slot, codec: Codec, start: float) -> State:
        local, stack = local_part(param), () if slot.row is None else (2,)
        values = self.zeros(param, (*stack, *local.shape), codec.dtype)
        if start:
            values.fill_(2**codec.bits - 1 if codec.is_quantized else start)
        if not codec.is_quantized:
            return {slot.values_key: values}
        key, shape = codec.scales_key(slot), (*stack, codec.scale_count(local.numel()))
        state = {slot.values_key: values, slot.map_key: self.map_on(slot.signed, param.device)}
        if codec.has_one_scale:
            scales = torch.full(shape, start, dtype=torch.float32, device=param.device)
            return state | {key: scales, f"new_{key}": torch.zeros_like(scales)}
        return state | {key: self.zeros(param, shape, torch.float32).fill_(start)}
