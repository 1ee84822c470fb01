"""The option `compute`, and its ops."""

import copy

import pytest
import torch

import nybble
from nybble import ops
from nybble.formats.weights import FP4, NF4
from nybble.training import eight_bit

from support.numerics import relative_error
from support.products import needs_hopper
from support.tuning import batch, compare, tuned

FP8 = torch.float8_e4m3fn
on_each_kernel = pytest.mark.not_on("cpu-portable", "cpu-avx2", "cpu-avx512bw", "cpu-neon")


@on_each_kernel
@pytest.mark.parametrize("to_fp8", [False, True])
@pytest.mark.parametrize(("format", "transpose"), [(NF4(64, 256), False), (FP4(32), True)])
def test_each_code_is_the_nearest_one(device, format, to_fp8, transpose):
    values = torch.randn(70, 192) * torch.randn(70, 3).mul(3).exp().repeat_interleave(64, 1)
    values[5] *= bool(format.nested_blocksize)  # a nested scale is never quite zero
    weights = tuple(format.quantize(part.to(device)) for part in values.split([67, 3]))
    codes, scales = (item.cpu() for item in ops.recode_4bit(weights, to_fp8, transpose))
    exact = torch.cat([ops.dequantize(weight, torch.float32).cpu() for weight in weights])
    codes = codes.T if transpose else codes
    torch.testing.assert_close(scales, exact.abs().amax(1), rtol=1e-4, atol=0)
    wanted = (exact / scales[:, None]).nan_to_num() * (448 if to_fp8 else 127)
    found, nearest = (codes.view(FP8), wanted.to(FP8)) if to_fp8 else (codes, wanted.round())
    assert ((found.float() - wanted).abs() <= (nearest.float() - wanted).abs() + 1e-3).all()


@on_each_kernel
@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("shape", [(5, 48, 96), (300, 400, 384)])
def test_the_fp8_product_rounds_only_its_input(device, by_column, shape):
    batch, outputs, inputs = shape
    x, codes = torch.randn(batch, inputs) ** 5, (torch.randn(outputs, inputs) * 80).to(FP8)
    x = x.bfloat16()
    x[1], x[2, 3], scales = 0, torch.nan, torch.rand(inputs if by_column else outputs)
    found = ops.fp8_linear(*(y.to(device) for y in (x, codes.view(torch.int8), scales)), by_column)
    rows = x.float() * (scales if by_column else 1)
    largest = rows.abs().amax(1, keepdim=True).clamp(min=1e-9)
    rounded = (rows * (448 / largest)).to(FP8).double() * largest / 448
    expected = rounded @ codes.double().T * (1 if by_column else scales) / 448
    assert found.isnan().any(1).nonzero().tolist() == [[2]]
    for row in (0, 1, 3, batch - 1):
        assert relative_error(found[row], expected[row]) < 4e-3


@on_each_kernel
@pytest.mark.parametrize("transpose", [False, True])
def test_the_product_with_4_bit_weights_is_that_with_their_fp8_codes(device, transpose):
    check_4_bit_product(device, torch.bfloat16, NF4(64, 256), 5, (48, 16), 128, transpose)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("dtype", "format", "rows", "heights", "columns"),
    [
        (torch.bfloat16, NF4(64, 256), 256, (14336,), 4096),
        (torch.bfloat16, NF4(64, 256), 1025, (4096, 1024, 1040), 1280),
        (torch.float16, FP4(64), 1535, (144, 624), 256),
        (torch.float16, NF4(64), 512, (4096,), 14336),
    ],
)
def test_hopper_decodes_to_fp8_as_it_multiplies(dtype, format, rows, heights, columns):
    plan = check_4_bit_product("cuda", dtype, format, rows, heights, columns, True)
    assert "fp8_matmul in CUDA" in plan


def check_4_bit_product(device, dtype, format, rows, heights, columns, transpose):
    """Returns the plan."""
    values = torch.randn(sum(heights), columns // 64, 64, device=device)
    values *= torch.randn_like(values[..., :1]).exp() * torch.rand_like(values[:, :1, :1]).add(0.1)
    weights = tuple(map(format.quantize, values.flatten(1).split(heights)))
    x = torch.randn(rows, columns if transpose else sum(heights), device=device)
    x = (x * torch.rand_like(x[:, :1]).add(0.1) / 16).to(dtype)
    x[1], x[2, 3] = 0, torch.nan
    codes, scales = ops.recode_4bit(weights, True, not transpose)
    expected = ops.fp8_linear(x.float(), codes, scales, not transpose)
    found, *again = (ops.fp8_linear_4bit(x, weights, transpose) for _ in range(4))
    assert found[2].isnan().all()
    found[2] = expected[2] = 0
    assert all(torch.equal(found[3:], item[3:]) for item in again)
    # The tensor cores' FP8 sums keep fewer bits than float32, and lose more in longer rows.
    typical = (x.float().nan_to_num().norm(dim=1) / x.shape[1] ** 0.5)[:, None]
    typical = typical * (values.flatten(1).norm(dim=int(transpose)))
    excess = (found - expected).abs() - 0.008 * expected.abs()
    assert (excess / typical.clamp(min=1e-9)).max().item() < (0.015 if columns <= 4096 else 0.03)
    return str(ops.fp8_linear_4bit.plan(x, weights, transpose))


@pytest.fixture(params=["int8", "fp8"])
def compute(request, monkeypatch):
    """Without FP8 hardware, the op computes with the same rounded values in float32."""
    monkeypatch.setattr(eight_bit, "has_fp8", lambda _: True)
    return request.param


@pytest.mark.parametrize("format", ["nf4", "int4"])
def test_a_layer_and_its_gradient_are_off_by_the_roundings(layer_device, compute, format):
    model = torch.nn.Sequential(torch.nn.Linear(128, 192)).to(layer_device)
    model[0].weight.data *= torch.randn(192, 1, device=layer_device).exp()
    nybble.quantize_model(model, format, method="absmax")
    report = nybble.accelerate(twin := copy.deepcopy(model), compute=compute)
    assert report.training.changed == {f"products in {compute}": 1}
    x, grad = torch.randn(512, 128).to(layer_device).requires_grad_(), torch.randn(512, 192)
    outs = [each(x) for each in (twin, model)]
    grads = [torch.autograd.grad(out, x, grad.to(layer_device))[0] for out in outs]
    low, high = (0.02, 0.045) if compute == "fp8" else (0.003, 0.03)
    assert low < relative_error(*outs) < high
    assert low < relative_error(*grads) < high
    with torch.no_grad():
        assert torch.equal(twin(x), outs[0])
        assert torch.equal(twin(x[:511]), model(x[:511]))


def test_a_step_stays_close(layer_device, compute):
    model, inputs = tuned("llama", layer_device), batch(layer_device, 8, 64)
    limit = 0.3 if compute == "fp8" else 0.08
    counts = compare(model, inputs, limit=limit, options={"compute": compute})
    # A GPU recodes the layers with one input at once. The first input needs no gradient.
    assert (
        counts["fp8_linear_4bit" if compute == "fp8" else "recode_4bit"],
        counts["dequantize"],
    ) in ((15, 0), (0, 25))


def test_int8_stands_in_where_there_is_no_fp8_and_other_names_are_refused():
    assert nybble.accelerate(tuned(), compute="fp8").training.changed["products in int8"] == 14
    with pytest.raises(ValueError, match="compute must be None, 'fp8' or 'int8', got 'bf16'"):
        nybble.accelerate(tuned(), compute="bf16")
