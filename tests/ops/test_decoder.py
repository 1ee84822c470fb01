"""The ops between a transformer's products, against their formulas in float64."""

import pytest
import torch

from nybble import ops

from support.between import EPS, assert_rounded, exact, normed, randn
from support.numerics import FLOATS


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("size", "has_all"), [(4096, False), (1152, True), (6, True)])
def test_add_and_norm(device, dtype, size, has_all):
    x, weight = randn(device, dtype, 2, 3, size) / 100, randn(device, dtype, size)
    own, residual = (randn(device, dtype, size), x.flip(0)) if has_all else (None, None)
    total, result = ops.add_and_norm(x, own, 0.3, residual, weight, EPS, float(has_all))
    expected = normed(exact(x), own, 1) * 0.3 + (exact(residual) if has_all else 0)
    assert_rounded(total, expected)
    assert_rounded(result, normed(expected, weight, has_all), 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_gated(device, dtype, activation):
    gate, up = randn(device, dtype, 3, 700) * 3, randn(device, dtype, 3, 700)
    x, functional = exact(gate), torch.nn.functional
    x = functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")
    for operands in (gate, up), (torch.cat([gate, up], 1), None):
        assert_rounded(ops.gated(*operands, activation), x * exact(up))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("heads", "size", "pairs"), [(2, 128, 64), (6, 96, 36)])
def test_rotate_and_store(device, dtype, heads, size, pairs):
    queries, new_keys, new_values = (randn(device, dtype, 2, 3, n, size) for n in (heads, 2, 2))
    keys, values = (randn(device, dtype, 2, 2, 9, size) for _ in range(2))
    weights = [randn(device, dtype, size) if heads == 6 else None for _ in range(2)]
    turns, starts = torch.polar(torch.ones(9, pairs), torch.randn(9, pairs)), [6, 0]

    def rotated(x, weight, start):
        x = normed(exact(x), weight, 1.0)
        turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs])
        turned = turned * turns[start : start + 3, None]
        return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], dim=-1)

    expected_keys, expected_values = exact(keys), exact(values)
    rotations = torch.stack([turns.real, turns.imag], dim=1).to(device)
    cache = keys, values, None, torch.tensor(starts, dtype=torch.int32, device=device)
    new = queries, new_keys, new_values
    result = ops.rotate_and_store(*new, *cache, rotations, *weights, EPS, 1.0)
    for row, start in enumerate(starts):
        assert_rounded(result[row], rotated(queries[row], weights[0], start))
        places = row, slice(None), slice(start, start + 3)
        expected_keys[places] = rotated(new_keys[row], weights[1], start).transpose(0, 1)
        expected_values[places] = exact(new_values[row]).transpose(0, 1)
    assert_rounded(keys, expected_keys)
    assert torch.equal(exact(values), expected_values)


def check_attention(device, dtype, lengths, heads, key_heads, size, window, softcap, sinks=None):
    queries = randn(device, dtype, len(lengths), 1, heads, size) * 2
    shape = len(lengths), key_heads, max(lengths) + 1, size
    keys, values = randn(device, dtype, *shape), randn(device, dtype, *shape)
    expected = []
    for row, length in enumerate(lengths):
        start = max(length + 1 - window, 0) if window else 0
        key, value = (exact(x[row, :, start : length + 1]) for x in (keys, values))
        scores = exact(queries[row]).view(key_heads, -1, size) @ key.mT / size**0.5
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        rivals = 0 if sinks is None else exact(sinks).view(*scores.shape[:-1], 1).exp()
        weights = scores.exp() / (scores.exp().sum(-1, keepdim=True) + rivals)
        expected.append((weights @ value).view(1, heads, size))
        for tensor in (keys, values):
            tensor[row, :, :start] = tensor[row, :, length + 1 :] = torch.nan
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    result = ops.attend(queries, keys, values, None, lengths, size**-0.5, window, softcap, sinks)
    for pair in zip(result, expected, strict=True):
        assert_rounded(*pair, roundings=6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "case",
    [([300], 4, 1, 128, 0, 0.0), ([0, 199], 6, 2, 96, 140, 3.0), ([40, 7, 16], 2, 2, 8, 8, 0.0)],
)
def test_attention_reads_only_what_it_may_see(device, dtype, case):
    check_attention(device, dtype, *case)


@pytest.mark.parametrize(("dtype", "has_all"), [(torch.bfloat16, False), (torch.float32, True)])
def test_storing_and_attending_at_once_is_the_one_and_then_the_other(device, dtype, has_all):
    heads, lengths = (
        randn(device, dtype, 3, 1, 10, 48),
        torch.tensor([0, 299, 128]).int().to(device),
    )
    cache = [randn(device, dtype, 3, 2, 300, 48) for _ in range(2)] + [None]
    if has_all:
        cache = [(x * 30).char() for x in cache[:2]] + [randn(device, dtype, 3, 2, 300, 2) / 30]
    weights = [randn(device, dtype, 48) if has_all else None for _ in range(2)]
    turning = randn(device, torch.float32, 300, 2, 16), *weights, EPS, 1.0
    attending, twin = (
        (0.05, 100 * has_all, 0.0, None),
        [x if x is None else x.clone() for x in cache],
    )
    found = ops.store_and_attend(heads, *cache, lengths, *turning, *attending)
    queries = ops.rotate_and_store(*heads.split([6, 2, 2], 2), *twin, lengths, *turning)
    assert_rounded(found, exact(ops.attend(queries, *twin, lengths, *attending)), 2)
    torch.testing.assert_close(cache, twin)


def test_a_sink_takes_its_share_of_the_attention(device):
    sinks = torch.tensor([-200.0, 0, 2, 5, 9, 200], device=device)
    check_attention(device, torch.float32, [0, 450, 30], 6, 2, 16, 400, 0.0, sinks)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [([32767], 32, 8, 128, 0, 0.0), ([*range(0, 4000, 100)], 8, 4, 256, 1024, 50.0)]
)
def test_attention_on_a_full_gpu(case):
    check_attention("cuda", torch.bfloat16, *case)


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_int8_cache_holds_the_nearest_codes_and_attends_to_them(device, dtype):
    queries, new_keys, new_values = (randn(device, dtype, 1, 20, n, 32) for n in (4, 2, 2))
    new_values[0, 3] = 0
    keys, values = torch.full((2, 1, 2, 24, 32), 99, dtype=torch.int8, device=device)
    scales, unturned = torch.full((1, 2, 24, 2), torch.nan, device=device), torch.zeros(24, 2, 16)
    unturned[:, 0] = 1
    cache, lengths = (keys, values, scales), torch.zeros(1, dtype=torch.int32, device=device)
    rest = lengths, unturned.to(device), None, None, EPS, 0.0
    ops.rotate_and_store(queries, new_keys, new_values, *cache, *rest)
    decoded = []
    for kind, (codes, new) in enumerate([(keys, new_keys), (values, new_values)]):
        steps, new = exact(scales[0, :, :20, kind, None]), exact(new[0]).transpose(0, 1)
        torch.testing.assert_close(steps, new.abs().amax(-1, True) / 127, rtol=1e-6, atol=0)
        decoded.append(exact(codes[0, :, :20]) * steps)
        assert ((decoded[-1] - new).abs() <= steps * 0.5001).all()
    result = ops.attend(queries[:, -1:], *cache, lengths + 19, 0.3, 0, 0.0, None)
    weights = (exact(queries[0, -1]).view(2, 2, 32) @ decoded[0].mT * 0.3).softmax(-1)
    assert_rounded(result, (weights @ decoded[1]).view(1, 1, 4, 32), roundings=6)


def test_a_cache_that_does_not_fit_is_refused():
    queries, keys, lengths = torch.ones(1, 1, 4, 8), torch.ones(1, 2, 5, 8), torch.zeros(1).int()
    for arguments, cause in [
        ((keys, keys[:, :, :4], lengths), "values must have shape"),
        ((keys.half(), keys, lengths), "keys must be torch.float32"),
        ((keys, keys, lengths.repeat(2)), "lengths must have shape"),
        ((*[torch.ones(1, 3, 5, 8)] * 2, lengths), "cannot share 3 key heads"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ops.attend(queries, *arguments[:2], None, arguments[2], 1.0, 0, 0.0, None)
    new = queries, *[torch.ones(1, 1, 2, 8)] * 2
    strided, rest = torch.ones(1, 5, 2, 8).transpose(1, 2), (None, None, EPS, 0.0)
    with pytest.raises(ValueError, match="writes to keys, which must be contiguous"):
        ops.rotate_and_store(*new, strided, keys, None, lengths, torch.ones(5, 2, 4), *rest)
