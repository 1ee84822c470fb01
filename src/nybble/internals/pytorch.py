"""PyTorch's private APIs. The checks run on import, so they start no GPU and load no compiler."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.internals import checked, expect
from nybble.internals.forwards import has_own_forward

Guards = Callable[..., bool]
_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks"
_all_hook_tables = operator.itemgetter(*_HOOK_TABLES, "_backward_hooks", "_backward_pre_hooks")


def _private(path: str, public: Any, check: Callable[[Any], object] = callable) -> Any:
    """Return `torch.<path>` if `check` holds for it, and otherwise `public`."""

    def find() -> Any:
        found = functools.reduce(getattr, path.split("."), torch)
        expect(check(found))
        return found

    return checked(f"torch.{path}", find, public)


def _flag(path: str) -> Callable[[], Any]:
    """A question whose safe answer is yes."""
    return _private(path, lambda: True, lambda ask: isinstance(bool(ask()), bool))


def _sample() -> Tensor:
    return torch.zeros(2, 2, dtype=torch.float32, device="cpu")


_has_modes = _flag("_C._len_torch_dispatch_stack")
_has_transforms = _flag("_C._are_functorch_transforms_active")
_has_tracer = _flag("_C._get_tracing_state")
_forward_ad = _private("autograd.forward_ad", None, lambda module: module._current_level >= -1)
may_autocast = _flag("_C._is_any_autocast_enabled")


def is_traced() -> bool:
    """Whether something may record or transform PyTorch calls, and would miss a direct launch."""
    return bool(_has_modes() or _has_transforms() or _has_tracer())


def is_transformed() -> bool:
    """Whether tensors may carry tangents, or be inside a transform of `torch.func`."""
    return _has_transforms() or _forward_ad is None or _forward_ad._current_level >= 0


def wraps_data(tensor: Tensor) -> bool:
    """Whether `tensor` is of a class that handles operators itself, and may have no memory."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` may do more than its class's `forward` does."""
    return has_own_forward(module) or any(vars(module).get(name, True) for name in _HOOK_TABLES)


def hooks_of(module: torch.nn.Module) -> Sequence[Any]:
    """Return the hooks of the forward and backward passes, or one None if a table is gone."""
    try:
        tables = _all_hook_tables(vars(module))
    except KeyError:
        return [None]
    return [hook for table in tables for hook in table.values()] if any(tables) else ()


def is_fsdp_managed(module: torch.nn.Module) -> bool:
    """Whether FSDP may free the memory of this module's parameters after the call."""
    return vars(module).get("_is_fsdp_managed_module", False)


def replace_in(kind: type, function: Callable[[Any], Any], nested: Any) -> Any:
    """Apply `function` to each instance of `kind` in nested tuples, lists and dicts."""
    return torch.utils._pytree.tree_map_only(kind, function, nested)


def _compiler_guards(make: Any, tensors: Sequence[Tensor]) -> Guards:
    return make(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _guards_see_changes(make: Any) -> bool:
    sample = _sample()
    matches = _compiler_guards(make, [sample])
    with torch.utils._python_dispatch.TorchDispatchMode():
        sees_modes = not matches(sample)
    unlike = sample.T, sample[:1], sample.int(), torch._neg_view(sample), None
    return sees_modes and matches(_sample()) and not any(map(matches, unlike))


_make_guards = _private("_C._dynamo.guards.TensorGuards", None, _guards_see_changes)


def _traits(tensors: Sequence[Any]) -> list[Any]:
    return [
        (type(item), item.dtype, item.device, item.shape, item.stride(), item.is_neg())
        if isinstance(item, Tensor) and item.layout is torch.strided
        else None
        for item in tensors
    ] + [is_traced()]


def guards(tensors: Sequence[Tensor]) -> Guards:
    """Return a test of whether as many other tensors are like these in all but address and values.

    It also fails if tracing has begun or ended since. It holds no tensor. The guards of
    `torch.compile` do all this in the time that Python takes to read one property.
    """
    if _make_guards is not None:
        return _compiler_guards(_make_guards, tensors)
    traits = _traits(tensors)
    return lambda *others: _traits(others) == traits


_version = _private("Tensor._version", None, lambda field: field.__get__(_sample().zero_()) == 1)


def version_of(tensor: Tensor) -> object:
    """Return what differs after each write to `tensor`. An inference tensor counts no writes."""
    if _version is None:
        return object()
    return None if tensor.is_inference() else _version.__get__(tensor)


current_device = _private("_C._accelerator_getDeviceIndex", torch.accelerator.current_device_index)


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


@functools.cache
def stream_finder(index: int) -> Callable[[int], int]:
    """Return a function from a CUDA device's index to the handle of its current stream."""
    path = "_C._cuda_getCurrentRawStream"
    return _private(path, _public_stream, lambda find: find(index) == _public_stream(index))


@functools.cache
def _bare_allocator(kind: str) -> Any:
    def works(empty: Any) -> bool:
        found = empty((2, 3), (3, 1), torch.half)
        return (found.shape, found.dtype, found.device.type) == ((2, 3), torch.half, kind)

    return _private(f"_C._dynamo.guards._empty_strided_{kind}", None, works)


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Return a quick `torch.empty` of no arguments. A GPU must be the current one at each call."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    if device.type in ("cpu", "cuda") and (empty := _bare_allocator(device.type)):
        return functools.partial(empty, tuple(shape), like.stride(), dtype)
    return functools.partial(torch.empty_like, like, device=device)


def _public_parse_to(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    for arg in args:
        if isinstance(arg, Tensor):
            kwargs |= {"device": arg.device, "dtype": arg.dtype}
        elif arg is not None:
            kwargs[{bool: "non_blocking", torch.dtype: "dtype"}.get(type(arg), "device")] = arg
    device = None if kwargs.get("device") is None else torch.device(kwargs["device"])
    return device, kwargs.get("dtype"), kwargs.get("non_blocking", False), None


# The arguments of `Tensor.to`, as device, dtype, non_blocking and memory format.
parse_to = _private(
    "_C._nn._parse_to",
    _public_parse_to,
    lambda parse: parse("cpu", torch.half) == (torch.device("cpu"), torch.half, False, None),
)
# Whether `first.data = second` is allowed.
can_take_data = _private(
    "_has_compatible_shallow_copy_type",
    lambda first, second: first.is_meta == second.is_meta,
    lambda allows: allows(_sample(), _sample().int()),
)
make_subclass = _private(
    "Tensor._make_subclass",
    lambda cls, data, needs_grad: data.detach().as_subclass(cls).requires_grad_(needs_grad),
)
# A context in which no `__torch_function__` of a subclass runs.
as_plain_tensors = _private("_C.DisableTorchFunctionSubclass", contextlib.nullcontext)
# Unlike the public one, it loads the compiler only when the function is called.
not_compiled = _private("_disable_dynamo", torch.compiler.disable)
has_avx512bf16 = _private("cpu._is_avx512_bf16_supported", lambda: False)
# Within a backward pass, calls a function when that ends. The public way calls it at once.
after_backward = _private("autograd.Variable._execution_engine.queue_callback", lambda call: call())
# Of int8 matrices. On some CPUs it is inexact, so only GPUs may use it.
integer_product = _private("_int_mm", lambda left, right: (left.double() @ right.double()).int())
copy_each = _private("_foreach_copy_", lambda *lists: list(map(Tensor.copy_, *lists)))


class LazyTensor(Tensor):
    """A frozen tensor without memory. An operator on it gets what `materialize` returns."""

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def materialize(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    @classmethod
    def intercept(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a function of PyTorch's. A subclass may know a way that needs no values."""
        return func(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return cls.intercept(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        written = func._schema.arguments[0].alias_info
        if written is not None and written.is_write and isinstance(args[0], cls):
            raise RuntimeError(f"a quantized weight is frozen, and {func} would change it")
        args, kwargs = replace_in(cls, cls.materialize, (args, kwargs or {}))
        return func(*args, **kwargs)


def _lazy_tensors_work() -> bool:
    expect(LazyTensor((2, 2), torch.float32, torch.device("cpu")).equal(_sample()))
    return True


HAS_LAZY_TENSORS = checked("PyTorch's wrapper subclasses", _lazy_tensors_work, False)
