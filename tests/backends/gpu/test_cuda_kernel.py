"""The CUDA kernel for small batches, which the Triton backend uses on Hopper."""

import threading

import pytest
import torch

import nybble
from nybble import ops
from nybble.backends.gpu.four_bit import cuda
from nybble.backends.gpu.four_bit import product as four_bit_matmul
from nybble.backends.gpu.runtime import fallback
from nybble.backends.gpu.runtime.cuda import compile_source
from nybble.errors import BackendError, BuildError
from nybble.formats.weights import NF4

from support.numerics import assert_same_bits
from support.plans import plan_of, planned, run_plan
from support.products import Product, needs_hopper

NESTED = {"quant_type": "nf4", "compress_statistics": True}


def choosing(x, weight, bias, out):
    ops.linear(x, weight, bias, True, out=(out,))


@pytest.mark.parametrize(
    "case",
    [
        (cuda.Tile(1, 1), torch.float16, 256, False),
        (cuda.Tile(2, 4), torch.bfloat16, 4096, True, 3),
    ],
)
def test_it_compiles(case):
    assert cuda.compile_tile(*case).startswith(b"\x7fELF")


def test_a_compiler_error_has_its_cause():
    with pytest.raises(BackendError, match='"missing" is undefined'):
        compile_source("__global__ void kernel() { missing(); }", ["-arch=sm_90"])


@pytest.mark.parametrize(
    "shape", [(15, 256), (16, 0), (64, 320), (1 << 20, 1 << 17), (16, 1 << 23)]
)
def test_shapes_that_it_cannot_index_are_left_to_triton(shape):
    assert cuda.choose_tile(132, 1, *shape) is None


@pytest.mark.parametrize("rows", [16, 17, 100, 4096, 50257])
def test_a_tile_is_never_taller_than_the_weight(rows):
    assert all(
        16 * cuda.choose_tile(132, batch, rows, 512).row_tiles <= rows for batch in range(1, 33)
    )


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("tile", cuda.TILES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "columns", "options"),
    [(torch.bfloat16, 4864, NESTED), (torch.float16, 768, {"quant_type": "fp4"})],
)
def test_ragged_edges(tile, dtype, columns, options):
    for batch in (1, 8 * tile.batch_tiles + 3):
        product = Product(batch, (32 * tile.row_tiles + 5, columns), dtype, "cuda", **options)
        first = product.run(planned(cuda.matmul, tile))
        product.bias = product.bias.float()
        assert_same_bits(product.run(planned(cuda.matmul, tile)), first)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("batch", [1, 16, 32])
@pytest.mark.parametrize("options", [{"quant_type": "nf4"}, NESTED])
@pytest.mark.parametrize("shape", [(14336, 4096), (4096, 14336)])
def test_a_full_gpu_gives_the_same_bits_every_time(shape, options, batch):
    tile = cuda.choose_tile(132, batch, *shape)
    Product(batch, shape, torch.bfloat16, "cuda", **options).repeat(planned(cuda.matmul, tile))


@pytest.mark.gpu
@needs_hopper
def test_an_early_start_sees_what_the_previous_kernel_wrote():
    layers = [nybble.nn.LinearNF4(4096, 4096).to("cuda", torch.bfloat16) for _ in range(2)]
    x, stored = torch.randn(8, 4096).to(layers[0].bias), layers[0].weight.data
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
@needs_hopper
def test_a_thread_that_has_not_used_cuda_yet():
    product = Product(1, (64, 256), torch.bfloat16, "cuda", **NESTED)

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
    def fail(*_):
        raise BuildError("it is missing")

    monkeypatch.setattr(module, name, fail)
    monkeypatch.setattr(fallback, "unusable", set())
    product = Product(batch, (8192, 256), torch.bfloat16, "cuda", **NESTED)
    product.run(choosing)
    product.run(choosing)
    assert sum("it is missing" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("batch", [1, 11, 16])
@pytest.mark.parametrize("heights", [(4096, 1024, 1024), (517, 16, 100), (2000, 2000)])
@pytest.mark.parametrize("nested", [0, 256])
def test_several_weights_in_one_launch_give_the_same_bits(heights, nested, batch, monkeypatch):
    x = torch.randn(batch, 1, 1024, device="cuda", dtype=torch.bfloat16)
    weights = tuple(NF4(64, nested).quantize(x.new_empty(rows, 1024).normal_()) for rows in heights)
    biases = None, *(torch.randn(rows).to(x) for rows in heights[1:])
    expected = [ops.linear(x, *pair, True) for pair in zip(weights, biases, strict=True)]
    monkeypatch.setattr(type(ops.linear), "__call__", None)
    for _ in range(2):
        for pair in zip(ops.linear.several(x, weights, biases), expected, strict=True):
            assert_same_bits(*pair)
