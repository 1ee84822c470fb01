"""Every shipped tile shape, which the choice by batch size alone would not all reach."""

from unittest import mock

import pytest
import torch

from nybble import ops
from nybble.backends.gpu.four_bit import tiles as four_bit_tiles
from nybble.backends.gpu.four_bit.product import fused_matmul
from nybble.backends.gpu.int8 import product as int8
from nybble.backends.gpu.int8 import tiles as int8_tiles
from nybble.backends.gpu.runtime import fallback
from nybble.backends.gpu.runtime.target import Target
from nybble.errors import BuildError
from nybble.formats.weights.int8 import Int8, with_scales

from support.plans import planned, shipped_tiles
from support.products import CAPABILITY, Product, assert_int8_product, needs_hopper

CASES, INT8_CASES = (
    [
        pytest.param(tile, dtype, id=f"{'x'.join(map(str, tile))}-{dtype}")
        for tile, dtype in shipped_tiles(family)
        if not CAPABILITY or tile in family.tiles_for(Target(CAPABILITY, 1), dtype).values()
    ]
    for family in (four_bit_tiles, int8_tiles)
)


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
        planned(fused_matmul, tile, splits)
    )


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("batch", "shape", "splits", "options"),
    [
        (259, (69, 64), 1, {"quant_type": "nf4"}),
        (130, (200, 1280), 4, {"quant_type": "fp4", "compress_statistics": True}),
        (256, (33, 384), 2, {"quant_type": "nf4", "blocksize": 256}),
        (256, (14336, 4096), 1, {"quant_type": "nf4"}),
        (500, (4096, 14336), 2, {"quant_type": "nf4", "compress_statistics": True}),
    ],
)
def test_the_overlapped_kernel(dtype, batch, shape, splits, options):
    Product(batch, shape, dtype, "cuda", **options).repeat(
        planned(fused_matmul, four_bit_tiles.OVERLAPPED, splits)
    )


@pytest.mark.needs(CAPABILITY in (0, 90))
@pytest.mark.parametrize("batch", [65, 127, 128])
def test_halves_that_overlap(triton_device, batch):
    tile = next(tile for tile, _ in shipped_tiles(four_bit_tiles) if tile.is_halved)
    Product(batch, (20, 256), torch.float16, triton_device).run(planned(fused_matmul, tile, 2))


@pytest.mark.gpu
@pytest.mark.parametrize(("tile", "dtype"), CASES)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("shape", "splits"), [((14336, 4096), 1), ((4096, 14336), 4)])
def test_a_full_gpu_gives_the_same_bits_every_time(tile, dtype, shape, splits, nested):
    product = Product(
        tile.batch, shape, dtype, "cuda", quant_type="nf4", compress_statistics=nested
    )
    product.repeat(planned(fused_matmul, tile, splits))


def check_int8_tile(tile, splits, x, rows, outlier_step, repeats=1, threshold=6.0):
    weight = torch.randint(-128, 128, (rows, x.shape[1]), dtype=torch.int8, device=x.device)
    scales, bias = torch.rand(2, rows, device=x.device)
    if outlier_step:
        x[1::2, ::outlier_step] *= 30
    results = [x.new_full((len(x), rows), torch.nan) for _ in range(repeats)]
    for out in results:
        planned(int8.tiled_linear, tile, splits)(x, weight, scales, bias, threshold, out)
    assert_int8_product(results[0], x, weight, scales, bias, threshold)
    assert all(torch.equal(out, results[0]) for out in results)

    codes = torch.randint_like(x, -128, 128, dtype=torch.int8)
    out = torch.full_like(results[0], -1, dtype=torch.int32)
    planned(int8.tiled_matmul, tile, splits)(codes[None], weight[None], out)
    assert torch.equal(out.double(), codes.double() @ weight.double().T)


@pytest.mark.parametrize(("tile", "dtype"), INT8_CASES)
@pytest.mark.parametrize(("columns", "splits", "outlier_step"), [(1040, 2, 50), (333, 1, 2)])
def test_int8_ragged_edges(triton_device, tile, dtype, columns, splits, outlier_step):
    x = torch.randn(tile.batch + 3, columns).to(triton_device, dtype)
    check_int8_tile(tile, splits, x, tile.rows + 5, outlier_step)


@pytest.mark.parametrize(("batch", "columns", "outlier_step"), [(3, 1040, 50), (40, 333, 2)])
def test_int8_on_the_vendors_sums(triton_device, batch, columns, outlier_step, monkeypatch):
    if triton_device.type == "cpu":  # where PyTorch's integer product may be inexact
        monkeypatch.setattr(int8, "integer_product", lambda a, b: a.int() @ b.int())
    x = torch.randn(batch, columns).to(triton_device, torch.float16)
    for threshold in (6.0, 0.0):
        check_int8_tile(int8_tiles.VENDOR, 1, x.clone(), 69, outlier_step, threshold=threshold)


@pytest.mark.needs(CAPABILITY != 75)
@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("count", [0, 1, 16, 17, 32, 33])
def test_int8_counts_each_outlier_column_once(triton_device, count, splits):
    """The last of four shares is empty here, and 32 columns are the most that are listed."""
    tile, _ = shipped_tiles(int8_tiles)[0]
    x = torch.rand(3, 3 * tile.step - 16)
    x[1, torch.linspace(0, x.shape[1] - 1, count).long()] = 50 + torch.arange(count) * 1.0
    check_int8_tile(tile, splits, x.to(triton_device, torch.float16), 128, outlier_step=None)


@pytest.mark.needs(CAPABILITY != 75)
@pytest.mark.parametrize("outlier_step", [50, 2])
def test_int8_with_more_rows_for_each_gathering_program(triton_device, outlier_step):
    x = torch.randn(130, 272).to(triton_device, torch.float16)
    check_int8_tile(max(tile for tile, _ in shipped_tiles(int8_tiles)), 1, x, 5, outlier_step)


@pytest.mark.gpu
@pytest.mark.parametrize(("tile", "dtype"), INT8_CASES)
@pytest.mark.parametrize(("rows", "columns", "splits"), [(14336, 4096, 1), (4096, 14336, 4)])
def test_int8_on_a_full_gpu(tile, dtype, rows, columns, splits):
    for outlier_step in (512, 40, 1):
        x = torch.randn(tile.batch, columns, device="cuda").to(dtype)
        check_int8_tile(tile, splits, x, rows, outlier_step, repeats=30)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("batch", "rows", "columns"),
    [(259, 133, 256), (300, 1, 1100), (9000, 700, 1040), (1000, 14336, 4096), (1030, 4096, 14336)],
)
def test_the_streamed_int8_kernel(dtype, batch, rows, columns):
    for outlier_step, threshold in [(None, 6.0), (512, 6.0), (20, 6.0), (1, 6.0), (512, 0.0)]:
        x = torch.randn(batch, columns, device="cuda").clamp(-5, 5).to(dtype)
        check_int8_tile(int8_tiles.STREAMED, 1, x, rows, outlier_step, 10, threshold)


@pytest.mark.skipif(CAPABILITY == 75, reason="Triton does not use Turing's tensor cores")
@pytest.mark.parametrize("outlier_step", [None, 1, 41])
def test_int8_without_picking(triton_device, outlier_step):
    x = torch.randn(131, 784).to(triton_device, torch.float16)
    check_int8_tile(int8_tiles.WIDE, 1, x, 133, outlier_step)


def large_int8_product(offset=0):
    stored = torch.randint(-128, 128, (offset + 9000 * 512,), dtype=torch.int8, device="cuda")
    x, scales = 2 * torch.randn(200, 512, device="cuda").half(), torch.rand(9000, device="cuda")
    x[7, 3], x[9, 100] = torch.inf, torch.nan
    codes = stored[offset:].view(9000, 512)
    arguments = x, with_scales(codes, scales, Int8(8.0)), None, True
    assert_int8_product(ops.linear(*arguments), x, codes, scales, None, 8.0)
    return str(ops.linear.plan(*arguments))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("offset", [0, 1])
def test_a_large_int8_product_is_streamed_if_it_is_aligned(offset):
    assert ("streamed_matmul" in large_int8_product(offset)) == (offset == 0)


@pytest.mark.gpu
@needs_hopper
def test_an_int8_kernel_that_cannot_be_built_warns_once(monkeypatch, recwarn):
    monkeypatch.setattr(int8, "gluon_descriptor", mock.Mock(side_effect=BuildError("missing")))
    monkeypatch.setattr(fallback, "unusable", set())
    assert "streamed_matmul" not in large_int8_product() + large_int8_product()
    assert sum("missing" in str(warning.message) for warning in recwarn) == 1
