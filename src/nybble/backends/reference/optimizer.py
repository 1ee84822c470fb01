"""Optimizer steps: decode the state, apply the rule, update the parameter, encode the state."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends import batch as rows
from nybble.backends.batch import GRADIENT_LIMIT, SMALLEST_SCALE, Batch, Coefficients
from nybble.formats.state import nibbles
from nybble.formats.state.codecs import (
    BLOCKSIZE,
    BLOCKWISE,
    FLOAT,
    FOUR_BIT,
    PER_TENSOR,
    dynamic_map,
)
from nybble.formats.state.slots import Slot

_SLAB = 1 << 18  # values; it bounds the temporaries
_WORD = 0xFFFFFFFF

# A rule takes the gradient and its slots, None where one is not in use. It returns the direction
# and the new slots.
Slots = tuple[Any, Any, Any]


def _adam(c: Coefficients, gradient: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
    mean, square, peak = slots
    mean = c.keep1 * mean + c.gain1 * gradient
    used = square = c.keep2 * square + c.gain2 * gradient * gradient
    if peak is not None:
        used = peak = torch.maximum(peak, square)
    return c.weight1 * mean / (c.weight2 * used.sqrt() + c.eps), (mean, square, peak)


def _ademamix(c: Coefficients, gradient: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
    fast, square, slow = slots
    fast = c.keep1 * fast + c.gain1 * gradient
    square = c.keep2 * square + c.gain2 * gradient * gradient
    slow = c.keep3 * slow + c.gain3 * gradient
    mixed = c.weight1 * fast + c.extra_weight * slow
    return mixed / (c.weight2 * square.sqrt() + c.eps), (fast, square, slow)


def _momentum(c: Coefficients, gradient: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
    if slots[0] is None:
        return gradient, slots
    velocity = c.keep1 * slots[0] + c.gain1 * gradient
    return c.weight1 * velocity + c.extra_weight * gradient, (velocity, None, None)


def _rmsprop(c: Coefficients, gradient: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
    spread, velocity, mean = slots
    if mean is None:
        spread = c.keep1 * spread + c.gain1 * gradient * gradient
    else:
        # The variance itself: as a difference of two 8-bit averages it would be mostly error.
        deviation = gradient - mean
        spread = c.keep1 * (spread + c.gain1 * deviation * deviation)
        mean = mean + c.gain1 * deviation
    direction = gradient / (spread.sqrt() + c.eps)
    if velocity is not None:
        direction = velocity = c.keep2 * velocity + direction
    return direction, (spread, velocity, mean)


def _lion(c: Coefficients, gradient: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
    blend = c.keep1 * slots[0] + c.gain1 * gradient
    direction = torch.where(blend.isnan(), blend, blend.sign())
    return direction, (c.keep2 * slots[0] + c.gain2 * gradient, None, None)


_RULES: dict[str, Callable[[Coefficients, Tensor, Slots], tuple[Tensor, Slots]]] = {
    "adam": _adam,
    "ademamix": _ademamix,
    "momentum": _momentum,
    "rmsprop": _rmsprop,
    "lion": _lion,
}
_CODECS = FLOAT.name, BLOCKWISE.name, PER_TENSOR.name, FOUR_BIT.name


@functools.cache
def _tables(signed: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    entries = dynamic_map(signed).to(device)
    return entries, (entries[:-1] + entries[1:]) * 0.5


@functools.cache
def _nibble_map(is_square: bool, device: torch.device) -> Tensor:
    return nibbles.nibble_map(is_square).to(device)


def _for_each_value(scales: Tensor, count: int) -> Tensor:
    return scales if len(scales) == 1 else scales.repeat_interleave(BLOCKSIZE)[:count]


class _Slab(NamedTuple):
    """A run of whole blocks of one parameter."""

    batch: Batch
    tensor: int
    start: int
    end: int

    def of(self, tensors: list[Tensor]) -> Tensor:
        return tensors[self.tensor].detach().view(-1)[self.start : self.end]

    def scales(self, slot: int) -> Tensor:
        scales = self.batch.scales[slot][self.tensor].view(-1)
        if self.batch.codec.has_one_scale:
            return scales
        return scales[self.start // BLOCKSIZE : self.batch.codec.scale_count(self.end)]

    def stored(self, slot: int) -> Tensor:
        start, end = map(self.batch.codec.stored_count, (self.start, self.end))
        return self.batch.states[slot][self.tensor].detach().view(-1)[start:end]

    def load(self, slot: int) -> Tensor | None:
        if not self.batch.states[slot]:
            return None
        device, kind = self.batch.params[0].device, self.batch.rule.slots[slot]
        stored = self.stored(slot).to(device, non_blocking=True)
        if not self.batch.codec.is_quantized:
            return stored
        if self.batch.codec.is_packed:
            entries = _nibble_map(kind.is_square, device)
            stored = nibbles.unpacked(stored, self.end - self.start)
        else:
            entries, _ = _tables(kind.signed, device)
        scales = self.scales(slot).to(device, non_blocking=True)
        return entries[stored.int()] * _for_each_value(scales, len(stored))

    def store(
        self, slot: int, values: Tensor, controls: Tensor | None, hashes: Tensor | None
    ) -> None:
        codec, kind = self.batch.codec, self.batch.rule.slots[slot]
        if codec.blocksize:
            blocks = torch.nn.functional.pad(values, (0, -len(values) % BLOCKSIZE))
            scales = blocks.view(-1, BLOCKSIZE).abs().amax(dim=1)
            least = SMALLEST_SCALE if codec.is_packed and kind.is_square else 0
            scales = scales.masked_fill(scales < SMALLEST_SCALE, least)
            self.write(self.scales(slot), scales, controls)
            values = _scaled(values, scales)
        elif codec.is_quantized:
            assert controls is not None
            values = _scaled(values, controls[rows.NEW_MAXIMA + slot, self.tensor, None])
        if codec.is_packed:
            assert hashes is not None
            draws = hashes * rows.SLOT_MIXERS[slot] & _WORD
            values = nibbles.packed(nibbles.nibble_codes(values, draws, kind.is_square))
        elif codec.is_quantized:
            values = _byte_codes(values, kind)
        self.write(self.stored(slot), values, controls)

    def write(self, target: Tensor, values: Tensor, controls: Tensor | None) -> None:
        if controls is not None and rows.is_live(controls):
            values = torch.where(controls[rows.SKIP, self.tensor] != 0, target, values)
        target.copy_(values, non_blocking=True)

    def coefficients(self, c: Coefficients, controls: Tensor | None) -> Coefficients:
        if controls is None or not rows.is_live(controls):
            return c
        live = Coefficients._make(controls[rows.COEFFICIENTS :, self.tensor])
        return live._replace(coupled_decay=c.coupled_decay)

    def hashes(self, controls: Tensor | None) -> Tensor | None:
        """Return 32 random bits for each value, if the batch draws any."""
        if not self.batch.streams:
            return None
        bits = torch.arange(self.start, self.end, device=self.batch.params[0].device)
        if controls is not None and rows.is_live(controls):
            bits += controls[rows.DRAW, self.tensor].long() * rows.DRAW_STRIDE
        bits = (bits + self.batch.streams[self.tensor]) & _WORD
        bits = (bits ^ bits >> 16) * 0x21F0AAAD & _WORD
        return (bits ^ bits >> 15) * 0x735A2D97 & _WORD


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    reciprocals = torch.where(scales < SMALLEST_SCALE, 0.0, 1 / scales)
    return values * _for_each_value(reciprocals, len(values))


def _byte_codes(scaled: Tensor, slot: Slot) -> Tensor:
    codes = torch.bucketize(scaled, _tables(slot.signed, scaled.device)[1], out_int32=True).byte()
    zero = 127 if slot.signed else 0
    return codes + ((codes == zero) & (scaled > 0)) if slot.is_square else codes


def _slabs(batch: Batch) -> Iterator[_Slab]:
    rows.check_handled("reference", batch.rule, batch.codec, _RULES, _CODECS)
    for tensor, count in enumerate(batch.counts):
        for start in range(0, count, _SLAB):
            yield _Slab(batch, tensor, start, min(start + _SLAB, count))


class _Advanced(NamedTuple):
    param: Tensor
    grad: Tensor
    direction: Tensor
    slots: list[Tensor | None]
    is_left_alone: Tensor


def _advance(slab: _Slab, c: Coefficients, controls: Tensor | None) -> _Advanced:
    batch = slab.batch
    param, grad = slab.of(batch.params).float(), slab.of(batch.grads).float()
    factor = 1.0 if controls is None else controls[rows.GRADIENT_FACTOR, slab.tensor]
    gradient = grad * (c.gradient_scale * factor)
    if c.coupled_decay:
        gradient = gradient + c.coupled_decay * param
    old = slab.load(0), slab.load(1), slab.load(2)
    direction, new = _RULES[batch.rule.kernel](c, gradient, old)

    is_skipped = (grad == 0) & batch.skip_zeros
    is_wild = ~(gradient.abs() < GRADIENT_LIMIT) & batch.codec.is_quantized & ~is_skipped
    slots = [
        None if before is None else torch.where(is_skipped, before, after.masked_fill(is_wild, 0))
        for before, after in zip(old, new, strict=True)
    ]
    is_left_alone = is_skipped | is_wild
    grad, direction = grad.masked_fill(is_wild, 0), direction.masked_fill(is_left_alone, 0)
    return _Advanced(param, grad, direction, slots, is_left_alone)


def _round_at_random(values: Tensor, hashes: Tensor) -> Tensor:
    """Return float32 values that bfloat16 holds, and whose mean over the draws is `values`."""
    rounded = (values.view(torch.int32) + (hashes >> 16).int()) & -0x10000
    return torch.where(values.isnan(), values, rounded.view(torch.float32))


def optimizer_step(batch: Batch, shared: Coefficients, controls: Tensor | None) -> None:
    for slab in _slabs(batch):
        c, hashes = slab.coefficients(shared, controls), slab.hashes(controls)
        param, _, direction, slots, is_left_alone = _advance(slab, c, controls)
        factor = 1.0 if controls is None else controls[rows.DIRECTION_FACTOR, slab.tensor]
        updated = torch.where(is_left_alone, param, c.shrink * param - (c.lr * factor) * direction)
        if hashes is not None and batch.is_stochastic:
            updated = _round_at_random(updated, hashes)
        slab.write(slab.of(batch.params), updated, controls)
        for slot, values in enumerate(slots):
            if values is not None:
                slab.store(slot, values, controls, hashes)


def optimizer_measure(batch: Batch, c: Coefficients, controls: Tensor | None, out: Tensor) -> None:
    out.zero_()
    for slab in _slabs(batch):
        param, grad, direction, slots, _ = _advance(slab, slab.coefficients(c, controls), controls)
        sums, maxima = out[:, slab.tensor].split(rows.MEASURED_MAXIMA)
        sums += torch.stack([values.square().sum() for values in (grad, param, direction)])
        for largest, values in zip(maxima, slots, strict=True):
            if values is not None:
                largest.clamp_(min=values.abs().amax())


KERNELS = (optimizer_step, optimizer_measure)
