"""Quantizing and the products: which C function each kernel is, and with what arguments."""

from typing import Any, NamedTuple

import torch

from nybble.backends.centered import center_and_quantize
from nybble.backends.native.arguments import DTYPES, table_argument
from nybble.backends.native.library import LibraryFor
from nybble.backends.plan import Operand, Plan, Step, address_filler
from nybble.formats.scales import Scales
from nybble.formats.weight import PackedWeight


class Calls(NamedTuple):
    """Calling this adds a step to `plan`: the C function `name`, with addresses for operands."""

    plan: Plan
    library_for: LibraryFor

    def __call__(self, name: str, *args: Any) -> None:
        fill, library_for = address_filler(args), self.library_for

        def run(tensors: list[Any], addresses: list[int]) -> None:
            library_for(tensors[0]).call(name, *fill(addresses))

        self.plan.main.append(Step(f"{name} in C++", run))


def typed(floats: Operand | None) -> tuple[Operand | None, int]:
    return floats, 0 if floats is None else DTYPES[floats.dtype]


def four_bit_arguments(weight: PackedWeight) -> tuple[Any, ...]:
    return *Scales.of(weight), table_argument(weight.format.name)


def _sizes(x: Operand, out: Operand) -> tuple[int, int, int]:
    """Return the batch, and the numbers of inputs and outputs."""
    return out.shape[:-1].numel(), x.shape[-1], out.shape[-1]


def quantize_blockwise(
    call: Calls, values: Operand, code: Operand, blocksize: int, noise: Any, *results: Operand
) -> None:
    source, draws = (*typed(values), values.numel()), 0 if noise is None else noise.numel()
    call("quantize_blockwise", *source, code, blocksize, noise, draws, *results)


def quantize_centered(call: Calls, *args: Any) -> None:
    center_and_quantize(lambda _, *rest: quantize_blockwise(call, *rest), call.plan, *args)


def dequantize_blockwise(
    call: Calls, codes: Operand, scales: Scales, code: Operand, dtype: torch.dtype, out: Operand
) -> None:
    call("dequantize_blockwise", codes, codes.numel(), *scales, code, *typed(out))


def quantize_4bit(call: Calls, values: Operand, quant_type: str, *rest: Any) -> None:
    call("quantize_4bit", *typed(values), values.numel(), table_argument(quant_type), *rest)


def dequantize_4bit(call: Calls, weight: PackedWeight, dtype: torch.dtype, out: Operand) -> None:
    call("dequantize_4bit", weight.codes, out.numel(), *four_bit_arguments(weight), *typed(out))


def matmul_4bit(
    call: Calls, x: Operand, weight: PackedWeight, bias: Any, transpose: bool, out: Operand
) -> None:
    matrix = weight.codes, *four_bit_arguments(weight), transpose
    call("matmul_4bit", *typed(x), *_sizes(x, out), *matrix, *typed(bias), out)


def int8_quantize_rows(call: Calls, values: Operand, threshold: float, *results: Operand) -> None:
    sizes = values.shape[:-1].numel(), values.shape[-1]
    call("int8_quantize_rows", *typed(values), *sizes, threshold, *results)


def int8_matmul(call: Calls, a: Operand, b: Operand, out: Operand) -> None:
    matrices, (rows, inputs, outputs) = b.shape[:-2].numel(), _sizes(a, out)
    call("int8_matmul", a, b, matrices, rows // matrices, inputs, outputs, out)


def int8_linear(
    call: Calls, x: Operand, weight: Any, bias: Any, transpose: bool, out: Operand
) -> None:
    matrix = *weight.tensors, weight.format.threshold
    call("int8_linear", *typed(x), *_sizes(x, out), *matrix, *typed(bias), out)


SHARED = (
    *(quantize_blockwise, quantize_centered, dequantize_blockwise),
    *(quantize_4bit, dequantize_4bit, matmul_4bit),
    *(int8_quantize_rows, int8_matmul, int8_linear),
)
