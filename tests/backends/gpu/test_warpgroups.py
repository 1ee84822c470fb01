"""Hopper's kernel for middling batches."""

import pytest
import torch

from nybble import ops
from nybble.backends.gpu.four_bit import tiles, warpgroups
from nybble.backends.gpu.four_bit.warpgroups import Tile
from nybble.backends.gpu.runtime.target import Target
from nybble.formats.weights import NF4

from support.grouped import VARIANTS, random_weight
from support.numerics import assert_same_bits
from support.plans import planned
from support.products import Product, assert_product, needs_hopper, needs_nvidia

HOPPER = Target(90, 132)
NESTED = {"quant_type": "nf4", "compress_statistics": True}


def on_hopper(test):
    return pytest.mark.gpu(needs_hopper(needs_nvidia(test)))


def tile_for(batch, rows, columns, target=HOPPER, dtype=torch.bfloat16, blocksize=64):
    weight = NF4(blocksize).quantize(torch.empty(rows, columns, device="meta"))
    x, out = (torch.empty(batch, size, dtype=dtype, device="meta") for size in (columns, rows))
    return warpgroups.tile_for(target, x, weight, None, out)


@pytest.mark.parametrize(
    ("sizes", "tile"),
    [
        ((17, 14336, 4096), Tile(32)),
        ((64, 6144, 4096), Tile(64, shares=4)),
        ((64, 4096, 14336), Tile(64, splits=4)),
        ((65, 128, 256), Tile(128)),
        ((512, 4096, 4096), Tile(128)),
    ],
)
def test_a_tile_fills_the_gpu_once_if_the_weight_allows(sizes, tile):
    assert tile_for(*sizes) == tile


def test_what_it_cannot_read_is_left_to_other_kernels():
    unfit = (0, 128, 256), (513, 128, 256), (32, 124, 256), (32, 130, 256), (32, 128, 384)
    assert [tile_for(*sizes) for sizes in unfit] == [None] * len(unfit)
    others = {"dtype": torch.float32}, {"blocksize": 128}, {"target": Target(89, 128)}
    assert [tile_for(32, 128, 256, **other) for other in others] == [None] * len(others)


def test_small_products_stay_with_the_kernel_that_starts_sooner():
    sizes = (16, 14336, 4096), (17, 14336, 4096), (32, 4096, 4096), (33, 4096, 4096)
    firsts = [tiles.preferred(HOPPER, torch.bfloat16, *three)[0] for three in sizes]
    assert firsts == [tiles.CUDA, tiles.WARPGROUPS] * 2


@on_hopper
@pytest.mark.parametrize("inputs", warpgroups.WIDTHS)
@pytest.mark.parametrize(
    ("shares", "splits", "columns", "dtype", "options"),
    [
        (2, 1, 256, torch.float16, {"quant_type": "fp4"}),
        (4, 1, 4864, torch.bfloat16, NESTED),
        (2, 4, 4864, torch.float16, NESTED),
    ],
)
def test_ragged_edges(inputs, shares, splits, columns, dtype, options):
    tile = Tile(inputs, shares, splits)
    for batch in (1, inputs + 3):
        product = Product(batch, (2 * tile.rows + 16, columns), dtype, "cuda", **options)
        first = product.run(planned(warpgroups.matmul, tile))
        product.bias = product.bias.float()
        assert_same_bits(product.run(planned(warpgroups.matmul, tile)), first)


@on_hopper
@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "int8-short-group"])
@pytest.mark.parametrize(("batch", "dtype"), [(17, torch.float16), (150, torch.bfloat16)])
def test_it_reads_weights_in_groups(variant, batch, dtype, monkeypatch):
    monkeypatch.setattr(warpgroups, "_MIN_WORK", 0)
    weight, values = random_weight(variant, 1004, 2304, "cuda")
    x, bias = (torch.randn(batch, 2304) / 8 + 0.05).to("cuda", dtype), torch.randn(1004).cuda()
    assert warpgroups.NAME in str(ops.linear.plan(x, weight, bias, True))
    assert_product(out := ops.linear(x, weight, bias, True), x, values, bias)
    assert all(torch.equal(ops.linear(x, weight, bias, True), out) for _ in range(20))


@on_hopper
@pytest.mark.parametrize("variant", ["gptq", "q4_k", "q8_0", "nvfp4", "trellis5"])
def test_a_batch_of_16_is_its_own_only_if_decoding_is_costly(variant):
    weight, values = random_weight(variant, 128, 4096, "cuda")
    weight = weight.map(lambda tensor: tensor.repeat(112, 1))._replace(
        shape=torch.Size([14336, 4096])
    )
    x = (torch.randn(16, 4096) / 8).to("cuda", torch.bfloat16)
    assert (warpgroups.NAME in str(ops.linear.plan(x, weight, None, True))) == (variant != "gptq")
    assert_product(ops.linear(x, weight, None, True), x, values.repeat(112, 1))


@on_hopper
@pytest.mark.parametrize("batch", [32, 64, 128, 500])
@pytest.mark.parametrize("shape", [(14336, 4096), (4096, 14336)])
def test_a_full_gpu_gives_the_same_bits_every_time(shape, batch):
    kernel = planned(warpgroups.matmul, tile_for(batch, *shape))
    Product(batch, shape, torch.bfloat16, "cuda", **NESTED).repeat(kernel)


@on_hopper
def test_a_non_finite_input_spoils_only_its_own_row():
    product = Product(40, (256, 1024), torch.bfloat16, "cuda", **NESTED)
    product.x[7, 300], product.x[39, 1023] = torch.inf, torch.nan
    out = product.run(planned(warpgroups.matmul, Tile(64)))
    assert (~out.isfinite()).any(dim=1).nonzero().flatten().tolist() == [7, 39]
