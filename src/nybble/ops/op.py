"""What all ops share: registration with PyTorch, device and stride handling, and dispatch.

An op is declared by a function that checks its arguments and describes its outputs. That one
function serves eager calls and, as the fake kernel, `torch.compile`.
"""

import abc
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.errors import DtypeError
from nybble.formats.scales import Scales
from nybble.ops.checks import LOW_ADDRESS, has_memory
from nybble.ops.selection import kernel_for

Output = tuple[Sequence[int], torch.dtype]
Describe = Callable[..., tuple[Output, ...]]

_LIBRARY = torch.library.Library("nybble", "DEF")
_SCALES_SCHEMA = (
    "Tensor absmax, int blocksize, Tensor? nested_absmax, Tensor? nested_code, "
    "Tensor? nested_offset, int nested_blocksize"
)

OPS: dict[str, "RegisteredOp"] = {}


def define_op(schema: str) -> Callable[[Describe], "Op"]:
    """Declare an op. In `schema`, `Scales scales` stands for the fields of a `Scales`."""
    return functools.partial(Op, schema)


class RegisteredOp(abc.ABC):
    """A kernel entry point that is also a PyTorch custom op."""

    def __init__(self, declaration: Callable[..., Any], schema: str) -> None:
        self.name = declaration.__name__
        self.__doc__ = declaration.__doc__
        _LIBRARY.define(self.name + schema)
        _LIBRARY.impl(self.name, self._run_flat, "CompositeExplicitAutograd")
        # Gradients belong to nybble.autograd; the ops' results are constants.
        _LIBRARY.impl(self.name, self._run_below_autograd, "Autograd")
        torch.library.register_fake(f"nybble::{self.name}", self._fake, lib=_LIBRARY)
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

    def _run_below_autograd(self, *flat: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.torch_op(*flat)


class Op(RegisteredOp):
    """An op that returns new tensors. Its first argument is a tensor, whose device it runs on."""

    def __init__(self, schema: str, describe: Describe) -> None:
        self._describe = describe
        self._argument_names = list(inspect.signature(describe).parameters)
        declared = schema[1 : schema.index(")")].split(", ")
        self._tensors_at = [at for at, text in enumerate(declared) if text.startswith("Tensor")]
        has_scales = "scales" in self._argument_names
        self._scales_at = self._argument_names.index("scales") if has_scales else None
        super().__init__(describe, schema.replace("Scales scales", _SCALES_SCHEMA))

    def __call__(self, *args: Any, out: Sequence[Tensor | None] | None = None) -> Any:
        """Run the op. `out` may give a buffer for each result, to be filled and returned."""
        if torch.compiler.is_compiling() or is_traced():
            return self._dispatch(args, out)
        prepared = self._prepare(args)
        return self._dispatch(args, out) if prepared is None else self._run(prepared, out)

    def flatten(self, args: Sequence[Any]) -> tuple[Any, ...]:
        at = self._scales_at
        return tuple(args) if at is None else (*args[:at], *args[at], *args[at + 1 :])

    def _unflatten(self, flat: Sequence[Any]) -> Sequence[Any]:
        at = self._scales_at
        if at is None:
            return flat
        end = at + len(Scales._fields)
        return (*flat[:at], Scales(*flat[at:end]), *flat[end:])

    def _prepare(self, args: Sequence[Any]) -> Sequence[Any] | None:
        """Return arguments that a kernel can read, or None if one has no memory of its own."""
        if not isinstance(args[0], Tensor):
            raise TypeError(f"{self.name} needs a tensor, got {type(args[0]).__name__}")
        device = args[0].device
        tensors = [args[index] for index in self._tensors_at]
        if self._scales_at is not None:
            tensors += args[self._scales_at].tensors()
        # Nearly always there is nothing to do, and finding that out is a third of a call's time.
        for item in tensors:
            if item is not None and not (
                issubclass(type(item), Tensor)
                and not item._python_dispatch
                and item.device == device
                and item.is_contiguous()
                and (item.data_ptr() > LOW_ADDRESS or has_memory(item))
                and not item.is_neg()
            ):
                return self._make_dense(args, self._argument_names, device)
        return args

    def _make_dense(
        self, items: Sequence[Any], names: Sequence[str], device: torch.device
    ) -> list[Any] | None:
        dense = list(items)
        for index, item in enumerate(items):
            if isinstance(item, Tensor):
                if item._python_dispatch:  # type: ignore[attr-defined]
                    return None
                if item.device != device:
                    raise ValueError(
                        f"{self.name}: {names[index]} is on {item.device}, "
                        f"but {self._argument_names[0]} is on {device}"
                    )
                if item.is_meta:
                    continue
                if item.numel() and not has_memory(item):
                    raise ValueError(f"{self.name}: the storage of {names[index]} has been freed")
                if not item.is_contiguous() or item.is_neg():
                    dense[index] = item.resolve_neg().contiguous()
            elif type(item) is Scales:
                fields = self._make_dense(item, Scales._fields, device)
                if fields is None:
                    return None
                dense[index] = Scales._make(fields)
        return dense

    def _run(self, args: Sequence[Any], out: Sequence[Tensor | None] | None) -> Any:
        outputs = self._describe(*args)
        device = args[0].device
        if out is None:
            results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in outputs]
        else:
            self._check_buffers(out, outputs, device)
            results = [
                buffer.detach().view(shape)
                if buffer is not None and _is_writable_in_place(buffer, self.flatten(args))
                else torch.empty(shape, dtype=dtype, device=device)
                for buffer, (shape, dtype) in zip(out, outputs, strict=True)
            ]

        if not results[0].numel():
            for result in results[1:]:  # such as the statistics of a matrix without rows
                result.zero_()
        else:
            run_kernel(self.name, device, (*args, *results))

        if out is not None:
            results = [_deliver(*pair) for pair in zip(results, out, strict=True)]
        return results[0] if len(results) == 1 else tuple(results)

    def _dispatch(self, args: Sequence[Any], out: Sequence[Tensor | None] | None) -> Any:
        """Go through PyTorch's dispatcher, so that tracers and tensor subclasses see the op."""
        result = self.torch_op(*self.flatten(args))
        if out is None:
            return result
        results = [result] if isinstance(result, Tensor) else list(result)
        self._check_buffers(out, [(item.shape, item.dtype) for item in results], args[0].device)
        for index, buffer in enumerate(out):
            if buffer is not None:
                results[index] = buffer.copy_(results[index].view(buffer.shape))
        return results[0] if len(results) == 1 else tuple(results)

    def _check_buffers(
        self, buffers: Sequence[Tensor | None], outputs: Sequence[Output], device: torch.device
    ) -> None:
        for buffer, (shape, dtype) in zip(buffers, outputs, strict=True):
            if buffer is None:
                continue
            if not isinstance(buffer, Tensor):
                raise TypeError(f"{self.name}: an output buffer must be a tensor, got {buffer!r}")
            if (
                buffer.dtype != dtype
                or buffer.device != device
                or not _fits(buffer.shape, torch.Size(shape))
            ):
                raise (ValueError if buffer.dtype == dtype else DtypeError)(
                    f"{self.name}: an output buffer must hold {tuple(shape)} {dtype} on {device}, "
                    f"got {tuple(buffer.shape)} {buffer.dtype} on {buffer.device}"
                )

    def _run_flat(self, *flat: Any) -> Any:
        prepared = self._prepare(self._unflatten(flat))
        if prepared is None:
            raise TypeError(f"{self.name} cannot read tensor subclasses that wrap their data")
        return self._run(prepared, None)

    def _fake(self, *flat: Any) -> Any:
        outputs = self._describe(*self._unflatten(flat))
        results = tuple(flat[0].new_empty(shape, dtype=dtype) for shape, dtype in outputs)
        return results[0] if len(results) == 1 else results


def run_kernel(name: str, device: torch.device, args: Sequence[Any]) -> None:
    device_type = device.type
    if device_type == "meta":
        return
    kernel = kernel_for(name, device_type)
    if device_type == "cpu" or device.index == torch.accelerator.current_device_index():
        kernel(*args)
    else:
        with torch.accelerator.device_index(device.index):
            kernel(*args)


def is_traced() -> bool:
    """Whether something records or transforms PyTorch calls, and would miss a direct launch."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def _fits(buffer: torch.Size, result: torch.Size) -> bool:
    """Whether a buffer's shape is the result's, but for merged or flattened dimensions."""
    is_flat = buffer.numel() in (1, *buffer) or result.numel() in result
    return buffer.numel() == result.numel() and (is_flat or buffer[-1] == result[-1])


def _is_writable_in_place(buffer: Tensor, inputs: Sequence[Any]) -> bool:
    if buffer._python_dispatch or not buffer.is_contiguous() or buffer.is_neg():  # type: ignore[attr-defined]
        return False
    storage = buffer.untyped_storage().data_ptr()
    return storage != 0 and not any(
        isinstance(item, Tensor) and item.untyped_storage().data_ptr() == storage for item in inputs
    )


def _deliver(result: Tensor, buffer: Tensor | None) -> Tensor:
    if buffer is None:
        return result
    if result.data_ptr() == buffer.data_ptr():
        torch.autograd.graph.increment_version(buffer)
    else:
        buffer.detach().copy_(result.view(buffer.shape))
    return buffer
