"""Optimizer steps: decode the state, apply the rule, update the parameter, encode the state."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends import batch as rows
from nybble.backends.batch import GRADIENT_LIMIT, SMALLEST_SCALE, Batch, Coefficients
from nybble.formats.state.codecs import BLOCKSIZE, BLOCKWISE, FLOAT, PER_TENSOR, dynamic_map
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
_CODECS = FLOAT.name, BLOCKWISE.name, PER_TENSOR.name


@functools.cache
def _tables(signed: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    entries = dynamic_map(signed).to(device)
    return entries, (entries[:-1] + entries[1:]) * 0.5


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

    def load(self, slot: int) -> Tensor | None:
        if not self.batch.states[slot]:
            return None
        device = self.batch.params[0].device
        stored = self.of(self.batch.states[slot]).to(device, non_blocking=True)
        if not self.batch.codec.is_quantized:
            return stored
        entries, _ = _tables(self.batch.rule.slots[slot].signed, device)
        scales = self.scales(slot).to(device, non_blocking=True)
        return entries[stored.int()] * _for_each_value(scales, len(stored))

    def store(self, slot: int, values: Tensor, controls: Tensor | None) -> None:
        if self.batch.codec.blocksize:
            blocks = torch.nn.functional.pad(values, (0, -len(values) % BLOCKSIZE))
            scales = blocks.view(-1, BLOCKSIZE).abs().amax(dim=1)
            scales = scales.masked_fill(scales < SMALLEST_SCALE, 0)
            self.scales(slot).copy_(scales, non_blocking=True)
            values = _encode(values, scales, self.batch.rule.slots[slot])
        elif self.batch.codec.is_quantized:
            assert controls is not None
            scales = controls[rows.NEW_MAXIMA + slot, self.tensor, None]
            values = _encode(values, scales, self.batch.rule.slots[slot])
        self.of(self.batch.states[slot]).copy_(values, non_blocking=True)


def _encode(values: Tensor, scales: Tensor, slot: Slot) -> Tensor:
    reciprocals = torch.where(scales < SMALLEST_SCALE, 0.0, 1 / scales)
    scaled = values * _for_each_value(reciprocals, len(values))
    codes = torch.bucketize(scaled, _tables(slot.signed, values.device)[1], out_int32=True).byte()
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


def _round_at_random(values: Tensor, first_counter: int) -> Tensor:
    """Return float32 values that bfloat16 holds, and whose mean over the draws is `values`."""
    bits = (torch.arange(len(values), device=values.device) + first_counter) & _WORD
    bits = (bits ^ bits >> 16) * 0x21F0AAAD & _WORD
    bits = (bits ^ bits >> 15) * 0x735A2D97 & _WORD
    rounded = (values.view(torch.int32) + (bits >> 16).int()) & -0x10000
    return torch.where(values.isnan(), values, rounded.view(torch.float32))


def optimizer_step(batch: Batch, c: Coefficients, controls: Tensor | None) -> None:
    for slab in _slabs(batch):
        param, _, direction, slots, is_left_alone = _advance(slab, c, controls)
        factor = 1.0 if controls is None else controls[rows.DIRECTION_FACTOR, slab.tensor]
        updated = torch.where(is_left_alone, param, c.shrink * param - (c.lr * factor) * direction)
        if batch.streams:
            updated = _round_at_random(updated, batch.streams[slab.tensor] + slab.start)
        slab.of(batch.params).copy_(updated)
        for slot, values in enumerate(slots):
            if values is not None:
                slab.store(slot, values, controls)


def optimizer_measure(batch: Batch, c: Coefficients, controls: Tensor | None, out: Tensor) -> None:
    out.zero_()
    for slab in _slabs(batch):
        param, grad, direction, slots, _ = _advance(slab, c, controls)
        sums, maxima = out[:, slab.tensor].split(rows.MEASURED_MAXIMA)
        sums += torch.stack([values.square().sum() for values in (grad, param, direction)])
        for largest, values in zip(maxima, slots, strict=True):
            if values is not None:
                largest.clamp_(min=values.abs().amax())


KERNELS = (optimizer_step, optimizer_measure)
