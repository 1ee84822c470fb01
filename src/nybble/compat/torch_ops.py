"""`torch.ops.bitsandbytes`, with the schemas of bitsandbytes 0.50.2, on nybble's ops.

A namespace has one owner in a process, so only the stand-in calls `register`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from nybble import functional, ops
from nybble.compat import code_tables
from nybble.formats.four_bit import NESTED_BLOCKSIZE, as_storage
from nybble.formats.quant_state import QuantState
from nybble.formats.scales import Scales
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.four_bit import with_state

Function = TypeVar("Function", bound=Callable[..., Any])

_KERNELS: dict[str, Callable[..., Any]] = {}  # by schema


def _op(arguments: str, results: str, has_out: bool = False) -> Callable[[Function], Function]:
    def declare(kernel: Function) -> Function:
        def fill(*args: Any) -> None:
            kernel(*args)

        _KERNELS[f"{kernel.__name__}({arguments}) -> {results}"] = kernel
        if has_out:
            _KERNELS[f"{kernel.__name__}.out({arguments}, Tensor! out) -> ()"] = fill
        return kernel

    return declare


@functools.cache
def register() -> torch.library.Library:
    """Define the ops. They last as long as the result, which the cache keeps."""
    library = torch.library.Library("bitsandbytes", "DEF")
    for schema, kernel in _KERNELS.items():
        name = schema.partition("(")[0]
        library.define(schema)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        # nybble's ops take fake tensors, so a kernel also tells a compiler what it will return.
        fake = (lambda *_: None) if schema.endswith("-> ()") else kernel
        torch.library.register_fake(f"bitsandbytes::{name}", fake, lib=library)
    return library


@_op("Tensor A, Tensor code, int blocksize", "(Tensor, Tensor)")
def quantize_blockwise(A: Tensor, code: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    return ops.quantize_blockwise(A, code, blocksize, None)


@_op("Tensor A, Tensor absmax, Tensor code, int blocksize, ScalarType dtype", "Tensor", True)
def dequantize_blockwise(
    A: Tensor, absmax: Tensor, code: Tensor, blocksize: int, dtype: torch.dtype, out: Any = None
) -> Tensor:
    return ops.dequantize_blockwise(A, Scales(absmax, blocksize), code, dtype, out=(out,))


@_op("Tensor A, int blocksize, str quant_type, ScalarType quant_storage", "(Tensor, Tensor)")
def quantize_4bit(
    A: Tensor, blocksize: int, quant_type: str, quant_storage: torch.dtype
) -> tuple[Tensor, Tensor]:
    packed, absmax = ops.quantize_4bit(A, quant_type, blocksize)
    return as_storage(packed, quant_storage), absmax


def _weight(
    packed: Tensor, shape: Sequence[int], absmax: Tensor, blocksize: int, quant_type: str
) -> PackedWeight:
    return with_state(packed, QuantState(absmax, shape, None, blocksize, quant_type))


@_op(
    "Tensor A, Tensor absmax, int blocksize, str quant_type, int[] shape, ScalarType dtype",
    "Tensor",
    True,
)
def dequantize_4bit(
    A: Tensor,
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    return ops.dequantize(_weight(A, shape, absmax, blocksize, quant_type), dtype, out=(out,))


@_op("Tensor A, Tensor B, int[] shapeB, Tensor absmax, Tensor code, int blocksize", "Tensor", True)
def gemv_4bit(
    A: Tensor,
    B: Tensor,
    shapeB: Sequence[int],
    absmax: Tensor,
    code: Tensor,
    blocksize: int,
    out: Tensor | None = None,
) -> Tensor:
    code_tables.note(code)
    result = multiply_by_table(A, B, shapeB, absmax, code, blocksize)
    return result if out is None else out.copy_(result.view(out.shape))


def multiply_by_table(
    x: Tensor, packed: Tensor, shape: Sequence[int], absmax: Tensor, code: Tensor, blocksize: int
) -> Tensor:
    """Return `x @ W.T` for a weight whose format only the table `code` tells."""

    def product(name: str) -> Tensor:
        return ops.linear(x, _weight(packed, shape, absmax, blocksize, name), None, True)

    if (name := code_tables.quant_type_of(code)) is not None:
        return product(name)
    return torch.where(code[0] < 0, product("nf4"), product("fp4"))  # the device picks


@_op(
    "Tensor A, Tensor B, int[] shapeB, Tensor absmax, int blocksize, str quant_type, "
    "Tensor? bias=None, Tensor? absmax_8bit=None, Tensor? absmax_code=None, "
    "Tensor? absmax_offset=None",
    "Tensor",
)
def gemm_4bit(
    A: Tensor,
    B: Tensor,
    shapeB: Sequence[int],
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Tensor:
    if absmax_8bit is None:
        return ops.linear(A, _weight(B, shapeB, absmax, blocksize, quant_type), bias, True)
    inner = QuantState(absmax, code=absmax_code, blocksize=NESTED_BLOCKSIZE)
    state = QuantState(absmax_8bit, shapeB, None, blocksize, quant_type, None, absmax_offset, inner)
    return ops.linear(A, with_state(B, state), bias, True)


_op("Tensor A, float threshold=0.0", "(Tensor, Tensor, Tensor?)")(functional.int8_vectorwise_quant)
_op("Tensor A, Tensor stats", "Tensor")(functional.int8_vectorwise_dequant)
_op("Tensor A, Tensor B", "Tensor", True)(functional.int8_linear_matmul)


@_op("Tensor A, float threshold=0.0", "(Tensor, Tensor, Tensor, Tensor, Tensor?)")
def int8_double_quant(A: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
    return functional.int8_double_quant(A, threshold=threshold)


@_op(
    "Tensor A, Tensor row_stats, Tensor col_stats, ScalarType? dtype=None, Tensor? bias=None",
    "Tensor",
)
def int8_mm_dequant(
    A: Tensor, row_stats: Tensor, col_stats: Tensor, dtype: Any = None, bias: Tensor | None = None
) -> Tensor:
    return ops.int8_scale_product(A, row_stats, col_stats, bias, dtype or torch.float16)


@_op(
    "Tensor A, Tensor B, Tensor row_stats, Tensor col_stats, Tensor? bias=None, "
    "ScalarType? dtype=None",
    "Tensor",
)
def int8_scaled_mm(
    A: Tensor, B: Tensor, row_stats: Tensor, col_stats: Tensor, bias: Any = None, dtype: Any = None
) -> Tensor:
    return int8_mm_dequant(ops.int8_matmul(A, B), row_stats, col_stats, dtype, bias)


@_op(
    "Tensor A, Tensor CA, Tensor CB, Tensor SCA, Tensor SCB, Tensor? outlier_cols=None, "
    "Tensor? bias=None",
    "(Tensor, Tensor?)",
)
def int8_mixed_scaled_mm(
    A: Tensor,
    CA: Tensor,
    CB: Tensor,
    SCA: Tensor,
    SCB: Tensor,
    outlier_cols: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    product = int8_scaled_mm(CA, CB, SCA, SCB, bias, A.dtype)
    if outlier_cols is None:
        return product, A.new_empty(0)
    outliers = A.index_select(-1, outlier_cols)
    columns = (CB.index_select(1, outlier_cols) * (SCB[:, None] / 127)).to(A.dtype)
    return product + outliers @ columns.T, outliers


@_op(
    "str optimizer_name, Tensor(a0!) g, Tensor(a1!) p, Tensor(a2!) state1, Tensor(a3!)? state2, "
    "Tensor(a4!)? unorm_vec, float max_unorm, float param_norm, float beta1, float beta2, "
    "float beta3, float alpha, float eps, float weight_decay, int step, float lr, "
    "float gnorm_scale, bool skip_zeros=False",
    "()",
)
def optimizer_update_32bit(
    name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    unorm_vec: Tensor | None,
    max_unorm: float,
    param_norm: float,
    *rest: Any,
) -> None:
    # nybble's limit is a share of the norm that `p` really has.
    if max_unorm > 0 and (norm := torch.linalg.vector_norm(p, dtype=torch.float32).item()) > 0:
        max_unorm *= param_norm / norm
    names = "beta1 beta2 beta3 alpha eps weight_decay step lr gnorm_scale skip_zeros".split()  # noqa: SIM905
    settings = dict(zip(names, rest, strict=False))
    functional.optimizer_update_32bit(
        name, g, p, state1, state2=state2, unorm_vec=unorm_vec, max_unorm=max_unorm, **settings
    )


_op(
    "str optimizer_name, Tensor(a0!) g, Tensor(a1!) p, Tensor(a2!) state1, Tensor(a3!)? state2, "
    "float beta1, float beta2, float beta3, float alpha, float eps, int step, float lr, "
    "Tensor(a4!) qmap1, Tensor(a5!)? qmap2, Tensor(a6!) absmax1, Tensor(a7!)? absmax2, "
    "float weight_decay, float gnorm_scale, bool skip_zeros=False",
    "()",
)(functional.optimizer_update_8bit_blockwise)
