"""The linear layer and the embedding, for a frozen weight of any format."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from nybble.autograd.linear import linear
from nybble.formats.weight import PackedWeight, WeightFormat
from nybble.nn.quantized_layer import QuantizedLayer, probe
from nybble.nn.quantized_parameter import PackedParameter
from nybble.ops.checks import check_float


class QuantizedLinear(QuantizedLayer, torch.nn.Linear):
    """`torch.nn.Linear` with its weight in `format`.

    The layer starts with float weights, so that they can be loaded. They are quantized by
    `.to(device)` or by the first call. The input, [..., in_features] in float32, float16 or
    bfloat16, and the bias get gradients. The output has the input's dtype.

    Args:
        compute_dtype: cast the input to this for the product; by default it is used as it is.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        format: WeightFormat,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        if compute_dtype is not None:
            check_float("compute_dtype", compute_dtype)
        super().__init__(in_features, out_features, bias, device)
        self.compute_dtype = compute_dtype
        self.weight = PackedParameter(self.weight.data, format=format)

    @classmethod
    def on_meta(cls, weight: PackedWeight, compute_dtype: torch.dtype | None) -> Any:
        """Return a layer without values or bias, that a parameter of `weight` can be put in."""
        rows, columns = weight.shape
        return cls(columns, rows, weight.format, False, compute_dtype, "meta")

    def _weight_shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def _weight_and_bias(self) -> tuple[Any, Any]:
        held = self._parameters  # `Module.__getattr__` takes a tenth of a small call's time
        if "weight" in held and "bias" in held:
            return held["weight"], held["bias"]
        return self.weight, self.bias

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self._weight_and_bias()
        packed, dtype = self._packed(weight) or self._quantize_now(weight), x.dtype
        if self.compute_dtype is not None and self.compute_dtype != dtype:
            check_float("the input", dtype)
            x = x.to(self.compute_dtype)
        out = linear(x, packed, bias)
        return out if out.dtype is dtype else out.to(dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._describe_format()}"


class QuantizedEmbedding(QuantizedLayer, torch.nn.Embedding):
    """`torch.nn.Embedding` with its table in `format`; only the rows asked for are decoded.

    It is quantized by `.to(device)` or by the first call. Indices of any shape give
    [..., embedding_dim] in `dtype`, which follows each cast of the layer.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        format: WeightFormat,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.dtype = self.weight.dtype
        self.weight = PackedParameter(self.weight.data, format=format)

    @classmethod
    def on_meta(cls, weight: PackedWeight, dtype: torch.dtype) -> Any:
        """Return a layer without values, that a parameter of `weight` can be put in."""
        rows, columns = weight.shape
        return cls(rows, columns, weight.format, "meta", dtype)

    def _weight_shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.dtype = probe(fn, self.dtype, self.weight.device).dtype
        return super()._apply(fn, recurse)

    def forward(self, input: Tensor) -> Tensor:
        table = self._packed(self.weight) or self._quantize_now(self.weight)
        table.format.check(table)
        if input.device != (device := table.codes.device):
            raise ValueError(f"the indices are on {input.device}, but the weight is on {device}")
        return table.format.decode_rows(table, input, self.dtype)


class TiedLayer(QuantizedLayer):
    """Shares the table of an embedding, which saves and loads it for both."""

    def _save_to_state_dict(self, *args: Any) -> None:
        with self._weight_hidden():
            torch.nn.Module._save_to_state_dict(self, *args)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.pop(f"{prefix}weight", None)  # a float checkpoint has it under both names
        with self._weight_hidden():
            torch.nn.Module._load_from_state_dict(self, state_dict, prefix, *args)


class TiedLinear(TiedLayer, QuantizedLinear):
    """A `QuantizedLinear` whose weight is that of an embedding."""


class TiedEmbedding(TiedLayer, QuantizedEmbedding):
    """A `QuantizedEmbedding` whose table is that of another."""
