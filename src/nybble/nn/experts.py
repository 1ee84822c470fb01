"""Fused experts in any format: a tensor that stands for a quantized stack of matrices.

A mixture of experts computes `linear(x, stack[expert])` or `x @ stack[expert]` for each expert in
use. Those run on that expert's codes. Any other use of the stack decodes it.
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
    _weight: PackedWeight

    def __new__(cls, weight: PackedWeight, dtype: torch.dtype) -> "QuantizedExperts":
        self = super().__new__(cls, weight.shape, dtype, weight.codes.device)
        self._weight = weight
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedExperts(shape={tuple(self.shape)}, dtype={self.dtype})"

    def materialize(self) -> Tensor:
        return ops.dequantize(self._weight, self.dtype)

    def __getitem__(self, index: Any) -> Tensor:
        is_scalar = isinstance(index, Tensor) and index.dim() == 0 and index.dtype == torch.int64
        if self.dim() != 3 or not (is_scalar or type(index) is int):
            return self.materialize()[index]
        stack, (count, *shape) = self._weight, self.shape
        number = range(count)[index]
        if (matrix := stack.format.select(stack, number)) is not None:
            return QuantizedExperts(matrix, self.dtype)
        rows = stack.format.reshape(stack, (count, math.prod(shape)))
        row = torch.tensor(number, device=self.device)
        return stack.format.decode_rows(rows, row, self.dtype).view(shape)

    @classmethod
    def intercept(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands: list[Any] = [*args, None, None, None]
        x, matrix, bias = operands[:3]
        if isinstance(matrix, cls) and matrix.dim() == 2 and not isinstance(x, cls):
            if func is torch.nn.functional.linear:
                return linear(x, matrix._weight, kwargs.get("bias", bias))
            if func in _MATMULS and not kwargs:
                return linear(x, matrix._weight, transpose=False)
        return func(*args, **kwargs)
