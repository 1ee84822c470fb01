"""The product with a packed 4-bit weight: choosing and launching a kernel.

Small and middling batches are bound by memory, and decode as they multiply. Large ones are bound
by arithmetic: the weight is dequantized for the vendor's product.
"""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nybble.backends import Repeat
from nybble.backends.dequantized import is_aligned, matmul_dense, matmul_dequantized
from nybble.backends.gpu.blockwise.blocks import plain_scales, shift_of
from nybble.backends.gpu.four_bit import cuda
from nybble.backends.gpu.four_bit.codec import dequantize_4bit
from nybble.backends.gpu.four_bit.halves import halved_shape
from nybble.backends.gpu.four_bit.kernels import narrow_matmul, wide_matmul
from nybble.backends.gpu.four_bit.nibbles import byte_decoder, word_decoder
from nybble.backends.gpu.four_bit.padding import ROW_MULTIPLE, dequantize_padded
from nybble.backends.gpu.four_bit.tiles import OVERLAPPED, Tile, choose_tile
from nybble.backends.gpu.runtime import fallback, split_sum
from nybble.backends.gpu.runtime.launch import Launch, Target, float_operands, target_of
from nybble.backends.gpu.runtime.replay import allocating, replayed
from nybble.errors import BackendError
from nybble.formats.layouts import round_up
from nybble.formats.scales import Scales, block_count

_MIN_RUN = 32
_CUDA, _GLUON = "CUDA 4-bit", "Gluon 4-bit"


def _gluon() -> Any:
    """Gluon is experimental, so a Triton without it must be able to load the rest."""
    return importlib.import_module("nybble.backends.gpu.four_bit.overlapped")


def _run_length(in_features: int, blocksize: int) -> int:
    """Return the longest run, up to 64, that neither a row's end nor a block's ever cuts."""
    return min(64, blocksize, in_features & -in_features)


@functools.cache
def _fused_launch(
    target: Target,
    tile: Tile,
    splits: int,
    rows: int,
    columns: int,
    dtype: torch.dtype,
    quant_type: str,
    blocksize: int,
    nested_blocksize: int,
) -> Launch:
    run = _run_length(columns, blocksize)
    constants = {
        "N": rows,
        "K": columns,
        "RUN": run,
        "RUN_SHIFT": shift_of(blocksize // run),
        "TILE_M": tile.batch,
        "TILE_N": tile.rows,
        "RUNS": tile.runs,
        "STEPS": block_count(columns // run, tile.runs * splits),
        "SPLITS": splits,
        **float_operands(target, dtype),
    }
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if tile.kernel != "narrow":
        constants["DECODER"] = word_decoder(quant_type, dtype, target.has_ptx)
    if tile.kernel == "wide":
        return Launch(wide_matmul, options, HALVED=tile.is_halved, **constants)
    if tile.kernel == "overlapped":
        kernel = _gluon().overlapped_matmul
        constants = {name: constants[name] for name in kernel.arg_names if name in constants}
        return Launch(kernel, options, **constants, STAGES=tile.stages)
    return Launch(
        narrow_matmul,
        options,
        X_IS_DESCRIPTOR=tile.uses_descriptor,
        DECODER=byte_decoder(quant_type, dtype, target.has_ptx),
        GROUP_SHIFT=shift_of(nested_blocksize),
        **constants,
    )


@replayed
def fused_matmul(
    tile: Tile,
    splits: int,
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """Run one tile shape. Rows must be whole runs, `packed` aligned to 8 bytes and `x` to 16."""
    rows, columns = shape
    batch, device = out.numel() // rows, x.device
    is_narrow = tile.kernel == "narrow"
    if not is_narrow:
        # Decoding nested scales inside these kernels costs more than a pass of their own.
        scales = plain_scales(scales)
    block_sizes = scales.blocksize, scales.nested_blocksize
    launch = _fused_launch(
        target_of(device), tile, splits, rows, columns, x.dtype, quant_type, *block_sizes
    )
    run = _run_length(columns, scales.blocksize)
    inputs: Any = x
    if tile.is_halved:
        describe = _gluon().descriptor_of if tile.kernel == "overlapped" else TensorDescriptor
        inputs = describe(x, *halved_shape(batch, columns, tile.batch, tile.runs * run))
    elif tile.kernel == "wide":
        inputs = TensorDescriptor(x, [batch, columns], [columns, 1], [tile.batch, tile.runs * run])
    elif tile.uses_descriptor:
        by_runs = [columns // run, batch, run], [run, columns, 1], [tile.runs, tile.batch, run]
        inputs = TensorDescriptor(x, *by_runs)
    operands = packed, inputs, *(scales.tensors() if is_narrow else [scales.absmax])
    tiles = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    workspace = split_sum.workspace(tiles, splits, tile.batch * tile.rows, device)
    launch((tiles, splits, 1), *operands, bias, out, workspace, batch, split_sum.STAMP)


def matmul_4bit(
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    bias: Tensor | None,
    transpose: bool,
    out: Tensor,
) -> None:
    operand = packed, scales, quant_type, shape
    x = x.clone() if x.data_ptr() % 16 else x
    if transpose and (run := _cuda_kernel(x, *operand, bias)) is not None:
        run(x.data_ptr(), out.data_ptr())
        return
    if transpose and (choice := _fused_choice(x, packed, scales, shape)) is not None:
        if choice[0] != OVERLAPPED:
            fused_matmul(*choice, x, *operand, bias, out)
            return
        if fallback.try_gluon(_GLUON, fused_matmul, *choice, x, *operand, bias, out):
            return
    if is_aligned(shape) or not packed.numel():
        matmul_dequantized(dequantize_4bit, x, *operand, bias, transpose, out)
    else:
        weight = x.new_empty([round_up(size, ROW_MULTIPLE) for size in shape])
        dequantize_padded(*operand, weight)
        matmul_dense(x, weight.T if transpose else weight, bias, out)


def _cuda_kernel(
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    bias: Tensor | None,
) -> Callable[[int, int], None] | None:
    target = target_of(x.device)
    if (
        not target.is_hopper
        or _CUDA in fallback.unusable
        or not cuda.accepts(x, packed, scales, bias)
    ):
        return None
    batch = math.prod(x.shape[:-1])
    if (tile := cuda.choose_tile(target.multiprocessors, batch, *shape)) is None:
        return None
    try:
        return cuda.bind(tile, x, packed, scales, quant_type, shape, bias)
    except BackendError as error:
        fallback.give_up(_CUDA, error)
        return None


def _fused_choice(
    x: Tensor, packed: Tensor, scales: Scales, shape: Sequence[int]
) -> tuple[Tile, int] | None:
    rows, columns = shape
    run = _run_length(columns, scales.blocksize)
    if run < _MIN_RUN or packed.data_ptr() % 8:
        return None
    choice = choose_tile(target_of(x.device), x.dtype, x.numel() // columns, rows, columns)
    if choice and choice[0] == OVERLAPPED:
        return None if run < 64 or packed.data_ptr() % 16 or _GLUON in fallback.unusable else choice
    return choice


def _bind(x: Tensor, packed: Tensor, scales: Scales, *rest: Any) -> Repeat | None:
    """Repeat the kernel that `matmul_4bit` has just chosen; see `ops/shortcuts.py`."""
    quant_type, shape, bias, transpose, out = rest
    arguments = x, packed, scales, quant_type, shape, bias
    if transpose and (launch := _cuda_kernel(*arguments)) is not None:
        return allocating(launch, out)
    if transpose and (choice := _fused_choice(x, packed, scales, shape)) is not None:
        launch = vars(fused_matmul)["bind"](*choice, *arguments, out)
        return launch and allocating(launch, out)
    if not is_aligned(shape):
        return None
    return _bind_dequantized(x.dtype, packed, scales, quant_type, shape, transpose)


def _is_recast(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != x.dtype


def _bind_dequantized(
    dtype: torch.dtype,
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    transpose: bool,
) -> Repeat | None:
    pattern = torch.empty(shape, dtype=dtype, device="meta")
    dequantize = vars(dequantize_4bit)["bind"](packed, scales, quant_type, shape, dtype, pattern)
    address, (rows, columns) = packed.data_ptr(), shape

    def repeat(x: Tensor, bias: Tensor | None) -> Tensor:
        weight = x.new_empty(rows, columns)
        dequantize(address, weight.data_ptr())
        # This way takes a third less host time.
        if bias is None and x.dim() > 1 and not _is_recast(x):
            return torch.nn.functional.linear(x, weight) if transpose else x @ weight
        out = x.new_empty(*x.shape[:-1], rows if transpose else columns)
        matmul_dense(x, weight.T if transpose else weight, bias, out)
        return out

    return dequantize and repeat


vars(matmul_4bit)["bind"] = _bind
KERNELS = (matmul_4bit,)
