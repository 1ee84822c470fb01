"""A tensor that stands for a quantized stack of matrices, and decodes no more than it must.

A mixture of experts computes `linear(x, stack[expert])` or `x @ stack[expert]` for each expert in
use. Those run on that expert's codes. Any other use of the stack decodes it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nybble import ops
from nybble.autograd.autocast import autocast_input
from nybble.autograd.four_bit import MatMul4Bit, linear_4bit
from nybble.autograd.int8 import linear_int8
from nybble.formats.quant_state import QuantState
from nybble.functional.four_bit import dequantize_4bit_rows, packed_operand
from nybble.functional.int8 import dequantize_rows

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm)


class Codes4bit(NamedTuple):
    codes: Tensor
    state: QuantState

    @property
    def shape(self) -> Any:
        return self.state.shape

    def decode(self, dtype: torch.dtype) -> Tensor:
        return ops.dequantize_4bit(*packed_operand(self.codes, self.state), dtype)

    def select(self, number: int, dtype: torch.dtype) -> Tensor:
        state, device = self.state, self.codes.device
        scales, (count, *shape) = state.scales(), self.shape
        size = math.prod(shape)
        blocks, straddles = divmod(size, scales.blocksize)
        if straddles:
            flat = state.map_tensors(lambda tensor: tensor)
            flat.shape = torch.Size((count, size))
            row = torch.tensor(number, device=device)
            return dequantize_4bit_rows(self.codes, flat, row, dtype).view(shape)
        absmax = scales.decode(torch.arange(number * blocks, (number + 1) * blocks, device=device))
        part = QuantState(absmax, shape, state.code, state.blocksize, state.quant_type, dtype)
        return LazyWeight(Codes4bit(self.codes.view(count, -1)[number], part), dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return linear_4bit(x, self.codes, self.state, bias)

    def matmul(self, x: Tensor) -> Tensor:
        return MatMul4Bit.apply(autocast_input(x), self.codes, None, None, self.state, False)


class Codes8bit(NamedTuple):
    codes: Tensor  # in the weight's shape
    scales: Tensor  # each is for an equal share of the flattened codes
    threshold: float

    @property
    def shape(self) -> Any:
        return self.codes.shape

    def decode(self, dtype: torch.dtype) -> Tensor:
        rows = self.codes.reshape(len(self.scales), -1)
        return dequantize_rows(rows, self.scales, dtype).view(self.shape)

    def select(self, number: int, dtype: torch.dtype) -> Tensor:
        scales = self.scales.view(len(self.codes), -1)[number]
        return LazyWeight(Codes8bit(self.codes[number], scales, self.threshold), dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return linear_int8(x, self.codes, self.codes, self.scales, bias, self.threshold)

    def matmul(self, x: Tensor) -> Tensor:
        return x @ self.decode(x.dtype)


class LazyWeight(Tensor):
    _stored: Codes4bit | Codes8bit

    def __new__(cls, stored: Codes4bit | Codes8bit, dtype: torch.dtype) -> "LazyWeight":
        self = Tensor._make_wrapper_subclass(
            cls, stored.shape, dtype=dtype, device=stored.codes.device
        )
        self._stored = stored
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __getitem__(self, index: Any) -> Tensor:
        is_scalar = isinstance(index, Tensor) and index.dim() == 0 and index.dtype == torch.int64
        if self.dim() == 3 and (is_scalar or type(index) is int):
            return self._stored.select(range(len(self))[index], self.dtype)
        return self._decoded()[index]

    def _decoded(self) -> Tensor:
        return self._stored.decode(self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            operands: list[Any] = [*args, None, None, None]
            x, weight, bias = operands[:3]
            if isinstance(weight, cls) and weight.dim() == 2 and not isinstance(x, cls):
                if func is torch.nn.functional.linear:
                    return weight._stored.linear(x, (kwargs or {}).get("bias", bias))
                if func in _MATMULS and not kwargs:
                    return weight._stored.matmul(x)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        written = func._schema.arguments[0].alias_info
        if written is not None and written.is_write and isinstance(args[0], cls):
            raise RuntimeError(f"a quantized weight is frozen, and {func} would change it")
        args, kwargs = tree_map_only(cls, cls._decoded, (args, kwargs or {}))
        return func(*args, **kwargs)
