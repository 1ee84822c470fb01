"""Repeating a layer's call without its checks and choices.

At small batches those take longer than the GPU does. A kernel may have an attribute `bind`, which
takes the arguments of a call that has just run, and returns None or a function that repeats it for
other addresses of the first argument and of the result.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.ops.op import Op, is_traced
from nybble.ops.selection import forced_backend, kernel_for

_MAX_SHAPES = 16
_ALIGNMENT = 16
_nbytes = attrgetter("nbytes")


class _Shortcut(NamedTuple):
    repeat: Callable[[int, int], None] | None  # None if the kernel has no way to
    shape: torch.Size
    memory: list[int]


def _memory_of(tensors: Sequence[Tensor]) -> list[int] | None:
    """Return addresses and sizes, if a kernel reads all these tensors where they lie."""
    try:
        if all(map(Tensor.is_contiguous, tensors)):
            return [*map(Tensor.data_ptr, tensors), *map(_nbytes, tensors)]
    except (TypeError, RuntimeError):  # the op will name what is wrong
        pass
    return None


def _is_ready(x: Tensor) -> bool:
    return (
        type(x) is Tensor
        and not is_traced()
        and x.is_contiguous()
        and not x.is_neg()
        and x.data_ptr() != 0
        and x.data_ptr() % _ALIGNMENT == 0
        and (x.is_cpu or x.get_device() == torch.accelerator.current_device_index())
    )


class Shortcuts:
    """One layer's checked calls of an op whose result has the dtype of its first argument.

    It holds no tensor, and a copy or a pickle of it starts empty.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, _Shortcut] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortcuts, ()

    def call(
        self,
        op: Op,
        x: Tensor,
        fixed: Sequence[Tensor],
        settings: Hashable,
        other_arguments: Callable[[], Sequence[Any]],
    ) -> Tensor:
        """`fixed` are the tensors among the other arguments, and `settings` all else of them."""
        if not _is_ready(x) or (memory := _memory_of(fixed)) is None:
            return op(x, *other_arguments())
        key = x.shape, x.dtype, x.get_device(), settings, forced_backend()
        known = self._known.get(key)
        is_known = known is not None and known.memory == memory
        if is_known and known is not None and known.repeat is not None:
            result = x.new_empty(known.shape)
            known.repeat(x.data_ptr(), result.data_ptr())
            return result

        arguments = x, *other_arguments()
        result = op(*arguments)
        if not is_known and result.numel() and not any(map(Tensor.is_neg, fixed)):
            bind = getattr(kernel_for(op.name, x.device.type), "bind", lambda *_: None)
            if len(self._known) >= _MAX_SHAPES:
                self._known.clear()
            self._known[key] = _Shortcut(bind(*arguments, result), result.shape, memory)
        return result
