"""Reading one slot of saved optimizer state.

A checkpoint is not trusted: no tensor is used before its size has been held against the
parameter's. Codes are kept as they are wherever that is possible.
"""

from typing import Any

import torch
from torch import Tensor

from nybble.errors import DtypeError
from nybble.formats.scales import block_count, check_sized
from nybble.formats.state import nibbles
from nybble.formats.state.codecs import BLOCKSIZE, Codec, codec_of
from nybble.formats.state.slots import Slot
from nybble.formats.untrusted import stored_tensor
from nybble.functional.state_codes import (
    as_byte_map,
    blocksize_of,
    decode_state,
    encode_nibbles,
    encode_state,
    is_dynamic_map,
)
from nybble.optim.engine.sharding import local_part, sharding_of, whole_of
from nybble.optim.engine.state import Allocator, State


def owned(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def for_runs_of(run: int, scales: Tensor, their_run: int, count: int) -> Tensor:
    """Return a scale for each `run` of `count` values: that of the run's first value."""
    if their_run < run:
        return scales[..., :: run // their_run]
    return scales.repeat_interleave(their_run // run, dim=-1)[..., : block_count(count, run)]


class SavedSlot:
    """The saved tensors of one slot, or of two that are stacked."""

    def __init__(self, saved: State, slot: Slot, param: Tensor) -> None:
        self._saved, self._slot, self._param = saved, slot, param
        self._stack = () if slot.row is None else (2,)
        self._sharding, self._codec = sharding_of(param), codec_of(saved)
        self._values = values = self._tensor(slot.values_key)
        if not self._codec.is_packed and values.shape != (shape := (*self._stack, *param.shape)):
            raise ValueError(f"{slot.values_key} has shape {tuple(values.shape)}, not {shape}")
        if not self._codec.is_quantized and not values.is_floating_point():
            raise DtypeError(f"{slot.values_key} is {values.dtype}, but has no scales")
        if self._codec.is_quantized and values.dtype != self._codec.dtype:
            raise DtypeError(f"{slot.values_key} has scales and must be uint8, got {values.dtype}")

    def stored_as(self, codec: Codec, allocator: Allocator) -> State:
        slot = self._slot
        own = self._own_nibbles() if self._codec.is_packed else self._local(self._values)
        parts: list[tuple[Tensor, Any]] = [(values, None) for values in self._rows(own)]
        if self._codec.is_quantized:
            scales, run = self._scales()
            rows = zip(self._rows(own), self._rows(scales.to(own.device)), strict=True)
            parts = [self._kept_or_decoded(codes, scales, run, codec) for codes, scales in rows]
        if not codec.is_quantized:
            return {slot.values_key: self._joined([values.float() for values, _ in parts])}
        pairs = [
            self._encoded(values, codec, scales) if values.is_floating_point() else (values, scales)
            for values, scales in parts
        ]
        if codec.is_packed:
            pairs = [(nibbles.packed(codes.flatten()), scales) for codes, scales in pairs]
        key = codec.scales_key(slot)
        state = {
            slot.values_key: self._joined([codes for codes, _ in pairs]),
            slot.map_key: allocator.map_on(codec.map_for(slot), self._param.device),
            key: self._joined([scales for _, scales in pairs]),
        }
        if codec.has_one_scale:
            state[f"new_{key}"] = torch.zeros_like(state[key])
        return state

    def _tensor(self, key: str) -> Tensor:
        if self._saved.get(key) is None:
            raise ValueError(f"{key} is missing")
        return stored_tensor(key, self._saved[key])

    def _local(self, tensor: Tensor) -> Tensor:
        if self._sharding is None:
            return whole_of(tensor)
        return self._sharding.part_of(tensor, bool(self._stack))

    def _own_nibbles(self) -> Tensor:
        """Return this rank's codes, one to a byte. They were packed by rows of some length."""
        pairs, shape, key = self._values, self._param.shape, self._slot.values_key
        lead = max(pairs.dim() - 1, 0)
        width = shape[lead:].numel()
        if self._stack or pairs.shape != (*shape[:lead], (width + 1) // 2):
            raise ValueError(
                f"{key} has shape {tuple(pairs.shape)}, which is not that of its 4-bit codes"
            )
        is_sharded_alike = self._sharding and self._sharding.rows(shape) == (*shape[:lead], width)
        pairs = self._local(pairs) if is_sharded_alike else whole_of(pairs)
        codes = nibbles.unpacked(pairs, 2 * pairs.numel()).view(
            *pairs.shape[:-1], width + width % 2
        )
        if is_sharded_alike:
            return codes[..., :width].reshape(local_part(self._param).shape)
        return self._local(codes[..., :width].reshape(shape))

    def _rows(self, tensor: Tensor) -> list[Tensor]:
        return list(tensor.unbind()) if self._stack else [tensor]

    def _joined(self, rows: list[Tensor]) -> Tensor:
        return torch.stack(rows).contiguous() if self._stack else owned(rows[0])

    def _scales(self) -> tuple[Tensor, int | None]:
        """Return this rank's scales, and how many values each is for; None if for all."""
        key, lead = self._codec.scales_key(self._slot), len(self._stack)
        scales, count = self._tensor(key), self._param.numel()
        if scales.shape[:lead] != self._stack or scales.dim() == lead:
            raise ValueError(f"{key} cannot have shape {tuple(scales.shape)}")
        sample = torch.empty(scales.shape[lead:], dtype=scales.dtype, device="meta")
        if self._codec.has_one_scale:
            check_sized(key, sample, torch.float32, 1, "one for the tensor")
            return whole_of(scales).flatten(lead), None
        # Sharded state has a scale for each run that no shard's edge cuts.
        run = count // max(sample.numel(), 1) if sample.dim() > 1 else 0
        if run and BLOCKSIZE % run == 0:
            check_sized(key, sample, torch.float32, count // run, f"one for each {run} values")
        else:
            run = blocksize_of(key, sample, count)
        if self._sharding is None or not self._sharding.is_cut:
            return whole_of(scales).flatten(lead), run
        own_run, shape = self._sharding.runs(self._param.shape)
        if run < own_run:
            raise ValueError(f"{key} comes from shards that were cut along another dimension")
        if sample.shape != shape:
            scales = for_runs_of(own_run, whole_of(scales).flatten(lead), run, count)
            scales = scales.reshape(*self._stack, *shape)
        return self._local(scales).flatten(lead), own_run

    def _kept_or_decoded(
        self, codes: Tensor, scales: Tensor, run: int | None, codec: Codec
    ) -> tuple[Tensor, Tensor | None]:
        """Return codes and scales for `codec`, or else floats and the one scale that they had.

        Codes are kept unless the codec or the map is another, or a block now spans what were two.
        """
        key, count = self._slot.map_key, codes.numel()
        qmap = whole_of(self._tensor(key))
        if self._codec.is_packed:
            check_sized(key, qmap, torch.float32, 16, "one for each 4-bit code")
            is_usual = torch.equal(qmap.cpu().flatten(), self._codec.map_for(self._slot))
            qmap = as_byte_map(qmap)
        else:
            is_usual = is_dynamic_map(key, qmap, self._slot.signed)
        blocks = scales if run is None else for_runs_of(BLOCKSIZE, scales, run, count)
        fits = run is None or run >= BLOCKSIZE
        fits = fits or torch.equal(for_runs_of(run or 0, blocks, BLOCKSIZE, count), scales)
        if codec is self._codec and is_usual and fits:
            return codes, blocks
        factors = scales if run is None else for_runs_of(1, scales, run, count).view(codes.shape)
        values = decode_state(codes, scales.new_ones(1), qmap.to(codes.device), None) * factors
        return values.view(codes.shape), scales if run is None else None

    def _encoded(
        self, values: Tensor, codec: Codec, only_scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        values, is_square = values.float(), self._slot.is_square
        if codec.is_packed:
            return encode_nibbles(values, is_square=is_square)
        qmap = codec.map_for(self._slot).to(values.device)
        if codec.blocksize:
            return encode_state(values, qmap, codec.blocksize, is_square=is_square)
        if only_scale is None:
            only_scale = self._largest_of_all_shards(values)
        return encode_state(values, qmap, only_scale.to(values.device), is_square=is_square)

    def _largest_of_all_shards(self, values: Tensor) -> Tensor:
        largest = values.abs().amax()[None] if values.numel() else values.new_zeros(1)
        if self._sharding is not None:
            self._sharding.reduce(largest, torch.distributed.ReduceOp.MAX)
        return largest
