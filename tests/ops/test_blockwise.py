import functools
import math

import pytest
import torch

import nybble.functional as F
from nybble import ops
from nybble.backends import centered
from nybble.backends.gpu.blockwise import centered as triton_centered
from nybble.backends.gpu.blockwise import codec as triton_blockwise
from nybble.formats.scales import BLOCKSIZES

from support.numerics import (
    FLOATS,
    Guarded,
    assert_nearest,
    assert_same_bits,
    awkward_views,
    on_reference,
    relative_error,
    round_trip,
    scales_by_value,
)

pytestmark = pytest.mark.sampled

CODES = {
    "dynamic": F.create_dynamic_map,
    "unsigned": lambda: F.create_dynamic_map(signed=False),
    "three bits": lambda: F.create_linear_map(total_bits=3),
    "no zero": lambda: F.create_linear_map(add_zero=False),
    "fp8": F.create_fp8_map,
    "unsorted": lambda: torch.rand(256) * 2 - 1,
    "shuffled": lambda: F.create_dynamic_map()[torch.randperm(256)],
    "crowded": lambda: torch.cat([torch.linspace(-1, 1, 56), torch.linspace(0.5, 0.51, 200)]),
}

check_round_trip = functools.partial(round_trip, F.quantize_blockwise, F.dequantize_blockwise)


@pytest.mark.parametrize("blocksize", BLOCKSIZES)
def test_block_sizes(device, blocksize):
    values = torch.randn(3, 3001).to(device)
    codes, state, decoded = check_round_trip(values, blocksize=blocksize)
    blocks = values.flatten().split(blocksize)
    assert torch.equal(state.absmax, torch.stack([block.abs().max() for block in blocks]))
    assert_nearest(values, state.code[codes.long()], state)
    exact = state.code.cpu().double()[codes.cpu().long().flatten()] * scales_by_value(state, 9003)
    assert relative_error(decoded.flatten(), exact) < 1e-7


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(), (1,), (7, 9), (3, 70), (4096,), (2, 3, 5, 7), (0, 768)])
def test_shapes_and_dtypes(device, shape, dtype):
    values = torch.randn(shape).to(device, dtype)
    assert relative_error(check_round_trip(values, blocksize=64)[2], values) < 0.015


# Only Triton's kernel has a table of cells, and the interpreter takes seconds to fill it.
@pytest.mark.parametrize(
    ("kind", "with_cells"),
    [
        *((kind, False) for kind in CODES),
        *((kind, True) for kind in ("unsigned", "shuffled", "crowded")),
        *(
            pytest.param(kind, True, marks=pytest.mark.not_on("triton"))
            for kind in ("dynamic", "three bits", "no zero", "fp8", "unsorted")
        ),
    ],
)
def test_any_code_gives_the_nearest_entry(device, kind, with_cells, monkeypatch):
    if with_cells:
        monkeypatch.setattr(triton_blockwise, "MIN_COUNT_FOR_CELLS", 0)
    code = CODES[kind]()
    entries = code.sort().values
    midpoints = (entries[1:] + entries[:-1]) / 2
    edges = [midpoints, *(midpoints.nextafter(torch.tensor(side)) for side in (-2.0, 2.0))]
    special = torch.cat([torch.tensor([1.0, -1.0, 0.0, -0.0]), code, *edges])
    # One block with a scale of 1, so that values land on the midpoints exactly.
    values = torch.cat([special, torch.rand(4096 - len(special)) * 2 - 1, torch.randn(5000)])
    values[(values != 0) & (values.abs() < 1e-37)] = 0
    codes, state, _ = check_round_trip(values.to(device), code=code)
    assert_nearest(values, state.code[codes.long()], state)


# The codes are the same on every backend, which `check_round_trip` shows for a few of these.
@pytest.mark.sampled("cpu-portable", "cpu-avx2", "cpu-avx512bw", "cpu-neon", "sycl-intel")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("blocksize", [512, 1024, 2048, 4096])
@pytest.mark.parametrize(
    ("draw", "absolute", "relative"), [(torch.randn, 0.011, 0.018), (torch.rand, 0.0035, 0.015)]
)
def test_mean_error(fast_device, blocksize, nested, draw, absolute, relative):
    values = draw(1024, 1024).to(fast_device)
    error = (check_round_trip(values, blocksize=blocksize, nested=nested)[2] - values).abs()
    assert error.mean() < absolute
    assert (error / (values.abs() + 1e-8)).mean() < relative


def test_nested_scales(device):
    values = (torch.randn(300, 64) * torch.rand(300, 1).add(0.5)).to(device)
    _, state, decoded = check_round_trip(values, blocksize=64, nested=True)
    assert (state.absmax.dtype, state.state2.blocksize) == (torch.uint8, 64)
    assert float(state.offset) == pytest.approx(float(values.abs().amax(dim=1).mean()))
    assert relative_error(decoded, values) < 0.012


def check_centered(values, offset, code="dynamic"):
    code = CODES[code]().sort().values.to(values.device)
    offset = torch.tensor(offset, device=values.device)
    quantized = on_reference(ops.quantize_blockwise, values - offset, code, 256, None)
    expected = code, *quantized, offset
    guards = [Guarded(item.shape, item.dtype, item.device) for item in expected]
    ops.quantize_centered(values, code, 256, out=[guard.buffer for guard in guards])
    for guard, wanted in zip(guards, expected, strict=True):
        assert_same_bits(guard.buffer, wanted)
        guard.assert_intact()


def check_mean(device, count):
    values = torch.rand(count) + 3  # far from zero, which the end of a block must not count as
    check_centered(values.to(device), math.fsum(values.tolist()) * (1 / count))


@pytest.mark.parametrize("count", [1, 6, 257, 9001])
def test_the_offset_is_the_exact_mean(device, count):
    check_mean(device, count)


@pytest.mark.parametrize("count", [(1 << 20) - 1, 1 << 20, (1 << 21) + 4099])
def test_the_offset_of_many_scales(fast_device, count):
    check_mean(fast_device, count)


@pytest.mark.parametrize("code", ["dynamic", "unsigned", "three bits", "crowded"])
def test_centered_values_on_both_sides_of_every_midpoint(device, code):
    entries = CODES[code]().sort().values
    midpoints = (entries[:-1] + entries[1:]) * 0.5
    near = [midpoints, *(midpoints.nextafter(torch.tensor(end)) for end in (-2.0, 2.0))]
    blocks = torch.nn.functional.pad(torch.stack(near), (0, 1), value=1.0)
    too_large_to_sum = torch.full((1, 256), 3e38)
    check_centered(torch.cat([blocks, too_large_to_sum]).to(device), 0.0, code)


@pytest.mark.parametrize("values", [[], [3e38, 3e38, 0.0]])
def test_without_a_sum_in_float32_the_offset_is_zero(device, values):
    check_centered(torch.tensor(values, device=device), 0.0)


def test_a_device_without_float64(device, monkeypatch):
    for module in (centered, triton_centered):
        monkeypatch.setattr(module, "has_float64", lambda _: False)
    check_centered(torch.arange(1024.0, device=device), 511.5)


@pytest.mark.usefixtures("one_thread")
def test_the_number_of_threads_changes_no_nested_scale():
    for values in torch.randn(8, 1 << 22):
        states = []
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            states.append(F.quantize_blockwise(values, blocksize=32, nested=True)[1])
        for state in states[1:]:
            assert_same_bits(state.offset, states[0].offset)
            assert_same_bits(state.absmax, states[0].absmax)


def test_strides_do_not_matter(device):
    for view in awkward_views(device):
        codes, state = F.quantize_blockwise(view, blocksize=64)
        fresh = view.clone(memory_format=torch.contiguous_format)
        assert_same_bits(codes, F.quantize_blockwise(fresh, blocksize=64)[0])
        strided = torch.stack([codes, codes], dim=-1)[..., 0]
        assert_same_bits(
            F.dequantize_blockwise(strided, state), F.dequantize_blockwise(codes, state)
        )


@pytest.mark.parametrize("nested", [False, True])
def test_zeros_stay_exact(device, nested):
    values = torch.randn(4, 64).to(device)
    values[1], values[2, 5] = 0, 0
    decoded = check_round_trip(values, blocksize=64, nested=nested)[2]
    assert (decoded[values == 0] == 0).all()


@pytest.mark.parametrize("magnitude", [1e-41, 1e-30, 3e38])
def test_extreme_magnitudes(device, magnitude):
    values = ((torch.rand(256, dtype=torch.float64) * 2 - 1) * magnitude).float().to(device)
    assert relative_error(check_round_trip(values, blocksize=64)[2], values) < 0.01


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(("nested", "spoiled"), [(False, slice(40, 41)), (True, slice(32, 64))])
def test_a_non_finite_value_stays_visible_and_local(device, bad, nested, spoiled):
    values = torch.randn(100, 32).to(device)
    values[40, 3] = bad
    decoded = F.dequantize_blockwise(*F.quantize_blockwise(values, blocksize=32, nested=nested))
    assert not decoded[40, 3].isfinite()
    decoded[spoiled] = values[spoiled] = 0
    assert relative_error(decoded, values) < 0.015


def test_stochastic_rounding_is_unbiased(device):
    code = F.create_linear_map(total_bits=2)  # -1, 0 and 1
    values = torch.tensor([1.0, 0.25, -0.1, 0.0]).repeat(8192).to(device)
    codes, state = F.quantize_blockwise(values, code, rand=torch.rand(32771).to(device))
    decoded = F.dequantize_blockwise(codes, state).view(-1, 4).cpu()
    assert [column.unique().tolist() for column in decoded.T] == [[1], [0, 1], [-1, 0], [0]]
    assert decoded.mean(dim=0).tolist() == pytest.approx([1, 0.25, -0.1, 0], abs=0.015)


@pytest.mark.parametrize("kind", ["dynamic", "unsorted"])
def test_stochastic_rounding_follows_the_reference(device, kind):
    args = torch.randn(5000).to(device), CODES[kind]().to(device), 256, torch.rand(1031).to(device)
    expected, _ = on_reference(ops.quantize_blockwise, *args)
    assert_same_bits(ops.quantize_blockwise(*args)[0], expected)


def test_buffers_are_filled_and_not_overrun(device):
    values = torch.randn(5, 203).to(device)
    guards = [Guarded((5, 203), torch.uint8, device), Guarded((16,), torch.float32, device)]
    guards.append(Guarded((5, 203), torch.float32, device))
    out, absmax, decoded = (guard.buffer for guard in guards)
    codes, state = F.quantize_blockwise(values, None, absmax, out, 64)
    assert codes is out
    assert state.absmax is absmax
    assert F.dequantize_blockwise(codes, absmax=absmax, out=decoded, blocksize=64) is decoded
    assert_same_bits(decoded, check_round_trip(values, blocksize=64)[2])
    for guard in guards:
        guard.assert_intact()


def test_old_call_forms():
    values, rand = torch.randn(2048), torch.rand(1024)
    out = torch.empty(2048, dtype=torch.uint8)
    codes, state = F.quantize_blockwise(values, None, None, rand, out, 256)
    assert codes is out
    assert (state.blocksize, state.nested) == (256, False)
    assert not torch.equal(codes, F.quantize_blockwise(values, blocksize=256)[0])
    assert F.quantize_blockwise(values, None, None, rand)[1].blocksize == 4096
    assert F.quantize_blockwise(values, None, None, None, out, 256)[0] is out

    expected = F.dequantize_blockwise(codes, state)
    pair = (state.absmax, state.code)
    assert torch.equal(F.dequantize_blockwise(codes, pair, blocksize=256), expected)
    listed = [*pair, 256, False, torch.float32, None, None]
    assert torch.equal(F.dequantize_blockwise(codes, listed), expected)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"A": torch.ones(64, dtype=torch.float64)}, TypeError, "float64"),
        ({"A": torch.ones(64, dtype=torch.int32)}, ValueError, "int32"),
        ({"A": [1.0]}, TypeError, "list"),
        *(({"blocksize": size}, ValueError, f"blocksize.*{size}") for size in (0, -64, 100, 8192)),
        ({"code": torch.ones(16)}, ValueError, "code has 16"),
        ({"out": torch.empty(63, dtype=torch.uint8)}, ValueError, r"\(63,\)"),
        ({"absmax": torch.empty(1, dtype=torch.float16)}, TypeError, "float16"),
        ({"rand": torch.rand(10)}, ValueError, "1024"),
    ],
)
def test_bad_arguments_to_quantize(options, error, cause):
    with pytest.raises(error, match=cause):
        F.quantize_blockwise(**{"A": torch.ones(64)} | options)


def test_bad_arguments_to_dequantize(device):
    codes, state = F.quantize_blockwise(torch.randn(256).to(device), blocksize=64)
    with pytest.raises(ValueError, match="absmax has 4 elements, but needs 8"):
        F.dequantize_blockwise(codes.repeat(2), state)
    with pytest.raises(TypeError, match=r"must be torch\.uint8"):
        F.dequantize_blockwise(codes.int(), state)
    with pytest.raises(ValueError, match="absmax is on meta"):
        F.dequantize_blockwise(codes, absmax=state.absmax.to("meta"), blocksize=64)
    with pytest.raises(ValueError, match="quant_state or absmax"):
        F.dequantize_blockwise(codes)


@pytest.mark.parametrize("kind", ["dynamic", "unsorted"])
def test_without_scales(device, kind):
    code, values = CODES[kind](), (torch.rand(7, 50) * 2.4 - 1.2).to(device)
    decoded = F.dequantize_no_absmax(F.quantize_no_absmax(values, code), code)
    nearest = (values.cpu()[..., None].double() - code).abs().argmin(dim=-1)
    assert torch.equal(decoded.cpu(), code[nearest])


@pytest.mark.parametrize("scale", [0.0, 1e4])
def test_one_scale_for_the_tensor(device, scale):
    values = (torch.randn(30, 50) * scale).to(device)
    codes, (absmax, code) = F.quantize(values)
    assert absmax == values.abs().max()
    assert relative_error(F.dequantize(codes, (absmax, code)), values) < 0.02
    assert torch.equal(F.dequantize(codes, absmax=absmax), code[codes.long()] * absmax)
    with pytest.raises(ValueError, match="state or absmax"):
        F.dequantize(codes)
