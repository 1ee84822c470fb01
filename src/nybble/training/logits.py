"""Logits that are computed only if someone reads them.

A model scales or caps its logits, casts and flattens them, and passes them to `cross_entropy`. This
tensor notes those steps, and then takes the loss of `loss.py`. So transformers' own code still
shifts the labels and counts them, for any architecture. Every other use gets real logits.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from nybble.formats.weight import PackedWeight
from nybble.internals.pytorch import LazyTensor, replace_in
from nybble.training.loss import Head, summed_cross_entropy
from nybble.training.products import Products
from nybble.training.reading import Linear

# What a tensor can tell, or do, without its values.
_WITHOUT_VALUES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__hash__),
    *(Tensor.is_floating_point, torch.is_floating_point, Tensor.register_hook),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn")),
}
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


class DeferredLogits(LazyTensor):
    head: Head
    computed: Tensor | None = None
    is_watched = False  # a hook waits for its gradient, so no twin may go around it

    def materialize(self) -> Tensor:
        if self.computed is not None:
            return self.computed.detach()
        with torch.no_grad():
            return self.head.logits().to(self.dtype).view(self.shape).detach()

    def _read(self) -> Tensor:
        if self.computed is None:
            # A first reader may have switched off the gradients that a second one wants.
            with torch.inference_mode(self.is_inference()), torch.enable_grad():
                self.computed = _Read.apply(self)
        return self.computed

    @classmethod
    def intercept(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if isinstance(first, cls) and first.computed is None:
            if func in _WITHOUT_VALUES:
                first.is_watched |= func is Tensor.register_hook
                return func(*args, **kwargs)
            if func in _STEPS and not first.is_watched:
                result = _STEPS[func](*args, **kwargs)
                if result is not None:
                    return result
        args, kwargs = replace_in(cls, cls._read, (args, kwargs))
        return func(*args, **kwargs)


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, shape: Any, dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        logits: Any = DeferredLogits(shape, dtype, head.hidden.device)
        ctx.head = logits.head = head
        ctx.set_materialize_grads(False)
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:  # DDP passes this for an output that nobody used
            return (None,) * len(ctx.needs_input_grad)
        return None, None, None, *ctx.head.gradients(grad)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: DeferredLogits) -> Tensor:
        return logits.materialize()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _deferred(head: Head, shape: Any, dtype: torch.dtype) -> Tensor:
    return _Defer.apply(head, shape, dtype, head.hidden, *head.products.parameters)


def defer(x: Tensor, linear: Linear, is_fleeting: bool) -> Tensor:
    """Return the logits of `x`. `is_fleeting` says that the layer's memory may be freed."""

    # The logits may be read after the optimizer's step, and must be those from before it.
    def kept(tensor: Any) -> Any:
        if isinstance(tensor, PackedWeight):
            return tensor.with_codes(kept(tensor.codes))
        may_change = tensor is not None and (is_fleeting or tensor.requires_grad)
        return tensor.clone() if may_change else tensor

    adapters = tuple(
        item._replace(down=kept(item.down), up=kept(item.up)) for item in linear.adapters
    )
    linear = linear._replace(weight=kept(linear.weight), bias=kept(linear.bias), adapters=adapters)
    products = Products([linear], x)
    hidden = x.reshape(-1, x.shape[-1]).to(products.dtype).contiguous()
    with torch.no_grad():
        head = Head(hidden, products, products.masks(len(hidden)))
    dtype = x.dtype if linear.keeps_dtype else products.dtype
    return _deferred(head, (*x.shape[:-1], head.classes), dtype)


# Each step returns None if it needs the values after all.


def _times(logits: DeferredLogits, factor: Any = None, *more: Any, **options: Any) -> Any:
    if more or options or not isinstance(factor, int | float) or factor == 0:
        return None
    head, name = logits.head, "cap" if logits.head.cap else "scale"
    head = head._replace(**{name: getattr(head, name) * factor})
    return _deferred(head, logits.shape, logits.dtype)


def _divided(logits: DeferredLogits, divisor: Any = None, *more: Any, **options: Any) -> Any:
    is_number = isinstance(divisor, int | float) and divisor != 0
    return _times(logits, 1 / divisor, *more, **options) if is_number else None


def _tanh(logits: DeferredLogits, **options: Any) -> Any:
    if options or logits.head.cap:
        return None
    return _deferred(logits.head._replace(cap=1.0), logits.shape, logits.dtype)


def _flattened(logits: DeferredLogits, *shape: Any, **options: Any) -> Any:
    classes = logits.head.classes
    if options or shape != (-1, classes):
        return None
    return _deferred(logits.head, (math.prod(logits.shape[:-1]), classes), logits.dtype)


def _widened(logits: DeferredLogits, **_: Any) -> Any:
    is_wide = logits.dtype == torch.float32
    return logits if is_wide else _deferred(logits.head, logits.shape, torch.float32)


def _moved(logits: DeferredLogits, *where: Any, **options: Any) -> Any:
    return logits if where == (logits.device,) and set(options) <= {"non_blocking"} else None


def _cloned(logits: DeferredLogits, **_: Any) -> Any:
    return _deferred(logits.head, logits.shape, logits.dtype)


def _cross_entropy(*args: Any, **kwargs: Any) -> Any:
    given = _CROSS_ENTROPY.bind(*args, **kwargs).arguments
    logits, targets = given.pop("input"), given.pop("target")
    reduction, ignored = given.pop("reduction", "mean"), given.pop("ignore_index", -100)
    is_plain = not given.pop("label_smoothing", 0) and all(x is None for x in given.values())
    like = torch.int64, logits.shape[:-1], logits.device
    fits = logits.dim() == 2 and (targets.dtype, targets.shape, targets.device) == like
    if not (is_plain and fits and reduction in ("mean", "sum")):
        return None
    total = summed_cross_entropy(logits.head, targets, ignored)
    if reduction == "sum":
        return total
    count = (targets != ignored).sum()
    return (total / count.clamp(min=1)).where(count > 0, torch.nan)  # whose gradient is then zero


_STEPS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([Tensor.mul, Tensor.__mul__, Tensor.__rmul__], _times),
    **dict.fromkeys([Tensor.div, Tensor.__truediv__], _divided),
    **dict.fromkeys([Tensor.tanh, torch.tanh], _tanh),
    **dict.fromkeys([Tensor.view, Tensor.reshape], _flattened),
    Tensor.float: _widened,
    Tensor.to: _moved,
    Tensor.clone: _cloned,
    functional.cross_entropy: _cross_entropy,
}
