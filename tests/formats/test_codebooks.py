import pytest
import torch

import nybble.functional as F

BITS = range(2, 9)
MAPS = {
    "dynamic": lambda bits: F.create_dynamic_map(True, bits - 1, bits),
    "unsigned dynamic": lambda bits: F.create_dynamic_map(False, total_bits=bits),
    "linear": lambda bits: F.create_linear_map(True, bits),
    "unsigned linear": lambda bits: F.create_linear_map(False, bits),
    "fp8": lambda bits: F.create_fp8_map(True, (bits + 1) // 2, bits - 1 - (bits + 1) // 2, bits),
    "normal": lambda bits: F.create_normal_map(total_bits=bits),
    "quantile": lambda bits: F.create_quantile_map(torch.randn(8192), bits),
}


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("kind", MAPS)
def test_a_map_is_sorted_and_uses_its_bits(kind, bits):
    code = MAPS[kind](bits)
    assert (code.shape, code.dtype) == ((256,), torch.float32)
    assert (code.diff() >= 0).all()
    assert code.abs().max() == 1
    assert code.abs().min() == 0
    assert 2**bits - 1 <= len(code.unique()) <= 2**bits


def test_landmarks_of_the_dynamic_map():
    signed, unsigned = F.create_dynamic_map(), F.create_dynamic_map(signed=False)
    assert signed[[0, 127, 128, 255]].tolist() == pytest.approx([-0.99296874, 0, 5.5e-7, 1])
    assert unsigned[[0, 1, 255]].tolist() == pytest.approx([0, 3.25e-7, 1])


def test_old_keywords():
    assert torch.equal(F.create_dynamic_map(True, n=5), F.create_dynamic_map(True, 5))
    assert torch.equal(F.create_linear_map(True, bits=4), F.create_linear_map(True, 4))


def test_maps_ignore_the_default_dtype():
    expected = F.create_dynamic_map()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(F.create_dynamic_map(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("bits", BITS)
def test_linear_maps_match_bitsandbytes_but_for_an_exact_zero(bnb, bits):
    expected = bnb.functional.create_linear_map(True, bits)
    assert torch.equal(F.create_linear_map(True, bits), expected * (expected.abs() > 1e-7))


def test_the_int4_table():
    assert (F.get_4bit_type("int4") * 7).round().tolist() == [*range(7, -1, -1), *range(0, -8, -1)]


def test_the_normal_map_gives_nf4():
    torch.testing.assert_close(F.create_normal_map().unique(), F.get_4bit_type("nf4"))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("create_dynamic_map", ()),
        ("create_dynamic_map", (False,)),
        ("create_dynamic_map", (True, 4)),
        *(("create_dynamic_map", (True, bits - 1, bits)) for bits in BITS),
        ("create_linear_map", (False,)),
        ("create_linear_map", (True, 8, False)),
        *(("get_4bit_type", (name, "cpu")) for name in ("nf4", "fp4", "af4")),
    ],
)
def test_same_values_as_bitsandbytes(bnb, name, args):
    assert torch.equal(getattr(F, name)(*args), getattr(bnb.functional, name)(*args))


@pytest.mark.parametrize(
    "args", [(), (True, 4, 3), (True, 2, 1, 4), (False, 4, 4), (True, 3, 2, 6)]
)
def test_fp8_maps_match_bitsandbytes(bnb, args):
    expected = bnb.functional.create_fp8_map(*args)
    torch.testing.assert_close(F.create_fp8_map(*args), expected, rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: F.create_dynamic_map(total_bits=9), "total_bits"),
        (lambda: F.create_dynamic_map(max_exponent_bits=-1), "max_exponent_bits"),
        (lambda: F.create_linear_map(total_bits=1), "total_bits"),
        (lambda: F.create_normal_map(offset=1.0), "offset"),
        (lambda: F.create_fp8_map(True, 5, 3), "add up"),
        (lambda: F.create_quantile_map(torch.zeros(512)), "not all zero"),
        (lambda: F.get_4bit_type("nf5"), "nf5"),
        (lambda: F.get_4bit_type("af4", blocksize=128), "128"),
    ],
)
def test_bad_arguments(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
