"""Adding up the partial tiles of programs that share an output tile, in a fixed order.

Each program stores its part and draws a ticket; the one that draws the last adds all the parts.
The workspace is fresh, uninitialized memory, so calls share no state across streams or graphs,
and nothing has to clear it first: a counter is valid only if its upper bits are a stamp that is
drawn anew for each process, and the last program takes the stamp off again.

Axis 0 of the grid is the tile, and axis 1 the split. With one split, all this does nothing.
"""

import secrets

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.gpu.runtime.launch import INTERPRETED
from nybble.backends.plan import Operand, Plan, in_pytorch

# Not a compile-time constant, which would defeat Triton's cache. The low byte is the counter.
STAMP = (secrets.randbits(54) | 1 << 54) << 8
_MAX_SPLITS = 8


def split_count(*limits: int) -> int:
    """Return the most splits within the limits: a power of two, so that few kernels compile."""
    return 1 << (max(min(_MAX_SPLITS, *limits), 1).bit_length() - 1)


def unstamped(plan: Plan, count: int) -> Operand:
    """Return scratch words of which none holds the stamp."""
    words = plan.scratch((count,), torch.int64)
    # The interpreter's registers are arrays on the same heap, so what it frees may hold the stamp.
    if INTERPRETED:
        plan.prologue.append(in_pytorch("clearing stamps", Tensor.fill_, words, -1))
    return words


def workspace(plan: Plan, tiles: int, splits: int, tile_size: int) -> Operand | None:
    """Return room for the 4-byte parts of all tiles, followed by their counters."""
    return None if splits == 1 else unstamped(plan, tiles * (splits * tile_size // 2 + 1))


@triton.jit
def _counter(workspace: tl.tensor, SPLITS: tl.constexpr, TILE_SIZE: tl.constexpr) -> tl.tensor:
    counters = workspace + tl.num_programs(0).to(tl.int64) * (SPLITS * TILE_SIZE // 2)
    return counters + tl.program_id(0)


@triton.jit
def peek_counter(workspace: tl.tensor, SPLITS: tl.constexpr, TILE_SIZE: tl.constexpr) -> tl.tensor:
    """Return `seen` for `sum_splits`. Call it early, so that the wait for it is hidden."""
    seen = 0
    if SPLITS > 1:
        seen = tl.load(_counter(workspace, SPLITS, TILE_SIZE), volatile=True)
    return seen


@triton.jit
def sum_splits(
    part: tl.tensor, workspace: tl.tensor, seen: tl.tensor, stamp: tl.tensor, SPLITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return whether this program came last and, if so, the sum of the 2-D parts."""
    ROWS: tl.constexpr = part.shape[0]
    places = tl.arange(0, ROWS)[:, None] + tl.arange(0, part.shape[1])[None, :] * ROWS
    return sum_splits_at(places, part, workspace, seen, stamp, SPLITS)


@triton.jit
def sum_splits_at(
    places: tl.tensor,
    part: tl.tensor,
    workspace: tl.tensor,
    seen: tl.tensor,
    stamp: tl.tensor,
    SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`places` numbers the items of a part. A Gluon kernel gives them in the part's own layout."""
    SIZE: tl.constexpr = part.shape[0] * part.shape[1]
    is_last, total = True, part
    if SPLITS > 1:
        counter = _counter(workspace, SPLITS, SIZE)
        # Whoever finds no stamp puts it there; of several who try, one succeeds.
        tl.atomic_cas(counter, tl.where(seen >> 8 == stamp >> 8, stamp, seen), stamp, sem="relaxed")

        parts = workspace.to(tl.pointer_type(part.dtype))
        parts += tl.program_id(0).to(tl.int64) * (SPLITS * SIZE) + places
        tl.store(parts + tl.program_id(1) * SIZE, part)
        tl.debug_barrier()
        is_last = tl.atomic_add(counter, 1, sem="acq_rel") == stamp + (SPLITS - 1)
        if is_last:
            tl.store(counter, 0)
            total = tl.load(parts, cache_modifier=".cg")
            for split in tl.static_range(1, SPLITS):
                total += tl.load(parts + split * SIZE, cache_modifier=".cg")
    return is_last, total
