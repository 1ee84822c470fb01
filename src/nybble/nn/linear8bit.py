"""The LLM.int8 layer."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from nybble.autograd.int8 import MatmulLtState, linear_int8
from nybble.nn.int8params import Int8Params
from nybble.nn.layer8bit import Layer8bit
from nybble.ops.int8 import check_threshold
from nybble.ops.shortcuts import Shortcuts


class _LayerState(MatmulLtState):
    """A state whose `CB` and `SCB` are those of its layer's weight, once that is int8.

    Other libraries read and write them in both places; this way the two cannot disagree.
    """

    def bind(self, layer: torch.nn.Module) -> None:
        self._layer = weakref.ref(layer)

    def _frozen_weight(self) -> Any:
        layer = vars(self).get("_layer", lambda: None)()
        weight = getattr(layer, "weight", None)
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
        return {name: value for name, value in vars(self).items() if name != "_layer"}


class Linear8bitLt(Layer8bit, torch.nn.Linear):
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
        check_threshold(threshold)
        super().__init__(input_features, output_features, bias, device)
        self.index = index
        self._shortcuts = Shortcuts()
        self.weight = Int8Params(self.weight.data, has_fp16_weights, has_fp16_weights)
        self.state: MatmulLtState = _LayerState(
            threshold=threshold, has_fp16_weights=has_fp16_weights
        )
        self._claim_weight()

    def _weight_shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def _claim_weight(self) -> None:
        if isinstance(self.state, _LayerState):
            self.state.bind(self)
            if self.weight.dtype != torch.int8:
                self.state.reset_grads()

    def _row_scales(self) -> Tensor | None:
        scales = super()._row_scales()
        return self.state.SCB if scales is None else scales

    def train(self, mode: bool = True) -> Any:
        self.state.is_training = mode
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        weight, state = self.weight, self.state
        if weight.dtype != torch.int8 and getattr(weight, "has_fp16_weights", True):
            return linear_int8(x, weight, *state.quantized(weight), self.bias, state.threshold)
        scales = self._scales_for_forward(weight)
        shortcuts = self._shortcuts if x.is_cuda and not torch.compiler.is_compiling() else None
        return linear_int8(x, weight, weight, scales, self.bias, state.threshold, shortcuts)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, threshold={self.state.threshold}"
