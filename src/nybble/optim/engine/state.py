"""Creating one parameter's state."""

import itertools

import torch
from torch import Tensor

from nybble.formats.state.codecs import Codec, codec_of
from nybble.formats.state.rules import Rule
from nybble.formats.state.settings import Settings
from nybble.formats.state.slots import HISTORY_LENGTH, VECTOR_SIZES, Slot
from nybble.optim.engine.placement import Placer, State
from nybble.optim.engine.sharding import local_part

MAP_NAMES = {True: "dynamic", False: "udynamic"}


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
        self.placer = Placer(is_paged)
        self._maps: dict[tuple[int, torch.device], Tensor] = {}

    def map_on(self, source: Tensor, device: torch.device) -> Tensor:
        """All states on a device share one copy of each of the codecs' maps."""
        if (key := (id(source), device)) not in self._maps:
            self._maps[key] = source.clone().to(device, non_blocking=True)
        return self._maps[key]

    def complete(self, state: State, param: Tensor, rule: Rule, settings: Settings) -> None:
        """Add what `settings` need and `state` lacks. New slots are stored as the old ones are."""
        codec = codec_of(state) if "state1" in state else settings.codec_for(param.numel())
        if codec.is_packed:  # a setting may have changed since the state was made
            rule.check_bits(settings._replace(optim_bits=codec.bits))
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
        values = self.placer.zeros(param, (*stack, *codec.stored_shape(local.shape)), codec.dtype)
        if start:
            values.fill_(2**codec.bits - 1 if codec.is_quantized else start)
        if not codec.is_quantized:
            return {slot.values_key: values}
        key, shape = codec.scales_key(slot), (*stack, codec.scale_count(local.numel()))
        qmap = self.map_on(codec.map_for(slot), param.device)
        state = {slot.values_key: values, slot.map_key: qmap}
        if codec.has_one_scale:
            scales = torch.full(shape, start, dtype=torch.float32, device=param.device)
            return state | {key: scales, f"new_{key}": torch.zeros_like(scales)}
        return state | {key: self.placer.zeros(param, shape, torch.float32).fill_(start)}
