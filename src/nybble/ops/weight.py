"""Decoding a `PackedWeight` of any format, and multiplying by it. The format names the kernel."""

import functools
from typing import Any

import torch
from torch import Tensor

from nybble.formats.weight import PackedWeight
from nybble.ops import selection
from nybble.ops.checks import check_bias, check_features, check_float
from nybble.ops.op import LIBRARY, Op, Output
from nybble.ops.plans import run_known


class _Dequantize(Op):
    def kernel_name(self, *args: Any) -> str:
        return args[0].format.dequantize_kernel


class _Linear(Op):
    def kernel_name(self, *args: Any) -> str:
        _, weight, _, transpose = args
        return weight.format.product_kernel(transpose)

    def _take_apart(self, x: Any, weight: Any, bias: Any, transpose: Any) -> Any:
        """The general walk takes longer than the GPU does for a small product."""
        format, shape, _, stored = weight
        tensors = [x, *stored] if bias is None else [x, *stored, bias]
        sizes = x.shape if isinstance(x, Tensor) else None
        return (self, selection.forced, format.key, transpose, sizes, shape, len(tensors)), tensors

    def eagerly(self, x: Tensor, weight: PackedWeight, bias: Any, transpose: bool) -> Tensor:
        """A quicker call, for one who knows that no compiler is tracing it."""
        # The sizes of a subclass may be symbols, which cannot be looked up.
        is_plain = type(x) is Tensor
        result = run_known(*self._take_apart(x, weight, bias, transpose)) if is_plain else None
        return self(x, weight, bias, transpose) if result is None else result


@functools.partial(_Dequantize, "(PackedWeight weight, ScalarType dtype) -> Tensor")
def dequantize(weight: PackedWeight, dtype: torch.dtype) -> tuple[Output, ...]:
    """Return the values of `weight`, computed in float32 and rounded to `dtype`."""
    check_float("the dequantized dtype", dtype)
    weight.format.check(weight)
    return ((weight.shape, dtype),)


@functools.partial(
    _Linear, "(Tensor x, PackedWeight weight, Tensor? bias, bool transpose) -> Tensor"
)
def linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, transpose: bool
) -> tuple[Output, ...]:
    """Return `x @ W.T + bias` if `transpose`, else `x @ W + bias`, for the packed matrix W.

    `x` has any rank. Sums are float32, and the result has the dtype of `x`.
    """
    check_float("the input", x.dtype)
    if weight.shape is not None and len(weight.shape) != 2:
        raise ValueError(f"the weight must be a matrix, but has shape {tuple(weight.shape)}")
    weight.format.check(weight)
    out_features, in_features = weight.shape if transpose else reversed(weight.shape)
    check_features(x, in_features)
    check_bias(bias, out_features)
    return (((*x.shape[:-1], out_features), x.dtype),)


def _batched(op: Op, info: Any, dims: Any, *flat: Any) -> tuple[Tensor, int]:
    """`torch.vmap` has no fallback for an op that takes a list of tensors."""

    def item_of(argument: Any, dim: Any, index: int) -> Any:
        if isinstance(argument, list) and dim is not None:
            return [item_of(*pair, index) for pair in zip(argument, dim, strict=True)]
        return argument if dim is None else argument.select(dim, index)

    results = [op.torch_op(*item_of(list(flat), dims, index)) for index in range(info.batch_size)]
    return torch.stack(results), 0


for _op in (dequantize, linear):
    torch.library.register_vmap(_op.torch_op, functools.partial(_batched, _op), lib=LIBRARY)
