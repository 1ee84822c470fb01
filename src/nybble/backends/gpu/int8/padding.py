"""Copies of matrices of odd sizes, padded with zeros so that every row is aligned.

A product reads rows that are not aligned one value at a time, and once for each tile of the batch.
That takes many times as long as a copy does.
"""

import triton
import triton.language as tl

from nybble.backends.gpu.runtime.launch import ROW_MULTIPLE, launch
from nybble.backends.plan import Operand, Plan
from nybble.formats.layouts import round_up
from nybble.formats.scales import block_count

_ROWS, _COLUMNS = 4, 1024


@triton.jit(do_not_specialize=["N"])
def _pad(
    values: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    padded_K: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    for first in range(0, padded_K, COLUMNS):
        k = first + tl.arange(0, COLUMNS)[None, :]
        loaded = tl.load(values + n * K + k, mask=(n < N) & (k < K), other=0)
        tl.store(out + n * padded_K + k, loaded, mask=(n < N) & (k < padded_K))


def padded_rows(plan: Plan, values: Operand) -> Operand:
    """Return a copy in scratch memory, whose last dimension is a multiple of `ROW_MULTIPLE`."""
    rows, columns = values.shape[:-1].numel(), values.shape[-1]
    out = plan.scratch((*values.shape[:-1], round_up(columns, ROW_MULTIPLE)), values.dtype)
    arguments, programs = (values, out, rows, columns, out.shape[-1]), block_count(rows, _ROWS)
    plan.prologue.append(launch(plan, _pad, programs, *arguments, ROWS=_ROWS, COLUMNS=_COLUMNS))
    return out
