"""The settings of a quantization."""

import dataclasses
import math
from typing import Literal

import torch

from nybble.formats.four_bit import DEFAULT_BLOCKSIZE, check_storage_dtype
from nybble.formats.scales import check_blocksize
from nybble.formats.weight import FORMATS, WeightFormat, format_class
from nybble.ops.checks import check_float
from nybble.ops.int8 import check_threshold

QUANTS = FORMATS.keys()
METHODS = ("absmax", "search", "gptq", "distill")
DISTILL_TOKENS = 49152
# Kinds of weight that are quantized only on request. Each is a field of `Recipe`.
EXTRAS = ("embeddings", "head", "convolutions", "experts")
_FOR_A_BUDGET = "trellis4"  # stands for all widths, until each weight has its own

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
    bits: float | None = None
    size: int | None = None
    distill_tokens: int = DISTILL_TOKENS

    def __post_init__(self) -> None:
        if self.has_budget:
            self._check_budget()
        if not isinstance(self.distill_tokens, int) or self.distill_tokens < 1:
            raise ValueError(
                f"distill_tokens must be a positive integer, got {self.distill_tokens!r}"
            )
        if self.distill_tokens != DISTILL_TOKENS and self.method != "distill":
            raise ValueError("distill_tokens has no effect without the method distill")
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

    def _check_budget(self) -> None:
        name, asked = ("bits", self.bits) if self.size is None else ("size", self.size)
        if self.bits is not None and self.size is not None:
            raise ValueError("give either bits or a size, not both")
        if not isinstance(asked, int | float) or not 0 < asked < math.inf:
            raise ValueError(f"{name} must be a positive number, got {asked!r}")
        named = [kind for kind in EXTRAS if isinstance(getattr(self, kind), str)]
        if self.quant not in (Recipe.quant, _FOR_A_BUDGET) or named:
            raise ValueError(
                f"{name} chooses the formats, so {(named or ['quant'])[0]} cannot name one"
            )
        if self.method == "absmax":
            raise ValueError(f"{name} needs calibration, which the method absmax does not use")
        object.__setattr__(self, "quant", _FOR_A_BUDGET)
        for kind in ("embeddings", "head", "experts"):
            object.__setattr__(self, kind, getattr(self, kind) is not False)

    @property
    def has_budget(self) -> bool:
        return self.bits is not None or self.size is not None

    @property
    def feeds_back(self) -> bool:
        """Whether weights are rounded so as to cancel the errors of those before them."""
        return self.method in ("gptq", "distill")

    def quant_of(self, kind: str) -> str | None:
        """Return the format for weights of `kind`, or None if they are to stay as they are."""
        asked = kind == "linear" or getattr(self, kind)
        return self.quant if asked is True else asked or None

    def format(self, quant: str | None = None) -> WeightFormat:
        """Return the format called `quant`, by default that of the linear layers."""
        cls = format_class(quant or self.quant)
        return cls.from_options(self.blocksize, self.compress_statistics, self.threshold)
