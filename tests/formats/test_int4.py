"""What int4 stores, against arithmetic in float64 that shares no code with it."""

import pytest
import torch

import nybble
from nybble import ops
from nybble.diagnostics.report import _product_plan
from nybble.formats.json_blob import pack_dict_to_tensor, unpack_tensor_to_dict
from nybble.formats.weights.int4 import GROUP_SIZES, Int4
from nybble.nn import QuantizedLinear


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


def test_the_doctor_says_that_it_dequantizes(layer_device):
    plan = _product_plan("int4", (1, 64, 64), layer_device)
    assert "dequantize int4 in PyTorch" in plan
    assert plan.endswith("(it has no fast kernel)")
