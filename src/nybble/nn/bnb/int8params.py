"""The int8 parameter."""

from typing import Any

import torch
from torch import Tensor

from nybble.formats.quant_state import moved
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.int8 import Int8
from nybble.internals.pytorch import make_subclass
from nybble.nn.quantized_parameter import QuantizedParameter


class Int8Params(QuantizedParameter):
    """A matrix in row-wise int8, or with `has_fp16_weights` one that stays in floating point.

    It holds floats until `.to(device)` quantizes them, on the CPU too. From then on its data is
    int8, which `CB` also names, and `SCB` holds each row's float32 absmax.
    """

    has_fp16_weights: bool
    SCB: Tensor | None

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = True,
        has_fp16_weights: bool = False,
        CB: Tensor | None = None,
        SCB: Tensor | None = None,
        **kwargs: Any,
    ) -> "Int8Params":
        if data is None:
            data = torch.empty(0) if CB is None else CB
        self = make_subclass(cls, data, requires_grad and data.is_floating_point())
        vars(self).update(kwargs)  # marks that other libraries put on parameters
        self.has_fp16_weights = has_fp16_weights
        self.SCB = SCB
        return self

    @classmethod
    def from_packed(cls, weight: PackedWeight, storage: torch.dtype) -> "Int8Params":
        return cls(weight.codes, SCB=weight.tensors[1])

    def state_tensors(self) -> list[Tensor]:
        return [] if self.SCB is None else [self.SCB]

    @property
    def CB(self) -> Tensor | None:
        return self.data if self._is_quantized() else None

    @CB.setter
    def CB(self, codes: Tensor | None) -> None:
        # There is no second copy to release, so None changes nothing.
        if codes is not None and not self.has_fp16_weights:
            self.requires_grad = False
            self.data = codes

    def _is_quantized(self) -> bool:
        return self.dtype == torch.int8

    def _quantizes_on_move(self) -> bool:
        return not self.has_fp16_weights and not self._is_quantized()

    def _casts_as_tensor(self, device: torch.device | None) -> bool:
        # Unlike packed codes, these are numbers.
        return (device is None and self._is_quantized()) or super()._casts_as_tensor(device)

    def _hold_quantized(self, values: Tensor) -> None:
        codes, self.SCB = Int8().quantize(values, f"the {tuple(values.shape)} int8 weight").tensors
        self.requires_grad, self.grad = False, None
        self.data = codes

    def _attributes_on(self, device: torch.device) -> dict[str, Any]:
        return vars(self) | {"SCB": None if self.SCB is None else moved(self.SCB, device)}
