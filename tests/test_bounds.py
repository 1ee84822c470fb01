"""The check of products passes what a right kernel may do, and fails one wrong element."""

import pytest
import torch

import nybble.functional as F

from support.numerics import FLOATS, decode_4bit, unpack
from support.products import assert_product

ROWS = 200


def operands(batch, depth, dtype, shift=0.0):
    packed, state = F.quantize_nf4(torch.randn(ROWS, depth) * (torch.rand(depth) + 0.3))
    return (torch.randn(batch, depth) + shift).to(dtype), packed, state, torch.randn(ROWS)


def truncated(values, bits):
    """Keep so many bits of the fraction of each float32, or round a float64 towards zero."""
    lost = 23 - bits if values.dtype == torch.float32 else 52 - bits
    integers = values.view(torch.int32 if values.dtype == torch.float32 else torch.int64)
    return (integers >> lost << lost).view(values.dtype)


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize(("depth", "shift"), [(1, 0), (64, 0), (4096, 0), (4096, 5)])
def test_rounding_everything_that_may_be_rounded_passes(depth, shift, dtype):
    x, packed, state, bias = operands(500, depth, dtype, shift)
    scales = state.absmax.repeat_interleave(64)[: ROWS * depth].to(dtype)
    weight = (state.code.to(dtype)[unpack(packed, ROWS * depth)] * scales).view(ROWS, depth)
    result = (x.float() @ weight.float().T).to(dtype) + bias.to(dtype)
    assert_product(result, x, decode_4bit(packed, state), bias, by_norm=False)


def test_tf32x3_with_truncated_sums_passes_and_plain_tf32_fails():
    x, packed, state, _ = operands(16, 4096, torch.float32)
    x[:, ::500] *= 300
    weight = decode_4bit(packed, state)
    big = [truncated(item.float(), 10) for item in (x, weight)]
    small = [
        truncated(item.float() - part, 10) for item, part in zip((x, weight), big, strict=True)
    ]
    result = torch.zeros(16, ROWS, dtype=torch.float64)
    for k in range(0, 4096, 8):
        for left, right in ((small[0], big[1]), (big[0], small[1]), big):
            terms = left[:, k : k + 8].double() @ right[:, k : k + 8].double().T
            result = truncated(result + terms, 23)
    assert_product(result.float(), x, weight)
    with pytest.raises(AssertionError):
        assert_product(big[0] @ big[1].T, x, weight)


@pytest.mark.parametrize("depth", [64, 4096])
@pytest.mark.parametrize(("dtype", "share"), [*zip(FLOATS, [0.003, 0.015, 0.1], strict=True)])
def test_one_wrong_element_fails(dtype, share, depth):
    """It is off by a share of the usual size of a result, and the norm would not show that."""
    x, packed, state, bias = operands(100, depth, dtype)
    weight = decode_4bit(packed, state)
    exact = x.double() @ weight.T + bias
    assert_product(exact.to(dtype), x, weight, bias)
    for error in (share * exact.std(), torch.nan):
        wrong = exact.clone()
        wrong[57, 131] += error
        with pytest.raises(AssertionError, match=r"1 of 20000 elements are wrong; \(57, 131\)"):
            assert_product(wrong.to(dtype), x, weight, bias)
