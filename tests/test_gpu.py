"""What only a real GPU can show."""

import pytest
import torch

import nybble
import nybble.functional as F

from support.numerics import PRODUCT_ERROR, assert_same_bits, on_reference, relative_error

pytestmark = pytest.mark.gpu


@pytest.fixture
def layer():
    return nybble.nn.LinearNF4(4096, 512).requires_grad_(False).to("cuda", torch.bfloat16)


@pytest.mark.parametrize("batch", [1, 16, 64, 512])
def test_a_cuda_graph_replays_with_new_input(layer, batch):
    x = torch.randn(batch, 4096, device="cuda", dtype=torch.bfloat16)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same_bits(out, layer(x))


def test_streams_share_no_workspace(layer):
    inputs = torch.randn(4, 16, 4096, device="cuda", dtype=torch.bfloat16)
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
    with pytest.raises(ValueError, match="packed is on cuda:0, but x is on cpu"):
        layer(torch.randn(1, 4096))


def test_more_than_2_to_the_31_values():
    values = torch.randn((1 << 19) + 64, 4096, device="cuda", dtype=torch.bfloat16)
    tail = values[-64:]
    codes, state = F.quantize_blockwise(values)
    expected = on_reference(lambda: F.dequantize_blockwise(*F.quantize_blockwise(tail)))
    assert_same_bits(F.dequantize_blockwise(codes, state)[-64:], expected)

    packed, state = F.quantize_nf4(values)
    expected = on_reference(lambda: F.dequantize_4bit(*F.quantize_nf4(tail)))
    assert_same_bits(F.dequantize_4bit(packed, state)[-64:], expected)
    for batch in (1, 40):
        x = torch.randn(batch, 4096, device="cuda", dtype=torch.bfloat16)
        result = nybble.matmul_4bit(x, packed, state)[:, -64:]
        assert relative_error(result, x.double() @ expected.double().T) < PRODUCT_ERROR[x.dtype]
