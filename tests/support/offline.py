"""Compiling the Triton kernels for a GPU that is not there."""

import contextlib
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nybble.backends.triton import launch

GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), launch.Target(True, False, 108)),
    "sm_90": (GPUTarget("cuda", 90, 32), launch.Target(True, True, 132)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), launch.Target(False, False, 304)),
}
_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


def compile_launch(call, args, gpu):
    """Compile one launch, specialized on its arguments as Triton would."""
    signature = dict.fromkeys(call.kernel.arg_names, "constexpr")
    constants, attributes = dict(call.constants), {}
    for index, (parameter, arg) in enumerate(zip(call.kernel.params, args, strict=False)):
        if arg is None:
            constants[parameter.name] = None
            continue
        if isinstance(arg, torch.Tensor):
            signature[parameter.name], aligned = _POINTERS[arg.dtype], True
        elif hasattr(arg, "block_shape"):
            element = _POINTERS[arg.base.dtype][1:]
            signature[parameter.name], aligned = f"tensordesc<{element}{arg.block_shape}>", False
        elif isinstance(arg, tuple):
            signature[parameter.name], aligned = type(arg)._make("fp32" for _ in arg), False
        elif isinstance(arg, float):
            signature[parameter.name], aligned = "fp32", False
        else:
            signature[parameter.name], aligned = "i32" if arg < 2**31 else "i64", arg % 16 == 0
        if aligned and not parameter.do_not_specialize:
            attributes[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(call.kernel, signature, constants, attributes)
    return triton.compile(source, target=gpu, options=call.options)


@contextlib.contextmanager
def compiling_for(name):
    """Turn each launch into a compilation for the GPU `name`; yields the compiled kernels."""
    gpu, target = GPUS[name]
    compiled = []

    def compile_instead(call, grid, *args):
        compiled.append(compile_launch(call, args, gpu))

    launch.target_of.cache_clear()
    with (
        mock.patch.object(launch.Launch, "__call__", compile_instead),
        mock.patch.object(launch, "_query_target", return_value=target),
    ):
        yield compiled
    launch.target_of.cache_clear()
