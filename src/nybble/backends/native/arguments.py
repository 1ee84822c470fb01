"""Python's values as the C interface takes them."""

import functools

from torch import Tensor

from nybble.backends.batch import Batch, Coefficients, check_handled
from nybble.backends.native.declarations import enum, struct
from nybble.formats.four_bit import TABLES, encoding
from nybble.formats.scales import FLOAT_DTYPES, Scales

DTYPES = {dtype: enum("NybbleDtype")[str(dtype).removeprefix("torch.")] for dtype in FLOAT_DTYPES}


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


@functools.cache
def table_argument(quant_type: str) -> bytes:
    thresholds, codes = encoding(quant_type)
    return struct("NybbleTable4", values=TABLES[quant_type], thresholds=thresholds, codes=codes)


def batch_arguments(batch: Batch, coefficients: Coefficients) -> tuple[bytes, bytes, int]:
    rules, codecs = enum("NybbleRule"), enum("NybbleStorage", "NYBBLE_STATE_")
    check_handled("native", batch.rule, batch.codec, rules, codecs)
    update = struct(
        "NybbleUpdate",
        rule=rules[batch.rule.kernel],
        storage=codecs[batch.codec.name],
        param_dtype=DTYPES[batch.params[0].dtype],
        grad_dtype=DTYPES[batch.grads[0].dtype],
        slots=batch.slots,
        skip_zeros=bool(batch.skip_zeros),
        stochastic=bool(batch.streams),
        **coefficients._asdict(),
    )
    return update, batch.table, len(batch.params)
