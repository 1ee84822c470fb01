"""Python's values as the C interface takes them."""

import ctypes
import functools
from ctypes import c_float, c_int32
from typing import Any

import torch
from torch import Tensor

from nybble.backends.batch import Batch, Coefficients, check_handled
from nybble.formats.four_bit import TABLES, encoding
from nybble.formats.scales import Scales

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_RULES = "adam", "ademamix", "momentum", "rmsprop", "lion"
_CODECS = "float", "blockwise", "per_tensor"


def pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def bias_arguments(bias: Tensor | None) -> tuple[int | None, int]:
    return (None, 0) if bias is None else (bias.data_ptr(), DTYPES[bias.dtype])


def scale_arguments(scales: Scales) -> tuple[int | None, ...]:
    absmax, blocksize, nested_absmax, nested_code, nested_offset, nested_blocksize = scales
    if nested_absmax is None:
        return absmax.data_ptr(), blocksize, None, None, None, 0
    nested = nested_absmax.data_ptr(), pointer(nested_code), pointer(nested_offset)
    return absmax.data_ptr(), blocksize, *nested, nested_blocksize


class _Table4(ctypes.Structure):
    _fields_ = (("values", c_float * 16), ("thresholds", c_float * 15), ("codes", c_int32 * 16))


@functools.cache
def table_argument(quant_type: str) -> Any:
    return ctypes.pointer(_Table4(TABLES[quant_type], *encoding(quant_type)))


class _Update(ctypes.Structure):
    _fields_ = (("choices", c_int32 * 7), ("coefficients", c_float * len(Coefficients._fields)))


def batch_arguments(batch: Batch, coefficients: Coefficients) -> tuple[Any, Any, int]:
    check_handled("native", batch.rule, batch.codec, _RULES, _CODECS)
    choices = (
        *(_RULES.index(batch.rule.kernel), _CODECS.index(batch.codec.name)),
        *(DTYPES[batch.params[0].dtype], DTYPES[batch.grads[0].dtype]),
        *(batch.slots, batch.skip_zeros, bool(batch.streams)),
    )
    return ctypes.pointer(_Update(choices, tuple(coefficients))), batch.table, len(batch.params)
