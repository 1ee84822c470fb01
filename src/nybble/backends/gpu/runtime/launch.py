"""Triton kernels as steps of a plan, and what they need to know of the device."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from nybble.backends.gpu.runtime.cuda import ensure_context
from nybble.backends.plan import Operand, Plan, Step, address_filler, map_tensors
from nybble.internals import triton as internals
from nybble.internals.triton import INTERPRETED, Address, Grid, Launcher, with_base

TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
ROW_MULTIPLE = 16  # of which Triton takes note when it compiles


class Target(NamedTuple):
    has_ptx: bool  # an NVIDIA GPU from Ampere on
    is_hopper: bool
    multiprocessors: int


@functools.cache
def target_of(device: torch.device) -> Target:
    return _query_target(device)


def _query_target(device: torch.device) -> Target:
    if INTERPRETED:
        return Target(False, False, 4)
    if _is_nvidia(device):
        gpu = torch.cuda.get_device_properties(device)
        return Target(gpu.major >= 8, gpu.major == 9, gpu.multi_processor_count)
    return Target(False, False, internals.multiprocessor_count(device.index))


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and not INTERPRETED


def float_operands(target: Target, dtype: torch.dtype) -> dict[str, Any]:
    """Return the constants for a `tl.dot` on tensors of `dtype`."""
    return {
        # The interpreter cannot multiply bfloat16.
        "OPERAND": tl.float32 if INTERPRETED else TRITON_DTYPES[dtype],
        # Three TF32 products are as exact as float32, and run on the tensor cores.
        "PRECISION": "tf32x3" if target.has_ptx and dtype == torch.float32 else "ieee",
    }


def is_direct(device: torch.device) -> bool:
    """Whether kernels are launched on addresses. Triton's own way takes longer than many run."""
    return _is_nvidia(device) and internals.can_launch_directly()


def launcher(plan: Plan, kernel: Any, args: Sequence[Any], **settings: Any) -> Launcher:
    """Return a function of a grid and of arguments like `args`, for calls that vary in those.

    `settings` are Triton's options and the kernel's constants.
    """
    if is_direct(plan.device):
        return internals.direct_launcher(kernel, args, settings, plan.device.index)
    return lambda grid, args: kernel[grid](*args, **settings)


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def launch(plan: Plan, kernel: Any, grid: int | Grid, *args: Any, **settings: Any) -> Step:
    """Return the step that launches `kernel`. `args` may hold operands, and descriptors of them."""
    sizes = (grid, 1, 1) if isinstance(grid, int) else grid
    start = launcher(plan, kernel, args, **settings)
    descriptors = [(at, arg) for at, arg in enumerate(args) if internals.is_descriptor(arg)]
    bare = tuple(arg.base if internals.is_descriptor(arg) else arg for arg in args)
    fill = address_filler(bare)

    def on_tensors(tensors: list[Any], _: list[int]) -> None:
        filled = list(map_tensors(functools.partial(Operand.among, tensors=tensors), bare))
        for place, descriptor in descriptors:
            filled[place] = with_base(descriptor, filled[place])
        start(sizes, filled)

    def on_addresses(_: list[Any], addresses: list[int]) -> None:
        filled = fill(addresses)
        for place, descriptor in descriptors:
            filled[place] = with_base(descriptor, Address(filled[place]))
        # Triton gives a thread a context as it launches, but descriptors need one before.
        if descriptors and not _thread.has_context:
            ensure_context(device_index)
            _thread.has_context = True
        start(sizes, filled)

    device_index = plan.device.index
    programs = " x ".join(str(size) for size in sizes if size > 1) or 1
    description = f"{kernel.fn.__name__.lstrip('_')} in Triton (grid {programs})"
    return Step(description, on_addresses if is_direct(plan.device) else on_tensors)
