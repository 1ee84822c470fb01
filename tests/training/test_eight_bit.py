"""The option `compute`, and its ops."""

import copy

import pytest
import torch

import nybble
from nybble import ops
from nybble.formats.weights import FP4, NF4
from nybble.training import eight_bit

from support.numerics import relative_error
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
def test_the_fp8_product_rounds_only_its_input(device, by_column):
    x, codes = (torch.randn(5, 96) ** 5).bfloat16(), (torch.randn(48, 96) * 100).to(FP8)
    x[1], x[2, 3], scales = 0, torch.nan, torch.rand(96 if by_column else 48)
    found = ops.fp8_linear(*(y.to(device) for y in (x, codes.view(torch.int8), scales)), by_column)
    rows = x.float() * (scales if by_column else 1)
    largest = rows.abs().amax(1, keepdim=True).clamp(min=1e-9)
    rounded = (rows * (448 / largest)).to(FP8).double() * largest / 448
    expected = rounded @ codes.double().T * (1 if by_column else scales) / 448
    assert found.isnan().any(1).tolist() == [False, False, True, False, False]
    for row in (0, 1, 3, 4):
        assert relative_error(found[row], expected[row]) < 4e-3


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
    assert (counts["recode_4bit"], counts["dequantize"]) in ((15, 0), (0, 25))


def test_int8_stands_in_where_there_is_no_fp8_and_other_names_are_refused():
    assert nybble.accelerate(tuned(), compute="fp8").training.changed["products in int8"] == 14
    with pytest.raises(ValueError, match="compute must be None, 'fp8' or 'int8', got 'bf16'"):
        nybble.accelerate(tuned(), compute="bf16")
