"""Helpers under the names of `bitsandbytes.utils`."""

from nybble.formats.json_blob import pack_dict_to_tensor, unpack_tensor_to_dict
from nybble.formats.layouts import (
    INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING,
    LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING,
)
from nybble.utils.outliers import OutlierTracer, find_outlier_dims, outlier_hook
from nybble.utils.replace import replace_linear
from nybble.utils.system import execute_and_return, sync_gpu

__all__ = [
    "INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING",
    "LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING",
    "OutlierTracer",
    "execute_and_return",
    "find_outlier_dims",
    "outlier_hook",
    "pack_dict_to_tensor",
    "replace_linear",
    "sync_gpu",
    "unpack_tensor_to_dict",
]
