"""The grouped product: one call for a 4-bit stack, and the plain products for any other."""

from typing import Any

from nybble.backends.native.bindings import Calls, four_bit_arguments, typed
from nybble.backends.plan import Operand
from nybble.backends.reference import HELPERS
from nybble.formats.scales import Scales
from nybble.formats.weight import PackedWeight


def grouped_linear(call: Calls, x: Operand, weight: PackedWeight, *rest: Any) -> None:
    (bias, choices, transpose, out), (experts, rows, columns) = rest, weight.shape
    is_four_bit = weight.format.product_kernel(transpose) == "matmul_4bit"
    if not is_four_bit or rows * columns % Scales.of(weight).blocksize:
        HELPERS["grouped_linear"](call.plan, x, weight, *rest)
        return
    routing = choices, choices.numel(), choices.shape[1] // x.shape[1], experts
    stack = x.shape[-1], out.shape[-1], weight.codes, *four_bit_arguments(weight), transpose
    call("grouped_matmul_4bit", *typed(x), *routing, *stack, *typed(bias), out)
