"""The embedding with a frozen int8 table."""

import torch
from torch import Tensor
from torch.types import Device

from nybble.functional.int8 import dequantize_rows
from nybble.nn.int8params import Int8Params
from nybble.nn.layer8bit import Layer8bit
from nybble.nn.quantized_layer import QuantizedEmbedding


class Embedding8bit(Layer8bit, QuantizedEmbedding):
    """`torch.nn.Embedding` with each row in int8; only the rows asked for are decoded.

    It is quantized by `.to(device)` or by the first call. Indices of any shape give
    [..., embedding_dim] in `dtype`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.dtype = self.weight.dtype
        self.weight = Int8Params(self.weight.data, requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        scales = self._scales_for_forward(self.weight)
        look_up = torch.nn.functional.embedding
        return dequantize_rows(
            look_up(input, self.weight), look_up(input, scales.view(-1, 1)), self.dtype
        )
