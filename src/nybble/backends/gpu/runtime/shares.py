"""Adding up, in a pass of its own, the float32 results of a product whose depth was split."""

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import store_rounded
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.plan import Operand, Plan
from nybble.formats.scales import block_count

_VALUES = 2048  # that a program adds up


@triton.jit
def _add_shares(
    sums: tl.tensor, out: tl.tensor, fours: tl.tensor, SPLITS: tl.constexpr, VALUES: tl.constexpr
) -> None:
    count = 4 * tl.cast(fours, tl.int64)
    at = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    total = tl.load(sums + at, mask=at < count)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(sums + split * count + at, mask=at < count)
    store_rounded(out + at, total, at < count)


def add_shares(plan: Plan, sums: Operand, out: Operand) -> None:
    programs = block_count(out.numel(), _VALUES)
    settings = {"SPLITS": sums.shape[0], "VALUES": _VALUES}
    plan.epilogue.append(
        launch(plan, _add_shares, programs, sums, out, out.numel() // 4, **settings)
    )
