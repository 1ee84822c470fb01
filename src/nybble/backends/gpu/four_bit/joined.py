"""Products with several 4-bit weights that read the same input."""

from collections.abc import Sequence
from typing import Any

from nybble.backends import dequantized
from nybble.backends.gpu.decoder.between import add_and_norm
from nybble.backends.gpu.four_bit import cuda
from nybble.backends.gpu.four_bit.codec import dequantize_joined
from nybble.backends.gpu.four_bit.product import is_four_bit, ways_for
from nybble.backends.gpu.four_bit.tiles import CUDA
from nybble.backends.gpu.runtime.fallback import attempt
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Operand, Plan
from nybble.backends.reference import HELPERS
from nybble.formats.weight import PackedWeight

_MAX_FUSED_BATCH = 256  # beyond it, one dequantizing launch and one product are the fastest


def joined_linear(
    plan: Plan, x: Operand, weights: Sequence[PackedWeight], transpose: bool, out: Operand
) -> None:
    is_plain = all(is_four_bit(item) and dequantized.is_aligned(item.shape) for item in weights)
    if not is_plain or (transpose and x.shape[0] <= _MAX_FUSED_BATCH):
        HELPERS["joined_linear"](plan, x, weights, transpose, out)
        return
    shape = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
    dequantize_joined(plan, weights, matrix := plan.temporary(shape, x.dtype))
    dequantized.multiply(plan, x, matrix, None, transpose, out)


def project(
    plan: Plan, x: Operand, weights: Sequence[PackedWeight], biases: Any, *rest: Any
) -> None:
    extras, target, out = cuda.Extras(*rest[:-1]), target_of(plan.device), rest[-1]
    ways = (ways_for(plan.device, x.dtype, x.shape[:-1].numel(), *item.shape) for item in weights)
    is_small, is_gated = all(first == CUDA for first, *_ in ways), extras.activation is not None
    tile = cuda.tile_for(target, x, weights, biases, is_gated) if is_small else None
    if not (tile and attempt("CUDA 4-bit", _fused, plan, tile, x, weights, biases, extras, out)):
        HELPERS["project"](plan, x, weights, biases, *rest)


def _fused(plan: Plan, tile: cuda.Tile, x: Operand, weights: Any, biases: Any, *rest: Any) -> None:
    extras, out = rest
    if extras.norm is not None and not cuda.can_norm(tile, extras.norm, extras.offset):
        copy, normed = (plan.temporary(x.shape, x.dtype) for _ in range(2))
        add_and_norm(plan, x, None, 1.0, None, *extras[:3], copy, normed)
        x, extras = normed, extras._replace(norm=None)
    cuda.project(plan, tile, x, weights, biases, extras, out)
