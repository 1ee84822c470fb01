"""What all ops share: registration with PyTorch, checks of devices and strides, and planning.

An op is declared by a function that checks its arguments and describes its outputs. That one
function serves eager calls and, as the fake kernel, `torch.compile`. An eager call like one that
has been made before skips it, and only runs the plan.
"""

import abc
import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from nybble.backends.plan import Plan, map_tensors
from nybble.formats.scales import Scales
from nybble.formats.weight import PackedWeight, restore_format
from nybble.internals.pytorch import guards, is_traced, wraps_data
from nybble.ops import buffers, selection
from nybble.ops.buffers import Buffers, Output
from nybble.ops.checks import has_memory
from nybble.ops.plans import remember_and_run, run_known

Describe = Callable[..., tuple[Output, ...]]

LIBRARY = torch.library.Library("nybble", "DEF")
# How PyTorch's dispatcher sees the two kinds of argument that hold several tensors.
SCALES_SCHEMA = (
    "Tensor absmax, int blocksize, Tensor? nested_absmax, Tensor? nested_code, "
    "Tensor? nested_offset, int nested_blocksize"
)
_WEIGHT_SCHEMA = "Tensor[] weight, str format, float[] settings, SymInt[] shape"

_NUMBERS, _TENSORS = frozenset([int, float]), frozenset([Tensor, torch.nn.Parameter])
_PLAIN = _NUMBERS | {bool, str, type(None), torch.dtype}

OPS: dict[str, "RegisteredOp"] = {}


def define_op(schema: str) -> Callable[[Describe], "Op"]:
    """Declare an op. `schema` may hold `Scales scales` or `PackedWeight weight`.

    It may also hold `PackedWeight[] weights`, which share a format. Callers give lists as tuples.
    """
    return functools.partial(Op, schema)


class RegisteredOp(abc.ABC):
    """A kernel entry point that is also a PyTorch custom op."""

    def __init__(self, declaration: Callable[..., Any], schema: str) -> None:
        self.name = declaration.__name__
        self.__doc__ = declaration.__doc__
        LIBRARY.define(self.name + schema)
        LIBRARY.impl(self.name, self._run_flat, "CompositeExplicitAutograd")
        # Gradients belong to nybble.autograd; the ops' results are constants.
        LIBRARY.impl(self.name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"nybble::{self.name}", self._fake, lib=LIBRARY)
        self.torch_op = getattr(torch.ops.nybble, self.name).default
        OPS[self.name] = self

    @abc.abstractmethod
    def __call__(self, *args: Any) -> Any: ...

    @abc.abstractmethod
    def flatten(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """Spell out the arguments as `torch_op` takes them."""

    @abc.abstractmethod
    def _run_flat(self, *flat: Any) -> Any: ...

    @abc.abstractmethod
    def _fake(self, *flat: Any) -> Any: ...

    def kernel_name(self, *args: Any) -> str:
        """Return the name of the backends' kernel for these arguments."""
        return self.name


class Op(RegisteredOp):
    """An op that returns new tensors. It runs on the device of its first tensor."""

    def __init__(self, schema: str, describe: Describe) -> None:
        self._describe = describe
        self._names = list(inspect.signature(describe).parameters)
        self._weight_at, self._weights_at, self._scales_at = (
            self._names.index(text.split()[1]) if text in schema else None
            for text in ("PackedWeight weight", "PackedWeight[] weights", "Scales scales")
        )
        self._written = re.findall(r"!\)\?? (\w+)", schema)
        schema = schema.replace("Scales scales", SCALES_SCHEMA)
        super().__init__(describe, re.sub(r"PackedWeight\S* \w+", _WEIGHT_SCHEMA, schema))

    def __call__(self, *args: Any, out: Buffers | None = None) -> Any:
        """Run the op. `out` may give a buffer for each result, to be filled and returned."""
        if out is not None and all(buffer is None for buffer in out):
            out = None
        if not is_compiling() and not is_traced():
            if out is None and (result := run_known(*self._take_apart(*args))) is not None:
                return result
            if (dense := self._dense(args)) is not None:
                return self._run(dense, out, is_dispatched=False)
        # Through PyTorch's dispatcher, so that tracers and tensor subclasses see the op.
        result = self.torch_op(*self.flatten(args))
        return result if out is None else buffers.copy_into(self.name, result, out)

    def plan(self, *args: Any, into: Sequence[Tensor] = (), device: Any = None) -> Plan:
        """Check the arguments, and return what the backend would do with them.

        The plan allocates its outputs, unless they are given as `into`. With `device`, the
        tensors may be on the meta device.
        """
        outputs, device = self._describe(*args), device or self._take_apart(*args)[1][0].device
        backend, planner = selection.choose(self.kernel_name(*args), device.type)
        plan = Plan(backend, device)
        operands = map_tensors(plan.given, args)
        plan.outputs = map_tensors(plan.given, tuple(into)) or [
            plan.temporary(*output) for output in outputs
        ]
        planner(plan, *operands, *plan.outputs)
        return plan

    def _take_apart(self, *args: Any) -> tuple[Hashable, list[Any]]:
        """Return the key of the call's plan, and its tensors in the order of `map_tensors`."""
        key: list[Any] = [self, selection.forced]
        tensors: list[Any] = []
        _gather(args, key, tensors)
        return tuple(key), tensors

    def _named_tensors(self, args: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        for name, arg in zip(self._names, args, strict=True):
            for item in arg if type(arg) is tuple else (arg,):
                if type(item) is PackedWeight:
                    yield from zip(item.format.tensor_names, item.tensors, strict=True)
                elif type(item) is Scales:
                    yield from zip(Scales._fields, item, strict=True)
                else:
                    yield name, item

    def _dense(self, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Return arguments that a kernel can read, or None if one has no memory of its own."""
        (first_name, first), *_ = named = list(self._named_tensors(args))
        if not isinstance(first, Tensor):
            raise TypeError(f"{self.name} needs a tensor, got {type(first).__name__}")
        for name, item in named:
            if not isinstance(item, Tensor):
                continue
            if wraps_data(item):
                return None
            if item.device != first.device:
                raise ValueError(
                    f"{self.name}: {name} is on {item.device}, "
                    f"but {first_name} is on {first.device}"
                )
            if name in self._written and not item.is_contiguous():
                raise ValueError(f"{self.name} writes to {name}, which must be contiguous")
            if item.numel() and not item.is_meta and not has_memory(item):
                raise ValueError(f"{self.name}: the storage of {name} has been freed")
        return map_tensors(lambda item: item.resolve_conj().resolve_neg().contiguous(), args)

    def _run(self, args: Sequence[Any], out: Buffers | None, is_dispatched: bool) -> Any:
        outputs, (key, tensors) = self._describe(*args), self._take_apart(*args)
        device = tensors[0].device
        has_no_work = device.type == "meta" or 0 in outputs[0][0]
        into = []
        if out is not None or has_no_work:
            into = buffers.targets(self.name, outputs, out, tensors)
        if has_no_work:  # other outputs are such as the statistics of a matrix without rows
            return buffers.deliver([item.zero_() for item in into], out)

        if len(set(map(id, tensors))) < len(tensors):  # guards take each tensor only once
            tensors = [item.detach() for item in tensors]
        if into or is_dispatched:
            key, tensors = (key, len(into), is_dispatched), tensors + into
        with on_device(device):
            if (result := run_known(key, tensors)) is None:
                plan = self.plan(*args, into=into)
                result = remember_and_run(key, guards(tensors), plan, tensors)
        return buffers.deliver(into, out) if into else result

    def flatten(self, args: Sequence[Any]) -> tuple[Any, ...]:
        if (at := self._weight_at) is not None:
            format, shape, _, tensors = args[at]
            return *args[:at], list(tensors), format.name, format.settings, shape, *args[at + 1 :]
        if (at := self._weights_at) is not None:
            format, shapes = args[at][0].format, [size for x in args[at] for size in x.shape]
            tensors = [tensor for weight in args[at] for tensor in weight.tensors]
            return *args[:at], tensors, format.name, format.settings, shapes, *args[at + 1 :]
        if (at := self._scales_at) is not None:
            return *args[:at], *args[at], *args[at + 1 :]
        return tuple(args)

    def _unflatten(self, flat: tuple[Any, ...]) -> tuple[Any, ...]:
        flat = tuple(tuple(item) if isinstance(item, list) else item for item in flat)
        if (at := self._weight_at) is not None:
            tensors, name, settings, shape, *rest = flat[at:]
            weight = PackedWeight(restore_format(name, settings), shape, torch.float32, tensors)
            return *flat[:at], weight, *rest
        if (at := self._weights_at) is not None:
            tensors, name, settings, sizes, *rest = flat[at:]
            count = len((format := restore_format(name, settings)).tensor_names)
            weights = tuple(
                PackedWeight(
                    format, sizes[2 * i :][:2], torch.float32, tensors[count * i :][:count]
                )
                for i in range(len(sizes) // 2)
            )
            return *flat[:at], weights, *rest
        if (at := self._scales_at) is not None:
            end = at + len(Scales._fields)
            return *flat[:at], Scales(*flat[at:end]), *flat[end:]
        return flat

    def _run_flat(self, *flat: Any) -> Any:
        key, tensors = self._take_apart(*(args := self._unflatten(flat)))
        if (result := run_known((key, 0, True), tensors)) is not None:
            return result
        if (dense := self._dense(args)) is None:
            raise TypeError(f"{self.name} cannot read tensor subclasses that wrap their data")
        return self._run(dense, None, is_dispatched=True)

    def _fake(self, *flat: Any) -> Any:
        first = flat[0] if isinstance(flat[0], Tensor) else flat[0][0]
        outputs = self._describe(*self._unflatten(flat))
        results = tuple(first.new_empty(shape, dtype=dtype) for shape, dtype in outputs)
        return results[0] if len(results) == 1 else results


def _gather(items: Sequence[Any], key: list[Any], tensors: list[Any]) -> None:
    """Each eager call pays for this, so the usual types are tested first."""
    for item in items:
        if (kind := type(item)) in _TENSORS:
            tensors.append(item)
            key.append(item.shape)
        elif kind in _PLAIN or (kind is tuple and item and type(item[0]) in _NUMBERS):
            key.append(item)
        elif kind is PackedWeight:
            key += item.format.key, item.shape
            tensors += item.tensors
        elif isinstance(item, (tuple, list)):
            _gather(item, key, tensors)
        elif isinstance(item, Tensor):
            tensors.append(item)
            key.append(item.shape)
        else:
            key.append(item)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` the current one, if it is a GPU: kernels are launched there."""
    if device.type == "cpu" or device.index == torch.accelerator.current_device_index():
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)
