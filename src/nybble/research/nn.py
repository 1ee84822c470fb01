"""Linear layers in simulated fp8: 4 exponent bits forward, and 5 backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from nybble.functional import create_fp8_map
from nybble.research.fp8 import matmul_fp8_global, matmul_fp8_mixed


class _LinearFP8(torch.nn.Linear):
    _matmul: Callable[..., Tensor]

    def __init__(self, input_features: int, output_features: int, bias: bool = True) -> None:
        super().__init__(input_features, output_features, bias)
        # Not buffers, which casting the layer would round.
        self.fw_code = create_fp8_map(True, 4, 3, 8)
        self.bw_code = create_fp8_map(True, 5, 2, 8)

    def forward(self, x: Tensor) -> Tensor:
        self.fw_code, self.bw_code = self.fw_code.to(x.device), self.bw_code.to(x.device)
        out = type(self)._matmul(x, self.weight.T, self.fw_code, self.bw_code)
        return out if self.bias is None else out + self.bias.to(out.dtype)


class LinearFP8Global(_LinearFP8):
    """`torch.nn.Linear` by `matmul_fp8_global`."""

    _matmul = matmul_fp8_global


class LinearFP8Mixed(_LinearFP8):
    """`torch.nn.Linear` by `matmul_fp8_mixed`."""

    _matmul = matmul_fp8_mixed
