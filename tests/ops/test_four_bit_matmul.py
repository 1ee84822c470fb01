import functools

import pytest
import torch

import nybble
import nybble.functional as F
from nybble import ops
from nybble.functional.four_bit import packed_operand

from support.numerics import FLOATS, Guarded, assert_same_bits, decode_4bit, on_reference
from support.products import assert_float_product, assert_product

pytestmark = [pytest.mark.every_build, pytest.mark.sampled]


def quantized(rows, columns, device, **options):
    # Blocks of unlike size, so that a wrong scale shows.
    weight = torch.randn(rows, columns) * (torch.rand(rows, 1) + 0.3) * (torch.rand(columns) + 0.3)
    return on_reference(F.quantize_4bit, weight.to(device), **{"quant_type": "nf4"} | options)


def check_product(x, packed, state, bias=None):
    result = nybble.matmul_4bit(x, packed.t(), state, bias=bias)
    assert result.dtype == x.dtype
    assert_product(result, x, decode_4bit(packed, state), bias)
    return result


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("batch", [1, 2, 3, 7, 12, 13, 17, 40, 70, 130, 300])
def test_batch_sizes(device, batch, dtype):
    packed, state = quantized(101, 320, device, compress_statistics=True)
    x, bias = torch.randn(batch, 320).to(device, dtype), torch.randn(101).to(device, dtype)
    check_product(x, packed, state, bias)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("batch", [1, 3, 6, 16])
@pytest.mark.parametrize(
    ("rows", "columns", "options"),
    [
        (37, 64, {"blocksize": 32}),
        (531, 704, {"compress_statistics": True}),
        (16, 768, {"blocksize": 256, "quant_type": "fp4"}),
    ],
)
def test_small_batches_of_the_inputs_gradient(device, rows, columns, options, batch, dtype):
    packed, state = quantized(rows, columns, device, **options)
    x, bias = torch.randn(batch, rows).to(device, dtype), torch.randn(columns).to(device, dtype)
    result = ops.matmul_4bit(x, *packed_operand(packed, state), bias, False)
    assert_product(result, x, decode_4bit(packed, state).T, bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_values_stay_local_in_the_inputs_gradient(fast_device, bad, dtype):
    packed, state = quantized(21, 192, fast_device)
    x = torch.randn(3, 21).to(fast_device, dtype)
    x[1, 20] = state.absmax[-2] = bad
    result = ops.matmul_4bit(x, *packed_operand(packed, state), None, False)
    spoiled = torch.zeros(3, 192, dtype=torch.bool)
    spoiled[1] = spoiled[:, 64:128] = True
    assert torch.equal(~result.isfinite().cpu(), spoiled)


shapes_and_formats = pytest.mark.parametrize(
    ("rows", "columns", "options"),
    [
        (64, 512, {"quant_type": "fp4"}),
        (70, 2048, {"quant_type": "fp4", "compress_statistics": True}),
        (33, 128, {"blocksize": 32}),
        (33, 96, {}),  # blocks span rows
        (50, 192, {"blocksize": 128, "compress_statistics": True}),
        (130, 64, {"blocksize": 4096}),
        (7, 9, {}),  # bytes span rows
        (13, 70, {"compress_statistics": True}),
        (29, 333, {"blocksize": 32, "quant_storage": torch.bfloat16}),
        (40, 1, {}),
        (1, 64, {}),
    ],
)
# Some CPUs multiply bfloat16 with kernels of its own.
both_forms = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.mark.parametrize("batch", [1, 26])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@shapes_and_formats
def test_weight_shapes_and_formats(device, rows, columns, options, dtype, batch):
    packed, state = quantized(rows, columns, device, **options)
    check_product(torch.randn(batch, columns).to(device, dtype), packed, state)


@pytest.mark.parametrize(("batch", "transpose"), [(4, True), (40, True), (7, False), (40, False)])
@shapes_and_formats
def test_one_hot_bfloat16_picks_out_each_weight(
    fast_device, rows, columns, options, batch, transpose
):
    packed, state = quantized(rows, columns, fast_device, **options)
    weight = decode_4bit(packed, state).T if transpose else decode_4bit(packed, state)
    operand = packed_operand(packed, state)
    chosen = torch.randperm(len(weight))[:130]
    picks = torch.eye(len(weight))[chosen].to(fast_device, torch.bfloat16).split(batch)
    result = torch.cat([ops.matmul_4bit(x, *operand, None, transpose) for x in picks])
    # The table, the scale, the weight and the result may each be rounded.
    torch.testing.assert_close(result.cpu().double(), weight[chosen], rtol=4 * 2**-8, atol=0)


@pytest.mark.parametrize("transpose", [True, False])
def test_an_odd_last_input_is_paired_with_nothing(fast_device, transpose):
    x = torch.randn(40, 68).to(fast_device, torch.bfloat16)
    packed, state = quantized(68, 68, fast_device)
    state.absmax.fill_(torch.nan)
    operand = packed_operand(packed, state)
    assert ops.matmul_4bit(x * torch.nan, *operand, None, transpose).isnan().all()

    # Neither what that call left behind nor the next row may be read.
    x[1::2] = torch.nan
    operand = packed_operand(*quantized(67, 67, fast_device))
    result = ops.matmul_4bit(x[:, :67].contiguous(), *operand, None, transpose)
    assert torch.equal(result.isnan(), x[:, :67].isnan())


@both_forms
@pytest.mark.parametrize("batch", [1, 3, 6])
@pytest.mark.parametrize(
    ("rows", "columns", "options"),
    [
        (1031, 67, {"compress_statistics": True}),
        (261, 196, {"quant_type": "fp4"}),
        (135, 200, {"blocksize": 256, "compress_statistics": True}),
        (70, 4000, {"blocksize": 128}),
    ],
)
def test_many_rows_that_begin_within_a_block(fast_device, rows, columns, options, batch, dtype):
    packed, state = quantized(rows, columns, fast_device, **options)
    x = torch.randn(batch, columns).to(fast_device, dtype)
    check_product(x, packed, state, torch.randn(rows).to(fast_device))


@both_forms
@pytest.mark.parametrize("batch", [1, 3, 6])
@pytest.mark.parametrize("nested", [False, True])
def test_blocks_of_32_at_small_batches(fast_device, nested, batch, dtype):
    packed, state = quantized(135, 448, fast_device, blocksize=32, compress_statistics=nested)
    x, bias = torch.randn(batch, 448).to(fast_device, dtype), torch.randn(135).to(fast_device)
    check_product(x, packed, state, bias)


@both_forms
@pytest.mark.parametrize("columns", [96, 128])
@pytest.mark.parametrize("block", [0, -1])
def test_a_non_finite_scale_spoils_its_own_output(device, columns, block, dtype):
    packed, state = quantized(200, columns, device, blocksize=32)
    state.absmax.view(200, -1)[20:24:3, block] = torch.nan
    result = nybble.matmul_4bit(torch.randn(columns).to(device, dtype), packed.t(), state)
    assert result.isnan().nonzero().flatten().tolist() == [20, 23]


@both_forms
@pytest.mark.parametrize("batch", [1, 20])
def test_a_non_finite_scale_spoils_only_the_rows_that_share_it(fast_device, batch, dtype):
    packed, state = quantized(200, 100, fast_device)
    state.absmax[[24, 26, 100, 101]] = torch.nan
    result = nybble.matmul_4bit(torch.randn(batch, 100).to(fast_device, dtype), packed.t(), state)
    spoiled = decode_4bit(packed, state).isnan().any(dim=1)
    assert torch.equal(result.isnan().cpu(), spoiled.expand(batch, -1))


@functools.cache
def real_weight(rows):
    with torch.random.fork_rng(devices=[]):  # so that the order of the tests changes no input
        torch.manual_seed(1)
        packed, state = quantized(rows, 4096, "cpu", compress_statistics=True)
    return packed, state, decode_4bit(packed, state)


@pytest.mark.sampled("reference", "cpu-neon")
@both_forms
@pytest.mark.parametrize("batch", [1, 5, 16, 64, 260])
def test_a_layer_of_real_size(fast_device, batch, dtype):
    # The CPU kernels also run under sanitizers and qemu, where a large product takes many seconds.
    packed, state, weight = real_weight(198 if batch > 16 and fast_device.type == "cpu" else 1030)
    x = torch.randn(batch, 4096).to(fast_device, dtype)
    x[:, ::500] *= 300  # language models have such outliers
    operands = x, packed.to(fast_device).t(), state.moved_to(fast_device)
    first, second = (nybble.matmul_4bit(*operands) for _ in range(2))
    assert_product(first, x, weight)
    assert_same_bits(second, first)


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(
    ("batch", "outputs", "inputs"),
    [(15, 33, 16448), (33, 47, 5700), (250, 1090, 1100), (273, 64, 1088)],
)
def test_bfloat16_beyond_what_the_caches_hold(fast_device, batch, outputs, inputs, transpose):
    shape = (outputs, inputs) if transpose else (inputs, outputs)
    packed, state = quantized(*shape, fast_device, compress_statistics=True)
    weight = decode_4bit(packed, state).T if transpose else decode_4bit(packed, state)
    x, bias = torch.randn(batch, inputs).bfloat16(), torch.randn(outputs) * 9
    guard = Guarded((batch, outputs), x.dtype, fast_device)
    arguments = x.to(fast_device), *packed_operand(packed, state), bias.to(fast_device), transpose
    ops.matmul_4bit(*arguments, out=(guard.buffer,))
    guard.assert_intact()
    assert_product(guard.buffer, x, weight.T, bias)


@both_forms
@pytest.mark.parametrize("batch", [1, 2, 40])
# Rows that begin within a block come in sets, here 2 and 64, which the threads' shares cut across.
@pytest.mark.parametrize(("rows", "columns"), [(515, 1024), (521, 1056), (901, 1001)])
def test_the_number_of_threads_changes_no_bit(rows, columns, batch, dtype):
    packed, state = quantized(rows, columns, "cpu")
    x = torch.randn(batch, columns).to(dtype)
    expected = check_product(x, packed, state)
    for threads in (1, 5, 2):
        torch.set_num_threads(threads)
        assert_same_bits(nybble.matmul_4bit(x, packed.t(), state), expected)


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (2, 1, 3, 64), (0, 64), (2, 0, 64)])
def test_any_rank(device, shape):
    check_product(
        torch.randn(shape).to(device), *quantized(24, 64, device), torch.randn(24).to(device)
    )


def test_no_inputs_give_the_bias(device):
    check_product(torch.randn(3, 0).to(device), *quantized(5, 0, device), torch.randn(5).to(device))


@pytest.mark.parametrize("batch", [2, 26])
def test_awkward_addresses_and_buffers(device, batch):
    packed, state = quantized(37, 128, device)
    x = torch.randn(batch * 128 + 1).to(device, torch.float16)[1:].view(batch, 128)
    expected = check_product(x, packed, state)
    assert_same_bits(check_product(x.t().contiguous().t(), packed, state), expected)
    check_product(x, torch.cat([packed[:1], packed])[1:], state, torch.randn(74).to(device)[::2])
    guard = Guarded((batch, 37), torch.float16, device)
    assert F.gemv_4bit(x, packed, guard.buffer, state=state) is guard.buffer
    assert_same_bits(guard.buffer, expected)
    guard.assert_intact()


def test_the_output_may_overwrite_the_input(device):
    packed, state = quantized(64, 64, device)
    x = torch.randn(3, 64).to(device)
    expected = check_product(x, packed, state)
    assert_same_bits(nybble.matmul_4bit(x, packed, state, out=x), expected)


@pytest.mark.parametrize("batch", [3, 26])
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_the_range_of_bfloat16_is_kept(device, batch, scale):
    x = (torch.randn(batch, 128) * scale).to(device, torch.bfloat16)
    check_product(x, *quantized(32, 128, device))


@pytest.mark.parametrize("batch", [3, 26])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_input_spoils_its_own_row(device, batch, bad):
    packed, state = quantized(32, 192, device)
    x = torch.randn(batch, 192).to(device, torch.bfloat16)
    x[1, 70], x[2] = bad, 0
    result = nybble.matmul_4bit(x, packed, state)
    assert not result[1].isfinite().any()
    assert result[0].isfinite().all()
    assert (result[2] == 0).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "columns", "leading"),
    [(296, 200, (2, 9)), (21, 200, (18,)), (9, 7, ()), (64, 64, (0,))],
)
def test_gradients(device, rows, columns, leading, dtype):
    packed, state = quantized(rows, columns, device, compress_statistics=True)
    x = torch.randn(*leading, columns).to(device, dtype).requires_grad_()
    bias = torch.randn(rows).to(device).requires_grad_()
    upstream = torch.randn(*leading, rows).to(device, dtype)
    nybble.matmul_4bit(x, packed.t(), state, bias=bias).backward(upstream)
    assert_product(x.grad, upstream, decode_4bit(packed, state).T)
    upstream = upstream.view(-1, rows)
    assert_float_product(bias.grad, torch.ones(len(upstream)), upstream.T)


def test_second_derivatives():
    packed, state = quantized(20, 64, "cpu")
    weight, x = decode_4bit(packed, state), torch.randn(3, 64, requires_grad=True)
    loss = nybble.matmul_4bit(x, packed, state).square().sum() / 2
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    gradient.sum().backward()
    assert_product(x.grad, torch.ones(3, 64).double() @ weight.T, weight.T)


def test_the_function_takes_the_arguments_of_bitsandbytes():
    packed, state = quantized(20, 64, "cpu")
    x, out = torch.randn(3, 64, requires_grad=True), torch.empty(3, 20)
    assert nybble.MatMul4Bit.apply(x, packed.t(), out, None, state) is out
    out.sum().backward()
    assert_product(x.grad, torch.ones(3, 20), decode_4bit(packed, state).T)


def test_a_weight_stored_the_other_way_round(device):
    packed, state = quantized(48, 64, device)
    x, bias = torch.randn(5, 48).to(device), torch.randn(64).to(device)
    with pytest.warns(DeprecationWarning, match="in, out"):
        result = nybble.matmul_4bit(x, packed, state, bias=bias)
    assert_product(result, x, decode_4bit(packed, state).T, bias)


def test_autocast(device):
    packed, state = quantized(48, 64, device)
    x = torch.randn(5, 64).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        result = nybble.matmul_4bit(x, packed, state)
    assert_same_bits(result, check_product(x.bfloat16(), packed, state))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"A": torch.ones(2, 63)}, r"\(2, 63\).*64 features"),
        ({"A": torch.tensor(1.0)}, "64 features"),
        ({"A": torch.ones(2, 64, dtype=torch.float64)}, "float64"),
        ({"A": torch.ones(2, 64, dtype=torch.int64)}, "int64"),
        ({"A": torch.ones(2, 64, device="meta")}, "on cpu, but x is on meta"),
        ({"bias": torch.ones(9)}, r"bias must have shape \(8,\)"),
        ({"bias": 1.0}, "bias must be a tensor"),
        ({"out": torch.ones(2, 9)}, r"\(2, 9\)"),
        ({"out": torch.ones(8, 2)}, r"\(8, 2\)"),
        ({"B": torch.ones(8, 64)}, "packed data has 2048"),
        ({"quant_state": None}, "QuantState"),
        ({"quant_state": F.quantize_nf4(torch.ones(2, 4, 64))[1]}, "matrix"),
    ],
)
def test_bad_arguments(options, cause):
    packed, state = quantized(8, 64, "cpu")
    with pytest.raises((TypeError, ValueError), match=cause):
        nybble.matmul_4bit(**{"A": torch.ones(2, 64), "B": packed, "quant_state": state} | options)
