"""Tensors of 2^31 elements and more. On the CPU these need NYBBLE_TEST_HUGE=1, and 16 GB."""

import pytest
import torch

import nybble
import nybble.functional as F
from nybble import ops, optim

from support.numerics import assert_same_bits, decode_4bit, on_reference
from support.products import assert_int8_product, assert_product

pytestmark = pytest.mark.huge

WIDTH, TAIL = 4096, 64
ROWS = 2**31 // WIDTH + TAIL


@pytest.fixture
def device(fast_device):
    yield fast_device
    if fast_device.type == "cuda":
        torch.cuda.empty_cache()  # other workers share the GPU


def huge(device, rows=ROWS):
    """Return the matrix and its last rows, which no others resemble."""
    tail = torch.randn(TAIL, WIDTH).to(device, torch.bfloat16)
    values = torch.full((rows, WIDTH), 0.5, dtype=torch.bfloat16, device=device)
    values[-TAIL:] = tail
    return values, tail


@pytest.mark.parametrize("shape", [(128, 4096, WIDTH), (ROWS, WIDTH)], ids=["exactly", "beyond"])
@pytest.mark.parametrize(
    ("quantize", "dequantize"),
    [(F.quantize_blockwise, F.dequantize_blockwise), (F.quantize_nf4, F.dequantize_nf4)],
    ids=["blockwise", "nf4"],
)
def test_the_last_block_is_right(device, quantize, dequantize, shape):
    values, tail = huge(device, torch.Size(shape).numel() // WIDTH)
    quantized = quantize(values.view(shape))
    del values
    result = dequantize(*quantized)
    assert result.shape == shape
    rows = result.view(-1, WIDTH)
    assert_same_bits(rows[-TAIL:], on_reference(lambda: dequantize(*quantize(tail))))
    assert [end.item() for end in rows[:-TAIL].aminmax()] == [0.5, 0.5]


# It holds float32 copies of a whole matrix.
not_on_the_reference = pytest.mark.not_on("reference")


@not_on_the_reference
def test_4bit_products_reach_the_last_rows(device):
    values, tail = huge(device)
    packed, state = F.quantize_nf4(values)
    small = F.quantize_nf4(tail)
    weight = decode_4bit(*small)
    for batch in (1, 16, 40):
        result = nybble.matmul_4bit(tail[:batch], packed, state)[:, -TAIL:]
        assert_product(result, tail[:batch], weight)
    result = nybble.matmul_4bit(values, *small)[-TAIL:]
    assert_product(result, tail, weight)


@not_on_the_reference
def test_int8_reaches_the_last_rows(device):
    values, tail = huge(device)
    codes, scales, _ = F.int8_vectorwise_quant(values)
    small = on_reference(F.int8_vectorwise_quant, tail)[:2]
    assert_same_bits(codes[-TAIL:], small[0])
    assert_same_bits(scales[-TAIL:], small[1])
    result = ops.int8_linear(tail, codes, scales, None, 3.5)[:, -TAIL:]
    assert_int8_product(result, tail, *small, None, 3.5)
    del codes
    result = ops.int8_linear(values, *small, None, 3.5)[-TAIL:]
    assert_int8_product(result, tail, *small, None, 3.5)


def test_a_step_reaches_the_last_block(device):
    count = 2**31 + 4096 + 300
    param = torch.nn.Parameter(torch.zeros(count, dtype=torch.bfloat16, device=device))
    param.grad = torch.ones_like(param)
    param.grad[2**31 :] = -4
    optimizer = optim.AdamW8bit([param], lr=0.5)
    optimizer.step()
    assert torch.stack(param[: 2**31].aminmax()).tolist() == [-0.5, -0.5]
    assert (param[2**31 :] == 0.5).all()
    assert optimizer.state[param]["absmax1"][-1].item() == pytest.approx(0.4)
