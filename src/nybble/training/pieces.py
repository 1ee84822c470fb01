"""Patches for single modules, which serve a model of any architecture."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nybble.internals.pytorch import is_fsdp_managed
from nybble.training import eight_bit, functions, logits, patches, reading
from nybble.training.patches import Unserved
from nybble.training.products import autocast_dtype

# The output layer of the model whose call with labels is under way.
scored_head: contextvars.ContextVar[nn.Module | None] = contextvars.ContextVar("head", default=None)


@dataclasses.dataclass(frozen=True)
class Piece:
    """Runs `fused` on the input and on what `read` makes of the module, where `wanted`."""

    read: Callable[[Any], Any]
    fused: Callable[[Any, Tensor, Any], Tensor]
    wanted: Callable[..., bool] = lambda module, _: patches.is_training(module)
    compute: str | None = None

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and self.wanted(module, args[0]):
            try:
                reading.check_reachable(args[0], part := self.read(module))
            except Unserved:
                pass  # the report says why
            else:
                return self.fused(module, args[0], part)
        return patches.call_original(module, *args, **kwargs)


def _shaped(out: Tensor, x: Tensor, last: reading.Linear) -> Tensor:
    out = out.view(*x.shape[:-1], -1)
    return out.to(x.dtype) if last.keeps_dtype else out


def _linear(module: nn.Module, x: Tensor, linear: reading.Linear) -> Tensor:
    if module is scored_head.get():
        return logits.defer(x, linear, is_fsdp_managed(module))
    return _shaped(functions.project(x.reshape(-1, x.shape[-1]), None, [linear]), x, linear)


def _mlp(_: nn.Module, x: Tensor, mlp: reading.Mlp) -> Tensor:
    out = functions.feed_forward(x.reshape(-1, x.shape[-1]), None, mlp)
    # Behind a layer that autocast has narrowed, the next one has no wide dtype to keep.
    is_narrow = autocast_dtype(x) and not any(item.keeps_dtype for item in mlp.inputs)
    return _shaped(out, x, mlp.inputs[0] if is_narrow else mlp.output)


def _norm(_: nn.Module, x: Tensor, norm: reading.Norm) -> Tensor:
    dtype = x.dtype if norm.offset else torch.promote_types(x.dtype, norm.weight.dtype)
    return functions.normalize(x, norm, dtype)


def _is_large(compute: str, module: Any, x: Any) -> bool:
    return isinstance(x, Tensor) and eight_bit.pays(compute, x, module.out_features, True)


LORA = Piece(reading.read_lora, _linear)
HEAD = Piece(reading.read_head, _linear, lambda module, _: module is scored_head.get())
MLP = Piece(reading.read_mlp, _mlp)
NORM = Piece(reading.read_norm, _norm)
EIGHT_BIT = {
    name: Piece(reading.read_quantized, _linear, functools.partial(_is_large, name), name)
    for name in eight_bit.COMPUTES
}
