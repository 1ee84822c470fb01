"""Creating one parameter's state, and putting it where a step needs it."""

from typing import Any

import torch
from torch import Tensor

from nybble.formats.optimizer_state import (
    BLOCKSIZE,
    BLOCKWISE,
    FLOAT,
    HISTORY_LENGTH,
    PER_TENSOR,
    SLOTS,
    VECTOR_SIZES,
    Slot,
    dynamic_map,
    storage_of,
)
from nybble.formats.scales import block_count
from nybble.functional.paging import GlobalPageManager, get_paged
from nybble.functional.update_settings import RULES, Settings
from nybble.optim.sharding import local_part

State = dict[str, Any]

MIN_PAGED_SIZE = 100_000
MAP_NAMES = {True: "dynamic", False: "udynamic"}
_PAGED_KEYS = {f"{kind}{number}" for kind in ("state", "absmax") for number in (1, 2, 3)}


def slots_in_use(settings: Settings) -> list[Slot]:
    return [SLOTS[RULES[settings.name]][slot] for slot in settings.slots]


def needed_keys(settings: Settings) -> frozenset[str]:
    keys = {"step", *(slot.values_key for slot in slots_in_use(settings))}
    if settings.percentile_clipping < HISTORY_LENGTH:
        keys.add("gnorm_vec")
    if settings.max_unorm > 0:
        keys.add("unorm_vec")
    return frozenset(keys)


def storage_for(settings: Settings, param: Tensor) -> str:
    if settings.optim_bits == 32 or param.numel() < settings.min_8bit_size:
        return FLOAT
    return BLOCKWISE if settings.block_wise else PER_TENSOR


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

    def complete(self, state: State, param: Tensor, settings: Settings) -> None:
        """Add what `settings` need and `state` lacks. New slots are stored as the old ones are."""
        storage = storage_of(state) if "state1" in state else storage_for(settings, param)
        state.setdefault("step", 0)
        for slot in slots_in_use(settings):
            if slot.values_key not in state:
                start = settings.initial_accumulator_value if settings.name == "adagrad" else 0
                state |= self._new_slot(param, slot, storage, start)
        for key, size in VECTOR_SIZES.items():
            if key in needed_keys(settings) and key not in state:
                state[key] = torch.zeros(size, dtype=torch.float32, device=param.device)

    def _new_slot(self, param: Tensor, slot: Slot, storage: str, start: float) -> State:
        local, stack = local_part(param), () if slot.row is None else (2,)
        dtype = torch.float32 if storage == FLOAT else torch.uint8
        values = self.zeros(param, (*stack, *local.shape), dtype)
        if start:
            values.fill_(start if storage == FLOAT else 255)
        if storage == FLOAT:
            return {slot.values_key: values}
        key = slot.scales_key(storage)
        if storage == BLOCKWISE:
            shape = (*stack, block_count(local.numel(), BLOCKSIZE))
            scales = {key: self.zeros(param, shape, torch.float32)}
        else:
            scales = {
                name: torch.zeros((*stack, 1), dtype=torch.float32, device=param.device)
                for name in (key, f"new_{key}")
            }
        if start:
            scales[key].fill_(start)
        qmap = self.map_on(slot.signed, param.device)
        return {slot.values_key: values, slot.map_key: qmap, **scales}
