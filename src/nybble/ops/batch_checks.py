"""Checking a batch of parameters with their optimizer state.

A step may hold thousands of tensors, so each property is read for a whole list at a time, and
single tensors are looked at only to name a fault.
"""

import sys
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from nybble.backends.batch import MAX_SLOTS, Batch
from nybble.errors import DtypeError
from nybble.internals.pytorch import guards
from nybble.ops.checks import LOW_ADDRESS, check_float, has_memory

_dtype_of, _is_cpu = attrgetter("dtype"), attrgetter("is_cpu")
_HIGH_BYTE = LOW_ADDRESS.to_bytes(8, sys.byteorder).index(1)  # which is 0 in every lower address


class Fingerprint:
    """All that `check_batch` has read of a dense batch without paged state, but no tensor of it."""

    def __init__(self, batch: Batch) -> None:
        self._structure, self._counts = _structure_of(batch), batch.counts
        self._guards = list(map(guards, filter(None, batch.columns)))
        self.kept: dict[str, Any] = {}  # see `Batch.kept`

    def vouches_for(self, batch: Batch) -> bool:
        """Mark `batch` as checked if it differs from the first in nothing but its addresses."""
        if _structure_of(batch) == self._structure and all(
            matches(*tensors)
            for matches, tensors in zip(self._guards, filter(None, batch.columns), strict=True)
        ):
            batch.is_checked, batch.counts = True, self._counts
        return batch.is_checked


def _structure_of(batch: Batch) -> tuple[object, ...]:
    return (
        batch.rule,
        batch.codec,
        len(batch.streams),
        batch.is_stochastic,
        *map(len, batch.columns),
    )


def check_batch(batch: Batch, *, is_sorted: bool = False) -> None:
    """Raise unless the kernels can run `batch`, and note its strided and its paged tensors.

    If it `is_sorted`, the caller knows that its parameters are of one dtype and device, and its
    gradients of one dtype.
    """
    if batch.is_checked:
        return
    _check_structure(batch)
    param_dtype, grad_dtype = batch.params[0].dtype, batch.grads[0].dtype
    check_float("a parameter", param_dtype)
    check_float("a gradient", grad_dtype)
    if batch.is_stochastic and param_dtype != torch.bfloat16:
        raise DtypeError(f"stochastic rounding is for bfloat16 parameters, got {param_dtype}")

    batch.paged.clear()
    if is_sorted:
        _check_strides(batch, "parameter", batch.params)
    else:
        _check_column(batch, "parameter", batch.params, param_dtype, None)
    _check_column(batch, "gradient", batch.grads, None if is_sorted else grad_dtype, batch.counts)
    codec, scale_counts = batch.codec, tuple(map(batch.codec.scale_count, batch.counts))
    counts = tuple(map(codec.stored_count, batch.counts)) if codec.is_packed else batch.counts
    for slot, states, scales in zip(batch.rule.slots, batch.states, batch.scales, strict=False):
        if states:
            _check_column(batch, slot.values_key, states, codec.dtype, counts)
        if scales:
            _check_column(batch, codec.scales_key(slot), scales, torch.float32, scale_counts)
    batch.is_checked = True


def check_memory(batch: Batch) -> None:
    """Raise if a tensor has values but no address."""
    if batch.has_memory:
        return
    for tensors, row in zip(batch.columns, batch.address_rows, strict=True):
        if 0 in row[_HIGH_BYTE::8]:
            for param, tensor in zip(batch.params, tensors, strict=True):
                if tensor.numel() and not has_memory(tensor):
                    raise ValueError(
                        f"the parameter of shape {tuple(param.shape)}, its gradient or its state "
                        "has no memory of its own: it was freed, or it wraps another tensor"
                    )
    batch.has_memory = True


def _check_structure(batch: Batch) -> None:
    size, slots = len(batch.params), batch.rule.slots
    if not size or len(batch.grads) != size or len(batch.streams) not in (0, size):
        raise ValueError("a batch needs parameters, and a gradient and a stream for each")
    if batch.codec.is_packed and not batch.streams:
        raise ValueError("4-bit state is rounded at random, and needs a stream for each parameter")
    if not len(batch.states) == len(batch.scales) == MAX_SLOTS:
        raise ValueError(f"a batch needs {MAX_SLOTS} lists of states, and of scales")
    for index, (states, scales) in enumerate(zip(batch.states, batch.scales, strict=True)):
        allowed = {0} if index >= len(slots) else {0, size} if slots[index].optional else {size}
        if len(states) not in allowed or len(scales) != len(states) * batch.codec.is_quantized:
            raise ValueError(
                f"{batch.rule.name} with {batch.codec.name} state cannot use {len(states)} tensors "
                f"and {len(scales)} scales in slot {index + 1} for {size} parameters"
            )


def _are_on(device: torch.device, tensors: list[Tensor]) -> bool:
    if device.type == "cpu":
        return all(map(_is_cpu, tensors))
    return set(map(Tensor.get_device, tensors)) == {device.index}  # a process has one kind of GPU


def _check_column(
    batch: Batch,
    name: str,
    tensors: list[Tensor],
    dtype: torch.dtype | None,
    counts: tuple[int, ...] | None,
) -> None:
    device = batch.params[0].device
    if (
        (dtype is not None and set(map(_dtype_of, tensors)) != {dtype})
        or (counts is not None and tuple(map(Tensor.numel, tensors)) != counts)
        or not _are_on(device, tensors)
    ):
        is_state = tensors is not batch.params and tensors is not batch.grads
        for index, tensor in enumerate(tensors):
            subject = f"{name}, for the parameter of shape {tuple(batch.params[index].shape)},"
            if dtype not in (None, tensor.dtype):
                raise DtypeError(f"{subject} must be {dtype}, got {tensor.dtype}")
            if counts is not None and tensor.numel() != counts[index]:
                raise ValueError(
                    f"{subject} must hold {counts[index]} values, "
                    f"but has shape {tuple(tensor.shape)}"
                )
            if tensor.device == device:
                continue
            if not (is_state and tensor.is_cpu and tensor.is_pinned() and tensor.is_contiguous()):
                raise ValueError(f"{subject} is on {tensor.device}, but the step is on {device}")
            batch.paged.append(tensor)
    _check_strides(batch, name, tensors)


def _check_strides(batch: Batch, name: str, tensors: list[Tensor]) -> None:
    # A negative view holds the opposites of its values, so it too must be copied for the kernels.
    if not all(map(Tensor.is_contiguous, tensors)) or any(map(Tensor.is_neg, tensors)):
        batch.is_dense = False
        for tensor in tensors if tensors is not batch.grads else ():
            if any(
                size > 1 and not stride
                for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            ):
                raise ValueError(
                    f"a {name} of shape {tuple(tensor.shape)} is expanded: it cannot be written to"
                )
