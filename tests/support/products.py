"""A 4-bit product with its float64 result, for tests that call one kernel directly."""

import pytest
import torch

import nybble.functional as F
from nybble.functional.four_bit import packed_operand

from support.numerics import PRODUCT_ERROR, Guarded, on_reference

needs_hopper = pytest.mark.skipif(
    "not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9",
    reason="needs a Hopper GPU",
)


class Product:
    def __init__(self, batch, shape, dtype, device, **options):
        weight = torch.randn(shape, device=device) * (torch.rand(shape[1], device=device) + 0.3)
        packed, state = on_reference(F.quantize_4bit, weight, **options)
        self.operand = packed_operand(packed, state)
        self.x = torch.randn(batch, shape[1], device=device).to(dtype)
        self.bias = torch.randn(shape[0], device=device).to(dtype)
        decoded = on_reference(F.dequantize_4bit, packed, state).double()
        self.expected = self.x.double() @ decoded.T + self.bias

    def run(self, kernel):
        guard = Guarded(self.expected.shape, self.x.dtype, self.x.device)
        out = guard.buffer if self.expected.shape[1] % 16 else torch.empty_like(guard.buffer)
        kernel(self.x, *self.operand, self.bias, out.fill_(torch.nan))
        guard.assert_intact()
        error, limit = out - self.expected, PRODUCT_ERROR[self.x.dtype]
        assert error.norm() < limit * self.expected.norm()
        assert error.abs().max() < 3 * limit * self.expected.abs().max()
        return out

    def repeat(self, kernel):
        """Races show only under load, and only now and then."""
        first = self.run(kernel)
        results = [torch.empty_like(first) for _ in range(50)]
        for out in results:
            kernel(self.x, *self.operand, self.bias, out)
        assert all(torch.equal(out, first) for out in results)
