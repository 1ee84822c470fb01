"""Optimizer steps: one launch serves a whole batch, from a table of its addresses."""

import ctypes
import dataclasses
import functools
import itertools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from nybble.backends.batch import MEASURES, Batch, Coefficients, check_handled, table_row
from nybble.backends.gpu.optimizer import kernels, rules
from nybble.backends.gpu.runtime.launch import INTERPRETED, TRITON_DTYPES, Launch, target_of
from nybble.formats.scales import block_count
from nybble.formats.state.codecs import BLOCKSIZE, Codec, dynamic_map
from nybble.formats.state.rules import Rule

# Blocks of one program, which is one warp, and its registers; measured on an H100. The interpreter
# takes as long for a large program as for a small one.
_BLOCKS, _REGISTERS = 64 if INTERPRETED else 2, 80
_SUM_PARTIALS = Launch(kernels.sum_partials, {"num_warps": 8}, STEP=2048)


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
    ptx: tl.constexpr


@functools.cache
def _launch(rule: Rule, codec: Codec, *choices: Any) -> Launch:
    check_handled("Triton", rule, codec, rules.RULES, kernels.CODECS)
    signed = sum(slot.signed << index for index, slot in enumerate(rule.slots))
    squares = sum(slot.is_square << index for index, slot in enumerate(rule.slots))
    kind = _Kind(*map(tl.constexpr, (rule.kernel, codec.name, signed, squares, *choices)))
    # The compiler would fuse differently for whole tiles and for partial or unaligned ones.
    options = {"num_warps": 1, "enable_fp_fusion": False}
    if kind.ptx and kind.slots != 0b111:
        options["maxnreg"] = _REGISTERS
    return Launch(kernels.update, options, KIND=kind, BLOCKS=_BLOCKS)


@functools.cache
def _maps(device: torch.device) -> Tensor:
    return torch.cat([dynamic_map(False), dynamic_map(True)]).to(device)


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


def _run(batch: Batch, c: Coefficients, controls: Tensor | None, out: Tensor | None) -> None:
    device, tensors = batch.params[0].device, len(batch.params)
    programs, ends = _programs(batch.counts)
    table = _upload(batch.table + ends, device)
    launch = _launch(
        *(batch.rule, batch.codec, batch.slots),
        *(TRITON_DTYPES[batch.params[0].dtype], TRITON_DTYPES[batch.grads[0].dtype]),
        *(c.coupled_decay != 0, batch.skip_zeros, bool(batch.streams), target_of(device).has_ptx),
    )
    partials = None if out is None else out.new_empty((programs + 1, MEASURES))
    if programs:
        floats = Coefficients._make(map(float, c))
        arguments = table, tensors, controls, _maps(device), floats, partials
        is_plain = table.is_cuda and controls is None and partials is None
        launch((programs, 1, 1), *arguments, variant=device if is_plain else None)
    if out is not None:
        _SUM_PARTIALS((tensors, MEASURES, 1), table, tensors, partials, out)


def optimizer_step(batch: Batch, coefficients: Coefficients, controls: Tensor | None) -> None:
    _run(batch, coefficients, controls, None)


def optimizer_measure(
    batch: Batch, coefficients: Coefficients, controls: Tensor | None, out: Tensor
) -> None:
    _run(batch, coefficients, controls, out)


KERNELS = (optimizer_step, optimizer_measure)
