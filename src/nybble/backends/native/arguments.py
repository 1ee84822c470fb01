"""Python's values as the C interface takes them."""

import functools

from torch import Tensor

from nybble.backends.batch import Batch, Coefficients, check_handled, is_live
from nybble.backends.native.declarations import enum, struct
from nybble.formats.four_bit import TABLES, encoding
from nybble.formats.scales import FLOAT_DTYPES

DTYPES = {dtype: enum("NybbleDtype")[str(dtype).removeprefix("torch.")] for dtype in FLOAT_DTYPES}


def pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


@functools.cache
def table_argument(quant_type: str) -> bytes:
    thresholds, codes = encoding(quant_type)
    return struct("NybbleTable4", values=TABLES[quant_type], thresholds=thresholds, codes=codes)


def batch_arguments(
    batch: Batch, coefficients: Coefficients, controls: Tensor | None
) -> tuple[bytes, bytes, int, int | None]:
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
        stochastic=batch.is_stochastic,
        live=is_live(controls),
        **coefficients._asdict(),
    )
    return update, batch.table, len(batch.params), pointer(controls)
