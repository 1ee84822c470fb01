"""The functions of bitsandbytes' C library that other libraries call, on nybble's kernels.

They are ctypes functions of addresses. As with bitsandbytes' builds, those are addresses on the
current GPU if PyTorch has one, and otherwise in the host's memory.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from ctypes import c_int, c_void_p
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from nybble.compat import code_tables, torch_ops
from nybble.formats.codebooks import CODE_SIZE
from nybble.formats.four_bit import QUANT_TYPES, packed_size
from nybble.formats.scales import block_count, check_blocksize
from nybble.internals.pytorch import not_compiled, stream_finder

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_has_gpu = functools.cache(torch.cuda.is_available)


def get_ptr(A: Tensor | None) -> c_void_p | None:
    """Return the address of `A`, or None for None. This is `bitsandbytes.functional.get_ptr`."""
    if A is None:
        return None
    code_tables.note(A)
    return c_void_p(A.data_ptr())


def _tensor(address: int | None, count: int, dtype: torch.dtype) -> Tensor:
    if not address:
        raise ValueError(f"a null pointer was given for {count} values of {dtype}")
    return _view(address, count, dtype, torch.cuda.current_device() if _has_gpu() else None)


# A view owns no memory, and the same addresses come again at every step.
@functools.lru_cache(maxsize=8192)
@torch.inference_mode(False)
def _view(address: int, count: int, dtype: torch.dtype, gpu: int | None) -> Tensor:
    size = count * dtype.itemsize
    if gpu is None:
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
    layout = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    memory = SimpleNamespace(__cuda_array_interface__=layout)
    view = torch.as_tensor(memory, device=torch.device("cuda", gpu))
    if view.data_ptr() != address:
        raise ValueError(f"the address {address:#x} is not on the current device, cuda:{gpu}")
    return view.view(dtype)


def _scales(address: int, count: int, blocksize: int) -> Tensor:
    check_blocksize(blocksize)
    return _tensor(address, block_count(count, blocksize), torch.float32)


def _on_stream(handle: int | None) -> contextlib.AbstractContextManager[Any]:
    if not _has_gpu():
        return contextlib.nullcontext()
    index = torch.cuda.current_device()
    if (handle or 0) == stream_finder(index)(index):
        return contextlib.nullcontext()
    stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
    return torch.cuda.stream(stream)


def _c_function(body: Callable[..., None], *argtypes: Any) -> Any:
    """Return a ctypes function of `argtypes` and a stream, which raises what `body` raises."""
    pending = threading.local()

    # ctypes would print an exception and go on, with the result unwritten.
    def run(*args: Any) -> None:
        try:
            with _on_stream(args[-1]):
                body(*args[:-1])
        except BaseException as error:
            pending.error = error

    def raise_pending(result: Any, *_: Any) -> Any:
        if (error := vars(pending).pop("error", None)) is not None:
            raise error
        return result

    function: Any = ctypes.CFUNCTYPE(None, *argtypes, c_void_p)(not_compiled(run))
    function.errcheck = raise_pending
    return function


def _dequantize(dtype: torch.dtype, quant_type: str | None) -> Any:
    def body(code: int, codes: int, absmax: int, out: int, blocksize: int, count: int) -> None:
        if count < 0:
            raise ValueError(f"the number of values must fit in a C int, got {count}")
        if count == 0:
            return
        scales, values = _scales(absmax, count, blocksize), _tensor(out, count, dtype)
        if quant_type is None:
            stored = _tensor(codes, count, torch.uint8)
            table = _tensor(code, CODE_SIZE, torch.float32)
            torch_ops.dequantize_blockwise(stored, scales, table, blocksize, dtype, values)
        else:
            stored = _tensor(codes, packed_size(count), torch.uint8)
            torch_ops.dequantize_4bit(stored, scales, blocksize, quant_type, [count], dtype, values)

    return _c_function(body, *[c_void_p] * 4, c_int, c_int)


def _product(dtype: torch.dtype) -> Any:
    def body(outputs: int, batch: int, inputs: int, *rest: int) -> None:
        x, packed, absmax, code, out, *_strides, blocksize = rest
        if batch != 1 or min(outputs, inputs) < 1:
            raise ValueError(f"n must be 1, and m and k positive; got {batch}, {outputs}, {inputs}")
        result = torch_ops.multiply_by_table(
            _tensor(x, inputs, dtype),
            _tensor(packed, packed_size(outputs * inputs), torch.uint8),
            (outputs, inputs),
            _scales(absmax, outputs * inputs, blocksize),
            _tensor(code, 16, torch.float32),
            blocksize,
        )
        _tensor(out, outputs, dtype).copy_(result)

    return _c_function(body, *[c_int] * 3, *[c_void_p] * 5, *[c_int] * 4)


class Library:
    """What `bitsandbytes.functional.lib` and `bitsandbytes.cextension.lib` are."""

    def __init__(self) -> None:
        for name, dtype in _DTYPES.items():
            setattr(self, f"cdequantize_blockwise_{name}", _dequantize(dtype, None))
            for kind in QUANT_TYPES:
                setattr(self, f"cdequantize_blockwise_{name}_{kind}", _dequantize(dtype, kind))
            setattr(self, f"cgemm_4bit_inference_naive_{name}", _product(dtype))

    @property
    def compiled_with_cuda(self) -> bool:
        return _has_gpu()


lib = Library()
