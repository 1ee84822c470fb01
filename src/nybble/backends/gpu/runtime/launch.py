"""Kernels with their constants, and what those need to know of the device."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from nybble.backends.gpu.runtime.replay import record_launch

INTERPRETED = bool(triton.knobs.runtime.interpret)

TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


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
    if device.type == "cuda" and torch.version.hip is None:
        gpu = torch.cuda.get_device_properties(device)
        return Target(gpu.major >= 8, gpu.major == 9, gpu.multi_processor_count)
    found = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Target(False, False, found["multiprocessor_count"])


def float_operands(target: Target, dtype: torch.dtype) -> dict[str, Any]:
    """Return the constants for a `tl.dot` on tensors of `dtype`."""
    return {
        # The interpreter cannot multiply bfloat16.
        "OPERAND": tl.float32 if INTERPRETED else TRITON_DTYPES[dtype],
        # Three TF32 products are as exact as float32, and run on the tensor cores.
        "PRECISION": "tf32x3" if target.has_ptx and dtype == torch.float32 else "ieee",
    }


class Launch:
    """A kernel with its options and its constants, which must be its last parameters."""

    def __init__(self, kernel: Any, options: dict[str, Any], **constants: Any) -> None:
        self.kernel = kernel
        self.options = options
        self.constants = constants
        self._trailing = [constants[name] for name in kernel.arg_names if name in constants]
        self._variants: dict[Hashable, Any] = {}

    def __call__(self, grid: tuple[int, int, int], *args: Any, variant: Hashable = None) -> None:
        """Calls of one `variant` must agree in their device and in all that Triton specializes on.

        They skip its search for the compiled kernel, which takes longer than the launch.
        """
        if (compiled := self._variants.get(variant)) is not None:
            compiled[grid](*args, *self._trailing)
        else:
            compiled = self.kernel[grid](*args, **self.constants, **self.options)
            if variant is not None and not INTERPRETED:
                self._variants[variant] = compiled
        if not INTERPRETED:
            record_launch(compiled, grid, (*args, *self._trailing))
