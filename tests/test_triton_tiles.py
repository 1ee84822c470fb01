"""Every shipped tile shape, which the choice by batch size alone would not all reach."""

import pytest
import torch

import nybble.functional as F
from nybble import ops
from nybble.backends.triton import four_bit_tiles, int8, int8_tiles, split_sum
from nybble.backends.triton.four_bit_matmul import fused_matmul
from nybble.functional.four_bit import packed_operand

from support.numerics import (
    PRODUCT_ERROR,
    ROUNDING_ERROR,
    Guarded,
    assert_same_bits,
    on_reference,
    relative_error,
)

CASES, INT8_CASES = (
    [
        pytest.param(tile, dtype, id=f"{tile.batch}x{tile.rows}x{tile.stages}-{dtype}")
        for tile, dtype in family.shipped_tiles()
    ]
    for family in (four_bit_tiles, int8_tiles)
)


class Product:
    def __init__(self, batch, shape, dtype, device, **options):
        weight = torch.randn(shape, device=device) * (torch.rand(shape[1], device=device) + 0.3)
        packed, state = on_reference(F.quantize_4bit, weight, **options)
        self.operand = packed_operand(packed, state)
        self.x = torch.randn(batch, shape[1], device=device).to(dtype)
        self.bias = torch.randn(shape[0], device=device).to(dtype)
        decoded = on_reference(F.dequantize_4bit, packed, state).double()
        self.expected = self.x.double() @ decoded.T + self.bias

    def run(self, tile, splits):
        guard = Guarded(self.expected.shape, self.x.dtype, self.x.device)
        out = guard.buffer if self.expected.shape[1] % 16 else torch.empty_like(guard.buffer)
        fused_matmul(tile, splits, self.x, *self.operand, self.bias, out.fill_(torch.nan))
        guard.assert_intact()
        error, limit = out - self.expected, PRODUCT_ERROR[self.x.dtype]
        assert error.norm() < limit * self.expected.norm()
        assert error.abs().max() < 3 * limit * self.expected.abs().max()
        return out


@pytest.mark.parametrize(("tile", "dtype"), CASES)
@pytest.mark.parametrize(
    ("columns", "splits", "options"),
    [
        (1024, 1, {"quant_type": "nf4"}),
        (1344, 4, {"quant_type": "nf4", "compress_statistics": True}),
        (352, 2, {"quant_type": "fp4", "blocksize": 128}),
    ],
)
def test_ragged_edges(triton_device, tile, dtype, columns, splits, options):
    Product(tile.batch + 3, (tile.rows + 5, columns), dtype, triton_device, **options).run(
        tile, splits
    )


@pytest.mark.parametrize("garbage", [0, -1, 3, torch.iinfo(torch.int64).max])
def test_the_workspace_needs_no_clearing(triton_device, garbage, monkeypatch):
    tile, _ = four_bit_tiles.shipped_tiles()[0]
    used = split_sum.workspace(2, 4, tile.batch * tile.rows, triton_device).fill_(garbage)
    fused_matmul.forget()
    monkeypatch.setattr(split_sum, "workspace", lambda *args: used)
    for _ in range(2):
        Product(2, (2 * tile.rows, 2048), torch.float16, triton_device).run(tile, 4)


@pytest.mark.gpu
@pytest.mark.parametrize(("tile", "dtype"), CASES)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("shape", "splits"), [((14336, 4096), 1), ((4096, 14336), 4)])
def test_a_full_gpu_gives_the_same_bits_every_time(tile, dtype, shape, splits, nested):
    """Races show only under load, and only now and then."""
    product = Product(
        tile.batch, shape, dtype, "cuda", quant_type="nf4", compress_statistics=nested
    )
    first = product.run(tile, splits)
    results = [torch.empty_like(first) for _ in range(50)]
    for out in results:
        fused_matmul(tile, splits, product.x, *product.operand, product.bias, out)
    assert all(torch.equal(out, first) for out in results)
    assert_same_bits(results[-1], first)


def check_int8_tile(tile, splits, x, rows, outlier_step, repeats=1):
    weight = torch.randint(-128, 128, (rows, x.shape[1]), dtype=torch.int8, device=x.device)
    scales, bias = torch.rand(2, rows, device=x.device)
    x[1::2, ::outlier_step] *= 30
    expected = on_reference(ops.int8_linear, x.float(), weight, scales, bias, 6.0)
    results = [x.new_full((len(x), rows), torch.nan) for _ in range(repeats)]
    for out in results:
        int8.tiled_linear(tile, splits, x, weight, scales, bias, 6.0, out)
    assert relative_error(results[0], expected) < ROUNDING_ERROR[x.dtype]
    assert all(torch.equal(out, results[0]) for out in results)

    codes = torch.randint_like(x, -128, 128, dtype=torch.int8)
    out = torch.full_like(expected, -1, dtype=torch.int32)
    int8.tiled_matmul(tile, splits, codes[None], weight[None], out)
    assert torch.equal(out.double(), codes.double() @ weight.double().T)


@pytest.mark.parametrize(("tile", "dtype"), INT8_CASES)
@pytest.mark.parametrize(("columns", "splits", "outlier_step"), [(1040, 2, 50), (333, 1, 2)])
def test_int8_ragged_edges(triton_device, tile, dtype, columns, splits, outlier_step):
    x = torch.randn(tile.batch + 3, columns).to(triton_device, dtype)
    check_int8_tile(tile, splits, x, tile.rows + 5, outlier_step)


@pytest.mark.gpu
@pytest.mark.parametrize(("tile", "dtype"), INT8_CASES)
@pytest.mark.parametrize(("rows", "columns", "splits"), [(14336, 4096, 1), (4096, 14336, 4)])
def test_int8_on_a_full_gpu(tile, dtype, rows, columns, splits):
    for outlier_step in (512, 40, 1):
        x = torch.randn(tile.batch, columns, device="cuda").to(dtype)
        check_int8_tile(tile, splits, x, rows, outlier_step, repeats=30)
