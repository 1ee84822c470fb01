"""Each kind of quantized layer, and ways to exercise one."""

import io

import torch
from torch import nn

from nybble.nn import (
    Embedding8bit,
    EmbeddingFP4,
    EmbeddingNF4,
    Linear4bit,
    Linear8bitLt,
    LinearFP4,
    LinearNF4,
)
from nybble.nn.parametrize import replace_parameter_4bit

from support.numerics import assert_same_bits


def parametrized(**options):
    layer = nn.Linear(96, 40)
    replace_parameter_4bit(layer, "weight", **options)
    return layer


FOUR_BIT = {
    "linear": lambda: Linear4bit(96, 40),
    "plain nf4": lambda: LinearNF4(96, 40, bias=False, compress_statistics=False),
    "float storage": lambda: LinearFP4(96, 40, quant_storage=torch.float32, blocksize=128),
    "embedding": lambda: EmbeddingNF4(40, 96),
    "float embedding": lambda: EmbeddingFP4(40, 96, quant_storage=torch.bfloat16),
    "parametrized": lambda: parametrized(compress_statistics=True),
}
INT8 = {
    "int8": lambda: Linear8bitLt(96, 40, has_fp16_weights=False, threshold=0.9),
    "int8 embedding": lambda: Embedding8bit(40, 96),
}


def run(model, dtype=torch.float32):
    device = next(model.parameters()).device
    if isinstance(model[0], nn.Embedding):
        return model(torch.tensor([[0, 39], [7, 7]], device=device))
    return model(torch.linspace(-1, 1, 192, device=device, dtype=dtype).view(2, 96))


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    for key, tensor in expected.items():
        assert_same_bits(actual[key], tensor)


def snapshot(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
