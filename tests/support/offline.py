"""Compiling the Triton kernels for a GPU that is not there."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from nybble.backends.gpu.runtime import launch
from nybble.backends.gpu.runtime import target as targets
from nybble.backends.gpu.runtime.target import Target
from nybble.internals import triton as internals

GPUS = {
    **{
        f"sm_{number}": (GPUTarget("cuda", number, 32), Target(number, multiprocessors))
        for number, multiprocessors in {
            75: 40,
            80: 108,
            86: 82,
            89: 128,
            90: 132,
            100: 148,
            120: 170,
        }.items()
    },
    "gfx942": (GPUTarget("hip", "gfx942", 64), Target(0, 304)),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), Target(0, 96)),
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
    targets.target_of.cache_clear()
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(launch, "is_direct", return_value=True),
        mock.patch.object(targets, "_query_target", return_value=target),
        mock.patch.object(internals, "stream_finder"),
        mock.patch.object(internals, "_launcher", lambda kernel, *_: compiled.append(kernel)),
    ):
        yield compiled
    targets.target_of.cache_clear()
