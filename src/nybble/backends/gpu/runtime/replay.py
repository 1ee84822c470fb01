"""Launching kernels with little host time.

Choosing tiles, allocating and Triton's own launcher take longer than a small product runs. So on
NVIDIA GPUs the first call with given shapes is recorded, and later ones only fill in addresses.
"""

import copy
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends import Repeat
from nybble.backends.gpu.runtime.driver import ensure_context
from nybble.formats.layouts import round_up
from nybble.formats.scales import Scales

_MAX_PLANS = 1024  # for one function; each batch size has its own
_SCRATCH_ALIGNMENT = 256


class _Recording(threading.local):
    launches: list[tuple[Any, tuple[int, int, int], Sequence[Any]]] | None = None
    scratch: list[Tensor]
    has_context = False


_recording = _Recording()


def _prepare_thread(device: torch.device) -> None:
    """Triton gives a thread a context as it launches, but needs one before, for descriptors."""
    ensure_context(device.index)
    _recording.has_context = True


def scratch(shape: int | Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return uninitialized memory that lives until the replayed function ends."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if _recording.launches is not None:
        _recording.scratch.append(tensor)
    return tensor


def record_launch(compiled: Any, grid: tuple[int, int, int], args: Sequence[Any]) -> None:
    if _recording.launches is not None:
        _recording.launches.append((compiled, grid, args))


def replayed(function: Callable[..., None]) -> Callable[..., None]:
    """Mark a function that only calls `scratch` and launches kernels on those and its arguments.

    What it does may depend on the tensors' shapes, dtypes and 16-byte alignment, and on the values
    of its other arguments; on nothing else.
    """
    plans: dict[tuple[Any, ...], _Plan] = {}

    @functools.wraps(function)
    def wrapper(*args: Any) -> None:
        key, tensors, addresses = _describe(args)
        if _recording.launches is not None or not (
            tensors[0].is_cuda and torch.version.hip is None
        ):
            function(*args)
        elif (plan := plans.get(key)) is not None:
            plan.run(addresses)
        elif (plan := _record(function, args, tensors)) is not None:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plans[key] = plan

    def bind(*args: Any) -> Callable[[int, int], None] | None:
        """Return the recorded call, as a function of its first and last tensors' addresses."""
        key, _, (_, *between, _) = _describe(args)
        if (plan := plans.get(key)) is None:
            return None
        return lambda first, last: plan.run([first, *between, last])

    vars(wrapper).update(forget=plans.clear, bind=bind)
    return wrapper


def allocating(launch: Callable[[int, int], None], out: Tensor) -> Repeat:
    """Turn a function of the addresses of x and of a result like `out` into one that returns it."""
    shape = tuple(out.shape)

    def repeat(x: Tensor, _: Tensor | None) -> Tensor:
        out = x.new_empty(*shape)
        launch(x.data_ptr(), out.data_ptr())
        return out

    return repeat


def _describe(args: Sequence[Any]) -> tuple[tuple[Any, ...], list[Tensor], list[int]]:
    """Return the key of a call's plan, its tensors and their addresses."""
    key: list[Any] = []
    tensors: list[Tensor] = []
    addresses: list[int] = []
    _take_apart(args, key, tensors, addresses)
    return (*key, tensors[0].get_device()), tensors, addresses


def _take_apart(
    args: Sequence[Any], key: list[Any], tensors: list[Tensor], addresses: list[int]
) -> None:
    for arg in args:
        kind = type(arg)
        if issubclass(kind, Tensor):
            address = arg.data_ptr()
            key += (arg.shape, arg.dtype, address & 15)
            tensors.append(arg)
            addresses.append(address)
        elif kind is Scales:
            _take_apart(arg, key, tensors, addresses)
        else:
            key.append(tuple(arg) if kind is list else arg)


class _Address(NamedTuple):
    """All that a descriptor needs of its tensor."""

    address: int

    def data_ptr(self) -> int:
        return self.address


class _Step(NamedTuple):
    compiled: Any
    grid: tuple[int, int, int]
    args: list[Any]
    # (place among the arguments, index of the base address, offset from it, descriptor)
    pointers: list[tuple[int, int, int, Any]]


class _Plan(NamedTuple):
    steps: list[_Step]
    scratch_bytes: int
    device: torch.device

    def run(self, addresses: list[int]) -> None:
        if not _recording.has_context:
            _prepare_thread(self.device)
        if self.scratch_bytes:
            memory = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.device)
            addresses.append(memory.data_ptr())
        try:
            self._launch(addresses)
        except BaseException:
            if self.scratch_bytes:
                memory.zero_()  # it may hold stamps that a later kernel was to take off
            raise

    def _launch(self, addresses: list[int]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        for compiled, grid, template, pointers in self.steps:
            args = template.copy()
            for place, base, offset, model in pointers:
                args[place] = address = addresses[base] + offset
                if model is not None:
                    args[place] = descriptor = object.__new__(type(model))
                    vars(descriptor).update(vars(model), base=_Address(address))
            # The three Nones leave out Triton's profiling hooks.
            compiled.run(
                *grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *args
            )


def _record(
    function: Callable[..., None], args: Sequence[Any], tensors: list[Tensor]
) -> _Plan | None:
    """Run `function`, and return its plan unless it is unclear which tensor went where."""
    _prepare_thread(tensors[0].device)
    launches: list[Any] = []
    allocated: list[Tensor] = []
    _recording.launches, _recording.scratch = launches, allocated
    try:
        function(*args)
    finally:
        _recording.launches, _recording.scratch = None, []

    sources = {id(tensor): (index, 0) for index, tensor in enumerate(tensors)}
    if not launches or len(sources) < len(tensors):
        return None
    size = 0
    for tensor in allocated:
        sources[id(tensor)] = len(tensors), size
        size += round_up(tensor.nbytes + 1, _SCRATCH_ALIGNMENT)

    steps = []
    for compiled, grid, launch_args in launches:
        step = _Step(compiled, grid, list(launch_args), [])
        for place, arg in enumerate(launch_args):
            tensor, model = arg, None
            if hasattr(arg, "block_shape"):  # Triton's descriptor or Gluon's
                tensor, model = arg.base, copy.copy(arg)
                model.base = None
            if isinstance(tensor, Tensor):
                if id(tensor) not in sources:
                    return None
                step.args[place] = None  # a plan must keep no tensor alive
                step.pointers.append((place, *sources[id(tensor)], model))
        steps.append(step)
    return _Plan(steps, size, tensors[0].device)
