"""Kernels in CUDA C++, compiled by NVRTC and launched by the driver, through `cuda.bindings`."""

import functools
import hashlib
import importlib
import operator
import struct
from collections.abc import Sequence
from ctypes import addressof, c_char_p
from typing import Any

import torch

from nybble.backends.gpu.runtime.target import Target, target_of
from nybble.backends.plan import Operand, Run
from nybble.errors import BackendError, BuildError
from nybble.internals.pytorch import stream_finder
from nybble.internals.triton import cached_on_disk


@functools.cache
def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise BuildError(f"the package cuda-bindings is missing ({error})") from error


def _call(library: str, name: str, *args: Any) -> Any:
    """Return a function's result, having checked the status that comes with it."""
    try:
        status, *results = getattr(_bindings(library), name)(*args)
    except RuntimeError as error:  # the library itself cannot be loaded
        raise BuildError(str(error)) from error
    if status:
        raise BuildError(f"{name} failed: {status.name}")
    return results[0] if results else None


def compile_source(source: str, options: Sequence[str], kind: str = "CUBIN") -> bytes:
    """Return the machine code for `source`, or its "PTX". The options name the architecture."""
    program = _call("nvrtc", "nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])

    def output(kind: str) -> bytes:
        buffer = bytearray(_call("nvrtc", f"nvrtcGet{kind}Size", program))
        _call("nvrtc", f"nvrtcGet{kind}", program, buffer)
        return bytes(buffer)

    try:
        _call("nvrtc", "nvrtcCompileProgram", program, len(options), [*map(str.encode, options)])
        return output(kind)
    except BuildError as error:
        raise BuildError(f"{error}: {output('ProgramLog')[:-1].decode()}") from None
    finally:
        _call("nvrtc", "nvrtcDestroyProgram", program)


def compile_cached(source: str, target: Target, options: Sequence[str]) -> bytes:
    prefix, kind = ("compute", "PTX") if target.is_stand_in else ("sm", "CUBIN")
    own = "a" if target.is_hopper and not target.is_stand_in else ""  # instructions of no other GPU
    options = [f"-arch={prefix}_{target.capability}{own}", "-std=c++17", *options]
    key = hashlib.sha256(repr((source, options, torch.version.cuda)).encode()).hexdigest()
    return cached_on_disk(key, "kernel.bin", lambda: compile_source(source, options, kind))


def ensure_context(device_index: int) -> None:
    """A new thread has no context until PyTorch first needs one there."""
    if not int(_call("driver", "cuCtxGetCurrent")):
        context = _call("driver", "cuDevicePrimaryCtxRetain", device_index)
        _call("driver", "cuCtxSetCurrent", context)


class Kernel:
    """A kernel whose one parameter is a struct. Its device must be the current one.

    On Hopper it starts early, so it must run `griddepcontrol.wait` before it touches any tensor.
    """

    def __init__(
        self, device: torch.device, code: bytes, name: str, threads: int, shared_bytes: int
    ) -> None:
        self._index, self._threads, self._shared_bytes = device.index, threads, shared_bytes
        self._starts_early = target_of(device).is_hopper
        ensure_context(device.index)
        module = _call("driver", "cuModuleLoadData", code)
        self._function = _call("driver", "cuModuleGetFunction", module, name.encode())
        names = _bindings("driver").CUfunction_attribute
        limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("driver", "cuFuncSetAttribute", self._function, limit, shared_bytes)

    def _configuration(self, blocks: int, stream: int) -> Any:
        driver = _bindings("driver")
        early_start, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
        names = driver.CUlaunchAttributeID
        early_start.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early_start.value.programmaticStreamSerializationAllowed = 1
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes, config.hStream = self._shared_bytes, driver.CUstream(stream)
        config.attrs, config.numAttrs = [early_start], int(self._starts_early)
        return config

    def launcher(self, blocks: int, fields: Sequence[Operand | bytes | None]) -> Run:
        """Return what launches on PyTorch's current stream. None in `fields` is a null pointer."""
        launch, function, index = _bindings("driver").cuLaunchKernelEx, self._function, self._index
        stream_of = stream_finder(index)
        layout, places, constants, parts = "", [], list[Any](), []
        for field in fields:
            if isinstance(field, bytes):
                constants.insert(0, field)
                layout += f"{len(field)}s"
                places.append(-len(constants))
            elif field is None:
                layout += "8x"
            else:
                layout += "P"
                places.append(field.slot)
                if field.offset:  # its address is worked out at each launch
                    parts.append((len(places) - 1, field.offset))
        pack, pick = struct.Struct(layout).pack, operator.itemgetter(*places)
        configuration_for = functools.cache(functools.partial(self._configuration, blocks))

        def run(_: list[Any], addresses: list[int]) -> None:
            config = configuration_for(stream_of(index))
            values = pick(addresses + constants)
            for place, offset in parts:
                values = *values[:place], values[place] + offset, *values[place + 1 :]
            held = c_char_p(pack(*values))
            if launch(config, function, addressof(held), 0)[0]:
                ensure_context(index)
                if status := launch(config, function, addressof(held), 0)[0]:
                    raise BackendError(f"a CUDA kernel cannot be launched: {status.name}")

        return run
