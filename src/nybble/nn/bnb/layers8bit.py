"""bitsandbytes' layers for int8."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from nybble.autograd.int8 import MatmulLtState, linear_int8
from nybble.autograd.linear import linear
from nybble.formats.weight import PackedWeight, WeightFormat
from nybble.formats.weights.int8 import Int8, row_order, with_scales
from nybble.nn.bnb.int8params import Int8Params
from nybble.nn.classes import ADAPTERS, Classes
from nybble.nn.layers import QuantizedEmbedding, QuantizedLinear, TiedLayer
from nybble.nn.quantized_layer import QuantizedLayer


class Layer8bit(QuantizedLayer):
    # Distributed checkpoints follow `state_dict` keys by getattr.
    @property
    def SCB(self) -> Tensor | None:
        return self._row_scales(self.weight)

    @property
    def weight_format(self) -> Tensor:
        return row_order()

    def _row_scales(self, weight: Tensor) -> Tensor | None:
        return weight.SCB if isinstance(weight, Int8Params) else self._remembered.get("SCB")

    def _packed(self, weight: Any) -> PackedWeight | None:
        if weight.dtype is not torch.int8 or (scales := self._row_scales(weight)) is None:
            return None
        is_narrow = scales.dtype is not torch.float32  # some loaders cast them to 16 bits
        return with_scales(weight, scales.float() if is_narrow else scales, self._format())

    def _quantize_now(self, weight: Tensor) -> PackedWeight:
        if weight.dtype == torch.int8:
            raise RuntimeError(f"the weight of this {type(self).__name__} has no row scales (SCB)")
        return super()._quantize_now(weight)

    def _format(self) -> WeightFormat:
        return Int8()

    def _parameter_for(self, weight: PackedWeight) -> Int8Params:
        if not getattr(self.weight, "has_fp16_weights", False):
            return Int8Params.from_packed(weight, torch.int8)
        values = weight.format.decode(weight, self.weight.dtype)
        return Int8Params(values, self.weight.requires_grad, has_fp16_weights=True)


class _LayerState(MatmulLtState):
    """A state whose `CB` and `SCB` are those of its layer's weight, once that is int8.

    Other libraries read and write them in both places; this way the two cannot disagree.
    """

    def bind(self, layer: torch.nn.Module) -> None:
        self._layer = weakref.ref(layer)
        vars(self).pop("_copied_weight", None)

    def _frozen_weight(self) -> Any:
        layer = vars(self).get("_layer", lambda: None)()
        weight = getattr(layer, "weight", vars(self).get("_copied_weight"))
        return weight if isinstance(weight, Int8Params) and weight.dtype == torch.int8 else None

    def _shared(name: Any) -> Any:
        def read(self: "_LayerState") -> Tensor | None:
            shared = getattr(self._frozen_weight(), name, None)
            return vars(self).get(f"_{name}") if shared is None else shared

        def write(self: "_LayerState", value: Tensor | None) -> None:
            weight = self._frozen_weight()
            vars(self)[f"_{name}"] = value if weight is None else None
            if weight is not None and value is not None:
                setattr(weight, name, value)

        return property(read, write)

    CB = _shared("CB")
    SCB = _shared("SCB")

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "_layer"}
        return kept | {"_copied_weight": self._frozen_weight()}  # for a copy without its layer


class Linear8bitLt(Layer8bit, QuantizedLinear):
    """`torch.nn.Linear` by LLM.int8: rows of weight and input in int8, outliers in floating point.

    The input is [..., input_features] in float32, float16 or bfloat16; the output has its dtype.

    Args:
        has_fp16_weights: keep the weight in floating point, to train it; it is quantized at each
            call. If off, `.to(device)` or the first call quantizes it for good.
        threshold: input columns with an entry of this magnitude stay in floating point. 0 turns
            that off; 6 is usual for language models.
        index, memory_efficient_backward: kept for bitsandbytes' sake; they have no effect.
    """

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        has_fp16_weights: bool = True,
        threshold: float = 0.0,
        index: Any = None,
        device: Device = None,
        *,
        memory_efficient_backward: bool = False,
    ) -> None:
        if isinstance(threshold, bool):
            raise TypeError("threshold must be a number; pass memory_efficient_backward by name")
        super().__init__(input_features, output_features, Int8(threshold), bias, None, device)
        self.index = index
        self.state: MatmulLtState = _LayerState(
            threshold=threshold, has_fp16_weights=has_fp16_weights
        )
        self.weight = Int8Params(self.weight.data, has_fp16_weights, has_fp16_weights)

    @classmethod
    def on_meta(cls, weight: Any, compute_dtype: torch.dtype | None) -> Any:
        rows, columns = weight.shape
        return cls(columns, rows, False, False, weight.format.threshold, device="meta")

    def _claim_weight(self) -> None:
        super()._claim_weight()
        if isinstance(state := vars(self).get("state"), _LayerState):
            state.bind(self)
            if self.weight is not None and self.weight.dtype != torch.int8:
                state.reset_grads()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"state": None})  # the weight is not new: keep its codes
        self.state = state["state"]
        if isinstance(self.state, _LayerState):
            self.state.bind(self)

    def _row_scales(self, weight: Tensor) -> Tensor | None:
        scales = super()._row_scales(weight)
        return self.state.SCB if scales is None else scales

    def _format(self) -> WeightFormat:
        return Int8.of(self.state.threshold, True)

    def _describe_format(self) -> str:
        return f"threshold={self.state.threshold}"

    def init_8bit_state(self) -> None:
        """Make `state.CB` and `state.SCB` ready, for a subclass that multiplies by itself."""
        if isinstance(self.weight, Int8Params) and not self.weight.has_fp16_weights:
            self.weight.quantize_in_place()
            self.state.CB, self.state.SCB = self.weight.CB, self._row_scales(self.weight)

    def train(self, mode: bool = True) -> Any:
        self.state.is_training = mode
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self._weight_and_bias()
        if weight.dtype is not torch.int8 and getattr(weight, "has_fp16_weights", True):
            return linear_int8(x, weight, self.state, bias)
        return linear(x, self._packed(weight) or self._quantize_now(weight), bias)


class Embedding8bit(Layer8bit, QuantizedEmbedding):
    """`QuantizedEmbedding` with each row in int8."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, Int8(), device, dtype)
        self.weight = Int8Params(self.weight.data, requires_grad=False)

    @classmethod
    def on_meta(cls, weight: PackedWeight, dtype: torch.dtype) -> Any:
        return cls(weight.shape[0], weight.shape[1], "meta", dtype)


class TiedLinear8bit(TiedLayer, Linear8bitLt):
    """A `Linear8bitLt` whose weight is that of an `Embedding8bit`."""


class TiedEmbedding8bit(TiedLayer, Embedding8bit):
    """An `Embedding8bit` whose table is that of another."""


ADAPTERS[Int8] = Classes(Int8Params, Linear8bitLt, Embedding8bit, TiedLinear8bit, TiedEmbedding8bit)
