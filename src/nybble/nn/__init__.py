"""Quantized layers and their parameters, under the names of `bitsandbytes.nn`."""

from nybble.nn import parametrize
from nybble.nn.embedding4bit import Embedding4bit, EmbeddingFP4, EmbeddingNF4
from nybble.nn.linear4bit import Linear4bit, LinearFP4, LinearNF4
from nybble.nn.params4bit import Params4bit

__all__ = [
    "Embedding4bit",
    "EmbeddingFP4",
    "EmbeddingNF4",
    "Linear4bit",
    "LinearFP4",
    "LinearNF4",
    "Params4bit",
    "parametrize",
]
