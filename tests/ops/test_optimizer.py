"""The optimizer kernels, on every backend."""

from unittest import mock

import pytest
import torch

import nybble.functional as F
from nybble import ops, optim
from nybble.backends.batch import Batch, Coefficients
from nybble.backends.native import arguments
from nybble.errors import BackendError
from nybble.formats.state import rules
from nybble.formats.state.codecs import BLOCKWISE, FLOAT, Codec
from nybble.formats.state.slots import Slot
from nybble.optim.optimizer import Optimizer1State

from support.numerics import FLOATS, Guarded, assert_same_bits, on_reference
from support.training import decoded, flat, make_params, scales_by_value, set_gradients, train

RULES = {
    "adam": (optim.AdamW, {}),
    "amsgrad": (optim.Adam, {"amsgrad": True, "betas": (0.9, 0.5)}),
    "ademamix": (optim.AdEMAMix, {"betas": (0.9, 0.99, 0.95)}),
    "momentum": (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "rmsprop": (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    "lion": (optim.Lion, {}),
}
# Whole tiles and a rest, a partial block, and one value.
SHAPES = [(130, 131), (5, 51), (1,)]
LAST_PLACE = {torch.float32: 2e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def numbers_in(state):
    return [number for number in (1, 2, 3) if f"state{number}" in state]


def assert_nearest_codes(state, number, exact):
    scales, entries = scales_by_value(state, number), state[f"qmap{number}"].cpu().double()
    scaled = (exact / scales).nan_to_num().flatten()
    chosen = entries[state[f"state{number}"].cpu().long().flatten()]
    above = torch.bucketize(scaled, entries).clamp(1, 255)
    best = torch.minimum((scaled - entries[above]).abs(), (scaled - entries[above - 1]).abs())
    # The slack is for float32's rounding of the state, and for the floor of a mean square.
    assert ((scaled - chosen).abs() <= best + 1e-5 * scaled.abs() + 6e-7).all()
    assert (exact.abs() <= scales * (1 + 1e-5)).all()
    assert scaled.abs().max() > 1 - 1e-5


def check_one_step(device, rule, dtype, **options):
    factory, settings = RULES[rule]
    params = make_params(device, dtype, SHAPES)
    optimizer = factory(params, lr=0.05, optim_bits=8, min_8bit_size=0, **settings, **options)
    train(optimizer, 2)
    twins = [torch.nn.Parameter(param.detach().cpu().float().clone()) for param in params]
    exact = factory(twins, lr=0.05, **settings)
    set_gradients(params, 5)
    for param, twin in zip(params, twins, strict=True):
        state, twin.grad = optimizer.state[param], param.grad.cpu().float()
        floats = {f"state{number}": decoded(state, number).float() for number in numbers_in(state)}
        exact.state[twin] = {"step": 2, **floats}
    optimizer.step()
    on_reference(exact.step)
    for param, twin in zip(params, twins, strict=True):
        expected = twin.detach().to(dtype)
        torch.testing.assert_close(
            param.detach().cpu(), expected, rtol=LAST_PLACE[dtype], atol=2e-6
        )
        assert (param.cpu() != expected).float().mean() < 0.01 or dtype == torch.float32
        for number in numbers_in(exact.state[twin]):
            assert_nearest_codes(optimizer.state[param], number, decoded(exact.state[twin], number))


@pytest.mark.sampled
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("block_wise", [True, False])
def test_an_8bit_step_is_a_float_step_between_decoding_and_encoding(device, rule, block_wise):
    check_one_step(device, rule, torch.float32, block_wise=block_wise)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_16bit_parameters_are_rounded_once(device, dtype):
    check_one_step(device, "adam", dtype)


def adam_batch(param, grad, codes, scales):
    states, scales = ([[first], [second], []] for first, second in (codes, scales))
    return Batch(rules.RULES["adam"], BLOCKWISE, [param], [grad], states, scales)


def test_every_cell_of_both_maps_is_found(device):
    signed, unsigned = F.create_dynamic_map(True), F.create_dynamic_map(False)
    for number, entries in ((1, signed), (2, unsigned)):
        middles = (entries[1:] + entries[:-1]) / 2
        near = [middles * 0.98, middles - middles.abs() * 1e-5, middles + middles.abs() * 1e-5]
        values = torch.stack([entries[:-1], *near, middles * 1.02]).clamp(-1, 1)
        values = torch.cat([values, torch.ones(5, 1)], dim=1)  # each block's scale
        grad = (values if number == 1 else values.sqrt()).to(device)
        codes = torch.zeros(2, *values.shape, dtype=torch.uint8, device=device)
        batch = adam_batch(grad.clone(), grad, codes, torch.zeros(2, 5, device=device))
        ops.optimizer_step(batch, Coefficients(0.0, eps=1.0, gain1=1.0, gain2=1.0), None)
        nearest = (values.double()[..., None] - entries.double()).abs().argmin(dim=-1)
        if number == 2:
            nearest = nearest.maximum(values > 0)
        # Around 0, the border between two codes may lie 5e-9 off.
        is_clear = (values.abs() - 2.775e-7).abs() > 5e-9
        assert torch.equal(codes[number - 1].cpu().long()[is_clear], nearest[is_clear])


def test_every_code_is_decoded_and_kept(device):
    every = torch.arange(256, dtype=torch.uint8, device=device)
    codes, scales = torch.stack([every, every]), torch.full((2, 1), 4.0, device=device)
    keep = {"lr": -1.0, "keep1": 1.0, "keep2": 1.0}
    mean, inverse_root = (torch.zeros(256, device=device) for _ in range(2))
    batch = adam_batch(mean, torch.zeros_like(mean), codes, scales)
    ops.optimizer_step(batch, Coefficients(**keep, weight2=0.0, eps=1.0), None)
    torch.testing.assert_close(mean.cpu(), 4 * F.create_dynamic_map(), rtol=2e-6, atol=0)
    assert torch.equal(codes, torch.stack([every, every]))

    codes[0] = 255
    batch = adam_batch(inverse_root, torch.zeros_like(mean), codes, scales)
    ops.optimizer_step(batch, Coefficients(**keep, eps=1e-20), None)
    squares = (4 / inverse_root.cpu().double()) ** 2
    torch.testing.assert_close(
        squares.float(), 4 * F.create_dynamic_map(False), rtol=3e-6, atol=1e-30
    )


@pytest.mark.parametrize("count", [1, 255, 16384, 16384 + 257])
def test_odd_addresses_give_the_same_bits_and_nothing_strays(device, count):
    kinds = [(count, torch.bfloat16)] * 2 + [(count, torch.uint8)] * 2
    kinds += [(-(-count // 256), torch.float32)] * 2
    guards = [Guarded((size,), dtype, device) for size, dtype in kinds]
    fresh = [(torch.rand(size) * 200).to(device, dtype) for size, dtype in kinds]
    odd = [guard.buffer.copy_(tensor) for guard, tensor in zip(guards, fresh, strict=True)]
    coefficients = Coefficients(3.0, eps=1e-8, keep1=0.5, gain1=0.5, keep2=0.5, gain2=0.5)
    for tensors in (fresh, odd):
        ops.optimizer_step(adam_batch(*tensors[:2], tensors[2:4], tensors[4:]), coefficients, None)
    for guard, expected in zip(guards, fresh, strict=True):
        assert_same_bits(guard.buffer, expected)
        guard.assert_intact()


def test_strided_parameters_and_gradients_step_like_dense_ones(device):
    shapes = [(8, 30, 5, 5), (90, 70), (40,)]
    dense, strided = make_params(device, shapes=shapes), make_params(device, shapes=shapes)
    strided[0].data = strided[0].data.to(memory_format=torch.channels_last)
    optimizers = [optim.LAMB8bit(params, lr=0.1) for params in (dense, strided)]
    for step in range(2):
        for params, optimizer in zip((dense, strided), optimizers, strict=True):
            set_gradients(params, step)
            if params is strided:
                params[1].grad = params[1].grad.t().contiguous().t()
            optimizer.step()
    assert strided[0].is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(flat(strided), flat(dense))


@pytest.mark.parametrize("negated", ["gradient", "parameter", "state"])
def test_a_negative_view_counts_with_its_sign(device, negated):
    def seen_through_a_view(tensor):
        view = torch.complex(tensor, -tensor).conj().imag
        assert view.is_neg()
        assert view.is_contiguous()  # for it has one element
        return view

    param = torch.nn.Parameter(torch.ones(1, device=device))
    optimizer = optim.SGD([param], lr=1, momentum=0.5)
    param.grad = torch.full_like(param, 2)
    for _ in range(3):  # until steps reuse their checks
        optimizer.step()
    state = optimizer.state[param]
    if negated == "gradient":
        param.grad = seen_through_a_view(param.grad)
    elif negated == "parameter":
        param.data = seen_through_a_view(param.data)
    else:
        state["state1"] = seen_through_a_view(state["state1"])
    optimizer.step()
    assert (param.item(), state["state1"].item()) == (1 - 2 - 3 - 3.5 - 3.75, 3.75)


def test_a_batch_steps_like_its_tensors_alone(device):
    shapes = [(0, 768), (4100,), (3,), (0,), (20000,), (5000,), (4096,), (0,)]
    together, alone = make_params(device, shapes=shapes), make_params(device, shapes=shapes)
    settings = {"lr": 0.1, "max_unorm": 0.1, "min_8bit_size": 0}
    optimizers = [optim.LAMB8bit(group, **settings) for group in (together, *zip(alone))]
    for params in (together, alone):
        set_gradients(params, 0)
    for optimizer in optimizers:
        optimizer.step()
    assert torch.equal(flat(together), flat(alone))
    for param, start in zip(together, make_params(shapes=shapes), strict=True):
        # Adam's first direction is the gradient's sign, shrunk to a tenth of the tensor's norm.
        size = 0.1 * 0.1 * flat([start]).square().mean().sqrt()
        expected = flat([start]) - size * flat([param.grad]).sign()
        torch.testing.assert_close(flat([param]), expected, rtol=0, atol=1e-4)


def test_float32_gradients_serve_bfloat16_parameters(device):
    param, grad = torch.randn(300).to(device, torch.bfloat16), torch.randn(300).to(device)
    state = torch.zeros_like(grad)
    expected = (param.float() - 0.5 * grad).bfloat16()
    F.optimizer_update_32bit("momentum", grad, param, state, 0.9, 0.0, 1, 0.5)
    assert_same_bits(state, grad)
    assert_same_bits(param, expected)


@pytest.mark.sampled
@pytest.mark.parametrize("wild", [float("nan"), float("inf"), -3e38])
@pytest.mark.parametrize("block_wise", [True, False])
def test_a_wild_gradient_clears_only_its_own_8bit_state(device, wild, block_wise):
    (param,) = make_params(device, shapes=[(5000,)])
    optimizer = optim.AdamW8bit([param], lr=0.01, block_wise=block_wise)
    before = train(optimizer, 1)
    param.grad[7] = wild
    optimizer.step()
    assert (flat([param]) == before).nonzero().tolist() == [[7]]
    assert param.isfinite().all()
    for number in (1, 2):
        state = decoded(optimizer.state[param], number)
        assert state[7] == 0
        assert state.isfinite().all()
        assert state[:7].all()


def test_with_float_state_a_nan_shows_in_its_own_element(device):
    (param,) = make_params(device, shapes=[(300,)])
    param.grad = torch.ones_like(param).index_fill(0, torch.tensor(7, device=device), torch.nan)
    optim.Lion([param]).step()
    assert param.isnan().nonzero().tolist() == [[7]]


def test_zeros_stay_exact_and_faded_state_becomes_zero(device):
    (param,) = make_params(device, shapes=[(4200,)])
    start, optimizer = flat([param]), optim.Adam8bit([param], lr=0.1)
    param.grad = torch.zeros_like(param)
    param.grad[256:300], param.grad[300], param.grad[512:768] = 1.0, 1e-9, 1e-35
    optimizer.step()
    state = optimizer.state[param]
    assert torch.equal(flat([param])[301:], start[301:])
    assert decoded(state, 1).nonzero().flatten().tolist() == list(range(256, 300))
    assert decoded(state, 2).nonzero().flatten().tolist() == list(range(256, 301))


@pytest.mark.parametrize("rule", ["adam", "rmsprop"])
def test_a_small_mean_square_beside_a_large_one_gives_no_large_step(device, rule):
    (param,) = make_params(device, shapes=[(4096,)])
    factory, settings = RULES[rule]
    optimizer = factory([param], lr=1e-3, optim_bits=8, **settings)
    param.grad = torch.full_like(param, 1e-4).index_fill(0, torch.tensor(0, device=device), 1.0)
    optimizer.step()
    # Nothing for Adam to divide by, and no deviation from RMSprop's mean.
    before, state = flat([param]), optimizer.state[param]
    param.grad = torch.zeros_like(param) if rule == "adam" else decoded(state, 3).to(param)
    optimizer.step()
    assert (flat([param]) - before).abs().max() < (1e-3 if rule == "adam" else 7e-3)


@pytest.mark.parametrize("block_wise", [True, False])
def test_padding_does_not_reach_the_scales_when_eps_is_zero(device, block_wise):
    params = make_params(device, shapes=[(4101,)])
    optimizer = optim.RMSprop8bit(params, eps=0, momentum=0.5, centered=True, block_wise=block_wise)
    assert train(optimizer, 2).isfinite().all()


@pytest.mark.parametrize("bits", [8, 32])
def test_skip_zeros_leaves_parameter_and_state_alone(device, bits):
    (param,) = make_params(device, shapes=[(5000,)])
    optimizer = optim.AdamW([param], lr=0.1, optim_bits=bits, skip_zeros=True)
    before, state = train(optimizer, 1), optimizer.state[param]
    squares = decoded(state, 2).clone()
    param.grad[:700] = 0
    optimizer.step()
    assert (flat([param]) == before).nonzero().flatten().tolist() == list(range(700))
    torch.testing.assert_close(decoded(state, 2)[:512], squares[:512], rtol=1e-6, atol=0)


@pytest.mark.not_on("reference")  # which draws the same, as the next test shows
def test_stochastic_rounding_keeps_steps_that_bfloat16_would_lose(fast_device):
    means = []
    for stochastic in (False, True):
        param = torch.nn.Parameter(torch.ones(20000, dtype=torch.bfloat16, device=fast_device))
        optimizer = optim.Adam8bit([param], lr=1e-4, stochastic_rounding=stochastic)
        param.grad = torch.ones_like(param)
        for _ in range(200):
            optimizer.step()
        means.append(param.double().mean().item())
    assert means == [1.0, pytest.approx(0.98, abs=3e-4)]
    # As 200 independent draws would give.
    assert param.double().std().item() == pytest.approx(0.00873, rel=0.05)


def test_every_backend_draws_the_same(device):
    def rounded(device):
        params = make_params(device, torch.bfloat16, [(20000,), (20000,)])
        for param in params:
            param.data.fill_(1)[:3] = torch.tensor([torch.nan, torch.inf, 0])
            param.grad = torch.full_like(param, 2**-9).index_fill(
                0, torch.tensor(2, device=device), 0
            )
        optim.SGD(params, lr=1, stochastic_rounding=True, seed=5).step()
        return [param.detach().cpu() for param in params]

    first, second = rounded(device)
    assert_same_bits(second[1:], on_reference(rounded, "cpu")[1][1:])
    assert first[0].isnan()
    assert first[1:3].tolist() == [torch.inf, 0]
    assert (first[3:] == 1).float().mean() == pytest.approx(0.5, abs=0.015)
    assert (first == second).float().mean() == pytest.approx(0.5, abs=0.015)


def test_measures_are_those_of_the_step(device):
    param, grad = torch.randn(2, 40001).to(device)
    velocity = torch.randn(40001).to(device)
    batch = Batch(
        rules.RULES["momentum"], FLOAT, [param], [grad], [[velocity], [], []], [[], [], []]
    )
    before = flat(batch.written())
    measures = ops.optimizer_measure(batch, Coefficients(1.0, keep1=0.5, gain1=2.0), None)
    assert torch.equal(flat(batch.written()), before)
    new = 0.5 * velocity.double() + 2 * grad.double()
    expected = [*(item.double().square().sum() for item in (grad, param, new)), new.abs().max()]
    torch.testing.assert_close(
        flat([measures]), flat([*expected, torch.zeros(2)]), rtol=2e-6, atol=0
    )


def test_the_number_of_threads_does_not_show():
    results = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        results.append(train(optim.LAMB8bit(make_params(shapes=[(300001,)]), max_unorm=0.1), 3))
    assert torch.equal(*results)


@mock.patch.dict(rules.RULES)
def test_a_new_rule_runs_on_a_kernel_that_exists(device):
    class Signum(rules.Rule):
        """The sign of the momentum: Lion with one beta."""

        name, kernel, slots = "signum", "lion", (Slot(1),)

        def own_coefficients(self, settings, step):
            return {"keep2": settings.betas[0], "gain2": 1 - settings.betas[0]}

    (param,) = make_params(device, shapes=[(300,)])
    optimizer = Optimizer1State("signum", [param], lr=0.25, betas=(0.5, 0.0))
    expected, momentum = flat([param]), 0
    for step in range(3):
        found = train(optimizer, 1, step)
        momentum = 0.5 * momentum + 0.5 * flat([param.grad])
        expected -= 0.25 * momentum.sign()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("max_unorm", [0.0, 1.0])
@mock.patch.dict(rules.RULES)
def test_a_rule_without_a_kernel_raises_and_changes_nothing(device, max_unorm):
    class Novel(rules.Rule):
        name, kernel, slots = "novel", "novel", (Slot(1),)

    params = make_params(device)
    optimizer = Optimizer1State("novel", params, max_unorm=max_unorm)
    with pytest.raises(BackendError, match="do not have the optimizer rule 'novel'"):
        train(optimizer, 1)
    assert torch.equal(flat(params), flat(make_params()))


def test_a_codec_without_a_kernel_raises_and_changes_nothing(device):
    codec = Codec("linear", 8, torch.uint8, "range", 256)
    param, codes = torch.ones(256, device=device), torch.ones(256, device=device).byte()
    states, scales = [[codes], [], []], [[torch.ones(1, device=device)], [], []]
    batch = Batch(rules.RULES["lion"], codec, [param], [param.clone()], states, scales)
    with pytest.raises(BackendError, match="cannot store optimizer state as 'linear'"):
        ops.optimizer_step(batch, Coefficients(1.0, gain1=1.0), None)
    assert (flat(batch.written()) == 1).all()


@pytest.mark.not_on("reference", "triton", "gpu")
@pytest.mark.parametrize(("enum", "number"), [("NybbleRule", 5), ("NybbleStorage", 3)])
def test_a_native_library_refuses_what_only_its_header_lists(device, enum, number):
    param = torch.ones(256, device=device)
    codes, scales = torch.ones(2, 256, device=device).byte(), torch.ones(2, 1, device=device)
    batch = adam_batch(param, param.clone(), codes, scales)
    real = arguments.enum

    def renumbered(name, *prefix):
        return dict.fromkeys(real(name, *prefix), number) if name == enum else real(name, *prefix)

    with mock.patch.object(arguments, "enum", renumbered):
        for op in (ops.optimizer_step, ops.optimizer_measure):
            with pytest.raises(BackendError, match=r"failed: the kernels .*not .* optimizer"):
                op(batch, Coefficients(1.0, gain1=1.0), None)
    assert (flat(batch.written()) == 1).all()
