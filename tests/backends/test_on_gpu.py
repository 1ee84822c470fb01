"""What only a real GPU can show."""

import pytest
import torch

import nybble
import nybble.functional as F
from nybble import ops

from support.numerics import PRODUCT_ERROR, assert_same_bits, on_reference, relative_error

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["nf4", "int8"])
def layer(request):
    layer = torch.nn.Linear(4096, 512).requires_grad_(False).to("cuda", torch.bfloat16)
    nybble.quantize_model(layer, request.param)
    return layer


@pytest.mark.parametrize("batch", [1, 16, 64, 512])
def test_a_cuda_graph_replays_with_new_input(layer, batch):
    x = torch.randn(batch, 4096, device="cuda", dtype=torch.bfloat16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        layer(x)
    with torch.cuda.graph(graph, stream=stream):
        out = layer(x)
    for outlier_step in (500, 1, 4096, 37):
        x.normal_()[:, 1::outlier_step] *= 20
        graph.replay()
        assert_same_bits(out, layer(x))


def test_streams_share_no_workspace(layer):
    inputs = torch.randn(4, 16, 4096, device="cuda", dtype=torch.bfloat16) * 1.6
    expected = [layer(x) for x in inputs]
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    for stream, x in zip(streams, inputs, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # lets the queues fill, so that they run side by side
            results.append([layer(x) for _ in range(30)])
    torch.cuda.synchronize()
    for outputs, wanted in zip(results, expected, strict=True):
        assert all(torch.equal(out, wanted) for out in outputs)


def test_nothing_waits_for_the_gpu(layer):
    x = torch.randn(20, 4096, device="cuda", dtype=torch.bfloat16)

    def work():
        F.dequantize_4bit(*F.quantize_nf4(x, compress_statistics=True))
        F.dequantize_blockwise(*F.quantize_blockwise(x))
        return layer(x), layer(x[:1])

    expected = work()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, results, expected))


def test_tensors_on_two_devices(layer):
    with pytest.raises(ValueError, match=r"(packed|weight) is on cuda:0, but x is on cpu"):
        layer(torch.randn(1, 4096))


@pytest.mark.parametrize("batch", [1, 16, 64, 256, 512])
def test_a_kept_plan_takes_the_new_tensors(batch):
    def everything(weight, x):
        packed, state = F.quantize_nf4(weight, compress_statistics=True)
        codes, scales, _ = F.int8_vectorwise_quant(weight)
        return [
            nybble.matmul_4bit(x, packed, state),
            ops.int8_linear(x, codes, scales, None, 6.0),
            F.int8_linear_matmul(codes[:batch], codes),
            F.dequantize_blockwise(*F.quantize_blockwise(weight)),
        ]

    for offset in (0, 0, 1, 1, 0):
        weight = torch.randn(8448, 1024, device="cuda", dtype=torch.float16)
        x = (
            (torch.randn(batch * 1024 + offset, device="cuda") * 1.7)
            .half()[offset:]
            .view(batch, -1)
        )
        for pair in zip(everything(weight, x), on_reference(everything, weight, x), strict=True):
            assert relative_error(*pair) < PRODUCT_ERROR[torch.float16]
            found, expected = (item.double() for item in pair)
            assert (found - expected).abs().max() < 2e-3 * expected.abs().max()


def test_a_plan_keeps_no_tensor_alive(layer):
    layer(torch.randn(600, 4096, device="cuda", dtype=torch.bfloat16))  # cuBLAS keeps a workspace
    before = torch.cuda.memory_allocated()
    for batch in (3, 3, 200, 200):
        layer(torch.randn(batch, 4096, device="cuda", dtype=torch.bfloat16))
    assert torch.cuda.memory_allocated() <= before
