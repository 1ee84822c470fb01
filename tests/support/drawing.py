"""Drawing tensors for property tests, and how many examples a test takes."""

import os
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from nybble.ops.selection import forced_backend

from support.numerics import FLOATS, Guarded

# NYBBLE_TEST_EXAMPLES=100 makes each search a hundred times as long.
EFFORT = int(os.environ.get("NYBBLE_TEST_EXAMPLES", "1"))
SPECIALS = ["zero", "minus zero", "subnormal", "largest", "lowest", "nan", "inf", "minus inf"]

floats = st.sampled_from(FLOATS)


def is_interpreted():
    return forced_backend() == "triton" and not torch.cuda.is_available()


def check_examples(check, *strategies, count):
    """Call `check` on the same `count` examples in every run, or on a third of them for Triton.

    On a GPU most examples compile a kernel, so there a failing one is not shrunk either.
    """
    is_triton = forced_backend() == "triton"
    shrinking = [] if is_triton and not is_interpreted() else [Phase.shrink]
    configure = settings(
        max_examples=EFFORT * (count // 3 if is_triton else count),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, *shrinking],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    configure(given(*strategies)(check))()


def sizes(most, least=0):
    """Sizes of any kind, and more often those at the edges of vectors, blocks and tiles."""
    edges = [(1 << shift) + off for shift in range(1, 15) for off in (-1, 0, 1)]
    inside = [size for size in edges if least <= size <= most]
    return st.sampled_from(inside) | st.integers(least, most)


def leading_shapes(most):
    small = st.lists(st.integers(0, 3), max_size=3).map(tuple)
    return st.tuples(sizes(most, 1)) | st.tuples(st.integers(1, 12)) | small


def special_value(name, dtype):
    info = torch.finfo(dtype)
    values = [0.0, -0.0, info.tiny / 4, info.max, info.min, torch.nan, torch.inf, -torch.inf]
    return values[SPECIALS.index(name)]


class Content(NamedTuple):
    """Normal values, with runs of special ones written over them."""

    seed: int
    scale: float
    runs: list  # (kind, where it starts in thousandths, length)

    def make(self, shape, dtype):
        generator = torch.Generator().manual_seed(self.seed)
        values = (torch.randn(shape, generator=generator) * self.scale).to(dtype)
        for kind, start, length in self.runs:
            first = (values.numel() - 1) * start // 1000
            values.view(-1)[first : first + length] = special_value(kind, dtype)
        return values


seeds = st.integers(0, 2**16)
_runs = st.tuples(st.sampled_from(SPECIALS), st.integers(0, 1000), st.sampled_from([1, 3, 150]))
contents = st.builds(Content, seeds, st.sampled_from([1.0, 1e-3, 3.0]), st.lists(_runs, max_size=3))


def _between_guards(values, device, offset):
    # Were a kernel to read past the end and use what it finds, these bytes would be NaN.
    return Guarded(values.shape, values.dtype, device, offset, fill=0xFF).buffer.copy_(values)


def aligned(values, device):
    return _between_guards(values, device, 0)


def at_an_odd_address(values, device):
    return _between_guards(values, device, values.itemsize)


def every_second(values, device):
    return torch.stack([values, values], dim=-1).to(device)[..., 0]


def transposed(values, device):
    order = list(reversed(range(values.dim())))
    return values.permute(order).contiguous().to(device).permute(order)


layouts = st.sampled_from([aligned, at_an_odd_address, every_second, transposed])


def run_guarded(op, args, like, layout):
    """Run `op` into buffers between guard bytes, shaped `like` these. Return them on the CPU."""
    # Inputs and outputs are aligned or odd together, which halves what Triton must compile.
    is_odd, device = layout is at_an_odd_address, args[0].device
    guards = [Guarded(item.shape, item.dtype, device, is_odd * item.itemsize) for item in like]
    op(*args, out=[guard.buffer for guard in guards])
    for guard in guards:
        guard.assert_intact()
    return [guard.buffer.cpu() for guard in guards]
