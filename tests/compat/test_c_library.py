"""`bitsandbytes.functional.lib`, called as Unsloth and Axolotl call it."""

import ctypes
from unittest import mock

import pytest
import torch

import nybble.functional as F
from nybble import ops
from nybble.compat import torch_ops
from nybble.compat.c_library import get_ptr, lib

from support.numerics import assert_same_bits

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# The library takes the addresses of one kind of device.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


def call(name, *args, stream=None, wrapped=False):
    if stream is None and DEVICE == "cuda":
        stream = torch.cuda.current_stream().cuda_stream
    if wrapped:
        args = [ctypes.c_int(x) if isinstance(x, int) else get_ptr(x) for x in args]
        getattr(lib, name)(*args, ctypes.c_void_p(stream))
    else:
        getattr(lib, name)(*(x.data_ptr() if torch.is_tensor(x) else x for x in args), stream)


def quantized(shape, name="fp16", **options):
    return F.quantize_4bit(torch.randn(shape).to(DEVICE, DTYPES[name]), **options)


def multiply(name, x, packed, state, out, **options):
    (m, k), tensors = state.shape, (x, packed, state.absmax, state.code, out)
    call(f"cgemm_4bit_inference_naive_{name}", m, 1, k, *tensors, m, k // 2, m, 64, **options)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("name", DTYPES)
def test_a_nested_weight_is_decoded_in_two_calls(name, quant_type, wrapped):
    packed, state = quantized((301, 67), name, quant_type=quant_type, compress_statistics=True)
    inner, scales = state.state2, torch.empty(state.absmax.shape, device=DEVICE)
    nested = inner.code, state.absmax, inner.absmax, scales, 256, len(scales)
    call("cdequantize_blockwise_fp32", *nested, wrapped=wrapped)
    assert_same_bits(scales, F.dequantize_blockwise(state.absmax, inner))
    scales += state.offset
    out = torch.full((302, 67), 7, dtype=state.dtype, device=DEVICE)
    arguments = None, packed, scales, out, 64, 301 * 67
    call(f"cdequantize_blockwise_{name}_{quant_type}", *arguments, wrapped=wrapped)
    plain = F.QuantState(scales, state.shape, None, 64, quant_type, state.dtype)
    assert_same_bits(out[:-1], F.dequantize_4bit(packed, plain))
    assert (out[-1] == 7).all()


@pytest.fixture
def products():
    with mock.patch.object(ops, "linear", wraps=ops.linear) as linear:
        yield linear


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("name", DTYPES)
def test_the_product_follows_the_table_at_an_address(name, wrapped, products):
    x = torch.randn(256).to(DEVICE, DTYPES[name])
    out, table = x.new_empty(96), torch.empty(16, device=DEVICE)
    for quant_type in ("nf4", "fp4"):
        packed, state = quantized((96, 256), name, quant_type=quant_type)
        state.code = table.copy_(state.code)
        with torch.inference_mode(quant_type == "nf4"):
            products.reset_mock()
            multiply(name, x, packed, state, out, wrapped=wrapped)
        assert products.call_count == (1 if wrapped else 2)
        assert_same_bits(out, F.gemv_4bit(x, packed, state=state))


def test_a_table_in_the_place_of_a_freed_one_is_read_anew():
    x, memory = torch.randn(256).to(DEVICE), torch.empty(16, device=DEVICE)
    for quant_type, wrapped in ("nf4", True), ("fp4", False), ("nf4", False), ("fp4", True):
        packed, state = quantized((96, 256), "fp32", quant_type=quant_type)
        memory.copy_(state.code)
        state.code = memory.data  # a new tensor that has counted no writes
        multiply("fp32", x, packed, state, out := x.new_empty(96), wrapped=wrapped)
        assert_same_bits(out, F.gemv_4bit(x, packed, state=state))


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_the_op_takes_one_product_and_reads_its_table_once(quant_type, products):
    packed, state = quantized((96, 256), "fp32", quant_type=quant_type)
    x = torch.randn(1, 256).to(DEVICE)
    arguments = x, packed, state.shape, state.absmax, state.code, 64
    first = torch_ops.gemv_4bit(*arguments)
    state.code.data[0] = -1 - state.code[0]  # an uncounted write, which a new reading would see
    assert_same_bits(torch_ops.gemv_4bit(*arguments), first)
    assert products.call_count == 2
    assert_same_bits(first, F.gemv_4bit(x, packed, state=state))


def test_they_are_ctypes_functions_that_raise():
    function = lib.cdequantize_blockwise_fp16_nf4
    function.restype = None
    assert ctypes.cast(function, ctypes.c_void_p).value
    assert len(function.argtypes) == 7
    packed, state = quantized((4, 64))
    out = torch.empty(256, dtype=torch.float16, device=DEVICE)
    with pytest.raises(ValueError, match="blocksize"):
        call("cdequantize_blockwise_fp16_nf4", None, packed, state.absmax, out, 48, 256)
    with pytest.raises(ValueError, match="null pointer"):
        call("cdequantize_blockwise_fp16_nf4", None, packed, None, out, 64, 256)
    call("cdequantize_blockwise_fp16_fp4", None, packed, state.absmax, out, 64, 256)
    assert_same_bits(out.view(4, 64), F.dequantize_4bit(packed, state))


@pytest.mark.gpu
@pytest.mark.parametrize("is_default", [False, True])
def test_the_work_goes_to_the_given_stream(is_default):
    packed, state = quantized((96, 256))
    expected, late = F.dequantize_4bit(packed, state), torch.zeros_like(packed)
    out, busy = torch.empty_like(expected), torch.ones(8192, 8192, device="cuda")
    arguments = "cdequantize_blockwise_fp16_fp4", None, late, state.absmax, out, 64, out.numel()
    call(*arguments)  # compiles the kernel
    torch.cuda.synchronize()
    given = torch.cuda.default_stream() if is_default else torch.cuda.Stream()
    with torch.cuda.stream(given):
        for _ in range(5):
            busy @ busy
        late.copy_(packed)  # on any other stream, the call would still find zeros
    with torch.cuda.stream(torch.cuda.Stream()):
        call(*arguments, stream=given.cuda_stream)
    torch.cuda.synchronize()
    assert_same_bits(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("is_table_read", [False, True])
def test_the_product_runs_in_a_cuda_graph(is_table_read):
    packed, state = quantized((96, 256), quant_type="nf4")
    x = torch.randn(256).to("cuda", torch.float16)
    multiply("fp16", x, packed, state, x.new_empty(96), wrapped=is_table_read)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        multiply("fp16", x, packed, state, out := x.new_empty(96), wrapped=True)
    x.normal_()
    graph.replay()
    assert_same_bits(out, F.gemv_4bit(x, packed, state=state))
