"""Products at the ends of the ranges of int32 and float32, on every backend."""

import pytest
import torch

import nybble.functional as F
from nybble import ops
from nybble.functional.four_bit import packed_operand
from nybble.nn import Linear8bitLt

from support.numerics import decode_4bit, on_reference
from support.products import assert_int8_product

pytestmark = pytest.mark.every_build


def int8_layer(weight, threshold, device):
    layer = Linear8bitLt(*weight.shape[::-1], False, has_fp16_weights=False, threshold=threshold)
    layer.load_state_dict({"weight": weight})
    return layer.to(device)


@pytest.mark.parametrize("batch", [1, 20])
def test_an_int8_layer_of_ones_counts_its_inputs(fast_device, batch):
    layer = int8_layer(torch.ones(2, 140_032), 0.0, fast_device)
    result = layer(torch.ones(batch, 140_032, device=fast_device))
    torch.testing.assert_close(result, torch.full_like(result, 140_032), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("inputs", "outlier_step"), [(2**17 + 1, 0), (300_001, 1), (280_000, 999)])
def test_wide_int8_layers(fast_device, inputs, outlier_step):
    # Each row has one sign, so that no sum cancels, and grows, so that no part is like another.
    slope = torch.linspace(0.8, 1, inputs)
    weight = (1 - 0.1 * torch.rand(5, inputs)) * slope * torch.tensor([[1], [-2], [3], [-4], [5]])
    x = (1 - 0.1 * torch.rand(7, inputs)) * slope
    if outlier_step:
        x[0, ::outlier_step] += 6
    layer, x = int8_layer(weight, 6.0, fast_device), x.to(fast_device)
    assert_int8_product(layer(x), x, layer.weight.data, layer.weight.SCB, threshold=6.0)


@pytest.mark.parametrize("depth", [2**17 - 1, 2**17, 300_001])
def test_a_long_int32_product_is_exact_or_raises(fast_device, depth):
    a, b = torch.randint(-128, 128, (2, 3, depth), dtype=torch.int8).to(fast_device)
    out = torch.empty(3, 3, dtype=torch.int32, device=fast_device)
    assert F.int8_linear_matmul(a, b, out) is out
    assert torch.equal(out.double(), a.double() @ b.double().T)
    a[1] = b[2] = -128
    for multiply in (F.int8_linear_matmul, lambda a, b: F.igemm(a, b.T)):
        if depth < 2**17:
            assert multiply(a, b)[1, 2] == depth * 128**2
        else:
            with pytest.raises(OverflowError, match=f"is {depth * 128**2}, which does not fit"):
                multiply(a, b)


SIZES = [(1e-36, 1), (1, 1e-36), (1e-18, 1e-18), (1e-36, 1e30), (1e35, 1), (1e15, 1e20)]


def assert_rows_close(result, expected, limit):
    error = (result.double() - expected).abs().amax(dim=1)
    assert (error < limit * expected.abs().amax(dim=1)).all(), error / expected.abs().amax(dim=1)


@pytest.mark.parametrize(("x_size", "weight_size"), SIZES)
@pytest.mark.parametrize(("batch", "transpose"), [(2, True), (40, True), (2, False)])
def test_the_4bit_product_of_tiny_and_huge_values(
    fast_device, batch, transpose, x_size, weight_size
):
    weight = (torch.randn(67, 256) * weight_size).to(fast_device)
    packed, state = on_reference(F.quantize_nf4, weight)
    x = torch.randn(batch, weight.shape[transpose]).to(fast_device)
    x[1:] *= x_size
    weight = decode_4bit(packed, state).double().to(fast_device)
    result = ops.matmul_4bit(x, *packed_operand(packed, state), None, transpose)
    assert_rows_close(result, x.double() @ (weight.T if transpose else weight), 2e-4)


@pytest.mark.parametrize(("x_size", "weight_size"), SIZES[:4])
def test_the_int8_product_of_tiny_values(fast_device, x_size, weight_size):
    codes, scales, _ = F.int8_vectorwise_quant(torch.randn(67, 256).to(fast_device))
    layer = int8_layer(torch.ones(67, 256), 0.0, fast_device)
    layer.weight.data.copy_(codes)
    layer.weight.SCB.copy_(scales * weight_size)
    x = torch.randn(3, 256).to(fast_device) * x_size
    expected = x.double() @ (codes * (layer.weight.SCB.double()[:, None] / 127)).T
    assert_rows_close(layer(x), expected, 0.02)
