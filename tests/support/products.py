"""Products checked against float64, each element to the error that its arithmetic allows.

`weight` is always the decoded matrix [outputs, inputs], so an input's gradient is checked as the
product of the upstream gradient and `weight.T`.
"""

import math
import os

import pytest
import torch

import nybble.functional as F
from nybble.backends import nvidia
from nybble.backends.cpu import builds
from nybble.formats.weights.four_bit import with_state

from support.numerics import PRODUCT_ERROR, ROUNDING_ERROR, Guarded, on_reference, relative_error

CAPABILITY = nvidia.capability(torch.device("cuda", 0)) if torch.cuda.is_available() else 0
needs_hopper = pytest.mark.needs(CAPABILITY == 90)
# For Triton's kernels, which the SYCL run leaves out.
needs_nvidia = pytest.mark.needs(CAPABILITY >= 75 and os.environ.get("NYBBLE_BACKEND") != "sycl")
HALF = torch.bfloat16 if CAPABILITY >= 80 else torch.float16  # that the CUDA kernel takes

# AVX2 multiplies small batches in fixed point. These are the errors of a weight, relative to
# itself, and of an input, relative to the largest of its neighbours.
FIXED_WEIGHT_ERROR, FIXED_INPUT_ERROR = 1e-4, 4e-5


def error_bound(x, weight, bias, dtype, roundings, fixed_point=False):
    """Return the error allowed for each element. The operands are float64, and x is a matrix.

    A kernel may round each term `roundings` times to `dtype`, and must sum in float32.

    At worst the errors of all terms add up. In a long row that is far more than ever happens, and
    would let a wrong result pass. Rounding errors do not follow the signs of the inputs, so they
    add up like a random walk, of which this allows about seven standard deviations. Only the part
    that all inputs share, their mean, can meet the same error every time.
    """
    info, depth, sizes = torch.finfo(dtype), x.shape[1], weight.abs()
    unit, weight_sums = info.eps / 2, sizes.sum(dim=1)
    worst = x.abs() @ sizes.T
    walk = 3 * (x.square() @ sizes.square_().T).sqrt()
    shared = x.mean(dim=1, keepdim=True).nan_to_num().abs() * weight_sums
    # Tensor cores truncate the sum after every eight terms, and tf32x3 loses two bits of a term.
    relative = roundings * unit + (16 + depth / 8) * torch.finfo(torch.float32).eps
    bound = (relative + fixed_point * FIXED_WEIGHT_ERROR) * worst.minimum(walk + shared)
    if fixed_point and depth:
        bound += FIXED_INPUT_ERROR * x.abs().amax(dim=1, keepdim=True) * 3 * weight.norm(dim=1)
    # The product, the bias and their sum may each be rounded.
    bound += 2 * unit * ((x @ weight.T).abs() + bias.abs())
    # Subnormal values are evenly spaced in float16, and may count as zero in the wider ranges.
    spacing = info.tiny * (info.eps if dtype == torch.float16 else 1)
    return bound + spacing * (1 + depth + x.abs().sum(dim=1, keepdim=True) + weight_sums)


def _check(result, x, weight, bias, roundings, limit, fixed_point=False):
    assert result.shape == (*x.shape[:-1], len(weight))
    dtype, batch = result.dtype, math.prod(x.shape[:-1])
    bias = torch.zeros(len(weight)) if bias is None else bias
    result, x, weight, bias = (
        item.detach().to(result.device, torch.float64) for item in (result, x, weight, bias)
    )
    result, x = result.reshape(batch, len(weight)), x.reshape(batch, weight.shape[1])
    expected = x @ weight.T + bias
    bound = error_bound(x, weight, bias, dtype, roundings, fixed_point)

    x_sums, weight_norms = x.abs().sum(dim=1, keepdim=True), weight.norm(dim=1)
    is_spoiled = ~(x_sums + weight_norms).isfinite()
    assert not result[is_spoiled].isfinite().any(), "a non-finite operand has left no trace"
    # A sum may overflow on its way, and int8 codes are summed before they are scaled.
    is_safe = x_sums * weight_norms.clamp_min(1) < torch.finfo(torch.float32).max / 128
    is_safe &= expected.abs() + bound < torch.finfo(dtype).max
    is_wrong = is_safe & ~((result - expected).abs() <= bound)
    if is_wrong.any():
        first = tuple(is_wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(is_wrong.sum())} of {result.numel()} elements are wrong; {first} is "
            f"{result[first]:.7g}, not {expected[first]:.7g} +- {bound[first]:.2g}"
        )
    # Most elements stay far inside their bounds, so the norm shows a small error that all share.
    if limit and is_safe.sum() >= 64:
        assert relative_error(result[is_safe], expected[is_safe]) < limit[dtype]


def assert_product(result, x, weight, bias=None, by_norm=True):
    """`result` must be `x @ weight.T + bias`, from a kernel that may decode to the result's dtype.

    The table, the scale and the weight may then each be rounded. `by_norm` also limits the norm of
    the error, which suits ordinary values and not those at the ends of a dtype's range.
    """
    fixed_point = result.is_cpu and builds.active_isa() == "avx2"
    _check(result, x, weight, bias, 3, by_norm and PRODUCT_ERROR, fixed_point)


def assert_float_product(result, x, weight, bias=None):
    """As `assert_product`, where only one operand may be rounded, and only once."""
    _check(result, x, weight, bias, 1, PRODUCT_ERROR)


def decode_int8(codes, scales):
    return codes.detach() * (scales.double().view(-1, 1) / 127)


def assert_int8_product(result, x, codes, scales, bias=None, threshold=0.0, by_norm=True):
    """`result` must follow the definition of LLM.int8. Outliers may be rounded once."""
    rows = x.detach().reshape(math.prod(x.shape[:-1]), x.shape[-1])
    quantized, absmax, outliers = on_reference(F.int8_vectorwise_quant, rows, threshold)
    seen = decode_int8(quantized, absmax)
    if outliers is not None:
        seen[:, outliers] = rows[:, outliers].double()
    weight = decode_int8(codes, scales)
    _check(result, seen.view(x.shape), weight, bias, 1, by_norm and ROUNDING_ERROR)


class Product:
    """A 4-bit product, for tests that call one kernel directly."""

    def __init__(self, batch, shape, dtype, device, **options):
        weight = torch.randn(shape, device=device) * (torch.rand(shape[1], device=device) + 0.3)
        packed, state = on_reference(F.quantize_4bit, weight, **options)
        self.packed = with_state(packed, state)
        self.x = torch.randn(batch, shape[1], device=device).to(dtype)
        self.bias = torch.randn(shape[0], device=device).to(dtype)
        self.weight = on_reference(F.dequantize_4bit, packed, state).double()
        self.expected = self.x.double() @ self.weight.T + self.bias

    def run(self, kernel):
        guard = Guarded(self.expected.shape, self.x.dtype, self.x.device)
        out = guard.buffer if self.expected.shape[1] % 16 else torch.empty_like(guard.buffer)
        kernel(self.x, self.packed, self.bias, out.fill_(torch.nan))
        guard.assert_intact()
        assert_product(out, self.x, self.weight, self.bias)
        return out

    def repeat(self, kernel):
        """Races show only under load, and only now and then."""
        first = self.run(kernel)
        results = [torch.empty_like(first) for _ in range(50)]
        for out in results:
            kernel(self.x, self.packed, self.bias, out)
        assert all(torch.equal(out, first) for out in results)
