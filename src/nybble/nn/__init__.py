"""Quantized layers and parameters, for any format and under the names of `bitsandbytes.nn`."""

from nybble.moved import old_submodules
from nybble.nn import encoder_layers, parametrize, replicas  # noqa: F401
from nybble.nn.bnb.int8params import Int8Params
from nybble.nn.bnb.layers4bit import (
    Embedding4bit,
    EmbeddingFP4,
    EmbeddingNF4,
    Linear4bit,
    LinearFP4,
    LinearNF4,
)
from nybble.nn.bnb.layers8bit import Embedding8bit, Linear8bitLt
from nybble.nn.bnb.params4bit import Params4bit
from nybble.nn.embedding import Embedding, StableEmbedding
from nybble.nn.layers import QuantizedEmbedding, QuantizedLinear
from nybble.nn.outlier_aware import OutlierAwareLinear
from nybble.nn.switchback import (
    StandardLinear,
    SwitchBackLinear,
    SwitchBackLinearBnb,
    SwitchBackLinearGlobal,
    SwitchBackLinearVectorwise,
)

__getattr__ = old_submodules(__name__)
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
    "QuantizedEmbedding",
    "QuantizedLinear",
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
