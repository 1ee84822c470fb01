import pytest
import torch

import nybble
import nybble.functional as F
from nybble import research

from support.numerics import relative_error


def outputs_and_gradients(layer, forward, x, upstream):
    out = forward(x)
    return [out, *torch.autograd.grad(out, (x, layer.weight, layer.bias), upstream)]


@pytest.mark.parametrize(
    ("make", "limits"),
    [
        # Of the output, and the gradients of input and weight. 0 means that nothing is rounded.
        (lambda: nybble.nn.SwitchBackLinear(96, 40), (0.01, 0.01, 0)),
        (
            lambda: nybble.nn.SwitchBackLinearVectorwise(96, 40, mem_efficient=True),
            (0.01, 0.01, 0.01),
        ),
        (lambda: nybble.nn.StandardLinear(96, 40), (0, 0, 0)),
        (lambda: research.nn.LinearFP8Global(96, 40), (0.05, 0.07, 0.07)),
        (lambda: research.nn.LinearFP8Mixed(96, 40), (0.05, 0.07, 0)),
    ],
)
def test_layers_round_what_they_should_and_nothing_else(layer_device, make, limits):
    layer = make().to(layer_device)
    x, upstream = (torch.randn(2, 9, width, device=layer_device) for width in (96, 40))
    x.requires_grad_()
    ours = outputs_and_gradients(layer, layer, x, upstream)
    exact = outputs_and_gradients(layer, lambda x: x @ layer.weight.T + layer.bias, x, upstream)
    for limit, *pair in zip((*limits, 0), ours, exact, strict=True):
        assert limit / 4 <= relative_error(*pair) < (limit or 1e-6)


def test_vector_wise_scales_help_a_weight_with_unlike_rows():
    x, errors = torch.randn(9, 96), []
    for by_vector in (False, True):
        layer = nybble.nn.SwitchBackLinear(96, 40, False, vector_wise_quantization=by_vector)
        layer.weight.data[0] *= 100
        errors.append(relative_error(layer(x)[:, 1:], x @ layer.weight[1:].T))
    assert errors[1] < 0.01 < 0.1 < errors[0]


def test_fp8_products_are_those_of_the_rounded_operands():
    a, b, code = torch.randn(5, 100), torch.randn(100, 7), F.create_fp8_map(True, 4, 3)
    whole = [F.dequantize(*F.quantize(item, code)) for item in (a, b)]
    blocked = F.dequantize_blockwise(*F.quantize_blockwise(a, code, blocksize=128))
    assert torch.equal(research.matmul_fp8_global(a, b, code, code), whole[0] @ whole[1])
    assert torch.equal(research.matmul_fp8_mixed(a, b, code, code), blocked @ whole[1])
    assert torch.equal(research.switchback_bnb(a, b.T), nybble.matmul(a, b.T))
    with pytest.raises(ValueError, match="7 features"):
        research.matmul_fp8_mixed(a, b.T, code, code)
