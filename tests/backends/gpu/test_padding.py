import pytest
import torch
from torch.nn.functional import pad

import nybble.functional as F
from nybble.backends.gpu.four_bit.padding import dequantize_padded
from nybble.backends.gpu.int8.padding import padded_rows
from nybble.formats.weights.four_bit import with_state

from support.numerics import Guarded, assert_same_bits, on_reference
from support.plans import plan_of, planned


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1,), (5, 17), (2, 3, 1030)])
def test_rows_end_in_zeros(triton_device, shape, dtype):
    values = torch.randint(1, 100, shape).to(triton_device, dtype)
    plan, tensors = plan_of(lambda plan, x: setattr(plan, "padded", padded_rows(plan, x)), values)
    plan.runner()(tensors, [values.data_ptr()])
    assert_same_bits(plan.padded.among(tensors), pad(values, (0, -shape[-1] % 16)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1), {}),
        ((37, 3), {"blocksize": 32}),
        ((9, 64), {"quant_type": "fp4"}),
        ((19, 1027), {"compress_statistics": True}),
        ((7, 2052), {"blocksize": 4096}),
    ],
)
def test_a_4bit_matrix_is_padded_with_zeros_even_beside_nan(triton_device, shape, options, dtype):
    weight = (torch.randn(shape) * torch.rand(shape[1])).to(triton_device, dtype)
    packed, state = on_reference(F.quantize_4bit, weight, **{"quant_type": "nf4"} | options)
    if not state.nested:
        state.absmax[-1] = torch.nan
    expected = on_reference(F.dequantize_4bit, packed, state)
    expected = pad(expected, (0, -shape[1] % 16, 0, -shape[0] % 16))
    guard = Guarded(expected.shape, dtype, triton_device, offset=0)
    planned(dequantize_padded)(with_state(packed, state), guard.buffer)
    guard.assert_intact()
    torch.testing.assert_close(guard.buffer, expected, rtol=0, atol=0, equal_nan=True)
