"""The SYCL kernels for matrix units. The CPU device runs them on a twin, in each GPU's shapes."""

from unittest import mock

import pytest
import torch

import nybble
import nybble.functional as F
from nybble import ops
from nybble.backends.sycl import bindings, builds
from nybble.functional.four_bit import packed_operand

from support.grouped import VARIANTS, random_weight
from support.numerics import Guarded, assert_same_bits, decode_4bit, on_reference
from support.products import assert_product

pytestmark = [pytest.mark.sycl, pytest.mark.not_on("sycl-cpu")]


@pytest.fixture
def each_width(device, request, monkeypatch):
    """Yield once for each width of tile that can run here, and with 0 for no matrix units."""
    queue = builds.library_on(device).queue()
    has_both = request.node.callspec.params["device"] == "sycl-intel"

    def widths(*more):
        for width in [*([8, 16] if has_both else [queue.matrix_columns]), *more]:
            monkeypatch.setattr(queue, "matrix_columns", width)
            yield width

    return widths


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(
    ("batch", "shape", "dtype", "options"),
    [
        (2, (8, 32), torch.bfloat16, {}),
        (3, (75, 2080), torch.bfloat16, {}),
        (32, (2056, 32), torch.float16, {}),
        (9, (72, 160), torch.float16, {"blocksize": 32}),
        (17, (136, 416), torch.bfloat16, {"compress_statistics": True}),
        (48, (128, 128), torch.float16, {"quant_type": "fp4"}),
        (64, (264, 96), torch.float16, {"compress_statistics": True, "blocksize": 256}),
        (65, (200, 224), torch.bfloat16, {}),
        (128, (64, 1056), torch.bfloat16, {"compress_statistics": True}),
    ],
)
def test_the_4bit_product_is_that_of_the_rounded_weight(
    device, each_width, batch, shape, dtype, options, transpose
):
    values = torch.randn(shape) * (torch.rand(shape[0], 1) + 0.3) * (torch.rand(shape[1]) + 0.3)
    packed, state = on_reference(F.quantize_4bit, values.to(device), **options)
    weight = on_reference(F.dequantize_4bit, packed, state).to(dtype).cpu().double()
    weight = weight if transpose else weight.T
    x = torch.randn(batch, weight.shape[1]).to(device, dtype)
    bias = torch.randn(len(weight)).to(device)
    exact = x.cpu().double() @ weight.T + bias.cpu()
    for width in filter(None, each_width()):
        guard = Guarded(exact.shape, dtype, device)
        ops.matmul_4bit(x, *packed_operand(packed, state), bias, transpose, out=[guard.buffer])
        guard.assert_intact()
        assert_product(guard.buffer, x, weight, bias)
        # The kernels without matrix units do not round the weight, and would differ in a third.
        # NVIDIA's own kernel rounds the level and the scale too.
        if device.type != "cuda" and weight.shape[1] % 8 == 0:
            assert (guard.buffer.cpu() != exact.to(dtype)).float().mean() < 0.02, width


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("batch", [5, 16, 30, 70])
@pytest.mark.parametrize("compute_units", [1, 1000])
def test_inputs_are_split_only_to_fill_the_device(
    device, each_width, monkeypatch, compute_units, batch, transpose
):
    monkeypatch.setattr(builds.library_on(device).queue(), "compute_units", compute_units)
    values = torch.randn((131, 2592) if transpose else (2600, 288))
    packed, state = on_reference(F.quantize_nf4, values.to(device), compress_statistics=batch > 5)
    weight = decode_4bit(packed, state) if transpose else decode_4bit(packed, state).T
    x, bias = torch.randn(batch, weight.shape[1]).to(device, torch.bfloat16), weight[:, 0].float()
    for _ in filter(None, each_width()):
        guard = Guarded((batch, len(weight)), x.dtype, device)
        arguments = x, *packed_operand(packed, state), bias.to(device), transpose
        with mock.patch.object(torch, "empty", wraps=torch.empty) as allocations:
            ops.matmul_4bit(*arguments, out=[guard.buffer])
        dtypes = [call.kwargs.get("dtype") for call in allocations.call_args_list]
        assert (torch.uint8 in dtypes) == (compute_units > 1)  # the memory for the shares' sums
        guard.assert_intact()
        assert_product(guard.buffer, x, weight, bias)


@pytest.mark.parametrize(
    "variant",
    [name for name, (bits, *_, kind) in VARIANTS.items() if bits == 4 and kind != "trellis"],
)
def test_each_4bit_format_in_groups(device, each_width, variant):
    weight, values = random_weight(variant, 80, 512, device)
    for transpose, matrix in ((True, values), (False, values.T)):
        x = torch.randn(19, matrix.shape[1]).to(device, torch.bfloat16)
        exact = x.cpu().double() @ matrix.cpu().bfloat16().double().T
        for width in filter(None, each_width()):
            assert "matmul_groups" in str(ops.linear.plan(x, weight, None, transpose))
            result = ops.linear(x, weight, None, transpose)
            assert_product(result, x, matrix)
            assert (result.cpu() != exact.bfloat16()).float().mean() < 0.02, width


@pytest.mark.parametrize("transpose", [True, False])
def test_what_is_not_finite_stays_in_its_row_or_column(device, each_width, transpose):
    packed, state = F.quantize_nf4(torch.randn(80, 192).to(device))
    state.absmax[0] = torch.inf  # lanes past the end read this block
    weight = decode_4bit(packed, state) if transpose else decode_4bit(packed, state).T
    x = torch.randn(19, weight.shape[1]).to(device, torch.bfloat16)
    x[18, 0] = torch.nan
    for _ in each_width(0):
        result = ops.matmul_4bit(x, *packed_operand(packed, state), None, transpose)
        assert_product(result, x, weight)


@pytest.mark.parametrize(
    ("inputs", "outputs"), [(0, 150), (16, 150), (64, 148), (208, 150), (203, 150), (592, 132)]
)
def test_int8_tiles(device, each_width, inputs, outputs):
    a, b = (
        torch.randint(-128, 128, (2, rows, inputs)).to(device, torch.int8)
        for rows in (270, outputs)
    )
    for _ in each_width(0):
        guard = Guarded((2, 270, outputs), torch.int32, device)
        ops.int8_matmul(a, b, out=[guard.buffer])
        assert_same_bits(guard.buffer, on_reference(ops.int8_matmul, a, b))
        guard.assert_intact()


@pytest.mark.parametrize(
    ("dtype", "columns", "has_units", "limit"),
    [
        (torch.bfloat16, 64, True, 128),
        (torch.bfloat16, 64, False, 16),
        (torch.bfloat16, 80, True, 16),
        (torch.float32, 64, True, 16),
    ],
)
def test_a_gpu_dequantizes_for_a_large_batch(device, monkeypatch, dtype, columns, has_units, limit):
    queue = builds.library_on(device).queue()
    monkeypatch.setattr(queue, "matrix_columns", queue.matrix_columns * has_units)
    monkeypatch.setitem(bindings.MAX_FUSED_BATCH, "cpu", bindings.MAX_FUSED_BATCH["xpu"])
    limit = limit if queue.matrix_columns else 16
    packed, state = F.quantize_nf4(torch.randn(40, columns).to(device))
    x, bias = torch.randn(limit + 1, columns).to(device, dtype), torch.randn(40).to(device, dtype)
    for rows in (limit, limit + 1):
        with mock.patch.object(torch, "addmm", wraps=torch.addmm) as vendors:
            result = nybble.matmul_4bit(x[:rows], packed, state, bias=bias)
        assert vendors.call_count == rows - limit
        assert_product(result, x[:rows], decode_4bit(packed, state), bias)


def test_the_environment_can_turn_matrix_units_off(device, monkeypatch):
    monkeypatch.setenv("NYBBLE_SYCL_MATRIX_UNITS", "0")
    usual = builds.library_on(device)
    library = type(usual)(usual.symbols._name, device)
    assert library.queue().matrix_columns == 0
    assert "matrix units" not in library.describe_device()


@pytest.mark.parametrize("variant", ["trellis2", "trellis4"])
def test_trellis_codes_have_kernels(device, variant):
    weight, values = random_weight(variant, 9, 2100, device)
    for batch, kernel in ((16, "matmul_groups"), (17, "dequantize_groups")):
        x = torch.randn(batch, 2100).to(device, torch.bfloat16)
        assert kernel in str(ops.linear.plan(x, weight, None, True))
        assert_product(ops.linear(x, weight, None, True), x, values)
