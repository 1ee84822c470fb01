"""Planning `fp8_matmul.cu`, which decodes 4-bit weights to FP8 as it multiplies."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch

from nybble.backends.gpu.four_bit import cuda, readers
from nybble.backends.gpu.runtime.cuda import Kernel
from nybble.backends.gpu.runtime.target import Target, target_of
from nybble.backends.plan import Operand, Plan, Step
from nybble.formats.four_bit import TABLES
from nybble.formats.layouts import round_up
from nybble.formats.scales import Scales, block_count
from nybble.formats.weight import PackedWeight

NAME = "fp8_matmul"
_THREADS, _ROWS, _BATCH, _STEP, _CLUSTER = 256, 128, 256, 256, 2
_MAX_BATCH = 3072  # beyond it, the vendor's product repays a pass that recodes the weight
_SHARED_BYTES = 3 * _BATCH * _STEP + 64 * _THREADS + 4096


def accepts(target: Target, x: Operand, weights: Sequence[PackedWeight], out: Operand) -> bool:
    columns, heights = x.shape[1], [weight.shape[0] for weight in weights]
    return (
        target.is_hopper
        and not target.is_stand_in
        and all(cuda.accepts(target, x, weight, None) for weight in weights)
        and all(rows >= _ROWS and rows % 4 == 0 for rows in heights)
        and columns % _STEP == out.data_ptr() % 16 == 0
        and max(heights) * columns <= cuda.MAX_WEIGHTS
        and columns <= cuda.MAX_COLUMNS
    )


def pays(target: Target, batch: int, outputs: int) -> bool:
    """It does not split K, so a small product would leave most of the GPU idle."""
    blocks = block_count(batch, _BATCH) * block_count(outputs, _ROWS)
    return 4 * blocks >= target.multiprocessors and batch <= _MAX_BATCH


@functools.cache
def _kernels(device: torch.device, dtype: torch.dtype, **macros: int) -> tuple[Kernel, Kernel]:
    code = cuda.compile_kernel(NAME, target_of(device), dtype, macros, "hopper.cuh")
    rounding = Kernel(device, code, "round_inputs", _THREADS, 0)
    return rounding, Kernel(device, code, NAME, _THREADS, _SHARED_BYTES)


def matmul(plan: Plan, x: Operand, weights: Sequence[PackedWeight], out: Operand) -> None:
    (batch, columns), is_nested = x.shape, Scales.of(weights[0]).nested_absmax is not None
    macros = {"NESTED": is_nested, "COLUMNS": columns, "PARTS": len(weights)}
    rounding, product = _kernels(plan.device, x.dtype, **macros)
    inputs = round_up(batch, _BATCH)
    row_tiles = round_up(sum(block_count(item.shape[0], _ROWS) for item in weights), _CLUSTER)
    rounded = plan.scratch((inputs, columns), torch.int8), plan.scratch((inputs,), torch.float32)
    sizes = batch, out.shape[1], row_tiles
    numbers = struct.pack("3I16f4x", *sizes, *TABLES[weights[0].format.name])
    fields: Any = x, *rounded, out, numbers, *readers.part_fields(weights, [None] * len(weights))
    pairs, blocks = block_count(batch, 2), inputs // _BATCH * row_tiles
    plan.prologue.append(Step("round_inputs in CUDA", rounding.launcher(pairs, fields)))
    plan.main.append(Step(f"{NAME} in CUDA (grid {blocks})", product.launcher(blocks, fields)))
