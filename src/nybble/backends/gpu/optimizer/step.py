"""Optimizer steps: one launch serves a whole batch, from a table of its addresses."""

import ctypes
import dataclasses
import functools
import itertools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from nybble.backends.batch import MEASURES, Batch, Coefficients, check_handled, is_live, table_row
from nybble.backends.gpu.optimizer import byte_state, kernels, rules
from nybble.backends.gpu.runtime.launch import INTERPRETED, TRITON_DTYPES, launcher
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Plan, Step
from nybble.formats.scales import block_count
from nybble.formats.state.codecs import BLOCKSIZE
from nybble.internals.pytorch import stream_finder

# Blocks of one program, which is one warp, and its registers; measured on an H100. The interpreter
# takes as long for a large program as for a small one.
_BLOCKS, _REGISTERS = 64 if INTERPRETED else 2, 80


@dataclasses.dataclass(frozen=True)
class _Kind:
    """What a kernel is compiled for. Triton would take a named tuple apart."""

    rule: tl.constexpr
    codec: tl.constexpr
    signed: tl.constexpr  # a bit for each slot, as in the next two
    squares: tl.constexpr
    slots: tl.constexpr
    param: tl.constexpr
    grad: tl.constexpr
    decays_gradient: tl.constexpr
    skip_zeros: tl.constexpr
    stochastic: tl.constexpr
    live: tl.constexpr
    ptx: tl.constexpr


def _kind_of(batch: Batch, c: Coefficients, live: bool, has_ptx: bool) -> _Kind:
    rule, codec = batch.rule, batch.codec
    check_handled("Triton", rule, codec, rules.RULES, kernels.CODECS)
    signed = sum(slot.signed << index for index, slot in enumerate(rule.slots))
    squares = sum(slot.is_square << index for index, slot in enumerate(rule.slots))
    dtypes = TRITON_DTYPES[batch.params[0].dtype], TRITON_DTYPES[batch.grads[0].dtype]
    options = c.coupled_decay != 0, batch.skip_zeros, batch.is_stochastic, live, has_ptx
    choices = rule.kernel, codec.name, signed, squares, batch.slots, *dtypes, *options
    return _Kind(*map(tl.constexpr, choices))


@functools.lru_cache(maxsize=64)
def _programs(counts: tuple[int, ...]) -> tuple[int, bytes]:
    """Return how many programs tensors of these sizes take, and the row of where each one's end."""
    ends = list(itertools.accumulate(block_count(count, _BLOCKS * BLOCKSIZE) for count in counts))
    return ends[-1], table_row(ends)


def _upload(rows: bytes, device: torch.device) -> Tensor:
    is_gpu = device.type not in ("cpu", "meta")
    table = torch.empty(len(rows) // 8, dtype=torch.int64, device="cpu", pin_memory=is_gpu)
    ctypes.memmove(table.data_ptr(), rows, len(rows))
    return table.to(device, non_blocking=True) if is_gpu else table


def _table_of(batch: Batch, ends: bytes, device: torch.device) -> Tensor:
    """Addresses seldom change from step to step, and an upload takes longer than a launch."""
    rows = batch.table + ends
    if batch.kept is None or device.type != "cuda":
        return _upload(rows, device)
    if batch.kept.get("source") != (source := (rows, stream_finder(device.index)(device.index))):
        batch.kept.update(source=source, table=_upload(rows, device))
    return batch.kept["table"]


def optimizer_step(
    plan: Plan, batch: Batch, c: Coefficients, controls: Tensor | None, *measures: Tensor
) -> None:
    """With a tensor for `measures`, this is the planner of `optimizer_measure`."""
    device, maps = plan.device, byte_state.tables_on(plan.device)
    kind = _kind_of(batch, c, is_live(controls), target_of(device).has_ptx)
    # The compiler would fuse differently for whole tiles and for partial or unaligned ones.
    options = {"num_warps": 1, "enable_fp_fusion": False}
    is_lean = kind.slots != 0b111 and not kind.live  # live coefficients take registers
    if is_lean and target_of(device).is_hopper:
        options["maxnreg"] = _REGISTERS
    floats, sums = Coefficients._make(map(float, c)), torch.float32 if measures else None
    example = torch.int64, len(batch.params), controls, maps, floats, sums  # a dtype for a tensor
    update = launcher(plan, kernels.update, example, KIND=kind, BLOCKS=_BLOCKS, **options)

    def run(args: list[Any], _: list[int]) -> None:
        batch, c, controls, *out = args
        tensors, (programs, ends) = len(batch.params), _programs(batch.counts)
        table = _table_of(batch, ends, device)
        partials = out[0].new_empty((programs + 1, MEASURES)) if out else None
        if programs:
            floats = Coefficients._make(map(float, c))
            update((programs, 1, 1), (table, tensors, controls, maps, floats, partials))
        if out:
            add_up((tensors, MEASURES, 1), (table, tensors, partials, *out))

    if measures:
        sizes = torch.int64, len(batch.params), sums, sums
        add_up = launcher(plan, kernels.sum_partials, sizes, STEP=2048, num_warps=8)
    plan.main.append(Step(f"{batch.rule.name} on {batch.codec.name} state in Triton", run))


def optimizer_measure(plan: Plan, *args: Any) -> None:
    optimizer_step(plan, *args)
