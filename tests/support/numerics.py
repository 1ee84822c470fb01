"""Error measures, their limits, and float64 decoding that shares no code with the backends."""

import torch

import nybble

FLOATS = [torch.float32, torch.float16, torch.bfloat16]

# Relative error of a 4-bit product. In 16 bits the table, the scale, the weight and the result
# may each be rounded once.
PRODUCT_ERROR = {torch.float32: 2e-4, torch.float16: 7e-4, torch.bfloat16: 5e-3}
# Of a result that is rounded once, from float32 sums.
ROUNDING_ERROR = {torch.float32: 2e-6, torch.float16: 3.5e-4, torch.bfloat16: 2.8e-3}


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-300))


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    raw = [
        item.detach().cpu().contiguous().view(-1).view(torch.uint8) for item in (actual, expected)
    ]
    assert torch.equal(*raw)


def on_reference(function, *args, **kwargs):
    with nybble.use_backend("reference"):
        return function(*args, **kwargs)


def round_trip(quantize, dequantize, values, **options):
    """Return the codes, the state and the decoded values, which must have the reference's bits."""
    codes, state = quantize(values, **options)
    expected_codes, expected = on_reference(quantize, values, **options)
    assert_same_bits(codes, expected_codes)
    assert_same_bits(state.absmax, expected.absmax)
    decoded = dequantize(codes, state)
    assert (decoded.shape, decoded.dtype) == (values.shape, values.dtype)
    assert_same_bits(decoded, on_reference(dequantize, codes, state))
    return codes, state, decoded


def scales_by_value(state, count):
    absmax = state.absmax.cpu()
    if state.nested:
        inner = state.state2
        groups = inner.absmax.cpu().double().repeat_interleave(inner.blocksize)[: len(absmax)]
        absmax = inner.code.cpu().double()[absmax.long()] * groups + float(state.offset)
    return absmax.double().repeat_interleave(state.blocksize)[:count]


def unpack(packed, count):
    data = packed.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return torch.stack([data >> 4, data & 15], dim=1).view(-1)[:count].int()


def decode_4bit(packed, state):
    count = state.shape.numel()
    values = state.code.cpu().double().index_select(0, unpack(packed, count))
    return values.mul_(scales_by_value(state, count)).view(state.shape)


def assert_nearest(values, chosen, state):
    """`chosen` must be the entries of the state's code that are nearest to the scaled values."""
    scaled = (values.cpu().double().flatten() / scales_by_value(state, values.numel())).nan_to_num()
    best = (scaled[:, None] - state.code.cpu().double()).abs().amin(dim=1)
    slack = scaled.abs() * 5e-7  # the scaling and the midpoints are float32
    assert ((chosen.cpu().double().flatten() - scaled).abs() <= best + slack).all()


class Guarded:
    """A buffer between guard bytes, `offset` bytes past an aligned address."""

    def __init__(self, shape, dtype, device, offset=4, fill=0xA5):
        size, self._margin = torch.Size(shape).numel() * dtype.itemsize, 4096 + offset
        self._memory = torch.full(
            (size + 2 * self._margin,), fill, dtype=torch.uint8, device=device
        )
        self._fill = fill
        self.buffer = self._memory[self._margin : -self._margin].view(dtype).view(shape)

    def assert_intact(self):
        assert (self._memory[: self._margin] == self._fill).all()
        assert (self._memory[-self._margin :] == self._fill).all()


def awkward_views(device, dtype=torch.float32):
    base = torch.randn(37, 131).to(device, dtype)
    return [base[::2], base.t(), base.view(-1)[1:], base[:, 3:70], base[:1].expand(5, 131)]
