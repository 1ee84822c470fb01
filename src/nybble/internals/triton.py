"""Triton's private and experimental APIs: direct launches, its cache on disk, and Gluon."""

import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton

from nybble.errors import BuildError
from nybble.internals import checked, expect
from nybble.internals.pytorch import stream_finder

INTERPRETED = bool(triton.knobs.runtime.interpret)

Grid = tuple[int, int, int]
Launcher = Callable[[Grid, Sequence[Any]], None]

_loading = threading.Lock()


def _launcher(compiled: Any, stream_of: Callable[[], int], constants: Sequence[Any]) -> Launcher:
    with _loading:  # a second thread would find the kernel half loaded
        run = compiled.run
    # The three Nones leave out Triton's profiling hooks.
    handles = compiled.function, compiled.packed_metadata, None, None, None
    return lambda grid, args: run(*grid, stream_of(), *handles, *args, *constants)


def _launches_as_triton_does() -> bool:
    calls: list[Any] = []
    kernel = SimpleNamespace(function="f", packed_metadata="m", run=lambda *x: calls.append(x))
    kernel._init_handles = kernel.launch_metadata = lambda *_: None
    triton.compiler.CompiledKernel.__getitem__(kernel, (1, 2, 3))("x", "c", stream=4)
    theirs = calls[0][:6], calls[0][9:]
    expect(theirs == ((1, 2, 3, 4, "f", "m"), ("x", "c")))
    return True


@functools.cache
def can_launch_directly() -> bool:
    return checked("Triton's launcher", _launches_as_triton_does, False)


def direct_launcher(
    kernel: Any, args: Sequence[Any], settings: dict[str, Any], device_index: int
) -> Launcher:
    """Compile for an NVIDIA GPU. The launcher takes addresses in place of tensors, or tensors.

    Its arguments must be like `args` in all that Triton specializes on. `settings` are the options
    and the constants, which must be the kernel's last parameters.
    """
    constants = [settings[name] for name in kernel.arg_names if name in settings]
    stream_of = functools.partial(stream_finder(device_index), device_index)
    try:
        return _launcher(kernel.warmup(*args, grid=(1,), **settings), stream_of, constants)
    except (triton.TritonError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
            raise
        raise BuildError(f"Triton cannot build {kernel.__name__}: {error}") from error


class Address(NamedTuple):
    """All that a descriptor needs of its tensor when a kernel is launched directly."""

    address: int

    def data_ptr(self) -> int:
        return self.address


def is_descriptor(argument: object) -> bool:
    return hasattr(argument, "block_shape")  # Triton's class or Gluon's


def with_base(descriptor: Any, base: object) -> Any:
    """Return a copy of `descriptor` for another tensor, without the checks of its constructor."""
    moved = object.__new__(type(descriptor))
    vars(moved).update(vars(descriptor), base=base)
    return moved


@functools.cache
def gluon_kernels(module: str) -> ModuleType | None:
    """Import one of our modules that only defines Gluon kernels; None if Gluon has changed."""

    def load() -> ModuleType:
        base = SimpleNamespace(dtype=torch.float16, data_ptr=lambda: 0)
        expect(is_descriptor(gluon_descriptor(base, [64, 64], [64, 1], [64, 64])))
        return importlib.import_module(module)

    return checked("Triton's Gluon", load, None)


def gluon_descriptor(base: Any, *geometry: list[int]) -> Any:
    """`geometry` is the shape, the strides and the block, whose rows are 128 bytes long."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(128, 8 * base.dtype.itemsize, rank=len(geometry[0]))
    return TensorDescriptor(base, *geometry, layout)


def gluon_loads() -> tuple[Any, Any]:
    """Return the loads to shared memory by descriptor and by pointers. Triton 3.9 renamed both."""
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

    name = "async_load" if hasattr(tma, "async_load") else "async_copy_global_to_shared"
    return getattr(tma, name), getattr(async_copy, name)


def gluon_reinterpret() -> Any:
    """Return the method that gives shared memory another type. Triton 3.9 made it public."""
    from triton.experimental.gluon.language import shared_memory_descriptor as kind

    return getattr(kind, "reinterpret", None) or kind._reinterpret


def _cache_managers() -> Any:
    manager = triton.runtime.cache.get_cache_manager
    expect(manager("00").get_file("absent") is None)
    return manager


@functools.cache
def _cache_for() -> Any:
    return checked("Triton's cache on disk", _cache_managers, None)


def cached_on_disk(key: str, name: str, build: Callable[[], bytes]) -> bytes:
    """Return the file `name` under the hexadecimal `key` in Triton's cache, built if need be."""
    if _cache_for() is None:
        return build()
    cache = _cache_for()(key)
    return Path(cache.get_file(name) or cache.put(build(), name)).read_bytes()


def multiprocessor_count(device_index: int) -> int:
    """For GPUs that are not NVIDIA's. The count only tunes how the work is split."""
    return checked(
        "Triton's device properties",
        lambda: triton.runtime.driver.active.utils.get_device_properties(device_index)[
            "multiprocessor_count"
        ],
        64,
    )
