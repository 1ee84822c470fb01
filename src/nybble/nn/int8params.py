"""The int8 parameter."""

from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.quant_state import moved
from nybble.formats.scales import check_sized
from nybble.formats.untrusted import stored_tensor
from nybble.nn.quantized_parameter import QuantizedParameter, check_finite
from nybble.ops.checks import check_float, check_matrix

_HALF = torch.finfo(torch.float16)


def quantize_weight(values: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Return the codes and row scales of a finite weight; `name` is for the error."""
    check_float(name, values.dtype)
    check_matrix(name, values)
    values = values.detach()
    # The format rounds to float16 first. Rows that this would ruin are taken as they are.
    codes, scales, _ = ops.int8_quantize_rows(values.half(), 0.0)
    if scales.is_meta:
        return codes, scales
    (ruined,) = (~(scales >= _HALF.tiny) | (scales > _HALF.max)).nonzero(as_tuple=True)
    codes[ruined], scales[ruined], _ = ops.int8_quantize_rows(values[ruined], 0.0)
    check_finite(scales, name)
    return codes, scales


def read_scales(stored: object, rows: int, device: torch.device) -> Tensor:
    """Return a checked copy of a checkpoint's `SCB`; some loaders have cast it to 16 bits."""
    scales = stored_tensor("SCB", stored, device)
    dtype = torch.float32 if scales.is_floating_point() else scales.dtype
    scales = scales.to(device, dtype, copy=True).reshape(-1)
    check_sized("SCB", scales, torch.float32, rows, "one for each row")
    return scales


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
        self = Tensor._make_subclass(cls, data, requires_grad and data.is_floating_point())
        vars(self).update(kwargs)  # marks that other libraries put on parameters
        self.has_fp16_weights = has_fp16_weights
        self.SCB = SCB
        return self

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

    def _quantize(self, values: Tensor) -> None:
        codes, self.SCB = quantize_weight(values, f"the {tuple(values.shape)} int8 weight")
        self.requires_grad, self.grad = False, None
        self.data = codes

    def _attributes_on(self, device: torch.device) -> dict[str, Any]:
        return vars(self) | {"SCB": None if self.SCB is None else moved(self.SCB, device)}
