"""A base for layers that treat known outlier features apart."""

import torch
from torch import Tensor
from torch.types import Device

from nybble.utils.outliers import OutlierTracer


class OutlierAwareLinear(torch.nn.Linear):
    """Subclasses give `quantize_weight` and `forward_with_outliers`.

    At the first call the layer asks `OutlierTracer`, which must have been initialized on the
    model, for its outlier features, and replaces its weight by what `quantize_weight` returns.
    """

    def __init__(
        self, input_features: int, output_features: int, bias: bool = True, device: Device = None
    ) -> None:
        super().__init__(input_features, output_features, bias, device)
        self.outlier_dim: Tensor | None = None
        self.is_quantized = False

    def forward_with_outliers(self, x: Tensor, outlier_idx: Tensor) -> Tensor:
        """Return [..., out_features] for `x` [..., in_features] and its int64 outlier features."""
        raise NotImplementedError(f"{type(self).__name__} must define forward_with_outliers")

    def quantize_weight(self, w: Tensor, outlier_idx: Tensor) -> Tensor:
        """Return floats of the same shape to replace `w` [out_features, in_features]."""
        raise NotImplementedError(f"{type(self).__name__} must define quantize_weight")

    def forward(self, x: Tensor) -> Tensor:
        if self.outlier_dim is None:
            self.outlier_dim = OutlierTracer.get_instance().get_outliers(self.weight)
        if self.outlier_dim is None:
            raise RuntimeError(
                "call OutlierTracer.get_instance().initialize(model) before this layer"
            )
        if not self.is_quantized:
            with torch.no_grad():
                self.weight.copy_(self.quantize_weight(self.weight, self.outlier_dim))
            self.is_quantized = True
        return self.forward_with_outliers(x, self.outlier_dim)
