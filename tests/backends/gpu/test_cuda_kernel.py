"""The CUDA kernel for small batches."""

import threading

import pytest
import torch

import nybble
from nybble import ops
from nybble.backends.gpu.four_bit import batches, cuda
from nybble.backends.gpu.four_bit import product as four_bit_matmul
from nybble.backends.gpu.runtime import fallback
from nybble.backends.gpu.runtime.cuda import compile_source
from nybble.backends.gpu.runtime.target import Target
from nybble.errors import BackendError, BuildError

from support.grouped import random_weight
from support.numerics import assert_same_bits
from support.plans import plan_of, planned, run_plan
from support.products import CAPABILITY, HALF, Product, assert_product, needs_hopper, needs_nvidia

GROUPED = (
    "nvfp4",
    "gptq",
    "gptq-8",
    "int4",
    "int4-rows",
    "int8-rows",
    "mxfp4",
    "q4_0",
    "q4_1",
    "q4_k",
    "q8_0",
)
GROUPED += tuple(f"trellis{bits}" for bits in range(2, 7))
NESTED = {"quant_type": "nf4", "compress_statistics": True}


def choosing(x, weight, bias, out):
    ops.linear(x, weight, bias, True, out=(out,))


HOPPER = Target(90, 132)


def test_it_compiles_to_machine_code_or_for_a_stand_in_to_ptx():
    tile, macros = cuda.Tile(1, 1), {"reader": ("blocks",), "COLUMNS": 256, "NESTED": 0}
    assert cuda.compile_tile(HOPPER, tile, torch.float16, **macros).startswith(b"\x7fELF")
    turing = Target(75, 132, is_stand_in=True)
    assert b".target sm_75" in cuda.compile_tile(turing, tile, torch.float16, **macros)


def test_a_compiler_error_has_its_cause():
    with pytest.raises(BackendError, match='"missing" is undefined'):
        compile_source("__global__ void kernel() { missing(); }", ["-arch=sm_90"])


@pytest.mark.parametrize(
    "shape", [(15, 256), (16, 0), (64, 320), (1 << 20, 1 << 17), (16, 1 << 23)]
)
def test_shapes_that_it_cannot_index_are_left_to_triton(shape):
    assert cuda.choose_tile(HOPPER, 1, shape[:1], shape[1]) is None


@pytest.mark.parametrize("rows", [16, 17, 100, 4096, 50257])
def test_a_tile_is_never_taller_than_the_weight(rows):
    assert all(
        16 * cuda.choose_tile(HOPPER, batch, [rows], 512).row_tiles <= rows
        for batch in range(1, 33)
    )


@pytest.mark.gpu
@needs_nvidia
@pytest.mark.parametrize("tile", cuda.tiles_for(Target(CAPABILITY, 1)), ids=str)
@pytest.mark.parametrize(
    ("dtype", "columns", "options"),
    [(HALF, 4864, NESTED), (torch.float16, 768, {"quant_type": "fp4"})],
)
def test_ragged_edges(tile, dtype, columns, options):
    for batch in (1, 8 * tile.batch_tiles + 3):
        product = Product(batch, (32 * tile.row_tiles + 5, columns), dtype, "cuda", **options)
        first = product.run(planned(cuda.matmul, tile))
        product.bias = product.bias.float()
        assert_same_bits(product.run(planned(cuda.matmul, tile)), first)


@pytest.mark.gpu
@needs_nvidia
@pytest.mark.parametrize("variant", [*GROUPED, *["fp8-blocks"] * (CAPABILITY >= 89)])
@pytest.mark.parametrize(
    ("batch", "shape", "dtype"),
    [
        (1, (14336, 4096), HALF),
        (1, (37, 768), torch.float16),
        (19, (5000, 2304), HALF),
        (3, (100, 256), torch.float16),
    ],
)
def test_it_reads_weights_in_groups(target, variant, batch, shape, dtype):
    weight, values = random_weight(variant, *shape, "cuda")
    x, bias = (
        (torch.randn(batch, shape[1]) / 8 + 0.05).to("cuda", dtype),
        torch.randn(shape[0]).cuda(),
    )
    first, second = x.new_full((2, batch, shape[0]), torch.nan)
    for out in first, second:
        planned(cuda.matmul, cuda.tile_for(target, x, [weight], [bias]))(x, weight, bias, out)
    assert_product(first, x, values, bias)
    assert_same_bits(first, second)


@pytest.mark.gpu
@needs_nvidia
@pytest.mark.parametrize("batch", [1, 16, 32])
@pytest.mark.parametrize("options", [{"quant_type": "nf4"}, NESTED])
@pytest.mark.parametrize("shape", [(14336, 4096), (4096, 14336)])
def test_a_full_gpu_gives_the_same_bits_every_time(target, shape, options, batch):
    tile = cuda.choose_tile(target, batch, shape[:1], shape[1])
    Product(batch, shape, HALF, "cuda", **options).repeat(planned(cuda.matmul, tile))


@pytest.mark.gpu
@needs_nvidia
@pytest.mark.parametrize("dtype", list(dict.fromkeys([HALF, torch.float16])))
@pytest.mark.parametrize(
    ("batch", "shape", "options"),
    [
        (19, (16, 128), {"quant_type": "fp4", "blocksize": 32}),
        (61, (272, 1664), NESTED),
        (131, (1040, 384), {"quant_type": "nf4", "blocksize": 256}),
        (64, (4096, 14336), {"quant_type": "nf4"}),
        (256, (14336, 4096), NESTED),
    ],
)
def test_the_kernel_for_middling_batches(dtype, batch, shape, options):
    product = Product(batch, shape, dtype, "cuda", **options)
    product.repeat(planned(batches.matmul))


@pytest.mark.gpu
@needs_nvidia
@pytest.mark.parametrize("batch", [8, 64])
def test_an_early_start_sees_what_the_previous_kernel_wrote(batch):
    layers = [nybble.nn.LinearNF4(4096, 4096).to("cuda", HALF) for _ in range(2)]
    x, stored = torch.randn(batch, 4096).to(layers[0].bias), layers[0].weight.data
    other = stored.flip(0)

    def chain(wait):
        y = x
        for turn in range(12):
            stored.copy_(other if turn % 2 else layers[1].weight.data)
            for layer in layers:
                wait()
                y = layer(y)
        return y

    with torch.no_grad():
        expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = chain(lambda: None)
    for _ in range(5):
        graph.replay()
        assert_same_bits(found, expected)


@pytest.mark.gpu
@needs_nvidia
def test_a_thread_that_has_not_used_cuda_yet():
    product = Product(1, (64, 256), HALF, "cuda", **NESTED)

    def in_thread(*args):
        job = plan_of(lambda plan, *rest: cuda.matmul(plan, cuda.Tile(1, 1), *rest), *args)
        thread = threading.Thread(target=run_plan, args=job)
        thread.start()
        thread.join()

    product.run(in_thread)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("module", "name", "batch"), [(cuda, "_kernel", 1), (four_bit_matmul, "gluon_descriptor", 256)]
)
def test_a_kernel_that_cannot_be_built_warns_once(module, name, batch, monkeypatch, recwarn):
    def fail(*_, **__):
        raise BuildError("it is missing")

    monkeypatch.setattr(module, name, fail)
    monkeypatch.setattr(fallback, "unusable", set())
    product = Product(batch, (8192, 256), torch.bfloat16, "cuda", **NESTED)
    product.run(choosing)
    product.run(choosing)
    assert sum("it is missing" in str(warning.message) for warning in recwarn) == 1
