"""4-bit state and Muon: resuming, and taking over from other optimizers."""

from functools import partial

import pytest
import torch

from nybble import optim

from support.layers import through_torch_save
from support.numerics import relative_error
from support.training import flat, make_params, train

MATRICES = [(70, 65), (64, 129)]
CENTERED = {"centered": True, "momentum": 0.5, "alpha": 0.8}
NEW = {
    "4 bits": partial(optim.AdamW4bit, lr=0.01, stochastic_rounding=True),
    "muon": partial(optim.Muon8bit, lr=0.01, stochastic_rounding=True),
    "capturable": partial(optim.AdamW4bit, lr=0.01, capturable=True),
}


def after(factory, optimizer, saved):
    """Return an optimizer of copies of the parameters, which has loaded `saved`."""
    params = optimizer.param_groups[0]["params"]
    fresh = factory([torch.nn.Parameter(param.detach().clone()) for param in params])
    fresh.load_state_dict(through_torch_save(saved))
    return fresh


@pytest.mark.parametrize("name", NEW)
def test_a_run_resumes_bit_for_bit(layer_device, name):
    optimizer = NEW[name](make_params(layer_device, torch.bfloat16, MATRICES))
    train(optimizer, 3)
    resumed = after(NEW[name], optimizer, optimizer.state_dict())
    assert torch.equal(train(resumed, 3, 3), train(optimizer, 3, 3))


@pytest.mark.parametrize(
    ("source", "target", "bytes_a_weight"),
    [
        (optim.AdamW8bit, optim.AdamW4bit, 1),
        (torch.optim.AdamW, optim.AdamW4bit, 1),
        (optim.AdamW4bit, optim.AdamW8bit, 2),
        (optim.AdamW4bit, torch.optim.AdamW, 8),
        (torch.optim.RMSprop, optim.RMSprop4bit, 0.5),
        (optim.RMSprop4bit, torch.optim.RMSprop, 4),
        (partial(torch.optim.RMSprop, **CENTERED), partial(optim.RMSprop8bit, **CENTERED), 3),
        (partial(optim.RMSprop8bit, **CENTERED), partial(torch.optim.RMSprop, **CENTERED), 12),
        (torch.optim.Muon, optim.Muon8bit, 1),
        (optim.Muon8bit, torch.optim.Muon, 4),
    ],
)
def test_another_optimizer_takes_over(layer_device, source, target, bytes_a_weight):
    optimizer = source(params := make_params(layer_device, shapes=MATRICES), lr=0.01)
    start = train(optimizer, 9)
    if target is torch.optim.Muon:
        saved = optimizer.to_torch_state_dicts()[0]
    else:
        is_for_torch = getattr(target, "func", target).__module__.startswith("torch")
        saved = optim.to_torch_state_dict(optimizer) if is_for_torch else optimizer.state_dict()
    heir = after(target, optimizer, saved)
    afresh = target([torch.nn.Parameter(x.detach().clone()) for x in params], lr=0.01)
    found, forgetful, expected = (train(x, 1, 9) - start for x in (heir, afresh, optimizer))
    assert relative_error(found, expected) < min(0.2, relative_error(forgetful, expected) / 3)
    held = (x for state in heir.state.values() for x in state.values() if torch.is_tensor(x))
    assert sum(x.nbytes for x in held if x.numel() > 256) == bytes_a_weight * len(flat(params))


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (partial(optim.Adam4bit, amsgrad=True), "amsgrad"),
        (partial(optim.AdEMAMix, optim_bits=4), "slow mean"),
        (partial(optim.Adagrad, optim_bits=4), "never forgets"),
        (partial(optim.RMSprop4bit, centered=True), "centered"),
        (partial(optim.AdamW4bit, block_wise=False), "block_wise"),
    ],
)
def test_what_4_bits_cannot_hold_is_refused(factory, cause):
    with pytest.raises(ValueError, match=cause):
        factory(make_params())


def test_4_bit_codes_of_another_size_are_refused():
    optimizer = optim.AdamW4bit(make_params(shapes=MATRICES))
    train(optimizer, 1)
    with pytest.raises(ValueError, match="not that of its 4-bit codes"):
        optim.AdamW4bit(make_params(shapes=MATRICES[::-1])).load_state_dict(optimizer.state_dict())
