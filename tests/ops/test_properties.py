"""Each backend against the reference, on drawn shapes, strides, dtypes and special values."""

import pytest
import torch
from hypothesis import strategies as st

import nybble.functional as F
from nybble import ops, optim
from nybble.formats.scales import BLOCKSIZES
from nybble.functional.blockwise import nest_scales

from support import drawing
from support.drawing import check_examples, contents, floats, layouts, run_guarded, seeds, sizes
from support.numerics import Guarded, decode_4bit, on_reference, unpack
from support.products import assert_int8_product, assert_product
from support.training import decoded, make_params, scales_by_value, train

blocksizes, quant_types = st.sampled_from(BLOCKSIZES), st.sampled_from(["nf4", "fp4"])
thresholds = st.sampled_from([6.0, 0.0, 2.0])
shapes = st.tuples(sizes(20000)) | st.builds(
    lambda leading, last: (*leading, last), drawing.leading_shapes(70), sizes(300, 1)
)
# Fused kernels take rows of whole runs only.
widths = st.integers(1, 20).map(lambda runs: 32 * runs) | sizes(600, 1)


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def in_finite_blocks(absmax, blocksize, count):
    return absmax.isfinite().repeat_interleave(blocksize)[:count]


def scales_on(device, state, nested):
    """Return the same scales twice: for the reference, and on `device`."""
    state = on_reference(nest_scales, state, 256) if nested else state
    return state.scales(), state.moved_to(device).scales()


def test_blockwise(device):
    code = F.create_dynamic_map()

    def check(shape, dtype, content, layout, blocksize, nested):
        values = content.make(shape, dtype)
        expected = on_reference(ops.quantize_blockwise, values, code, blocksize, None)
        args = layout(values, device), code.to(device), blocksize, None
        codes, absmax = run_guarded(ops.quantize_blockwise, args, expected, layout)
        assert_same_values(absmax, expected[1])
        finite = in_finite_blocks(absmax, blocksize, values.numel())
        assert torch.equal(codes.view(-1)[finite], expected[0].view(-1)[finite])

        scales, moved = scales_on(device, F.QuantState(absmax, blocksize=blocksize), nested)
        expected = on_reference(ops.dequantize_blockwise, codes, scales, code, dtype)
        args = layout(codes, device), moved, code.to(device), dtype
        (result,) = run_guarded(ops.dequantize_blockwise, args, [expected], layout)
        assert_same_values(result, expected)
        assert not result[~values.isfinite()].isfinite().any()

    check_examples(check, shapes, floats, contents, layouts, blocksizes, st.booleans(), count=36)


def test_four_bit(device):
    def check(shape, dtype, content, layout, blocksize, nested, quant_type):
        values = content.make(shape, dtype)
        expected = on_reference(ops.quantize_4bit, values, quant_type, blocksize)
        args = layout(values, device), quant_type, blocksize
        packed, absmax = run_guarded(ops.quantize_4bit, args, expected, layout)
        assert_same_values(absmax, expected[1])
        finite = in_finite_blocks(absmax, blocksize, count := 2 * len(packed))
        assert torch.equal(unpack(packed, count)[finite], unpack(expected[0], count)[finite])

        scales, moved = scales_on(device, F.QuantState(absmax, blocksize=blocksize), nested)
        expected = on_reference(ops.dequantize_4bit, packed, scales, quant_type, shape, dtype)
        args = layout(packed, device), moved, quant_type, shape, dtype
        (result,) = run_guarded(ops.dequantize_4bit, args, [expected], layout)
        assert_same_values(result, expected)
        assert not result[~values.isfinite()].isfinite().any()

    options = blocksizes, st.booleans(), quant_types
    check_examples(check, shapes, floats, contents, layouts, *options, count=36)


def test_int8_rows(device):
    def check(shape, dtype, content, layout, threshold):
        values = content.make(shape, dtype)
        expected = on_reference(ops.int8_quantize_rows, values, threshold)
        args = layout(values, device), threshold
        results = run_guarded(ops.int8_quantize_rows, args, expected, layout)
        for pair in zip(results, expected, strict=True):
            assert_same_values(*pair)

    check_examples(check, shapes, floats, contents, layouts, thresholds, count=36)


def random_codes(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-128, 128, shape, dtype=torch.int8, generator=generator)


@pytest.mark.every_build
def test_int8_product(device):
    def check(leading, rows, columns, seed, layout):
        a, b = random_codes((*leading, columns), seed), random_codes((rows, columns), seed + 1)
        expected = (a.double() @ b.double().T).int()
        args = layout(a, device), layout(b, device)
        assert torch.equal(run_guarded(ops.int8_matmul, args, [expected], layout)[0], expected)

    check_examples(check, drawing.leading_shapes(140), sizes(140), widths, seeds, layouts, count=24)


def drawn_bias(has_bias, count, content, dtype):
    return content._replace(runs=[]).make(count, dtype) if has_bias else None


def check_4bit_product(device, transpose, leading, rows, columns, dtype, content, layout, *options):
    has_bias, blocksize, nested, quant_type = options
    x, bias = content.make((*leading, columns), dtype), drawn_bias(has_bias, rows, content, dtype)
    shape = (rows, columns) if transpose else (columns, rows)
    values = drawing.Content(content.seed + 1, 1.0, []).make(shape, torch.float32)
    values *= torch.linspace(0.3, 2, values.numel()).view(shape)  # so that a wrong scale shows
    packed, state = on_reference(F.quantize_4bit, values, None, None, blocksize, nested, quant_type)
    weight = decode_4bit(packed, state) if transpose else decode_4bit(packed, state).T

    state = state.map_tensors(lambda tensor: drawing.aligned(tensor, device))
    operand = drawing.aligned(packed, device), state.scales(), quant_type, shape
    args = layout(x, device), *operand, layout(bias, device) if has_bias else None, transpose
    (result,) = run_guarded(ops.matmul_4bit, args, [x.new_empty(*leading, rows)], layout)
    assert_product(result, x, weight, bias, by_norm=False)


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.every_build
def test_four_bit_product(device, transpose):
    def check(arguments):
        check_4bit_product(device, transpose, *arguments)

    shape = sizes(140, 1), widths
    if drawing.is_interpreted():  # where each row of an unaligned weight takes 50 ms
        shape = (sizes(40, 1), widths) if transpose else (sizes(140, 1), sizes(40, 1))
    operands = drawing.leading_shapes(140), *shape, floats, contents, layouts
    options = st.booleans(), st.just(64) | blocksizes, st.booleans(), quant_types
    check_examples(check, st.tuples(*operands, *options), count=48 if transpose else 18)


@pytest.mark.every_build
def test_four_bit_product_in_the_usual_format(fast_device):
    """The most highly tuned kernels take only such shapes, which the draws above seldom give."""

    def check(arguments):
        check_4bit_product(fast_device, True, *arguments)

    shape = drawing.leading_shapes(600), sizes(300, 16), st.sampled_from([768, 2304])
    operands = *shape, st.sampled_from([torch.bfloat16, torch.float16]), contents, layouts
    options = st.booleans(), st.just(64), st.booleans(), st.just("nf4")
    check_examples(check, st.tuples(*operands, *options), count=48)


@pytest.mark.every_build
def test_llm_int8(device):
    def check(leading, rows, columns, dtype, content, layout, has_bias, threshold):
        x, bias = (
            content.make((*leading, columns), dtype),
            drawn_bias(has_bias, rows, content, dtype),
        )
        codes, scales = random_codes((rows, columns), content.seed), torch.linspace(0.3, 2, rows)
        moved = [
            None if item is None else layout(item, device) for item in (x, codes, scales, bias)
        ]
        like = [x.new_empty(*leading, rows)]
        (result,) = run_guarded(ops.int8_linear, (*moved, threshold), like, layout)
        assert_int8_product(result, x, codes, scales, bias, threshold, by_norm=False)

    operands = drawing.leading_shapes(140), sizes(140, 1), widths, floats, contents, layouts
    check_examples(check, *operands, st.booleans(), thresholds, count=30)


RULES = {
    "AdamW": {},
    "AdEMAMix": {},
    "Lion": {"weight_decay": 0.1},
    "RMSprop": {"momentum": 0.5},
    "SGD": {"momentum": 0.9, "nesterov": True},
}
STORAGES = [{"optim_bits": 8}, {"optim_bits": 32}, {"optim_bits": 8, "block_wise": False}]


def guard_state(optimizer, param, offset):
    """Move the parameter and its state between guard bytes, and return those."""
    guards, state = [], optimizer.state[param]

    def guarded(tensor):
        guards.append(Guarded(tensor.shape, tensor.dtype, tensor.device, offset * tensor.itemsize))
        return guards[-1].buffer.copy_(tensor.detach())

    param.data = guarded(param)
    state |= {key: guarded(state[key]) for key in state if key.startswith(("state", "absmax"))}
    return guards


def assert_states_agree(actual, expected):
    for number in (number for number in (1, 2, 3) if f"state{number}" in expected):
        ours, theirs = actual[f"state{number}"].cpu(), expected[f"state{number}"]
        if theirs.is_floating_point():
            torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=2e-6, equal_nan=True)
            continue
        assert decoded(actual, number).isfinite().all()
        scales = [scales_by_value(state, number) for state in (actual, expected)]
        torch.testing.assert_close(*scales, rtol=1e-5, atol=1e-7)
        # A value on the border between two codes may fall to either side.
        distance = (ours.int() - theirs.int()).abs()
        assert (distance <= 1).all()
        assert distance.sum() <= 2 + distance.numel() / 100


def test_an_optimizer_step(device):
    def check(shapes, dtype, content, layout, rule, storage):
        settings = {"lr": 0.05, "min_8bit_size": 0, **RULES[rule], **storage}
        twins, params = (make_params(place, dtype, shapes) for place in ("cpu", device))
        reference, optimizer = (getattr(optim, rule)(item, **settings) for item in (twins, params))
        on_reference(train, reference, 2)
        optimizer.load_state_dict(reference.state_dict())
        guards = []
        for param, twin in zip(params, twins, strict=True):
            param.data.copy_(twin.data)
            guards += guard_state(optimizer, param, layout is drawing.at_an_odd_address)
            twin.grad = content.make(twin.shape, dtype)
            param.grad = layout(twin.grad, device)
        optimizer.step()
        on_reference(reference.step)
        for guard in guards:
            guard.assert_intact()
        for param, twin in zip(params, twins, strict=True):
            last_place = max(torch.finfo(dtype).eps, 1e-5)
            torch.testing.assert_close(
                param.data.cpu(), twin.data, rtol=last_place, atol=2e-6, equal_nan=True
            )
            if param.numel():
                assert_states_agree(optimizer.state[param], reference.state[twin])

    several = st.lists(shapes, min_size=1, max_size=3)
    choices = st.sampled_from(list(RULES)), st.sampled_from(STORAGES)
    check_examples(check, several, floats, contents, layouts, *choices, count=30)
