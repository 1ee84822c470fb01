"""The Triton kernels for weights in groups, beyond the cases that every backend has."""

import pytest
import torch

from nybble import ops

from support.grouped import VARIANTS, random_weight
from support.numerics import FLOATS, assert_same_bits
from support.products import CAPABILITY, assert_product

needs_fast_dot = pytest.mark.needs(CAPABILITY != 75)  # Turing dequantizes instead


def check_experts(variant, shape, tokens, dtype, transpose, device):
    weight, values = random_weight(variant, shape[0] * shape[1], shape[2], device)
    stack, values = weight._replace(shape=shape), values.view(shape)
    values = values if transpose else values.mT
    x = (torch.randn(tokens, 1, values.shape[2]) / 8).to(device, dtype)
    bias = torch.randn(values.shape[:2]).to(device, dtype)
    choices = torch.randint(shape[0], (tokens, 2)).to(device)
    arguments = x, stack, bias, choices, transpose
    assert "PyTorch" not in str(ops.grouped_linear.plan(*arguments))
    out = ops.grouped_linear(*arguments)
    for expert, matrix in enumerate(values):
        own = choices == expert
        assert_product(out[own], x.expand(-1, 2, -1)[own], matrix, bias[expert])


@pytest.mark.parametrize(
    ("variant", "columns", "tokens", "transpose"),
    [
        ("mxfp4", 96, 1, True),
        ("q5_k", 256, 9, True),
        ("gptq", 192, 9, False),
        ("nvfp4", 48, 1, False),
        ("trellis3", 192, 9, False),
        ("trellis5", 64, 1, True),
    ],
)
def test_experts(triton_device, variant, columns, tokens, transpose):
    check_experts(variant, (4, 40, columns), tokens, torch.float32, transpose, triton_device)


@needs_fast_dot
def test_long_rows_are_split_among_programs(triton_device):
    weight, values = random_weight("q4_1", 5, 2080, triton_device)
    x = torch.randn(2, 2080).to(triton_device)
    assert "narrow_groups in Triton (grid 2)" in str(ops.linear.plan(x, weight, None, True))
    assert_product(ops.linear(x, weight, None, True), x, values)


@needs_fast_dot
@pytest.mark.parametrize(("variant", "columns"), [("q6_k", 512), ("nvfp4", 160), ("offsets", 96)])
def test_groups_of_16_are_fused(triton_device, variant, columns, monkeypatch):
    monkeypatch.setitem(VARIANTS, "offsets", (4, 16, torch.float16, "offsets"))
    weight, values = random_weight(variant, 13, columns, triton_device)  # too few rows for CUDA
    x = torch.randn(3, columns).to(triton_device, torch.float16)
    assert "narrow_groups" in str(ops.linear.plan(x, weight, None, True))
    assert_product(ops.linear(x, weight, None, True), x, values)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("variant", VARIANTS)
def test_16_bits_at_a_real_size(variant, dtype):
    """The interpreter does not decode to bfloat16, and shows no race."""
    weight, values = random_weight(variant, 1000, 4352, "cuda")
    assert_same_bits(ops.dequantize(weight, dtype), values.to(dtype))
    for batch in (1, 19, 50):
        x, bias = ((torch.randn(size) / 8).to("cuda", dtype) for size in ((batch, 4352), 1000))
        assert_product(out := ops.linear(x, weight, bias, True), x, values, bias)
        assert all(torch.equal(ops.linear(x, weight, bias, True), out) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["nvfp4", "q5_0", "trellis3", "trellis6"])
def test_a_scale_that_is_nan_spoils_its_row_at_a_real_size(variant):
    weight, _ = random_weight(variant, 1000, 4352, "cuda")
    weight.tensors[1][3, 9] = 127 if "trellis" in variant else torch.nan
    for batch in (1, 19, 100):
        out = ops.linear(torch.randn(batch, 4352).to("cuda", torch.float16), weight, None, True)
        assert out.isnan().nonzero().tolist() == [[row, 3] for row in range(batch)]


@pytest.mark.gpu
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize(
    ("variant", "columns"), [("mxfp4", 2880), ("gptq", 768), ("q6_k", 768), ("trellis3", 768)]
)
def test_experts_at_a_real_size(variant, columns, tokens, transpose):
    check_experts(variant, (8, 360, columns), tokens, torch.float16, transpose, "cuda")
