"""The cross entropy and its gradient. A program reads its row twice, the second time from cache."""

from typing import Any

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import store_rounded
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.gpu.training.between import load_floats
from nybble.backends.plan import Operand, Plan

_VALUES = 8192


@triton.jit
def _logits(
    scores: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the logits, and their derivatives."""
    logits, slopes = scores * scale, scale
    if CAPS:
        bent = 2 * tl.sigmoid(2 * logits) - 1  # tanh
        logits, slopes = cap * bent, scale * cap * (1 - bent * bent)
    return logits, slopes


@triton.jit
def _cross_entropy(
    scores: tl.tensor,
    targets: tl.tensor,
    ignored: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    gain: tl.tensor,
    losses: tl.tensor,
    CLASSES: tl.constexpr,
    CAPS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores += row * CLASSES
    target = tl.load(targets + row)
    # The largest logit is kept finite, so that a run of minus infinity gives no NaN.
    top = tl.full((), -3e38, tl.float32)
    total = tl.zeros((), tl.float32)
    picked = tl.zeros((VALUES,), tl.float32)
    for start in range(0, CLASSES, VALUES):
        k = start + tl.arange(0, VALUES)
        logits, _ = _logits(load_floats(scores + k, k < CLASSES), scale, cap, CAPS)
        logits = tl.where(k < CLASSES, logits, float("-inf"))
        higher = tl.maximum(top, tl.max(logits))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher))
        top, picked = higher, tl.where(k == target, logits, picked)

    total = tl.where((target >= 0) & (target < CLASSES), total, float("nan"))
    counts, factor = target != ignored, tl.load(gain)
    tl.store(losses + row, tl.where(counts, tl.log(total) + (top - tl.sum(picked)), 0.0))
    for start in range(0, CLASSES, VALUES):
        k = start + tl.arange(0, VALUES)
        logits, slopes = _logits(load_floats(scores + k, k < CLASSES), scale, cap, CAPS)
        excess = tl.exp(logits - top) / total - tl.where(k == target, 1.0, 0.0)
        store_rounded(scores + k, tl.where(counts, excess * slopes * factor, 0.0), k < CLASSES)


def cross_entropy(plan: Plan, scores: Operand, targets: Operand, ignored: int, *rest: Any) -> None:
    (scale, cap, gain, losses), (rows, classes) = rest, scores.shape
    arguments = scores, targets, ignored, float(scale), float(cap), gain, losses
    settings = {"CLASSES": classes, "CAPS": cap != 0, "VALUES": _VALUES, "num_warps": 16}
    plan.main.append(launch(plan, _cross_entropy, rows, *arguments, **settings))
