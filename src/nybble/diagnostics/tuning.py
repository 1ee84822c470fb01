"""Measuring which kernel is the fastest on a GPU, for each kind of product."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench

from nybble import ops
from nybble.backends.gpu.four_bit import tiles as four_bit
from nybble.backends.gpu.int8 import tiles as int8
from nybble.backends.gpu.runtime import choices
from nybble.backends.gpu.runtime.target import Target, target_of
from nybble.formats.weight import PackedWeight
from nybble.formats.weights import NF4, Int8
from nybble.ops.plans import forget_plans
from nybble.ops.selection import use_backend

SHAPES = ((4096, 4096), (14336, 4096))  # a small weight and a large one
BATCHES = (*choices.BATCHES, 4 * choices.BATCHES[-1])
_LIMIT = 1e-2  # of a row's relative error
_MARGIN = 0.97  # a rival must beat the usual kernel by more than a measurement's noise


class Finding(NamedTuple):
    key: str
    usual: float  # microseconds of the kernel that would be taken otherwise
    best: str | None  # None if that one is the fastest
    time: float
    wrong: list[str]  # the kernels that disagreed with the reference


def _rivals(family: str, target: Target, dtype: torch.dtype, batch: int) -> list[str]:
    """A tile far from the batch's size never wins, and each takes a second to compile."""
    if family == "int8":
        tiles = int8.candidates(target, dtype)
        return [
            x.name for x in tiles if x == int8.VENDOR or min(batch, 256) <= 2 * x.batch <= 8 * batch
        ]
    near = four_bit.tiles_for(target, dtype).values()
    names = [x.name for x in near if min(batch, 256) <= 2 * x.batch <= 2 * max(batch, 16)]
    return [four_bit.CUDA, four_bit.BATCHES, four_bit.WARPGROUPS, *names, four_bit.DEQUANTIZE]


def _microseconds(call: Callable[[], object]) -> float:
    return 1e3 * do_bench(call, warmup=2, rep=15, return_mode="median")


def findings(
    device: torch.device,
    shapes: Sequence[tuple[int, int]] = SHAPES,
    batches: Sequence[int] = BATCHES,
    timer: Callable[[Callable[[], object]], float] = _microseconds,
) -> Iterator[Finding]:
    generator, target = torch.Generator(device).manual_seed(0), target_of(device)
    dtype = torch.bfloat16 if target.capability >= 80 else torch.float16
    randn = functools.partial(torch.randn, generator=generator, device=device, dtype=dtype)
    for shape in shapes:
        for family, format in {"4-bit": NF4(64, 256), "int8": Int8(6.0)}.items():
            weight = format.quantize(randn(shape) / 64)
            for batch in batches:
                x = randn(batch, shape[1])
                x[0, ::1000] = 8.0  # outliers
                names = _rivals(family, target, dtype, batch)
                yield _compare(choices.key_of(family, batch, *shape), names, x, weight, timer)


def _compare(
    key: str, names: list[str], x: Tensor, weight: PackedWeight, timer: Callable[..., float]
) -> Finding:
    call, wrong, times = functools.partial(ops.linear, x, weight, None, True), [], {}
    with use_backend("reference"):
        expected = call().float()
    seen = set[str]()
    for name in (choices.USUAL, *names):
        forget_plans()
        with choices.trying(name), use_backend("triton"):
            if (plan := str(ops.linear.plan(*call.args))) in seen:
                continue
            seen.add(plan)
            if ((call() - expected).norm(dim=1) <= _LIMIT * expected.norm(dim=1)).all():
                times[name] = timer(call)
            else:
                wrong.append(name)
    forget_plans()
    usual = times.get(choices.USUAL, float("inf"))
    best = min(times, key=times.__getitem__, default=choices.USUAL)
    if best == choices.USUAL or times[best] > _MARGIN * usual:
        return Finding(key, usual, None, usual, wrong)
    return Finding(key, usual, best, times[best], wrong)
