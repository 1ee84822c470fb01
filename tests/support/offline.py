"""Compiling the Triton kernels for a GPU that is not there."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from nybble.backends.gpu.runtime import launch
from nybble.internals import triton as internals

GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), launch.Target(True, False, 108)),
    "sm_90": (GPUTarget("cuda", 90, 32), launch.Target(True, True, 132)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), launch.Target(False, False, 304)),
}


@contextlib.contextmanager
def compiling_for(name):
    """Make planning compile for the GPU `name`, and load nothing; yields the compiled kernels."""
    gpu, target = GPUS[name]
    compiled = []
    driver = SimpleNamespace(
        get_current_device=lambda: name,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: gpu,
    )
    launch.target_of.cache_clear()
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(launch, "is_direct", return_value=True),
        mock.patch.object(launch, "_query_target", return_value=target),
        mock.patch.object(internals, "stream_finder"),
        mock.patch.object(internals, "_launcher", lambda kernel, *_: compiled.append(kernel)),
    ):
        yield compiled
    launch.target_of.cache_clear()
