"""A few small calls for each op, whose results a backend must share with the reference."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nybble import functional, ops
from nybble.backends.batch import CONTROLS, MEASURED_MAXIMA, NEW_MAXIMA, Batch, Coefficients
from nybble.backends.plan import map_tensors
from nybble.formats.state.codecs import BLOCKWISE, FLOAT, PER_TENSOR
from nybble.formats.state.rules import RULES
from nybble.formats.weight import FORMATS
from nybble.ops.op import RegisteredOp
from nybble.ops.selection import use_backend

Probe = tuple[RegisteredOp, tuple[Any, ...], float]  # with the relative error that it may have

_LIKE_OTHERS = "trellis2", "trellis5", "trellis6"  # in their kernels, which take time to compile
_PRODUCT_ERROR = {torch.float32: 2e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def probes() -> Iterator[Probe]:
    """Yield calls on CPU tensors. Run this under the reference backend."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    for family in (_blockwise, _weights, _int8, _optimizer, _decoder, _training, _toolkit):
        yield from family(randn)


def _blockwise(randn: Callable[..., Tensor]) -> Iterator[Probe]:
    weight, code = randn(70, 192), functional.create_dynamic_map()
    yield ops.quantize_blockwise, (weight, code, 256, None), 0.0
    # Whole numbers, whose mean is exact on devices without float64 too.
    yield ops.quantize_centered, ((randn(1024) * 99).abs().round(), code, 256), 0.0
    codes, state = functional.quantize_blockwise(weight, blocksize=256, nested=True)
    yield ops.dequantize_blockwise, (codes, state.scales(), code, torch.float32), 1e-6
    yield ops.quantize_unscaled, (weight / 4, code), 0.0
    yield ops.dequantize_unscaled, (codes, code), 0.0


def _weights(randn: Callable[..., Tensor]) -> Iterator[Probe]:
    values = randn(70, 192)
    for quant_type, dtype in ("nf4", torch.bfloat16), ("fp4", torch.float32):
        yield ops.quantize_4bit, (values.to(dtype), quant_type, 64), 0.0
    formats = [cls for name, cls in FORMATS.items() if name not in _LIKE_OTHERS]
    for cls, (dtype, limit) in itertools.product(formats, _PRODUCT_ERROR.items()):
        weight = cls.from_options(64, dtype != torch.float32, 6.0).quantize(values)
        yield ops.dequantize, (weight, torch.float32), 1e-6
        for batch in (1, 40):
            x = (randn(batch, 192) * 2).to(dtype)  # so that some entries are outliers for int8
            yield ops.linear, (x, weight, randn(70), True), limit
        yield ops.linear, (randn(3, 70).to(dtype), weight, None, False), limit
        stack = weight.format.reshape(weight._replace(format=weight.format.exact()), (5, 14, 192))
        routed = randn(3, 1, 192).to(dtype), stack, randn(5, 14), randn(3, 5).topk(2).indices
        yield ops.grouped_linear, (*routed, True), limit
    x, norm = randn(2, 256).bfloat16(), (randn(256).bfloat16(), 1e-6, 0.0)
    pair = tuple(FORMATS["nf4"].from_options(64, True, 0.0).quantize(randn(32, 256)) for _ in "gu")
    yield ops.project, (x, pair, (None, None), *norm, "silu", None, 1.0), 2e-2
    yield ops.joined_linear, (randn(3, 64), pair, False), _PRODUCT_ERROR[torch.float32]


def _int8(randn: Callable[..., Tensor]) -> Iterator[Probe]:
    x = randn(20, 512) * 2  # so that a few dozen entries are outliers
    weight, scales, _ = ops.int8_quantize_rows(randn(70, 512), 0.0)
    codes, absmax, _ = ops.int8_quantize_rows(x, 6.0)
    yield ops.int8_quantize_rows, (x, 6.0), 0.0
    yield ops.int8_absmax, (x, 6.0), 0.0
    yield ops.int8_quantize_both_ways, (x, *ops.int8_absmax(x, 6.0), 6.0), 0.0
    yield ops.int8_matmul, (codes, weight), 0.0
    product = ops.int8_matmul(codes, weight)
    yield ops.int8_scale_product, (product, absmax, scales, None, torch.float32), 1e-6


def _optimizer(randn: Callable[..., Tensor]) -> Iterator[Probe]:
    coefficients = Coefficients(0.5, 2.0, 0.1, 0.9, 1e-3, 0.9, 0.1, 0.8, 0.2, 0.7, 0.3)
    counts = (5000, 300)
    for rule, codec, slots in [
        ("adam", BLOCKWISE, 2),
        ("lion", PER_TENSOR, 1),
        ("rmsprop", FLOAT, 3),
    ]:
        states: list[list[Tensor]] = [[], [], []]
        scales: list[list[Tensor]] = [[], [], []]
        for slot, count in itertools.product(range(slots), counts):
            values = randn(count).abs()
            states[slot].append(values if codec == FLOAT else (values * 50).byte())
            if codec.is_quantized:
                scales[slot].append(randn(codec.scale_count(count)).abs())
        params, grads = ([randn(count) for count in counts] for _ in range(2))
        batch = Batch(RULES[rule], codec, params, grads, states, scales)
        controls = randn(CONTROLS, len(counts)).abs()
        yield ops.optimizer_measure, (batch, coefficients, controls), 1e-5
        measures = ops.optimizer_measure(batch, coefficients, controls)
        controls = torch.cat([controls[:NEW_MAXIMA], measures[MEASURED_MAXIMA:]])
        # A few 8-bit codes may fall on the other side of a midpoint.
        limit = 1e-5 if codec == FLOAT else 3e-4
        yield ops.optimizer_step, (batch, coefficients, controls), limit


def _decoder(randn: Callable[..., Tensor]) -> Iterator[Probe]:
    x, queries, norms = randn(3, 96), randn(2, 1, 4, 32), (randn(32), randn(32), 1e-6, 1.0)
    cache = randn(2, 2, 80, 32), randn(2, 2, 80, 32), None, x.new_tensor([70, 3], dtype=torch.int32)
    new = randn(2, 1, 2, 32), randn(2, 1, 2, 32)
    yield ops.add_and_norm, (x, randn(96), 0.5, randn(3, 96), randn(96), 1e-6, 1.0), 1e-5
    yield ops.route, (x, randn(20, 96) / 8, randn(20), 4, True), 1e-5
    yield ops.add_experts, (randn(3, 4, 96), randn(3, 4)), 1e-5
    yield ops.gated, (x, randn(3, 96), "silu"), 1e-5
    yield ops.rotate_and_store, (queries, *new, *cache, randn(80, 2, 16), *norms), 1e-5
    yield ops.attend, (queries, *cache, 0.2, 50, 30.0, randn(queries.shape[2])), 1e-5
    turning = randn(80, 2, 16), *norms
    yield ops.store_and_attend, (randn(2, 1, 8, 32), *cache, *turning, 0.2, 0, 0.0, None), 1e-5


def _training(randn: Callable[..., Tensor]) -> Iterator[Probe]:
    x, norm, angles = randn(3, 96), (randn(96), 1e-6, 1.0), (randn(1, 3, 24), randn(1, 3, 24))
    yield ops.rms_norm, (x, *norm, torch.float32), 1e-5
    yield ops.rms_norm_backward, (x, *norm, randn(3, 96)), 1e-5
    yield ops.gated_backward, (x, "silu", randn(3, 48)), 1e-5
    yield ops.rotate, (randn(2, 3, 8, 32), 2, *angles), 1e-5
    yield ops.rotate_backward, (*(randn(2, 3, heads, 32) for heads in (4, 2, 2)), *angles), 1e-5
    downs, ups, dropped = (randn(2, 96), randn(3, 96)), (randn(4, 2), randn(6, 3)), randn(3, 96) > 0
    adapters = downs, ups, (None, dropped), (0, 5), (2.0, 0.5)
    half, low, grad = (randn(3, size).half() for size in (96, 5, 11))
    yield ops.add_adapters, (half, grad.clone(), *adapters, False), 2e-3
    yield ops.adapter_gradients, (half, low, grad, low.flip(0), *adapters), 2e-3
    targets = x.new_tensor([5, -100, 95], dtype=torch.int64)
    yield ops.cross_entropy, (randn(3, 96), targets, -100, 0.5, 3.0, randn(1)), 1e-5
    # A few codes may fall on the other side of a midpoint.
    weight = FORMATS["nf4"].from_options(32, False, 0.0).quantize(randn(48, 96))
    yield ops.recode_4bit, ((weight,), False, True), 2e-3
    yield ops.fp8_linear_4bit, (x, (weight,), True), 1e-2
    yield ops.fp8_linear, (x, *ops.recode_4bit((weight,), True, False), False), 1e-2


def _toolkit(randn: Callable[..., Tensor]) -> Iterator[Probe]:
    matrix = (randn(37, 70) * 30).to(torch.int8)
    tiled, indices = ops.to_layout(matrix, "col_ampere"), torch.arange(3, 37, 5, device="cpu")
    yield ops.to_layout, (matrix, "col_turing"), 0.0
    yield ops.from_layout, (tiled, "col_ampere", 37, 70), 0.0
    yield ops.columns_from_layout, (tiled, "col_ampere", 37, 70, indices), 0.0
    rowptr = indices.new_tensor([0, 2, 2, 7]).int()
    yield ops.sparse_matmul, (matrix, rowptr, indices.int(), randn(7)), 1e-6
    yield ops.estimate_quantiles, (randn(9000), 1 / 512), 1e-6
    yield ops.histogram_2d, (randn(7), indices % 2, indices % 3, 2, 3), 1e-6


def check_backend(name: str, device: torch.device, kernels: set[str]) -> dict[str, str | None]:
    """Return what is wrong with each of these kernels of backend `name`, or None if nothing is."""
    with use_backend("reference"):
        cases = [
            (probe, _results(probe[0], probe[1], torch.device("cpu")))
            for probe in probes()
            if probe[0].kernel_name(*probe[1]) in kernels
        ]
    faults: dict[str, str | None] = dict.fromkeys(kernels)
    for (op, args, limit), expected in cases:
        with use_backend(name):
            fault = _attempt(lambda: _results(op, args, device), expected, limit)  # noqa: B023
        kernel = op.kernel_name(*args)
        faults[kernel] = faults[kernel] or fault
    return faults


def _results(op: RegisteredOp, args: tuple[Any, ...], device: torch.device) -> Any:
    """Return what the op returns, or else what it writes."""
    args = _moved(args, device)
    results = op(*args)
    return list(args[0].written()) if results is None else results


def _attempt(run: Callable[[], Any], expected: Any, limit: float) -> str | None:
    try:
        results = _as_doubles(run())
    except Exception as error:  # a driver or a compiler can raise anything
        return f"{type(error).__name__}: {error}"
    for result, wanted in zip(results, _as_doubles(expected), strict=True):
        difference = float((result - wanted).norm() / wanted.norm())
        if not difference <= limit:
            return f"differs from the reference by {difference:.1e} (the limit is {limit:.0e})"
    return None


def _as_doubles(results: Any) -> list[Tensor]:
    return [item.cpu().double() for item in ([results] if isinstance(results, Tensor) else results)]


def _moved(args: tuple[Any, ...], device: torch.device) -> tuple[Any, ...]:
    move = functools.partial(Tensor.to, device=device, copy=True)
    first, *rest = map_tensors(move, args)
    if isinstance(first, Batch):
        columns = [list(map(move, column)) for column in first.columns]
        first = first.with_columns(columns, first.streams)
    return first, *rest
