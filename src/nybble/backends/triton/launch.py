"""Launching kernels with little host time, and what they need to know of the device."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)

_TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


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
        "OPERAND": tl.float32 if INTERPRETED else _TRITON_DTYPES[dtype],
        # Three TF32 products are as exact as float32, and run on the tensor cores.
        "PRECISION": "tf32x3" if target.has_ptx and dtype == torch.float32 else "ieee",
    }


class Launch:
    """A kernel with its compile-time constants, which follow its other parameters.

    Triton's own launcher works out the specialization anew each time, which takes longer than a
    small kernel runs. On NVIDIA GPUs this one remembers the compiled kernel.
    """

    def __init__(
        self, kernel: Any, target: Target, options: dict[str, Any], **constants: Any
    ) -> None:
        self.kernel = kernel
        self.options = options
        self.constants = constants
        self._trailing = [constants[name] for name in kernel.arg_names if name in constants]
        self._remembers = target.has_ptx
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: tuple[int, int, int], *args: Any) -> None:
        if not self._remembers:
            self.kernel[grid](*args, **self.constants, **self.options)
            return
        # All that Triton specializes on, and the device that the code is loaded on.
        key = [args[0].get_device()]
        values = []
        for arg in args:
            if isinstance(arg, Tensor):
                address = arg.data_ptr()
                key += (arg.dtype, address & 15 == 0)
                values.append(address)
            else:
                key.append(
                    (arg & 15 == 0, arg == 1, arg >> 31 == 0) if type(arg) is int else type(arg)
                )
                values.append(arg)
        compiled = self._compiled.get(tuple(key))
        if compiled is None:
            self._compiled[tuple(key)] = self.kernel[grid](*args, **self.constants, **self.options)
        else:
            compiled[grid](*values, *self._trailing, stream=_current_stream(key[0]))


def _current_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)
