"""Row-wise int8, as LLM.int8 stores it: value = code * absmax of its row / 127."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.grid import Grid
from nybble.formats.layouts import INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING as ORDER_OF_FORMAT
from nybble.formats.scales import check_sized
from nybble.formats.untrusted import brief, stored_floats, stored_number
from nybble.formats.weight import DECODE_AND_MULTIPLY, PackedWeight, WeightFormat
from nybble.ops.checks import check_dtype, check_matrix
from nybble.ops.int8 import check_threshold

_HALF = torch.finfo(torch.float16)


@dataclasses.dataclass(frozen=True)
class Int8(WeightFormat):
    """The codes have the weight's shape. Each scale is for an equal share of them.

    The product rounds its input to int8 too, unless `rounds_input` is off. Columns of the input
    with an entry as large as a positive `threshold` stay in floating point.
    """

    threshold: float = 0.0
    rounds_input: bool = True

    name = "int8"
    tensor_names = "weight", "row_scales"
    entry_names = "SCB", "weight_format"
    gains_from_search = False  # the rounding of the input costs more than that of the weight

    def __post_init__(self) -> None:
        check_threshold(self.threshold)

    @classmethod
    def from_options(cls, blocksize: int, nested: bool, threshold: float) -> "Int8":
        return cls(float(threshold))

    def check(self, weight: PackedWeight) -> None:
        codes, scales = weight.tensors
        check_dtype("the weight", codes, torch.int8)
        if codes.shape != weight.shape or not weight.shape:
            raise ValueError(f"codes of shape {tuple(codes.shape)} are no {weight.shape} weight")
        # A convolution has a scale for each output, and a stack of experts one for each row.
        is_by_output = isinstance(scales, Tensor) and scales.numel() == codes.shape[0]
        rows = codes.shape[0] if is_by_output else codes.shape[:-1].numel()
        check_sized("SCB", scales, torch.float32, rows, "one scale for each row of the weight")

    def encode(self, matrix: Tensor) -> PackedWeight:
        check_matrix("an int8 weight", matrix)
        # The format rounds to float16 first. Rows that this would ruin are taken as they are.
        codes, scales, _ = ops.int8_quantize_rows(matrix.half(), 0.0)
        if not scales.is_meta:
            (ruined,) = (~(scales >= _HALF.tiny) | (scales > _HALF.max)).nonzero(as_tuple=True)
            codes[ruined], scales[ruined], _ = ops.int8_quantize_rows(matrix[ruined], 0.0)
        return PackedWeight(self, matrix.shape, matrix.dtype, (codes, scales))

    def decode(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        codes, scales = weight.tensors
        rows = codes.reshape(scales.numel(), codes.numel() // max(scales.numel(), 1))
        steps = scales.detach().reshape(-1, 1) / 127
        if torch.compiler.is_compiling():
            return (rows * steps).to(dtype).view(codes.shape)
        # This makes no float32 copy on the way.
        return torch.mul(rows, steps, out=rows.new_empty(rows.shape, dtype=dtype)).view(codes.shape)

    def grid(self, matrix: Tensor) -> Grid:
        return _Grid(self, matrix)

    def product_kernel(self, transpose: bool) -> str:
        return "int8_linear" if transpose and self.rounds_input else DECODE_AND_MULTIPLY

    def exact(self) -> "Int8":
        return self.of(0.0, False)

    def reshape(self, weight: PackedWeight, shape: Sequence[int]) -> PackedWeight:
        return super().reshape(weight, shape).with_codes(weight.codes.view(shape))

    def entry_key(self, key: str, name: str, in_layer: bool) -> str:
        return key.removesuffix("weight") + name if in_layer else f"{key}.{name}"

    def entries(self, weight: PackedWeight) -> dict[str, Tensor]:
        return {"SCB": weight.tensors[1]}

    def save(self, weight: PackedWeight, key: str, in_layer: bool) -> dict[str, Tensor]:
        saved = super().save(weight, key, in_layer)
        if in_layer:
            saved[self.entry_key(key, "weight_format", in_layer)] = row_order()
        return saved

    def read(
        self, codes: Tensor, entries: Mapping[str, Any], shape: Sequence[int] | None, device: Any
    ) -> PackedWeight:
        if entries.get("SCB") is None:
            raise ValueError("it holds int8 codes, but the checkpoint lacks their scales (SCB)")
        if codes.dtype != torch.int8:
            raise ValueError(f"it comes with scales (SCB), so it must be int8, not {codes.dtype}")
        if (order := _order_of(entries.get("weight_format", 0))) != "row":
            if shape is None:
                raise ValueError(
                    "it is in a tiled layout; load it with `Linear8bitLt.load_state_dict`"
                )
            codes = ops.from_layout(codes, order, *shape)
        scales = stored_floats("SCB", entries["SCB"], device).reshape(-1)
        weight = with_scales(codes, scales, self)
        if shape is None or codes.shape == tuple(shape):  # else the caller has a better message
            self.check(weight)
        return weight

    def stock_settings(self) -> dict[str, Any]:
        return {"load_in_4bit": False, "load_in_8bit": True, "bnb_4bit_quant_type": "fp4"}


def with_scales(codes: Tensor, scales: Tensor, format: WeightFormat) -> PackedWeight:
    """Return bitsandbytes' pair of `CB` and `SCB` as one weight."""
    return PackedWeight(format, codes.shape, torch.float32, (codes, scales))


def row_order() -> Tensor:
    """Return the `weight_format` of codes that are not tiled."""
    return torch.tensor(0, dtype=torch.uint8, device="cpu")


def _order_of(weight_format: Any) -> str:
    weight_format = stored_number("weight_format", weight_format)
    for number, order in ORDER_OF_FORMAT.items():
        if weight_format in (number, order):
            return order
    raise ValueError(f"weight_format must be one of {ORDER_OF_FORMAT}, got {brief(weight_format)}")


class _Grid(Grid):
    """Each row is one block."""

    search = 56.25, 0.125, 4096

    def __init__(self, format: Int8, matrix: Tensor) -> None:
        levels = torch.arange(-127, 128, dtype=torch.float32, device=matrix.device) / 127
        super().__init__(matrix, levels, matrix.shape[1])
        self._format = format

    def nearest(self, scaled: Tensor) -> Tensor:
        return (scaled * 127).round_().clamp_(-127, 127).add_(127).long()

    def pack(self, ranks: Tensor) -> PackedWeight:
        codes = (ranks - 127).view(torch.int8)  # wraps around
        return PackedWeight(self._format, self.shape, self.dtype, (codes, self.scales))
