"""Products with several weights, against float64."""

import pytest
import torch
from torch.nn import functional

from nybble import ops
from nybble.formats.weight import FORMATS
from nybble.formats.weights import FP4, NF4

from support.between import EPS, assert_rounded, exact, normed, randn
from support.numerics import assert_same_bits, on_reference
from support.products import assert_product, needs_nvidia

pytestmark = pytest.mark.not_on("cpu-portable", "cpu-avx512bw", "cpu-neon")
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu_pytorch_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def weights_of(format, heights, columns, device):
    """Return the weights, and their values one below the other."""
    matrices = [
        torch.randn(rows, columns) * (at + 1) / columns**0.5 for at, rows in enumerate(heights)
    ]
    weights = [on_reference(format.quantize, matrix) for matrix in matrices]
    values = torch.cat([on_reference(ops.dequantize, weight, torch.float32) for weight in weights])
    return tuple(weight.map(lambda tensor: tensor.to(device)) for weight in weights), values


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(
    ("format", "batch", "heights", "dtype"),
    [
        (NF4(64, 256), 260, (72, 8, 24), torch.bfloat16),
        (FP4(32), 3, (9, 30), torch.float32),
        (FORMATS["int4"](), 2, (16, 8), torch.float16),
    ],
)
def test_joined_linear(device, format, batch, heights, dtype, transpose):
    weights, values = weights_of(format, heights, 128, device)
    matrix = values if transpose else values.T
    x = randn(device, dtype, batch, matrix.shape[1])
    out = ops.joined_linear(x, weights, transpose)
    assert_rounded(out, exact(x) @ exact(matrix).T, 200 if dtype == torch.float32 else 8)
    flat = ops.joined_linear.flatten((x, weights, transpose))
    assert_same_bits(ops.joined_linear.torch_op(*flat), out)
    if transpose:
        assert_product(out, x, matrix)


def check_projection(device, dtype, format, batch, heights, columns, offset, activation, adds):
    """`offset` is None for no norm. Returns the plan."""
    weights, values = weights_of(format, heights, columns, device)
    x = randn(device, dtype, batch, 1, columns) * randn(device, dtype, batch, 1, 1).exp()
    norm = None if offset is None else randn(device, dtype, columns)
    biases = None, *(randn(device, dtype, rows) for rows in heights[1:])
    expected = normed(exact(x), norm, offset) @ exact(values).T
    expected += torch.cat([torch.zeros(heights[0]), *map(exact, biases[1:])])
    if activation:
        gate, up = expected.chunk(2, -1)
        expected = ACTIVATIONS[activation](gate) * up
    residual = randn(device, dtype, *expected.shape) if adds else None
    expected = exact(residual) + 0.25 * expected if adds else expected
    arguments = (
        x,
        weights,
        biases,
        norm,
        EPS,
        offset or 0.0,
        activation,
        residual,
        0.25 if adds else 1.0,
    )
    for pair in zip(ops.project(*arguments), expected, strict=True):
        assert_rounded(*pair, 80 if dtype == torch.float32 else 12 if activation else 5)
    return str(ops.project.plan(*arguments))


@pytest.mark.parametrize(
    "case", [((40, 8, 8), 64, 0.0, None, False), ((24, 24), 64, 1.0, "silu", True)]
)
def test_project(device, case):
    check_projection(device, torch.bfloat16, NF4(64, 256), 2, *case)


@pytest.mark.gpu
@needs_nvidia
@pytest.mark.parametrize("batch", [1, 7, 16])
@pytest.mark.parametrize(("dtype", "nested"), [(torch.bfloat16, 256), (torch.float16, 0)])
@pytest.mark.parametrize(
    "case",
    [
        ((4096, 1024, 1024), 4096, 0.0, None, False),
        ((517, 16, 100), 768, 1.0, None, True),
        ((14336, 14336), 4096, 0.0, "silu", False),
        ((1001, 1001), 2304, 1.0, "gelu_pytorch_tanh", False),
        ((4096,), 1280, None, None, True),
    ],
)
def test_a_projection_is_one_launch(target, case, dtype, nested, batch):
    if dtype == torch.bfloat16 and target.capability < 80:
        dtype = torch.float16
    plan = check_projection("cuda", dtype, NF4(64, nested), batch, *case)
    assert plan.count("four_bit_matmul in CUDA") == 1
    if batch <= 8:
        assert ("norm" in plan) == (case[2] is not None and dtype == torch.float16)


def test_operands_that_do_not_fit_are_refused():
    x, (first, second) = torch.ones(2, 64), weights_of(NF4(), (8, 16), 64, "cpu")[0]
    for other, cause in (FP4(), "same format"), (NF4(), "same columns"):
        with pytest.raises(ValueError, match=cause):
            ops.joined_linear(x, (first, other.quantize(torch.ones(8, 32))), True)
    with pytest.raises(ValueError, match="two weights of the same shape"):
        ops.project(x, (first, second), (None, None), None, 0.0, 0.0, "silu", None, 1.0)
    with pytest.raises(ValueError, match=r"residual must have shape \(2, 8\)"):
        ops.project(x, (first,), (None,), None, 0.0, 0.0, None, x, 1.0)
