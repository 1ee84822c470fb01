"""Fused experts in any format: a tensor that stands for a quantized stack of matrices.

A module with a loop of its own computes `linear(x, stack[expert])` or `x @ stack[expert]` for each
expert in use. Those run on that expert's codes. Any other use of the stack decodes it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.autograd.linear import linear
from nybble.formats.weight import PackedWeight
from nybble.internals.pytorch import LazyTensor

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm)


class QuantizedExperts(LazyTensor):
    """If `transposed`, each matrix of `weight` stands for its transpose."""

    _weight: PackedWeight
    _transposed: bool

    def __new__(
        cls, weight: PackedWeight, dtype: torch.dtype, transposed: bool = False
    ) -> "QuantizedExperts":
        *count, rows, columns = weight.shape
        shape = (*count, columns, rows) if transposed else weight.shape
        self = super().__new__(cls, shape, dtype, weight.codes.device)
        self._weight, self._transposed = weight, transposed
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedExperts(shape={tuple(self.shape)}, dtype={self.dtype})"

    def materialize(self) -> Tensor:
        values = ops.dequantize(self._weight, self.dtype)
        return values.mT.contiguous() if self._transposed else values

    def __getitem__(self, index: Any) -> Tensor:
        is_scalar = isinstance(index, Tensor) and index.dim() == 0 and index.dtype == torch.int64
        if self.dim() != 3 or not (is_scalar or type(index) is int):
            return self.materialize()[index]
        stack, (count, *shape) = self._weight, self._weight.shape
        number = range(count)[index]
        if (matrix := stack.format.select(stack, number)) is not None:
            return QuantizedExperts(matrix, self.dtype, self._transposed)
        rows = stack.format.reshape(stack, (count, math.prod(shape)))
        row = torch.tensor(number, device=self.device)
        values = stack.format.decode_rows(rows, row, self.dtype).view(shape)
        return values.T if self._transposed else values

    @classmethod
    def intercept(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands: list[Any] = [*args, None, None, None]
        x, matrix, bias = operands[:3]
        if isinstance(matrix, cls) and matrix.dim() == 2 and not isinstance(x, cls):
            if func is torch.nn.functional.linear:
                return linear(x, matrix._weight, kwargs.get("bias", bias), not matrix._transposed)
            if func in _MATMULS and not kwargs:
                return linear(x, matrix._weight, transpose=matrix._transposed)
        return func(*args, **kwargs)
