"""Quantized layers and their parameters, under the names of `bitsandbytes.nn`."""

from nybble.nn import parametrize
from nybble.nn.embedding import Embedding, StableEmbedding
from nybble.nn.embedding4bit import Embedding4bit, EmbeddingFP4, EmbeddingNF4
from nybble.nn.embedding8bit import Embedding8bit
from nybble.nn.int8params import Int8Params
from nybble.nn.linear4bit import Linear4bit, LinearFP4, LinearNF4
from nybble.nn.linear8bit import Linear8bitLt
from nybble.nn.outlier_aware import OutlierAwareLinear
from nybble.nn.params4bit import Params4bit
from nybble.nn.switchback import (
    StandardLinear,
    SwitchBackLinear,
    SwitchBackLinearBnb,
    SwitchBackLinearGlobal,
    SwitchBackLinearVectorwise,
)

__all__ = [
    "Embedding",
    "Embedding4bit",
    "Embedding8bit",
    "EmbeddingFP4",
    "EmbeddingNF4",
    "Int8Params",
    "Linear4bit",
    "Linear8bitLt",
    "LinearFP4",
    "LinearNF4",
    "OutlierAwareLinear",
    "Params4bit",
    "StableEmbedding",
    "StandardLinear",
    "SwitchBackLinear",
    "SwitchBackLinearBnb",
    "SwitchBackLinearGlobal",
    "SwitchBackLinearVectorwise",
    "parametrize",
]

# After the names that it repeats.
from nybble.nn import modules  # noqa: F401  # isort: skip
