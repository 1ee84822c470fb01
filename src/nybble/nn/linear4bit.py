"""Linear layers with a frozen 4-bit weight."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from nybble.autograd.four_bit import linear_4bit
from nybble.nn.layer4bit import Layer4bit
from nybble.nn.params4bit import Params4bit
from nybble.ops.checks import check_float
from nybble.ops.shortcuts import Shortcuts


class Linear4bit(Layer4bit, torch.nn.Linear):
    """`torch.nn.Linear` with its weight in NF4 or FP4.

    The layer starts with float weights, so that they can be loaded. They are quantized by
    `.to(device)` or by the first call. The input, [..., input_features] in float32, float16 or
    bfloat16, and the bias get gradients. The output has the input's dtype.

    Args:
        compute_dtype: cast the input to this for the product; by default it is used as it is.
        compress_statistics: quantize the scales too, which saves 0.37 bits a weight.
        quant_storage: the dtype that the packed bytes are viewed as, for FSDP.
        blocksize: weights that share a scale; 64 by default.
    """

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
        *,
        blocksize: int | None = None,
    ) -> None:
        if compute_dtype is not None:
            check_float("compute_dtype", compute_dtype)
        super().__init__(input_features, output_features, bias, device)
        self.compute_dtype = compute_dtype
        self._shortcuts = Shortcuts(), Shortcuts()
        self._hold_weight(
            blocksize=blocksize,
            compress_statistics=compress_statistics,
            quant_type=quant_type,
            quant_storage=quant_storage,
        )

    def _weight_shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def forward(self, x: Tensor) -> Tensor:
        held = self._parameters  # `Module.__getattr__` takes a tenth of a small call's time
        weight: Any = held["weight"] if "weight" in held else self.weight  # noqa: SIM401
        bias = held["bias"] if "bias" in held else self.bias  # noqa: SIM401
        state, dtype = self._state_for_forward(weight), x.dtype
        if self.compute_dtype is not None and self.compute_dtype != dtype:
            check_float("the input", dtype)
            x = x.to(self.compute_dtype)
        # Under FSDP the weight is a plain view, at another address each time.
        repeats = x.is_cuda and type(weight) is Params4bit and not torch.compiler.is_compiling()
        out = linear_4bit(x, weight, state, bias, self._shortcuts if repeats else None)
        return out if out.dtype == dtype else out.to(dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quant_type={getattr(self.weight, 'quant_type', None)}"


class _FixedTypeLinear(Linear4bit):
    _quant_type: str

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
        *,
        blocksize: int | None = None,
    ) -> None:
        super().__init__(
            input_features,
            output_features,
            bias,
            compute_dtype,
            compress_statistics,
            self._quant_type,
            quant_storage,
            device,
            blocksize=blocksize,
        )


class LinearFP4(_FixedTypeLinear):
    """`Linear4bit` with `quant_type="fp4"`."""

    _quant_type = "fp4"


class LinearNF4(_FixedTypeLinear):
    """`Linear4bit` with `quant_type="nf4"`, which suits normally distributed weights best."""

    _quant_type = "nf4"
