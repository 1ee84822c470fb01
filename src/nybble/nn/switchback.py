"""Trainable linear layers that multiply in int8, by SwitchBack."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from nybble.autograd.autocast import autocast_input
from nybble.autograd.switchback import SwitchBack
from nybble.nn.bnb.layers8bit import Linear8bitLt


class SwitchBackLinear(torch.nn.Linear):
    """`torch.nn.Linear` with its output and its input's gradient computed in int8.

    A float input [..., in_features] gives [..., out_features] in its dtype.

    Args:
        vector_wise_quantization: one scale for each vector of the weight, not one for all of it.
        mem_efficient: keep the input for the backward pass in int8.
    """

    _vector_wise_by_default = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        vector_wise_quantization: bool | None = None,
        mem_efficient: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        if vector_wise_quantization is None:
            vector_wise_quantization = self._vector_wise_by_default
        self.vector_wise_quantization = vector_wise_quantization
        self.mem_efficient = mem_efficient

    def forward(self, x: Tensor) -> Tensor:
        options = self.vector_wise_quantization, self.mem_efficient
        return SwitchBack.apply(autocast_input(x), self.weight, self.bias, *options)


class SwitchBackLinearGlobal(SwitchBackLinear):
    """`SwitchBackLinear` with one scale for the whole weight."""


class SwitchBackLinearVectorwise(SwitchBackLinear):
    """`SwitchBackLinear` with one scale for each vector of the weight."""

    _vector_wise_by_default = True


class StandardLinear(torch.nn.Linear):
    """The floating-point layer that the SwitchBack layers are compared with."""


class SwitchBackLinearBnb(Linear8bitLt):
    """`Linear8bitLt`, whose weight gradient is in floating point, in an older argument order."""

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        has_fp16_weights: bool = True,
        memory_efficient_backward: bool = False,
        threshold: float = 0.0,
        index: Any = None,
        device: Device = None,
    ) -> None:
        super().__init__(
            input_features, output_features, bias, has_fp16_weights, threshold, index, device
        )
