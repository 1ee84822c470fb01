"""The main kernels at a real size: whether each is right, and how fast it is beside PyTorch."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble import ops
from nybble.backends.plan import map_tensors
from nybble.formats.weights import NF4
from nybble.internals.pytorch import integer_product
from nybble.ops.selection import use_backend
from nybble.optim import AdamW8bit

Call = Callable[[], Any]

BATCHES = 1, 4, 16, 64, 128
# Products take turns with copies of their weight, so that none comes from a cache.
_WORKING_SET, _MOST_COPIES = 128 << 20, 16
_SECONDS_A_TURN, _TURNS = 0.02, 3
_LIMITS = {torch.float32: 2e-4, torch.bfloat16: 1e-2}


class Work(NamedTuple):
    ours: Sequence[Call]
    baseline: str
    theirs: Sequence[Call]
    expected: Tensor  # of our first call
    limit: float = 0.0  # of its relative error


def measure_speeds(device: torch.device, rows: int, columns: int) -> Iterator[dict[str, Any]]:
    """Yield a JSON-ready row for each kind of work. Times are microseconds, the host's included."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    matrix = torch.randn(rows, columns, dtype=dtype, device=device)
    works: dict[str, Callable[[Tensor], Work]]
    works = {f"NF4 product, batch {batch}": partial(_product, batch, True) for batch in BATCHES}
    works["NF4 input gradient, batch 16"] = partial(_product, 16, False)
    works |= {"quantize NF4": _quantize, "dequantize NF4": _dequantize}
    works |= {"int8 product, batch 256": _int8_product, "AdamW8bit step": _step}
    for name, prepare in works.items():
        try:
            row = _measure(prepare(matrix), device)
        except RuntimeError as error:  # the other rows still tell something
            row = {"fault": f"{type(error).__name__}: {error}"}
        yield {"work": name, **row}


def _copies(item: Any, size: int) -> list[Any]:
    count = min(-(-_WORKING_SET // size), _MOST_COPIES)
    return [map_tensors(torch.clone, item) for _ in range(count)]


def _product(batch: int, transpose: bool, matrix: Tensor) -> Work:
    weight = NF4().quantize(matrix)
    with use_backend("reference"):
        decoded = ops.dequantize(weight, matrix.dtype)
    x = matrix.new_empty(batch, matrix.shape[transpose]).normal_()
    dense = torch.nn.functional.linear if transpose else torch.matmul
    copies = _copies(weight, weight.codes.nbytes)
    ours = [partial(ops.linear, x, copy, None, transpose) for copy in copies]
    theirs = [partial(dense, x, copy) for copy in _copies(decoded, decoded.nbytes)]
    baseline = f"{str(x.dtype).removeprefix('torch.')} product"
    return Work(ours, baseline, theirs, theirs[0](), _LIMITS[x.dtype])


def _quantize(matrix: Tensor) -> Work:
    # PyTorch's own division need not be exact on a GPU.
    with use_backend("reference"):
        expected = ops.quantize_4bit(matrix.cpu(), "nf4", 64)[0]
    return Work([lambda: ops.quantize_4bit(matrix, "nf4", 64)[0]], "copy", [matrix.clone], expected)


def _dequantize(matrix: Tensor) -> Work:
    call = partial(ops.dequantize, NF4().quantize(matrix), matrix.dtype)
    with use_backend("reference"):
        return Work([call], "copy", [matrix.clone], call())


def _int8_product(matrix: Tensor) -> Work:
    b = torch.randint_like(matrix, -127, 128, dtype=torch.int8)
    a = b.new_empty(256, b.shape[1]).random_(-127, 128)
    theirs = partial(integer_product, a, b.T)
    return Work([partial(ops.int8_matmul, a, b)], "int8 product", [theirs], theirs())


def _step(matrix: Tensor) -> Work:
    """Both take their first step from zero, which does not depend on how the state is stored."""
    grad = matrix.float()

    def stepper(optimizer: Callable[..., torch.optim.Optimizer]) -> Call:
        param = torch.nn.Parameter(torch.zeros_like(grad))
        param.grad, step = grad, optimizer([param]).step
        return lambda: (step(), param.detach())[1]

    theirs = stepper(partial(torch.optim.AdamW, fused=True))
    return Work([stepper(AdamW8bit)], "fused AdamW", [theirs], theirs().clone(), 1e-4)


def _measure(work: Work, device: torch.device) -> dict[str, Any]:
    result, expected = (item.cpu().float() for item in (work.ours[0](), work.expected))
    error = float((result - expected).norm() / expected.norm())
    if not error <= work.limit:
        return {"fault": f"differs from PyTorch by {error:.1e} (the limit is {work.limit:.0e})"}
    turns = [[_time(calls, device) for calls in (work.ours, work.theirs)] for _ in range(_TURNS)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    return {"nybble": ours, "baseline": work.baseline, "pytorch": theirs, "error": error}


def _time(calls: Sequence[Call], device: torch.device) -> float:
    wait = partial(torch.get_device_module(device).synchronize, device)
    wait()
    start = time.perf_counter()
    for count, call in enumerate(itertools.cycle(calls), 1):  # noqa: B007
        call()
        if time.perf_counter() - start > _SECONDS_A_TURN:
            break
    wait()
    return (time.perf_counter() - start) / count * 1e6
