"""Ops on a `Batch` of parameters: registration with PyTorch, strided tensors, and dispatch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.backends.batch import (
    CONTROLS,
    LIVE_CONTROLS,
    MAX_SLOTS,
    MEASURES,
    Batch,
    Coefficients,
    is_live,
)
from nybble.backends.plan import ALIGNMENT, Plan
from nybble.formats.state.codecs import CODECS
from nybble.formats.state.rules import rule_named
from nybble.internals.pytorch import is_traced
from nybble.ops import selection
from nybble.ops.batch_checks import check_batch, check_memory
from nybble.ops.op import RegisteredOp, on_device
from nybble.ops.plans import plan_for

Check = Callable[[Batch, Coefficients, Tensor | None], None]

_SCHEMA = (
    "(Tensor{}[] params, Tensor[] grads, Tensor{}[] states, Tensor{}[] scales, str rule, "
    "str storage, int slots, bool skip_zeros, int[] streams, bool rounds_params, "
    "float[] coefficients, Tensor? controls) -> {}"
)
# Strided tensors are copied for the kernels, about this many bytes of them at a time.
_COPY_BUDGET = 64 << 20


def define_batch_op(*, writes: bool) -> Callable[[Check], "BatchOp"]:
    """Declare an op that either `writes` to its batch, or returns measures of it."""
    return functools.partial(BatchOp, writes)


class BatchOp(RegisteredOp):
    def __init__(self, writes: bool, check: Check) -> None:
        self._writes, self._check_own = writes, check
        marks = ("(a!)", "(b!)", "(c!)", "()") if writes else ("", "", "", "Tensor")
        super().__init__(check, _SCHEMA.format(*marks))

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or is_traced():
            result = self.torch_op(*self.flatten(args))
        else:
            result = self._run(*args)
        if self._writes and not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(args[0].params)
        return result

    def flatten(self, args: Sequence[Any]) -> tuple[Any, ...]:
        batch, coefficients, controls = args
        states, scales = (
            [item for slot in kind for item in slot] for kind in (batch.states, batch.scales)
        )
        choices: tuple[Any, ...] = batch.rule.name, batch.codec.name, batch.slots, batch.skip_zeros
        choices += batch.streams, batch.rounds_params
        return batch.params, batch.grads, states, scales, *choices, list(coefficients), controls

    def _check(self, batch: Batch, coefficients: Coefficients, controls: Tensor | None) -> None:
        check_batch(batch)
        self._check_own(batch, coefficients, controls)
        shape = LIVE_CONTROLS if is_live(controls) else CONTROLS, len(batch.params)
        wanted = shape, torch.float32, batch.params[0].device
        if controls is not None and (controls.shape, controls.dtype, controls.device) != wanted:
            raise ValueError("controls must be {} {} on {}".format(*wanted))

    def _run(self, batch: Batch, coefficients: Coefficients, controls: Tensor | None) -> Any:
        self._check(batch, coefficients, controls)
        check_memory(batch)
        if not batch.is_dense:
            results = [
                self._run_on_copies(batch, part, coefficients, controls) for part in _parts(batch)
            ]
            return None if self._writes else torch.cat(results, dim=1)
        results = [] if self._writes else [_new_measures(batch)]
        controls = None if controls is None else controls.contiguous()
        device = batch.params[0].device
        args: list[Any] = [batch, coefficients, controls, *results]
        if device.type != "meta":
            with on_device(device):
                plan_for(self._key(device, *args), lambda: self._plan(device, *args))(args, [])
            _hold_until_done(batch.paged, device)
        return None if self._writes else results[0]

    def _key(self, device: Any, batch: Batch, c: Coefficients, controls: Any, *_: Tensor) -> Any:
        """Return all that a plan may depend on. The tensors' number and sizes are not among it."""
        dtypes = batch.params[0].dtype, batch.grads[0].dtype
        options = batch.slots, batch.skip_zeros, batch.is_stochastic, c.coupled_decay != 0
        layout = None if controls is None else (len(controls), controls.data_ptr() % ALIGNMENT)
        return self, selection.forced, device, batch.rule, batch.codec, dtypes, options, layout

    def _plan(self, device: torch.device, *args: Any) -> Plan:
        backend, planner = selection.choose(self.name, device.type)
        planner(plan := Plan(backend, device), *args)
        return plan

    def _run_on_copies(
        self, batch: Batch, part: slice, coefficients: Coefficients, controls: Tensor | None
    ) -> Any:
        strided = batch.with_columns([column[part] for column in batch.columns], [])
        copies = [
            [item.detach().resolve_neg().contiguous() for item in column]
            for column in strided.columns
        ]
        dense = batch.with_columns(copies, batch.streams[part])
        result = self._run(dense, coefficients, None if controls is None else controls[:, part])
        if self._writes:
            for original, copy in zip(strided.written(), dense.written(), strict=True):
                if _is_copied(original):
                    original.detach().copy_(copy)
        return result

    def _run_flat(self, *flat: Any) -> Any:
        return self._run(*_unflatten(*flat))

    def _fake(self, *flat: Any) -> Any:
        batch, coefficients, controls = _unflatten(*flat)
        self._check(batch, coefficients, controls)
        return None if self._writes else _new_measures(batch)


def _new_measures(batch: Batch) -> Tensor:
    return batch.grads[0].new_empty((MEASURES, len(batch.params)), dtype=torch.float32)


def _unflatten(
    params: list[Tensor],
    grads: list[Tensor],
    states: list[Tensor],
    scales: list[Tensor],
    *rest: Any,
) -> tuple[Batch, Coefficients, Tensor | None]:
    rule, storage, slots, *options, coefficients, controls = rest

    def by_slot(tensors: list[Tensor]) -> list[list[Tensor]]:
        starts = iter(range(0, MAX_SLOTS * len(params) + 1, len(params) or 1))
        return [
            tensors[next(starts) :][: len(params)] if slots >> slot & 1 else []
            for slot in range(MAX_SLOTS)
        ]

    if storage not in CODECS:
        raise ValueError(f"storage must be one of {', '.join(CODECS)}, got {storage!r}")
    columns = params, grads, by_slot(states), by_slot(scales)
    batch = Batch(rule_named(rule), CODECS[storage], *columns, *options)
    return batch, Coefficients(*coefficients), controls


def _is_copied(tensor: Tensor) -> bool:
    return tensor.is_neg() or not tensor.is_contiguous()


def _parts(batch: Batch) -> Iterator[slice]:
    start = copied = 0
    for index in range(len(batch.params)):
        tensors = [column[index] for column in batch.columns if column]
        copied += sum(item.nbytes for item in tensors if _is_copied(item))
        if copied >= _COPY_BUDGET or index + 1 == len(batch.params):
            yield slice(start, index + 1)
            start, copied = index + 1, 0


def _hold_until_done(paged: list[Tensor], device: torch.device) -> None:
    """Keep pinned memory from being reused, should it be freed while the kernel still runs.

    PyTorch's allocator does that for the source of a copy, and cannot be asked in another way.
    """
    for tensor in paged:
        tensor.view(-1)[:1].to(device, non_blocking=True)
