"""Each rule, and each of its arguments, against PyTorch or its paper in float64."""

import functools

import pytest
import torch

from nybble import optim

from support import papers
from support.numerics import relative_error
from support.training import flat, make_params, set_gradients, train


def paper(rule):
    return functools.partial(papers.Paper, rule=rule)


ADAM = {"betas": (0.7, 0.9), "eps": 0.1, "weight_decay": 0.5, "amsgrad": True}
SGD = {"momentum": 0.8, "weight_decay": 0.5}
# Ours, the reference, and arguments. Each argument in turn is also left out.
CASES = {
    "adam": (optim.Adam, torch.optim.AdamW, {**ADAM, "maximize": True}),
    "adam-l2": (
        optim.Adam,
        torch.optim.Adam,
        {"weight_decay": 0.5, "decoupled_weight_decay": False},
    ),
    "adamw": (optim.AdamW, torch.optim.AdamW, ADAM),
    "sgd-plain": (optim.SGD, torch.optim.SGD, {"weight_decay": 0.5, "maximize": True}),
    "sgd-dampened": (optim.SGD, torch.optim.SGD, {**SGD, "dampening": 0.3}),
    "sgd-nesterov": (optim.SGD, torch.optim.SGD, {**SGD, "nesterov": True}),
    "rmsprop": (
        optim.RMSprop,
        torch.optim.RMSprop,
        {"alpha": 0.9, "eps": 0.1, "weight_decay": 0.5},
    ),
    "rmsprop-all": (optim.RMSprop, torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
    "adagrad": (
        *(optim.Adagrad, torch.optim.Adagrad),
        {"lr_decay": 0.1, "weight_decay": 0.5, "initial_accumulator_value": 2.0, "eps": 0.1},
    ),
    "lion": (optim.Lion, paper(papers.lion), {"betas": (0.6, 0.8), "weight_decay": 0.5}),
    "lamb": (optim.LAMB, paper(papers.lamb), {**ADAM, "max_unorm": 0.3}),
    "lamb-l2": (
        *(optim.LAMB, paper(papers.lamb)),
        {"weight_decay": 0.5, "adam_w_mode": False, "bias_correction": False},
    ),
    "lars": (optim.LARS, paper(papers.lars), {**SGD, "dampening": 0.3, "max_unorm": 0.5}),
    "lars-nesterov": (optim.PytorchLARS, paper(papers.lars), {**SGD, "nesterov": True}),
    "ademamix": (
        *(optim.AdEMAMix, paper(papers.ademamix)),
        {
            "betas": (0.8, 0.9, 0.97),
            "alpha": 3,
            "t_alpha": 50,
            "t_beta3": 30,
            "eps": 0.1,
            "weight_decay": 0.5,
        },
    ),
}


def movement(factory, settings, steps, device="cpu", dtype=torch.float32):
    start = flat(make_params())
    return train(factory(make_params(device, dtype), lr=0.01, **settings), steps) - start


@functools.cache
def expected_movement(case, steps):
    _, reference, settings = CASES[case]
    return movement(reference, settings, steps, dtype=torch.float64)


@pytest.mark.parametrize("case", CASES)
def test_float_state_follows_the_reference(request, device, case):
    ours, _, settings = CASES[case]
    # One build goes past AdEMAMix's warm-up. The numbers of a late step are the same for all.
    steps = {"triton": 3, "cpu-portable": 100}.get(request.node.callspec.params["device"], 15)
    error = relative_error(movement(ours, settings, steps, device), expected_movement(case, steps))
    # A sign that falls the other way moves one of Lion's weights by two steps.
    assert error < (2e-3 if case == "lion" else 1e-4)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("bits", [8, 32])
def test_every_argument_has_an_effect(case, bits):
    ours, _, settings = CASES[case]
    storage = {} if ours is optim.PytorchLARS else {"optim_bits": bits}
    moved = movement(ours, settings | storage, 15)[:4550]
    for key in settings:
        others = {name: value for name, value in settings.items() if name != key}
        if key == "momentum" and "nesterov" in others:
            others[key] = 0.4
        assert relative_error(moved, movement(ours, others | storage, 15)[:4550]) > 2e-3, key


@pytest.mark.parametrize(
    "case", [case for case in CASES if case not in ("lars-nesterov", "sgd-plain")]
)
@pytest.mark.parametrize("block_wise", [True, False])
def test_8bit_state_stays_near_the_reference(case, block_wise):
    ours, _, settings = CASES[case]
    moved = movement(ours, settings | {"optim_bits": 8, "block_wise": block_wise}, 100)
    assert (
        1e-4
        < relative_error(moved, expected_movement(case, 100))
        < (0.12 if case == "lion" else 0.08)
    )


@pytest.mark.parametrize("name", ["AdamW", "Lion", "SGD", "RMSprop", "Adagrad", "AdEMAMix"])
@pytest.mark.parametrize("bits", [8, 32])
def test_defaults_move_as_in_bitsandbytes(bnb, name, bits):
    settings = {"optim_bits": bits} | ({"momentum": 0.9} if name == "SGD" else {})
    moved = [movement(getattr(module, name), settings, 20) for module in (optim, bnb.optim)]
    assert relative_error(*moved) < (0.03 if bits == 8 else 1e-4)


@pytest.mark.parametrize("bits", [8, 32])
def test_percentile_clipping_limits_spikes_to_a_past_norm(layer_device, bits):
    params, plain = make_params(layer_device), make_params(layer_device)
    clipping = optim.SGD(params, 0.1, 0.5, optim_bits=bits, percentile_clipping=50)
    by_hand, norms, clipped = optim.SGD(plain, 0.1, 0.5, optim_bits=bits), {}, 0
    for step in range(120):
        set_gradients(params, step)
        for index, (source, param) in enumerate(zip(params, plain, strict=True)):
            norm = source.grad.norm().item()
            norms[index] = [*norms.get(index, [norm] * 100)[1:], norm]
            factor = min(1, sorted(norms[index])[50] / norm)
            param.grad, clipped = source.grad * factor, clipped + (factor < 0.5)
        clipping.step()
        by_hand.step()
    assert clipped >= 24
    assert relative_error(flat(params), flat(plain)) < (2e-4 if bits == 8 else 1e-6)


def test_limits_do_not_freeze_what_starts_at_zero():
    param = torch.nn.Parameter(torch.zeros(10))
    optimizer = optim.LAMB([param], lr=0.1, percentile_clipping=5)
    for grad in (0.0, 1.0):
        param.grad = torch.full((10,), grad)
        optimizer.step()
    assert (param < -0.05).all()


def test_unorm_vec_holds_the_squared_norm_before_shrinking(layer_device):
    optimizer = optim.LARS8bit(params := make_params(layer_device), 0.1, 0.9)
    train(optimizer, 1)
    for param in params:
        expected = param.grad.double().square().sum()[None]
        assert relative_error(optimizer.state[param]["unorm_vec"], expected) < 1e-6
