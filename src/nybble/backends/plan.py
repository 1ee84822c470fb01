"""Plans: what a backend will do for given shapes, dtypes and device.

A planner sees `Operand`s in place of tensors. It chooses the kernels and adds a step for each.
Running the plan then only allocates, fills in addresses and launches.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.formats.layouts import round_up
from nybble.internals.pytorch import allocator

ALIGNMENT = 16  # a plan is made for its tensors' addresses modulo this
_SCRATCH_ALIGNMENT = 256

Run = Callable[[list[Any], list[int]], Any]  # takes the slots' tensors and their addresses


@dataclasses.dataclass(frozen=True)
class Operand:
    """Stands for a contiguous tensor: the one in `slot` when the plan runs, or a part of it."""

    slot: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # of the slot's tensor
    offset: int | None = None  # of a part, in bytes

    def numel(self) -> int:
        return self.shape.numel()

    def data_ptr(self) -> int:
        """Return a number that is as aligned as the address will be."""
        return self.misalignment + (self.offset or 0)

    def ptr_range(self) -> int:
        """Return the size in bytes. Triton asks for it on AMD's GPUs."""
        return self.numel() * self.dtype.itemsize

    def part(self, shape: Sequence[int], start: int = 0, dtype: Any = None) -> "Operand":
        """Return the memory from the flat index `start` on, as a tensor of `shape`."""
        offset, dtype = (self.offset or 0) + start * self.dtype.itemsize, dtype or self.dtype
        return dataclasses.replace(self, shape=torch.Size(shape), dtype=dtype, offset=offset)

    def among(self, tensors: Sequence[Tensor]) -> Tensor:
        if self.offset is None:
            return tensors[self.slot]
        memory = tensors[self.slot].detach().view(-1).view(torch.uint8)
        return memory.narrow(0, self.offset, self.ptr_range()).view(self.dtype).view(self.shape)


class Step(NamedTuple):
    description: str
    run: Run


class Plan:
    """The steps of an op, in three stages, and the memory that they need.

    `main` does the op's own work. `prologue` prepares its input, and `epilogue` finishes its
    result. A caller may add steps to both, and a kernel that fuses them leaves them empty.
    """

    def __init__(self, backend: str, device: torch.device) -> None:
        self.backend, self.device = backend, device
        self.prologue: list[Step] = []
        self.main: list[Step] = []
        self.epilogue: list[Step] = []
        self.outputs: Sequence[Operand] = ()
        self._given = 0
        self._allocators: list[Callable[[], Tensor] | None] = []
        self._scratch: Operand | None = None

    def __str__(self) -> str:
        stages = {"prologue: ": self.prologue, "": self.main, "epilogue: ": self.epilogue}
        return "; ".join(
            label + ", then ".join(step.description for step in steps)
            for label, steps in stages.items()
            if steps
        )

    def given(self, tensor: Tensor) -> Operand:
        """Return the next of the tensors that a run will get. These come before all others."""
        self._given += 1
        misalignment = tensor.data_ptr() % ALIGNMENT
        return Operand(self._given - 1, tensor.shape, tensor.dtype, self.device, misalignment)

    def temporary(self, shape: Sequence[int], dtype: torch.dtype) -> Operand:
        """Return an uninitialized tensor that each run allocates."""
        self._allocators.append(allocator(shape, dtype, self.device))
        slot = self._given + len(self._allocators) - 1
        return Operand(slot, torch.Size(shape), dtype, self.device)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Operand:
        """Like `temporary`, but all scratch is one allocation. It suits steps that use addresses.

        If a run is cut short, its scratch is zeroed: it may hold marks that a later step was to
        take off.
        """
        memory = self._scratch or self.temporary((0,), torch.uint8)
        part = Operand(memory.slot, torch.Size(shape), dtype, self.device, offset=memory.numel())
        size = memory.numel() + round_up(part.ptr_range() + 1, _SCRATCH_ALIGNMENT)
        self._scratch = dataclasses.replace(memory, shape=torch.Size([size]))
        self._allocators[memory.slot - self._given] = allocator((size,), torch.uint8, self.device)
        return part

    def returned_by(self, out: Operand, description: str, function: Any, *args: Any) -> Step:
        """Like `in_pytorch`, for a function that returns `out`, which then needs no allocation."""
        compute, slot = in_pytorch(description, function, *args).run, out.slot
        if slot < self._given:
            return Step(description, lambda tensors, _: tensors[slot].copy_(compute(tensors, _)))
        self._allocators[slot - self._given] = None

        def run(tensors: list[Any], addresses: list[int]) -> None:
            tensors[slot] = compute(tensors, addresses)
            addresses[slot] = tensors[slot].data_ptr()

        return Step(description, run)

    def runner(self) -> Run:
        """Return the function that runs the plan as it is now, and returns its outputs.

        It takes the given tensors and their addresses, and adds what it allocates to both lists.
        """
        steps = [step.run for step in (*self.prologue, *self.main, *self.epilogue)]
        allocators, scratch, slots = list(self._allocators), self._scratch, self.outputs
        pick = operator.itemgetter(*(item.slot for item in slots)) if slots else lambda _: None

        def run(tensors: list[Any], addresses: list[int]) -> Any:
            for allocate in allocators:
                tensors.append(tensor := allocate and allocate())
                addresses.append(0 if tensor is None else tensor.data_ptr())
            try:
                for step in steps:
                    step(tensors, addresses)
            except BaseException:
                if scratch is not None:
                    tensors[scratch.slot].zero_()
                raise
            return pick(tensors)

        return run


def map_tensors(function: Callable[[Any], Any], item: Any) -> Any:
    """Apply `function` to each tensor or operand in `item`, which may be nested tuples."""
    if isinstance(item, Tensor | Operand):
        return function(item)
    if not isinstance(item, tuple) or isinstance(item, torch.Size):
        return item
    parts = [map_tensors(function, part) for part in item]
    return item._make(parts) if hasattr(item, "_make") else tuple(parts)


def _finder(argument: Any) -> Callable[[list[Tensor]], Any]:
    if isinstance(argument, Operand):
        return operator.itemgetter(argument.slot) if argument.offset is None else argument.among
    if isinstance(argument, tuple):
        return lambda tensors: map_tensors(lambda operand: operand.among(tensors), argument)
    return lambda _: argument


def in_pytorch(description: str, function: Callable[..., object], *args: Any) -> Step:
    """Return a step that calls `function`, with tensors in place of the operands in `args`."""
    finders = list(map(_finder, args))
    return Step(description, lambda tensors, _: function(*[find(tensors) for find in finders]))


def address_filler(args: Sequence[Any]) -> Callable[[list[int]], list[Any]]:
    """Return a function from the slots' addresses to `args`, with an address for each operand."""
    template = list(args)
    places = [
        (place, arg.slot, arg.offset or 0)
        for place, arg in enumerate(args)
        if isinstance(arg, Operand)
    ]
    inner = [
        (at, address_filler(arg))
        for at, arg in enumerate(args)
        if type(arg) is tuple and any(isinstance(item, Operand | tuple) for item in arg)
    ]

    def fill(addresses: list[int]) -> list[Any]:
        filled = template.copy()
        for place, slot, offset in places:
            filled[place] = addresses[slot] + offset
        for place, fill_tuple in inner:
            filled[place] = tuple(fill_tuple(addresses))
        return filled

    return fill


def aligned(plan: Plan, operand: Operand) -> Operand:
    """Return `operand`, or a copy of it if its address is not aligned."""
    if operand.data_ptr() % ALIGNMENT == 0:
        return operand
    copy = plan.temporary(operand.shape, operand.dtype)
    step = in_pytorch("an aligned copy", lambda to, x: to.copy_(x.detach()), copy, operand)
    plan.prologue.append(step)
    return copy
