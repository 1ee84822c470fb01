"""Embeddings with a frozen 4-bit table."""

import torch
from torch import Tensor
from torch.types import Device

from nybble.functional.four_bit import dequantize_4bit_rows
from nybble.nn.layer4bit import Layer4bit
from nybble.nn.quantized_layer import QuantizedEmbedding


class Embedding4bit(Layer4bit, QuantizedEmbedding):
    """`torch.nn.Embedding` with its table in NF4 or FP4; only the rows asked for are decoded.

    Like `Linear4bit`, it is quantized by `.to(device)` or by the first call. Indices of any shape
    give [..., embedding_dim] in `dtype`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.dtype = self.weight.dtype
        self._hold_weight(
            compress_statistics=False, quant_type=quant_type, quant_storage=quant_storage
        )

    def forward(self, input: Tensor) -> Tensor:
        state = self._state_for_forward(self.weight)
        return dequantize_4bit_rows(self.weight, state, input, self.dtype)


class _FixedTypeEmbedding(Embedding4bit):
    _quant_type: str

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, dtype, self._quant_type, quant_storage, device
        )


class EmbeddingFP4(_FixedTypeEmbedding):
    """`Embedding4bit` with `quant_type="fp4"`."""

    _quant_type = "fp4"


class EmbeddingNF4(_FixedTypeEmbedding):
    """`Embedding4bit` with `quant_type="nf4"`."""

    _quant_type = "nf4"
