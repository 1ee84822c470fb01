import functools

import pytest
import torch

import nybble.functional as F
from nybble.formats.four_bit import STORAGE_DTYPES, encoding
from nybble.formats.scales import BLOCKSIZES

from support.numerics import (
    FLOATS,
    Guarded,
    assert_nearest,
    assert_same_bits,
    awkward_views,
    decode_4bit,
    relative_error,
    round_trip,
    unpack,
)

pytestmark = pytest.mark.sampled

QUANT_TYPES = pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
# Relative error on normal data, in blocks of 64.
USUAL_ERROR = {"nf4": 0.1, "fp4": 0.135}

check_round_trip = functools.partial(round_trip, F.quantize_4bit, F.dequantize_4bit)


@QUANT_TYPES
@pytest.mark.parametrize("blocksize", BLOCKSIZES)
def test_block_sizes(device, quant_type, blocksize):
    values = torch.randn(3, 3001).to(device)
    packed, state, decoded = check_round_trip(values, blocksize=blocksize, quant_type=quant_type)
    blocks = values.flatten().split(blocksize)
    assert torch.equal(state.absmax, torch.stack([block.abs().max() for block in blocks]))
    assert_nearest(values, state.code.cpu()[unpack(packed, 9003)], state)
    assert relative_error(decoded, decode_4bit(packed, state)) < 1e-7


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "shape", [(), (1, 2), (1, 70), (7, 9), (3, 70), (4096,), (2, 3, 5, 7), (0, 768)]
)
def test_shapes_and_dtypes(device, shape, nested, dtype):
    values = torch.randn(shape).to(device, dtype)
    packed, _, decoded = check_round_trip(values, compress_statistics=nested, quant_type="nf4")
    assert packed.shape == ((values.numel() + 1) // 2, 1)
    assert relative_error(decoded, values) < 0.13


@QUANT_TYPES
def test_nested_scales(device, quant_type):
    values = torch.randn(600, 64).to(device)
    packed, state, decoded = check_round_trip(
        values, compress_statistics=True, quant_type=quant_type
    )
    assert (state.absmax.dtype, state.state2.absmax.shape) == (torch.uint8, (3,))
    assert_same_bits(packed, F.quantize_4bit(values, quant_type=quant_type)[0])
    assert relative_error(decoded, decode_4bit(packed, state)) < 2e-7
    assert relative_error(decoded, values) < USUAL_ERROR[quant_type]


def test_several_threads_and_a_partial_block(fast_device):
    check_round_trip(torch.randn(1021, 515).to(fast_device), compress_statistics=True)


def test_the_byte_layout(device):
    table = F.get_4bit_type("nf4", device)
    packed, _ = F.quantize_nf4(table[[15, 0, 1, 14, 3]] * 2)
    assert packed.flatten().tolist() == [0xF0, 0x1E, 0x37]
    assert F.quantize_nf4(torch.zeros(2, device=device))[0].item() == 0x77
    assert F.quantize_fp4(torch.zeros(2, device=device))[0].item() == 0x00


@QUANT_TYPES
def test_ties_go_to_the_lower_value(device, quant_type):
    entries = F.get_4bit_type(quant_type).unique()
    ties = torch.tensor(encoding(quant_type).thresholds[: len(entries) - 1])
    values = torch.cat([ties, ties.nextafter(torch.tensor(2.0)), torch.ones(1)]).to(device)
    decoded = check_round_trip(values, quant_type=quant_type)[2]
    assert torch.equal(decoded[:-1].cpu(), torch.cat([entries[:-1], entries[1:]]))


@QUANT_TYPES
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_byte_decodes(device, quant_type, dtype):
    packed = torch.arange(256, dtype=torch.uint8, device=device).view(-1, 1)
    scales = torch.tensor([1, -2, 0.3, 0, 1e-6, 6e4, 7e4, 1e-8], device=device)
    state = F.QuantState(scales, (512,), F.get_4bit_type(quant_type), 64, quant_type, dtype)
    assert_same_bits(F.dequantize_4bit(packed, state), decode_4bit(packed, state).float().to(dtype))


@pytest.mark.parametrize("storage", STORAGE_DTYPES)
@pytest.mark.parametrize("shape", [(8, 64), (7, 9), (1, 3)])
def test_storage_holds_the_same_bytes(device, storage, shape):
    values = torch.randn(shape).to(device)
    packed, _, expected = check_round_trip(values)
    stored, _, decoded = check_round_trip(values, quant_storage=storage)
    assert (stored.dtype, stored.shape) == (storage, (-(-len(packed) // storage.itemsize), 1))
    assert_same_bits(stored.view(-1).view(torch.uint8)[: len(packed)], packed.view(-1))
    assert_same_bits(decoded, expected)


def test_transposed_codes_give_a_transposed_matrix(device):
    packed, state = F.quantize_nf4(torch.randn(6, 40).to(device))
    assert torch.equal(F.dequantize_nf4(packed.t(), state), F.dequantize_nf4(packed, state).t())


def test_strides_do_not_matter(device):
    for view in awkward_views(device, torch.bfloat16):
        packed, state = F.quantize_nf4(view)
        assert_same_bits(
            packed, F.quantize_nf4(view.clone(memory_format=torch.contiguous_format))[0]
        )
        expected = F.dequantize_4bit(packed, state)
        for awkward in (packed.repeat(1, 2)[:, :1], torch.cat([packed[:1], packed])[1:]):
            assert_same_bits(F.dequantize_4bit(awkward, state), expected)


@QUANT_TYPES
@pytest.mark.parametrize("nested", [False, True])
def test_zeros_stay_exact(device, quant_type, nested):
    values = torch.randn(4, 64).to(device)
    values[1], values[2, 5] = 0, 0
    decoded = check_round_trip(values, compress_statistics=nested, quant_type=quant_type)[2]
    assert (decoded[values == 0] == 0).all()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("magnitude", [1e-41, 1e-30, 3e38])
def test_extreme_magnitudes(device, magnitude, nested):
    values = ((torch.rand(256, dtype=torch.float64) * 2 - 1) * magnitude).float().to(device)
    decoded = check_round_trip(values, compress_statistics=nested, quant_type="nf4")[2]
    assert relative_error(decoded, values) < 0.11


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(("nested", "spoiled"), [(False, slice(300, 301)), (True, slice(256, 512))])
def test_a_non_finite_value_stays_visible_and_local(device, bad, dtype, nested, spoiled):
    values = torch.randn(600, 64).to(device, dtype)
    values[300, 3] = bad
    decoded = F.dequantize_4bit(*F.quantize_nf4(values, compress_statistics=nested))
    assert not decoded[300, 3].isfinite()
    decoded[spoiled] = values[spoiled] = 0
    assert relative_error(decoded, values) < USUAL_ERROR["nf4"]


def test_buffers_are_filled_and_not_overrun(device):
    values = torch.randn(5, 203).to(device, torch.float16)
    guards = [Guarded((508, 1), torch.uint8, device), Guarded((16,), torch.float32, device)]
    guards.append(Guarded((5, 203), torch.float16, device))
    out, absmax, decoded = (guard.buffer for guard in guards)
    packed, state = F.quantize_fp4(values, absmax, out)
    assert packed is out
    assert state.absmax is absmax
    assert F.dequantize_fp4(packed, absmax=absmax, out=decoded) is decoded
    assert_same_bits(decoded, check_round_trip(values)[2])
    for guard in guards:
        guard.assert_intact()

    strided = torch.empty(203, 5, dtype=torch.float16, device=device).t()
    assert F.dequantize_4bit(packed, state, out=strided) is strided
    assert torch.equal(strided, decoded)


def test_the_old_list_state():
    packed, state = F.quantize_nf4(torch.randn(8, 64), compress_statistics=True)
    assert torch.equal(
        F.dequantize_4bit(packed, [*state, state.code]), F.dequantize_4bit(packed, state)
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"A": torch.ones(64, dtype=torch.float64)}, "float64"),
        ({"A": torch.ones(64, dtype=torch.uint8)}, "uint8"),
        *(({"blocksize": size}, f"blocksize.*{size}") for size in (0, 16, 48, 64.0, 8192)),
        ({"quant_type": "int4"}, "int4"),
        ({"quant_storage": torch.bool}, "quant_storage"),
        ({"out": torch.empty(31, 1, dtype=torch.uint8)}, r"\(31, 1\)"),
        ({"out": torch.empty(32, 1), "quant_storage": torch.float32}, "out must hold 8"),
        ({"absmax": torch.empty(2)}, r"\(2,\)"),
    ],
)
def test_bad_arguments_to_quantize(options, cause):
    with pytest.raises(ValueError, match=cause):
        F.quantize_4bit(**{"A": torch.ones(64)} | options)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda state: vars(state).update(shape=(512, 65)), "packed data has 16384"),
        (lambda state: vars(state).update(shape=(-512, -64)), "shape"),
        (lambda state: vars(state).update(shape=None), "no shape"),
        (lambda state: vars(state).update(blocksize=32), "absmax has 512 elements, but needs 1024"),
        (lambda state: vars(state).update(absmax=state.absmax[:-1]), "absmax has 511"),
        (lambda state: vars(state).update(absmax=state.absmax.float()), "absmax must be"),
        (lambda state: vars(state).update(state2=None), "absmax must be"),
        (lambda state: vars(state).update(offset=None), "nested offset"),
        (lambda state: vars(state).update(quant_type=None), "quant_type"),
        (lambda state: vars(state.state2).update(absmax=state.state2.absmax[:1]), "nested absmax"),
        (lambda state: vars(state.state2).update(code=state.code), "nested code has 16"),
        (lambda state: vars(state.state2).update(blocksize=0), "nested blocksize"),
        (lambda state: state.state2.to("meta"), "nested_absmax is on meta"),
        (lambda state: state.absmax.untyped_storage().resize_(0), "freed"),
    ],
)
def test_a_state_that_does_not_match_never_reaches_a_kernel(layer_device, damage, cause):
    packed, state = F.quantize_nf4(torch.randn(512, 64).to(layer_device), compress_statistics=True)
    damage(state)
    with pytest.raises((TypeError, ValueError), match=cause):
        F.dequantize_4bit(packed, state)
    with pytest.raises((TypeError, ValueError), match=cause):
        F.gemv_4bit(torch.randn(1, 64).to(layer_device), packed, state=state)
