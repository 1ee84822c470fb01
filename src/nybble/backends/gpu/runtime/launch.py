"""Triton kernels as steps of a plan."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from nybble.backends.gpu.runtime.cuda import ensure_context
from nybble.backends.gpu.runtime.target import Target, target_of
from nybble.backends.nvidia import is_nvidia
from nybble.backends.plan import Operand, Plan, Step, address_filler, map_tensors
from nybble.internals import triton as internals
from nybble.internals.triton import INTERPRETED, Address, Grid, Launcher, with_base

TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
ROW_MULTIPLE = 16  # of which Triton takes note when it compiles


def float_operands(target: Target, dtype: torch.dtype) -> dict[str, Any]:
    """Return the constants for a `tl.dot` on tensors of `dtype`."""
    return {
        # The interpreter cannot multiply bfloat16.
        "OPERAND": tl.float32 if INTERPRETED else TRITON_DTYPES[dtype],
        # Three TF32 products are as exact as float32, and run on the tensor cores.
        "PRECISION": "tf32x3" if target.capability >= 80 and dtype == torch.float32 else "ieee",
    }


def all_registers(target: Target) -> dict[str, Any]:
    """Without this setting, NVIDIA's assembler may spill a few to fit one more program."""
    return {"maxnreg": 255} if target.has_ptx else {}


def is_direct(device: torch.device) -> bool:
    """Whether kernels are launched on addresses. Triton's own way takes longer than many run."""
    return is_nvidia(device) and not INTERPRETED and internals.can_launch_directly()


def launcher(plan: Plan, kernel: Any, args: Sequence[Any], **settings: Any) -> Launcher:
    """Return a function of a grid and of arguments like `args`, for calls that vary in those.

    `settings` are Triton's options and the kernel's constants.
    """
    settings.setdefault("enable_fp_fusion", True)  # Triton is about to change its default
    if (target := target_of(plan.device)).is_stand_in:
        settings["arch"] = f"sm{target.capability}"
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
