"""Weights that take no memory: each is read from disk, or computed, whenever it is used."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from nybble.internals.pytorch import LazyTensor

_LARGE = 1 << 16  # elements
# RWKV rescales weights as it runs, and an adapter may bring its own. Those then stay in memory.
_WRITES = Tensor.copy_, Tensor.div_, Tensor.mul_


class Deferred(LazyTensor):
    """Stands for what `read` returns, in the shape and on the device of `like`."""

    _read: Callable[[], Tensor]
    _held: Tensor | None = None

    def __new__(
        cls, read: Callable[[], Tensor], like: Tensor, dtype: Any = None, device: Any = None
    ) -> "Deferred":
        self = super().__new__(cls, like.shape, dtype or like.dtype, device or like.device)
        self._read = read
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        """peft copies a module in order to load other values into it."""
        return nn.Parameter(self.materialize().clone(), requires_grad=False)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """PyTorch sets a parameter to itself when peft adds an adapter to a stack of experts."""
        return self if args and args[0] is self else super().set_(*args, **kwargs)

    def materialize(self) -> Tensor:
        return self._read().to(self.device, self.dtype) if self._held is None else self._held

    def cast(self, dtype: torch.dtype) -> "Deferred":
        return self if dtype == self.dtype else Deferred(self.materialize, self, dtype)

    @classmethod
    def intercept(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is Tensor.detach or func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return Deferred(args[0].materialize, args[0])
        if func in _WRITES and isinstance(args[0], Deferred) and isinstance(args[0], nn.Parameter):
            values = func(args[0].materialize().clone(), *args[1:], **kwargs)
            args[0]._read, args[0]._held = values.detach, None
            return args[0]
        return func(*args, **kwargs)


def values_of(tensor: Tensor) -> Tensor:
    return tensor.materialize() if isinstance(tensor, Deferred) else tensor


def return_freed_memory(weight: Any) -> None:
    """Small things that outlive a weight split its memory, which glibc then keeps unused."""
    is_worthwhile = sys.platform == "linux" and weight.numel() >= _LARGE
    if is_worthwhile and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def place(module: nn.Module, name: str, values: Tensor) -> None:
    """Make `values` a frozen parameter. The old one stays as it is for those who hold it."""
    module._parameters[name] = nn.Parameter(values, requires_grad=False)


def deferred_in(model: nn.Module) -> list[tuple[nn.Module, str, Deferred]]:
    """Return each deferred parameter, after its module and its name there."""
    return [
        (module, name, cast(Deferred, parameter))
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if isinstance(parameter, Deferred)
    ]


@contextlib.contextmanager
def read_once_a_call(model: nn.Module) -> Iterator[None]:
    """A loop over experts would otherwise read their whole stack for each of them."""
    with contextlib.ExitStack() as stack:
        for module, _, weight in deferred_in(model):

            def hold(*args: Any, weight: Deferred = weight) -> None:
                weight._held = weight.materialize()

            def release(*args: Any, weight: Deferred = weight) -> None:
                weight._held = None

            stack.enter_context(module.register_forward_pre_hook(hold))
            stack.enter_context(module.register_forward_hook(release, always_call=True))
        yield
