"""Repeating a layer's product without its checks and choices.

Those take longer than the GPU does, at small batches and in training. The kernel may have an
attribute `bind`, which takes the arguments of a call that has just run, and returns None or a
function from another such input and the bias to a new result. One that is bound to more than
`ANY_BATCH` rows must take any number of them above that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from nybble.backends import ANY_BATCH, Repeat
from nybble.ops.checks import LOW_ADDRESS, has_memory
from nybble.ops.op import Op, is_traced
from nybble.ops.selection import forced_backend, kernel_for

_MAX_SHAPES = 16
_ALIGNMENT = 16
_current_device = torch._C._accelerator_getDeviceIndex
_address_of = Tensor.data_ptr


class _Shortcut(NamedTuple):
    run: Repeat | None  # None if the kernel has no way to
    # The guards of `torch.compile` compare the tensors' types, dtypes, devices, shapes and strides,
    # and the thread's dispatch modes, all in one call.
    guards: Callable[..., bool]
    addresses: list[int]
    settings: Any
    backend: str | None
    device_index: int


def _key(x: Tensor) -> Any:
    """Reentrant checkpointing alternates inputs that the guards tell apart by `requires_grad`."""
    shape = x.shape
    is_large = shape and x.numel() > ANY_BATCH * shape[-1]
    return shape[-1] if is_large else shape, x.requires_grad


def _guards(x: Tensor, fixed: Sequence[Tensor]) -> Callable[..., bool]:
    anything = [None] * x.dim()  # the key has its shape
    layouts: dict[str, Any] = {
        "dynamic_dims_sizes": [anything, *(list(tensor.shape) for tensor in fixed)],
        "dynamic_dims_strides": [anything, *(list(tensor.stride()) for tensor in fixed)],
    }
    tensors: list[Any] = [x, *fixed]
    return TensorGuards(*tensors, **layouts).check


def _is_plain(tensor: Any) -> bool:
    """Whether a kernel reads `tensor` where it lies."""
    return (
        isinstance(tensor, Tensor)
        and not tensor._python_dispatch  # type: ignore[attr-defined]
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and has_memory(tensor)
    )


class Shortcuts:
    """One layer's calls of an op. It holds no tensor, and a copy or a pickle of it starts empty.

    `fixed` are the tensors among the op's arguments after `x`, and `settings` all else of them.
    """

    def __init__(self) -> None:
        self._known: dict[Any, _Shortcut] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortcuts, ()

    def repeat(
        self, x: Tensor, bias: Tensor | None, fixed: Sequence[Tensor], settings: Any
    ) -> Tensor | None:
        """Return the op's result if a call like this one has been made, else None."""
        known = self._known.get((x.shape, x.requires_grad)) or self._known.get(_key(x))
        if known is None:
            return None
        run, guards, addresses, known_settings, backend, device_index = known
        if (
            run is not None
            and settings == known_settings
            and guards(x, *fixed)
            and list(map(_address_of, fixed)) == addresses
            and x.is_contiguous()
            and ((address := x.data_ptr()) > LOW_ADDRESS or has_memory(x))
            and address % _ALIGNMENT == 0
            and backend == forced_backend()
            and (device_index < 0 or device_index == _current_device())
        ):
            return run(x, bias)
        return None

    def call(
        self, op: Op, arguments: Sequence[Any], fixed: Sequence[Tensor], settings: Any
    ) -> Tensor:
        """Run the op, and remember how."""
        x, result = arguments[0], op(*arguments)
        if is_traced() or not all(map(_is_plain, (x, *fixed, result))):
            return result
        key, backend, device_index = _key(x), forced_backend(), x.get_device()
        known = self._known.get(key)
        if known and known.run is None and (known.settings, known.backend) == (settings, backend):
            return result
        if x.data_ptr() % _ALIGNMENT or (device_index >= 0 and device_index != _current_device()):
            return result
        bind = getattr(kernel_for(op.name, x.device.type), "bind", lambda *_: None)
        if len(self._known) >= _MAX_SHAPES:
            self._known.clear()
        checks = _guards(x, fixed), list(map(_address_of, fixed)), settings, backend, device_index
        self._known[key] = _Shortcut(bind(*arguments, result), *checks)
        return result
