"""The settings of a quantization."""

import dataclasses
from typing import Literal

import torch

from nybble.formats.four_bit import DEFAULT_BLOCKSIZE, check_storage_dtype
from nybble.formats.scales import check_blocksize
from nybble.formats.weight import FORMATS, WeightFormat, format_class
from nybble.ops.checks import check_float
from nybble.ops.int8 import check_threshold

QUANTS = FORMATS.keys()
METHODS = ("absmax", "search", "gptq")
# Kinds of weight that are quantized only on request. Each is a field of `Recipe`.
EXTRAS = ("embeddings", "head", "convolutions", "experts")

Kind = Literal["linear", "embeddings", "head", "convolutions", "experts"]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The fields are `quantize_model`'s arguments."""

    quant: str = "nf4"
    method: str | None = None
    blocksize: int = DEFAULT_BLOCKSIZE
    compress_statistics: bool = True
    signed_scales: bool = False
    embeddings: str | bool | None = None
    head: str | bool | None = None
    convolutions: str | bool | None = None
    experts: str | bool | None = None
    compute_dtype: torch.dtype | None = None
    quant_storage: torch.dtype = torch.uint8
    threshold: float = 6.0

    def __post_init__(self) -> None:
        format = format_class(self.quant, "quant")
        if self.method not in (None, *METHODS):
            raise ValueError(f"method must be one of {', '.join(METHODS)}, got {self.method!r}")
        for kind in ("linear", *EXTRAS):
            if (quant := self.quant_of(kind)) is not None:
                format_class(quant, kind)
                self.format(quant)
        if self.signed_scales and (self.method == "absmax" or not format.is_lopsided):
            lopsided = " or ".join(name for name, cls in FORMATS.items() if cls.is_lopsided)
            raise ValueError(
                f"scales of either sign need {lopsided}, whose grid is lopsided, and search or gptq"
            )
        check_blocksize(self.blocksize)
        check_storage_dtype(self.quant_storage)
        check_threshold(self.threshold)
        if self.compute_dtype is not None:
            check_float("compute_dtype", self.compute_dtype)

    def quant_of(self, kind: str) -> str | None:
        """Return the format for weights of `kind`, or None if they are to stay as they are."""
        asked = kind == "linear" or getattr(self, kind)
        return self.quant if asked is True else asked or None

    def format(self, quant: str | None = None) -> WeightFormat:
        """Return the format called `quant`, by default that of the linear layers."""
        cls = format_class(quant or self.quant)
        return cls.from_options(self.blocksize, self.compress_statistics, self.threshold)
