"""What the int8 layers share: finding the weight's scales, and checkpoints.

A checkpoint holds `weight` (int8), `SCB` (its row scales) and `weight_format` (its layout).
"""

from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.layouts import INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING as ORDER_OF_FORMAT
from nybble.formats.untrusted import brief, stored_number
from nybble.functional.int8 import dequantize_rows
from nybble.nn.int8params import Int8Params, quantize_weight, read_scales
from nybble.nn.quantized_layer import QuantizedLayer, check_shape


class Layer8bit(QuantizedLayer):
    def _row_scales(self) -> Tensor | None:
        return getattr(self.weight, "SCB", None)

    # Distributed checkpoints follow `state_dict` keys by getattr.
    @property
    def SCB(self) -> Tensor | None:
        return self._row_scales()

    @property
    def weight_format(self) -> Tensor:
        return torch.tensor(0, dtype=torch.uint8, device="cpu")

    def _scales_for_forward(self, weight: Tensor) -> Tensor:
        if weight.dtype != torch.int8 and isinstance(weight, Int8Params):
            weight.quantize_in_place()
        scales = self._row_scales()
        if scales is None or weight.dtype != torch.int8:
            raise RuntimeError(
                f"the weight of this {type(self).__name__} has no row scales (SCB): "
                "it must be an Int8Params that holds values, on a real device"
            )
        return scales.float()  # some loaders cast them to 16 bits

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.weight.dtype == torch.int8 and (scales := self._row_scales()) is not None:
            destination[f"{prefix}SCB"] = scales if keep_vars else scales.detach()
            destination[f"{prefix}weight_format"] = self.weight_format

    def _load_beside_shards(self, state_dict: dict[str, Any], prefix: str, stored: Tensor) -> None:
        if torch.int8 in (stored.dtype, self.weight.dtype):
            raise ValueError(
                "int8 codes cannot be sharded; use a 4-bit layer, or leave this one whole"
            )

    def _pop_weight(
        self, state_dict: dict[str, Any], prefix: str, stored: Tensor, assigns: bool
    ) -> Int8Params:
        scales = state_dict.pop(f"{prefix}SCB", None)
        order = _order_of(state_dict.pop(f"{prefix}weight_format", 0))
        weight, shape = self.weight, self._weight_shape()
        device = stored.device if assigns else weight.device
        keeps_floats = getattr(weight, "has_fp16_weights", False)

        if stored.dtype == torch.int8:
            if scales is None:
                raise ValueError("it holds int8 codes, but the checkpoint lacks their scales (SCB)")
            if order != "row":
                stored = ops.from_layout(stored, order, *shape)
            check_shape(stored.shape, shape)
            scales = read_scales(scales, shape[0], device)
            codes = stored.to(device, copy=not assigns)
            if not keeps_floats:
                return Int8Params(codes, SCB=scales)
            stored = dequantize_rows(codes, scales, weight.dtype)
        elif scales is not None:
            raise ValueError(f"it comes with scales (SCB), so it must be int8, not {stored.dtype}")
        elif not stored.is_floating_point():
            raise ValueError(f"it must hold floats or int8 codes, not {stored.dtype}")
        check_shape(stored.shape, shape)
        if weight.dtype == torch.int8:
            codes, scales = quantize_weight(stored.to(device), "the weight")
            return Int8Params(codes, SCB=scales)
        values = stored if assigns else stored.to(device, weight.dtype, copy=True)
        return Int8Params(values, weight.requires_grad, keeps_floats)


def _order_of(weight_format: Any) -> str:
    weight_format = stored_number("weight_format", weight_format)
    for number, order in ORDER_OF_FORMAT.items():
        if weight_format in (number, order):
            return order
    raise ValueError(f"weight_format must be one of {ORDER_OF_FORMAT}, got {brief(weight_format)}")
