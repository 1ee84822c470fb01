"""4-bit optimizer state, on every backend."""

import pytest
import torch

from nybble import ops, optim
from nybble.backends.batch import Batch, Coefficients
from nybble.formats.state.codecs import FOUR_BIT
from nybble.formats.state.rules import RULES

from support.numerics import Guarded, assert_same_bits, on_reference
from support.training import make_params, set_gradients, train

MEANS = (torch.tensor([1.5, 2, 3, 4, 6, 8, 12, 16]).double() - 1.5) / 14.5
TABLES = {False: torch.cat([MEANS, -MEANS]), True: 2 ** torch.arange(-15.0, 1).double()}
# The class, its settings, and the number of its mean square. RMSprop's has the signed codes.
CASES = {
    "adam": (optim.AdamW, {}, 2),
    "momentum": (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}, None),
    "rmsprop": (optim.RMSprop, {"momentum": 0.5}, 1),
    "lion": (optim.Lion, {}, None),
}


def decoded(pairs, scales, count, is_square):
    """Return the values, and the scale of each."""
    pairs, scales = pairs.cpu().long(), scales.cpu().double().repeat_interleave(256)[:count]
    codes = torch.stack([pairs // 16, pairs % 16], dim=1).flatten()[:count]
    return TABLES[is_square][codes] * scales, scales


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", CASES)
def test_a_step_is_a_float_step_that_ends_on_a_neighbouring_code(device, rule, dtype):
    factory, settings, square = CASES[rule]
    params = make_params(device, dtype, [(130, 131), (5, 51), (1,)])
    optimizer = factory(params, lr=0.05, optim_bits=4, min_8bit_size=0, **settings)
    train(optimizer, 2)

    def slots(param):
        state = optimizer.state[param]
        return {
            f"state{n}": (
                *decoded(
                    state[f"state{n}"], state[f"nibble_absmax{n}"], param.numel(), n == square
                ),
                n == square,
            )
            for n in (1, 2)
            if f"state{n}" in state
        }

    twins = [torch.nn.Parameter(param.detach().cpu().float().clone()) for param in params]
    exact = factory(twins, lr=0.05, **settings)
    set_gradients(params, 5)
    for param, twin in zip(params, twins, strict=True):
        floats = {key: x.float().view(param.shape) for key, (x, *_) in slots(param).items()}
        exact.state[twin], twin.grad = {"step": 2, **floats}, param.grad.cpu().float()
    optimizer.step()
    on_reference(exact.step)
    for param, twin in zip(params, twins, strict=True):
        last_place = max(torch.finfo(dtype).eps, 2e-6)
        torch.testing.assert_close(param.cpu(), twin.to(dtype), rtol=last_place, atol=2e-6)
        for key, (found, scales, is_square) in slots(param).items():
            wanted, table = exact.state[twin][key].flatten() / scales, TABLES[is_square].unique()
            assert wanted.abs().max() == pytest.approx(1, abs=1e-5)
            below = table[(torch.bucketize(wanted - 1e-5, table) - 1).clamp(min=0)]
            above = table[torch.bucketize(wanted + 1e-5, table).clamp(max=len(table) - 1)]
            assert ((below - 1e-9 <= found / scales) & (found / scales <= above + 1e-9)).all()


def stored(grad, pairs=None, scales=None, stream=7):
    """Return the batch whose step makes the state `grad` and its square."""
    count = grad.numel()
    pairs = pairs or list(grad.new_zeros(2, (count + 1) // 2, dtype=torch.uint8))
    scales = scales or list(grad.new_zeros(2, -(-count // 256)))
    slots = ([[first], [second], []] for first, second in (pairs, scales))
    batch = Batch(RULES["adam"], FOUR_BIT, [grad.clone()], [grad], *slots, False, [stream], False)
    ops.optimizer_step(batch, Coefficients(0.0, eps=1.0, gain1=1.0, gain2=1.0), None)
    return pairs, scales


def test_rounding_is_right_on_average_and_no_mean_square_is_zero(device):
    row = torch.cat([torch.linspace(-0.95, 0.95, 253), torch.tensor([1, 0, 1e-20])])
    grad = torch.cat([row.repeat(400), torch.zeros(256)]).to(device)
    pairs, scales = stored(grad)
    means, squares = (decoded(pairs[n], scales[n], len(grad), n == 1)[0] for n in (0, 1))
    assert (squares > 0).all()
    for values, expected in ((means, row), (squares, row.square())):
        # The widest gap gives one value an error of 0.25, and so the mean of 400 one of 0.0125.
        error = values[:-256].view(400, 256).mean(0) - expected
        assert error.abs().max() < 0.05
        assert error.square().mean().sqrt() < 0.01
    assert not torch.equal(stored(grad, stream=8)[0][0], pairs[0])


@pytest.mark.parametrize("count", [1, 255, 16384 + 257])
def test_odd_addresses_give_the_references_bits_and_nothing_strays(device, count):
    grad = torch.randint(-64, 64, (count,)) / 64  # so that no product is rounded
    grad[::256] = 1
    kinds = [((count + 1) // 2, torch.uint8)] * 2 + [(-(-count // 256), torch.float32)] * 2
    guards = [Guarded((size,), dtype, device) for size, dtype in kinds]
    buffers = [guard.buffer.zero_() for guard in guards]
    stored(grad.to(device), buffers[:2], buffers[2:])
    pairs, scales = on_reference(stored, grad)
    for guard, expected in zip(guards, (*pairs, *scales), strict=True):
        assert_same_bits(guard.buffer.cpu(), expected)
        guard.assert_intact()
