"""What int4 stores, against arithmetic in float64 that shares no code with it."""

import pytest
import torch

import nybble
from nybble import ops
from nybble.diagnostics.report import _product_plan
from nybble.formats.json_blob import pack_dict_to_tensor, unpack_tensor_to_dict
from nybble.formats.weights import FP8
from nybble.formats.weights.int4 import GROUP_SIZES, Int4
from nybble.nn import QuantizedLinear

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", GROUP_SIZES)
def test_codes_scales_and_zero_points(size):
    values = torch.randn(5, 201) + torch.tensor([[0], [0], [3], [-3], [1]])
    weight = Int4(size).quantize(values)
    packed, scales, zero_points = weight.tensors
    assert (packed.shape, scales.shape) == ((5, 101), (5, -(-201 // size)))
    result = ops.dequantize(weight, torch.float32)
    for row, column in torch.cartesian_prod(torch.arange(5), torch.arange(201)).tolist():
        group = values[row, column // size * size :][:size].double()
        low, high = min(float(group.min()), 0), max(float(group.max()), 0)
        scale, zero = float(scales[row, column // size]), int(zero_points[row, column // size])
        assert (scale, zero) == (pytest.approx((high - low) / 15), round(-low / scale))
        code = int(packed[row, column // 2]) >> column % 2 * 4 & 15
        assert code == min(max(round(float(values[row, column]) / scale) + zero, 0), 15)
        assert float(result[row, column]) == pytest.approx((code - zero) * scale)


def test_other_group_sizes_are_refused():
    with pytest.raises(ValueError, match="int4 takes a blocksize of 32, 64 or 128, got 256"):
        nybble.quantize_model(torch.nn.Linear(256, 8), "int4", blocksize=256)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "int4 of version 1, not 2"),
        ({"group_size": 32}, "scales has 16 elements, but needs 32"),
        ({"shape": [8, -128]}, "shape must hold the sizes"),
        ({"shape": [9, 129]}, "codes of 8 rows cannot hold"),
        ({"dtype": "int8"}, "dtype must be one of"),
    ],
)
def test_settings_that_do_not_fit_are_refused(change, cause):
    layer = QuantizedLinear(128, 8, Int4()).cpu()
    saved = layer.state_dict()
    assert list(saved) == ["weight", "bias", "weight.int4", "weight.scales", "weight.zero_points"]
    saved["weight.int4"] = pack_dict_to_tensor(unpack_tensor_to_dict(saved["weight.int4"]) | change)
    with pytest.raises(RuntimeError, match=cause):
        layer.load_state_dict(saved)


@pytest.mark.needs(ops.selection.forced is None)
def test_the_doctor_says_which_rows_have_no_kernel():
    assert _product_plan("int4", (1, 64, 64), CPU) == "cpu: matmul_groups in C++"
    assert "dequantize int4 in PyTorch" in _product_plan("int4", (1, 64, 67), CPU)


@pytest.mark.parametrize("format", [Int4(), FP8()])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_scales_survive_a_cast_to_the_dtype_of_the_model(format, dtype):
    values = (torch.randn(8, 128) * torch.logspace(-4, 2, 8)[:, None]).to(dtype)
    (grid := format.grid(values)).fit(values)
    for weight in (format.quantize(values), grid.pack(grid.round(values))):
        assert torch.equal(weight.tensors[1].to(dtype).float(), weight.tensors[1])
        errors = ops.dequantize(weight, torch.float32) - values
        assert (errors.norm(dim=1) < 0.12 * values.float().norm(dim=1)).all()
