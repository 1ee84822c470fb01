import pytest
import torch

import nybble
import nybble.functional as F
from nybble import ops

from support.numerics import (
    FLOATS,
    Guarded,
    assert_same_bits,
    awkward_views,
    on_reference,
    relative_error,
)
from support.products import assert_float_product, assert_int8_product, assert_product, decode_int8

pytestmark = [pytest.mark.every_build, pytest.mark.sampled]


def random_codes(*shape, device="cpu"):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(device)


def exact_product(a, b):
    return (a.cpu().double() @ b.cpu().double().mT).int()


def with_outliers(shape, step, device, dtype=torch.float32):
    x = torch.randn(shape)
    if step:
        x.view(-1, shape[-1])[::2, ::step] += 25  # the other rows keep small values there
    return x.to(device, dtype)


def check_linear(x, weight, scales, bias=None, threshold=6.0):
    result = ops.int8_linear(x, weight, scales, bias, threshold)
    assert result.dtype == x.dtype
    assert_int8_product(result, x, weight, scales, bias, threshold)
    return result


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("threshold", [0.0, 6.0])
@pytest.mark.parametrize("shape", [(1, 5), (70,), (9, 333), (2, 3, 1024), (2, 20001)])
def test_quantizing_rows(device, shape, threshold, dtype):
    x = with_outliers(shape, 50, device, dtype)
    codes, absmax, outliers = F.int8_vectorwise_quant(x, threshold)
    assert_same_bits(codes, on_reference(F.int8_vectorwise_quant, x, threshold)[0])
    rows, codes = x.view(-1, shape[-1]).double(), codes.view(-1, shape[-1])
    is_outlier = (rows.abs() >= threshold) & (threshold > 0)
    assert torch.equal(absmax.double(), rows.abs().masked_fill(is_outlier, 0).amax(dim=1))
    if threshold:
        assert torch.equal(outliers, is_outlier.any(dim=0).nonzero()[:, 0])
        rows[:, outliers] = 0
    else:
        assert outliers is None
    assert (codes - rows * 127 / absmax[:, None]).abs().max() < 0.5001
    assert relative_error(F.int8_vectorwise_dequant(codes, absmax), rows) < 0.05


def test_ties_round_to_even_and_the_threshold_itself_is_an_outlier(device):
    x = torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -3.5, 200]], device=device)
    codes, absmax, outliers = F.int8_vectorwise_quant(x, 200.0)
    assert (codes.tolist(), absmax.item(), outliers.tolist()) == (
        [[127, 0, 2, 2, 0, -4, 0]],
        127,
        [6],
    )


def test_zero_tiny_huge_and_non_finite_rows(device):
    x = torch.tensor([[0, 0], [1e-41, -3e-41], [3e38, -1e38], [torch.inf, 1], [torch.nan, 1]])
    codes, absmax, _ = F.int8_vectorwise_quant(x.to(device))
    assert codes.tolist() == [[0, 0], [42, -127], [127, -42], [0, 0], [0, 0]]
    assert absmax.isfinite().tolist() == [True, True, True, False, False]


def test_strides_do_not_matter(device):
    for view in awkward_views(device):
        fresh = view.clone(memory_format=torch.contiguous_format)
        assert_same_bits(
            F.int8_vectorwise_quant(view, 2.0)[0], F.int8_vectorwise_quant(fresh, 2.0)[0]
        )


def test_quantizing_no_rows(device):
    codes, absmax, outliers = F.int8_vectorwise_quant(torch.ones(0, 768, device=device), 6.0)
    assert (codes.shape, absmax.shape, outliers.shape) == ((0, 768), (0,), (0,))


@pytest.mark.parametrize(
    ("batch", "rows", "columns"),
    [
        (1, 1, 1),
        (1, 50, 64),
        (5, 7, 9),
        (7, 101, 333),
        (17, 64, 2080),
        (70, 33, 130),
        (3, 4, 0),
        (0, 4, 8),
    ],
)
def test_the_integer_product_is_exact(device, batch, rows, columns):
    a, b = random_codes(batch, columns, device=device), random_codes(rows, columns, device=device)
    guard = Guarded((batch, rows), torch.int32, device)
    assert torch.equal(F.int8_linear_matmul(a, b, guard.buffer).cpu(), exact_product(a, b))
    guard.assert_intact()


def test_the_ends_of_the_range_do_not_saturate(device):
    ends = torch.tensor([[-128], [127], [-127]], dtype=torch.int8, device=device).repeat(1, 5000)
    assert torch.equal(F.int8_linear_matmul(ends, ends).cpu(), exact_product(ends, ends))


@pytest.mark.parametrize("batch", [1, 16, 300])
def test_a_layer_of_real_size(fast_device, batch):
    # The CPU kernels also run under sanitizers and qemu, where a large product takes many seconds.
    outputs = 198 if batch > 16 and fast_device.type == "cpu" else 1030
    a, weight = (random_codes(rows, 4096, device=fast_device) for rows in (batch, outputs))
    assert torch.equal(F.int8_linear_matmul(a, weight).cpu(), exact_product(a, weight))
    x, scales = with_outliers((batch, 4096), 512, fast_device), torch.rand(outputs).to(fast_device)
    assert_same_bits(check_linear(x, weight, scales), ops.int8_linear(x, weight, scales, None, 6.0))
    check_linear(x.half(), weight, scales)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(528,), (7, 528), (2, 5, 2, 528), (70, 99)])
@pytest.mark.parametrize(
    ("outlier_step", "threshold"), [(0, 6.0), (60, 6.0), (20, 6.0), (1, 6.0), (60, 0.0)]
)
def test_llm_int8(device, shape, outlier_step, threshold, dtype):
    x = with_outliers(shape, outlier_step, device, dtype)
    weight, (scales, bias) = (
        random_codes(53, shape[-1], device=device),
        torch.rand(2, 53).to(device),
    )
    check_linear(x, weight, scales, bias.to(dtype), threshold)


def test_outliers_of_one_call_do_not_reach_the_next(device):
    weight, scales = random_codes(20, 512, device=device), torch.rand(20).to(device)
    x = torch.randn(3, 512).to(device)
    first = check_linear(x, weight, scales)
    check_linear(x * 10, weight, scales)
    assert_same_bits(check_linear(x, weight, scales), first)


@pytest.mark.parametrize("threshold", [0.0, 6.0])
@pytest.mark.parametrize("scale", [1e-20, 1e5, 1e20])
def test_the_range_of_bfloat16_is_kept(device, scale, threshold):
    x = (torch.randn(4, 256) * scale).to(device, torch.bfloat16)
    check_linear(
        x, random_codes(20, 256, device=device), torch.rand(20).to(device), None, threshold
    )


@pytest.mark.parametrize("threshold", [0.0, 6.0])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_input_spoils_its_own_row(device, bad, threshold):
    x = torch.randn(3, 256).to(device)
    x[1, 70], x[2] = bad, 0
    weight, scales = random_codes(20, 256, device=device), torch.rand(20).to(device)
    result = ops.int8_linear(x, weight, scales, None, threshold)
    assert not result[1].isfinite().any()
    assert result[0].isfinite().all()
    assert (result[2] == 0).all()


def test_double_quantization_and_scaling(device):
    x, weight = with_outliers((2, 9, 70), 30, device, torch.float16), torch.randn(12, 70).to(device)
    by_row, by_column, row_stats, col_stats, outliers = F.int8_double_quant(x, threshold=6.0)
    assert outliers.tolist() == [0, 30, 60]
    assert torch.equal(by_row, F.int8_vectorwise_quant(x, 6.0)[0])
    inliers = x.float() * (x.abs() < 6)
    assert torch.equal(col_stats, inliers.abs().amax(dim=(0, 1)))
    assert (by_column - inliers * 127 / col_stats).abs().max() < 0.5001

    codes, scales, _ = F.int8_vectorwise_quant(weight)
    result = F.int8_mm_dequant(F.int8_linear_matmul(by_row, codes), row_stats, scales, bias=scales)
    inliers[..., outliers] = 0
    assert result.dtype == torch.float16
    assert relative_error(result, inliers @ weight.T + scales) < 0.012
    seen = decode_int8(by_row.view(-1, 70), row_stats).view(x.shape)
    assert_float_product(result, seen, decode_int8(codes, scales), scales)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("leading", [(), (2, 9), (0,)])
@pytest.mark.parametrize("call", ["matmul", "function"])
def test_gradients(layer_device, leading, dtype, call):
    x = with_outliers((*leading, 70), 30, layer_device, dtype).requires_grad_()
    weight, bias = (
        torch.randn(shape).to(layer_device).requires_grad_() for shape in ((33, 70), 33)
    )
    upstream, state = torch.randn(*leading, 33).to(layer_device, dtype), nybble.MatmulLtState()
    if call == "matmul":
        out = nybble.matmul(x, weight, state=state, threshold=6.0, bias=bias)
    else:
        state.threshold = 6.0
        out = nybble.MatMul8bitLt.apply(x, weight, None, bias, state)
    assert relative_error(out, x.double() @ weight.double().T + bias) < 0.012
    assert_int8_product(out, x, state.CB, state.SCB, bias, 6.0)
    out.backward(upstream)
    assert_product(x.grad, upstream, decode_int8(state.CB, state.SCB).T)
    columns = upstream.view(-1, 33).T
    # The weight's gradient is computed in the input's dtype.
    assert_float_product(weight.grad.to(dtype), columns, x.view(-1, 70).T)
    assert_float_product(bias.grad, torch.ones(columns.shape[1]), columns)


def test_a_state_that_was_filled_by_hand():
    x, weight = torch.randn(3, 64), torch.randn(8, 64)
    state = nybble.MatmulLtState()
    state.CB, state.SCB, _ = F.int8_vectorwise_quant(weight)
    state.has_fp16_weights, state.is_training = False, False
    expected, out = nybble.matmul(x, weight), torch.empty(3, 8)
    assert state.CxB is None
    assert nybble.matmul(x, state.CB, out, state) is out
    assert torch.equal(out, expected)
    assert torch.equal(nybble.MatMul8bitLt.apply(x, state.CB, None, state), expected)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: nybble.matmul(torch.ones(2, 8), torch.ones(4, 9)), r"\(2, 8\).*9 features"),
        (lambda: nybble.matmul(torch.ones(2, 8), torch.ones(2, 4, 8)), "matrix"),
        (lambda: nybble.matmul(torch.ones(2, 8), random_codes(4, 8)), "state.SCB"),
        (lambda: nybble.matmul(torch.ones(2, 8), torch.ones(4, 8), threshold=-1), "threshold"),
        (lambda: nybble.matmul(torch.ones(2, 8, device="meta"), torch.ones(4, 8)), "x is on meta"),
        (
            lambda: ops.int8_linear(torch.ones(8), random_codes(4, 8), torch.ones(3), None, 0.0),
            "SCB has 3",
        ),
        (
            lambda: F.int8_linear_matmul(random_codes(2, 8), random_codes(4, 9)),
            r"\(2, 8\).*\(4, 9\)",
        ),
        (
            lambda: F.int8_linear_matmul(torch.ones(2, 8), random_codes(4, 8)),
            "A must be torch.int8",
        ),
        (lambda: F.int8_vectorwise_quant(random_codes(2, 8)), "int8"),
        (lambda: F.int8_vectorwise_dequant(random_codes(2, 8), torch.ones(8)), "stats has 8"),
        (
            lambda: F.int8_mm_dequant(torch.ones(2, 3).int(), torch.ones(3), torch.ones(3)),
            "row_stats",
        ),
        (lambda: F.int8_double_quant(torch.ones(2, 8), torch.ones(8)), "col_stats must be None"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
