"""Which classes hold a weight in a model.

peft and transformers recognize bitsandbytes' classes, so its formats get those. All others get the
generic ones.
"""

from typing import NamedTuple

from nybble.formats.weight import WeightFormat
from nybble.nn import layers
from nybble.nn.quantized_parameter import PackedParameter, QuantizedParameter


class Classes(NamedTuple):
    parameter: type[QuantizedParameter] = PackedParameter
    linear: type[layers.QuantizedLinear] = layers.QuantizedLinear
    embedding: type[layers.QuantizedEmbedding] = layers.QuantizedEmbedding
    tied_linear: type[layers.QuantizedLinear] = layers.TiedLinear
    tied_embedding: type[layers.QuantizedEmbedding] = layers.TiedEmbedding


ADAPTERS: dict[type[WeightFormat], Classes] = {}


def classes_for(format: WeightFormat) -> Classes:
    return ADAPTERS.get(type(format), Classes())
