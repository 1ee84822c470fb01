"""Buffers that a caller gives for the results of an op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.errors import DtypeError
from nybble.internals.pytorch import wraps_data

Output = tuple[Sequence[int], torch.dtype]
Buffers = Sequence[Tensor | None]


def targets(
    op: str, outputs: Sequence[Output], buffers: Buffers | None, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Return the tensors for a kernel to fill: each buffer if that is safe, or else a new one."""
    found, device = [], inputs[0].device
    for (shape, dtype), buffer in zip(outputs, buffers or [None] * len(outputs), strict=True):
        _check(op, buffer, shape, dtype, device)
        if buffer is not None and _is_writable_in_place(buffer, inputs):
            found.append(buffer.detach().view(shape))
        else:
            found.append(torch.empty(shape, dtype=dtype, device=device))
    return found


def deliver(results: list[Tensor], buffers: Buffers | None) -> Any:
    """Return the op's result from the filled `targets`, with the buffers in their places."""
    for index, buffer in enumerate(buffers or ()):
        if buffer is None:
            continue
        if results[index].data_ptr() == buffer.data_ptr():
            torch.autograd.graph.increment_version(buffer)
        else:
            buffer.detach().copy_(results[index].view(buffer.shape))
        results[index] = buffer
    return results[0] if len(results) == 1 else tuple(results)


def copy_into(op: str, result: Any, buffers: Buffers) -> Any:
    """Like `deliver`, for the result of a traced call, whose tensors have no addresses."""
    results = [result] if isinstance(result, Tensor) else list(result)
    for index, (item, buffer) in enumerate(zip(results, buffers, strict=True)):
        _check(op, buffer, item.shape, item.dtype, item.device)
        if buffer is not None:
            results[index] = buffer.copy_(item.view(buffer.shape))
    return results[0] if len(results) == 1 else tuple(results)


def _check(
    op: str, buffer: object, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    if buffer is None:
        return
    if not isinstance(buffer, Tensor):
        raise TypeError(f"{op}: an output buffer must be a tensor, got {buffer!r}")
    if (buffer.dtype, buffer.device) != (dtype, device) or not _fits(buffer.shape, shape):
        raise (ValueError if buffer.dtype == dtype else DtypeError)(
            f"{op}: an output buffer must hold {tuple(shape)} {dtype} on {device}, "
            f"got {tuple(buffer.shape)} {buffer.dtype} on {buffer.device}"
        )


def _fits(buffer: torch.Size, shape: Sequence[int]) -> bool:
    """Whether a buffer's shape is the result's, but for merged or flattened dimensions."""
    result = torch.Size(shape)
    is_flat = buffer.numel() in (1, *buffer) or result.numel() in result
    return buffer.numel() == result.numel() and (is_flat or buffer[-1] == result[-1])


def _is_writable_in_place(buffer: Tensor, inputs: Sequence[Tensor]) -> bool:
    if wraps_data(buffer) or not buffer.is_contiguous() or buffer.is_neg():
        return False
    storage = buffer.untyped_storage().data_ptr()
    return storage != 0 and all(item.untyped_storage().data_ptr() != storage for item in inputs)
