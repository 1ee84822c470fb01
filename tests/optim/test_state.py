"""Saving, loading and converting optimizer state."""

import copy
import io
import pickle

import pytest
import torch

import nybble.functional as F
from nybble import optim

from support.numerics import relative_error
from support.training import decoded, flat, make_params, parameters_of, train

NESTING = "__bnb_optimizer_quant_state__"
SETUPS = {
    "adamw": (optim.AdamW8bit, {"stochastic_rounding": True, "seed": 3}),
    "amsgrad": (optim.Adam8bit, {"amsgrad": True, "block_wise": False, "percentile_clipping": 5}),
    "ademamix": (optim.AdEMAMix8bit, {"t_alpha": 10, "t_beta3": 10}),
    "lamb": (optim.LAMB32bit, {}),
    "sgd": (optim.SGD8bit, {"momentum": 0.9, "dampening": 0.5}),
    "stateless": (optim.SGD8bit, {}),
    "lars": (optim.PytorchLARS, {"momentum": 0.9, "dampening": 0.5}),
    "rmsprop": (optim.RMSprop8bit, {"centered": True}),
}


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def taking_over(factory, source, state_dict=None, **settings):
    optimizer = factory(copy.deepcopy(parameters_of(source)), **settings)
    optimizer.load_state_dict(through_a_file(state_dict or source.state_dict()))
    return optimizer


def assert_continue_alike(first, second, limit):
    start = flat(parameters_of(first))
    assert relative_error(train(first, 5, 20) - start, train(second, 5, 20) - start) < limit


@pytest.mark.parametrize("setup", SETUPS)
def test_a_resumed_run_continues_bit_for_bit(layer_device, setup):
    factory, settings = SETUPS[setup]
    original = factory(make_params(layer_device, torch.bfloat16), lr=0.05, **settings)
    train(original, 4)
    resumed = taking_over(factory, original, lr=7.0, **settings)
    copies = [copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    expected = train(original, 4, 4)
    for optimizer in (resumed, *copies):
        assert torch.equal(train(optimizer, 4, 4), expected)


def test_loading_copies_and_hooks_see_the_stored_form():
    source, target, seen = optim.Adam8bit(make_params()), optim.Adam8bit(make_params()), []
    source.register_state_dict_post_hook(lambda _, saved: seen.append(list(saved["state"][0])))
    target.register_load_state_dict_pre_hook(lambda _, saved: seen.append(list(saved["state"][0])))
    target.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    train(source, 1)
    target.load_state_dict(saved := source.state_dict())
    before = copy.deepcopy(saved["state"][0][NESTING])
    train(target, 1, 1)
    assert seen == [["step", NESTING], ["step", NESTING], 3]
    assert all(torch.equal(saved["state"][0][NESTING][key], before[key]) for key in before)


@pytest.mark.parametrize(
    "name",
    [
        "AdamW8bit",
        "Adam32bit",
        "Lion8bit",
        "SGD8bit",
        "RMSprop8bit",
        "Adagrad8bit",
        "AdEMAMix8bit",
        "LARS32bit",
        "PytorchLARS",
    ],
)
@pytest.mark.parametrize("from_theirs", [True, False])
def test_bitsandbytes_and_nybble_load_each_other(bnb, name, from_theirs):
    factories = [getattr(module, name) for module in (optim, bnb.optim)]
    settings = {"momentum": 0.8} if "SGD" in name or "LARS" in name else {}
    source = factories[from_theirs](make_params(), lr=0.02, **settings)
    train(source, 20)
    settings = {"momentum": 0.1} if settings else {}
    target = taking_over(factories[not from_theirs], source, lr=5.0, **settings)
    assert_continue_alike(source, target, 0.03 if "8bit" in name else 1e-4)


def old_checkpoint(source, blocksize, maps):
    """As older versions stored it: not nested, and with few keys in a group."""
    floats, state = source.state[parameters_of(source)[0]], {"step": 20}
    for number, signed in ((1, True), (2, False)):
        codes, blocks = F.quantize_blockwise(
            floats[f"state{number}"], maps(signed), blocksize=blocksize
        )
        state |= {
            f"state{number}": codes,
            f"qmap{number}": blocks.code,
            f"absmax{number}": blocks.absmax,
        }
        floats[f"state{number}"] = F.dequantize_blockwise(codes, blocks)
    group = {"lr": 0.02, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "params": [0]}
    return {"state": {0: state}, "param_groups": [group]}


@pytest.mark.parametrize(
    ("blocksize", "maps", "limit"),
    [
        (256, F.create_dynamic_map, 1e-7),
        (2048, F.create_dynamic_map, 1e-7),
        (2048, lambda signed: F.create_dynamic_map(signed, 5), 0.02),
    ],
)
def test_older_forms_load(blocksize, maps, limit):
    source = optim.Adam(make_params(shapes=[(70, 65)]), lr=0.02)
    train(source, 20)
    target = taking_over(optim.Adam8bit, source, old_checkpoint(source, blocksize, maps))
    ours, theirs = (next(iter(item.state.values())) for item in (target, source))
    for number in (1, 2):
        assert relative_error(decoded(ours, number), decoded(theirs, number)) < limit
    assert_continue_alike(source, target, 0.03)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdamW", {"weight_decay": 0.3}),
        ("Adam", {"weight_decay": 0.3, "amsgrad": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ],
)
@pytest.mark.parametrize(
    "storage", [{"optim_bits": 32}, {"optim_bits": 8}, {"optim_bits": 8, "block_wise": False}]
)
def test_pytorchs_state_is_converted_both_ways(layer_device, name, settings, storage):
    is_float, theirs = storage["optim_bits"] == 32, getattr(torch.optim, name)
    source = theirs(make_params(layer_device), lr=0.02, **settings)
    train(source, 20)
    ours = taking_over(getattr(optim, name), source, lr=5.0, **storage)
    assert ours.state[parameters_of(ours)[0]]["state1"].is_floating_point() == is_float
    assert_continue_alike(source, ours, 1e-5 if is_float else 0.04)
    back = taking_over(theirs, ours, optim.to_torch_state_dict(ours), lr=5.0)
    assert_continue_alike(ours, back, 1e-5 if is_float else 0.03)


def test_state_for_pytorch_has_the_layout_of_its_parameter():
    (param,) = make_params(shapes=[(8, 30, 5, 5)])
    param.data = param.data.to(memory_format=torch.channels_last)
    ours = optim.AdamW32bit([param], lr=0.02)
    train(ours, 3)
    saved = optim.to_torch_state_dict(ours)
    assert saved["state"][0]["exp_avg"].stride() == param.stride()
    assert_continue_alike(ours, taking_over(torch.optim.AdamW, ours, saved), 1e-5)


def test_only_some_rules_have_a_pytorch_form():
    source = torch.optim.AdamW(make_params())
    train(source, 1)
    with pytest.raises(ValueError, match="PyTorch's exp_avg, which lion cannot take over"):
        taking_over(optim.Lion8bit, source)
    with pytest.raises(TypeError, match="Lion8bit is not one of nybble's Adam, SGD"):
        optim.to_torch_state_dict(optim.Lion8bit(make_params()))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("state1", torch.zeros(65, 70).byte(), r"parameter 0, .*state1 has shape \(65, 70\)"),
        ("state1", torch.zeros(70, 65), "state1 has scales and must be uint8"),
        ("state2", None, "lacks state2"),
        ("state2", [1, 2], "state2 is not a dense tensor"),
        ("absmax1", None, "state1 is torch.uint8, but has no scales"),
        ("absmax2", None, "absmax2 is missing"),
        ("absmax2", torch.zeros(17), "absmax2 has 17 elements, but needs 18"),
        ("absmax2", torch.zeros(18).half(), "absmax2 must be torch.float32"),
        ("qmap1", torch.zeros(255), "qmap1 has 255 elements"),
        ("gnorm_vec", torch.zeros(3), "gnorm_vec has 3 elements"),
        ("step", -1, "step must be a whole number"),
        ("step", float("nan"), "step must be a whole number"),
        ("betas", (0.9,), "betas must be 2 numbers"),
        ("params", [0, 1], r"saved groups hold \[2\] parameters"),
    ],
)
def test_a_bad_checkpoint_is_named_and_changes_nothing(key, value, message):
    optimizer, twin = optim.Adam8bit(make_params()), optim.Adam8bit(make_params())
    train(optimizer, 1)
    saved = through_a_file(optimizer.state_dict())
    (group,) = saved["param_groups"]
    place = group if key in group else saved["state"][0][NESTING]
    group["lr"], place[key] = 9.0, value
    if value is None:
        del place[key]
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert torch.equal(train(optimizer, 1, 1), train(twin, 2))


def test_state_of_another_rule_is_refused():
    source = optim.Adam8bit(make_params())
    train(source, 1)
    with pytest.raises(ValueError, match="state2, for which lion has no use"):
        taking_over(optim.Lion8bit, source)


class Projecting(optim.AdamW):
    """As GaLore does, this lets its base step a smaller tensor in the parameter's place."""

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        (param,) = group["params"]
        whole, grad = param.data, param.grad
        param.data = whole[:, :64].clone()
        param.grad = grad[:, :64]
        if "state1" not in self.state[param]:
            self.init_state(group, param, 0, 0)
        self.update_step(group, param, 0, 0)
        whole[:, :64] = param.data
        param.data = whole
        param.grad = grad


@pytest.mark.parametrize("bits", [8, 32])
def test_a_subclass_resumes_with_state_of_another_shape(layer_device, bits):
    original = Projecting(make_params(layer_device, shapes=[(70, 200)]), optim_bits=bits)
    before = train(original, 3)
    resumed = taking_over(Projecting, original, optim_bits=bits)
    assert resumed.state[parameters_of(resumed)[0]]["state1"].shape == (70, 64)
    with pytest.raises(ValueError, match=r"state1 has shape \(70, 64\), not \(70, 200\)"):
        taking_over(optim.AdamW, original)
    expected = train(original, 3, 3)
    assert (expected != before).sum() == 70 * 64
    assert torch.equal(train(resumed, 3, 3), expected)


@pytest.mark.parametrize("change", ["kept", "scaled", "replaced", "cleared", "deleted", "loaded"])
def test_pytorchlars_keeps_its_momentum_as_sgd_does(change):
    ours = optim.PytorchLARS(make_params(), 0.1, 0.9, 0.5, max_unorm=0)
    theirs = torch.optim.SGD(make_params(), 0.1, 0.9, 0.5)
    found = []
    for optimizer in (ours, theirs):
        train(optimizer, 3)
        state = optimizer.state[parameters_of(optimizer)[0]]
        if change == "scaled":
            state["momentum_buffer"].mul_(3)
        elif change in ("replaced", "cleared"):
            state["momentum_buffer"] = torch.ones(70, 65) if change == "replaced" else None
        elif change == "deleted":
            del state["momentum_buffer"]
        elif change == "loaded":
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        params = train(optimizer, 2, 3)
        buffers = flat(state["momentum_buffer"] for state in optimizer.state.values())
        found.append((params, buffers))
    torch.testing.assert_close(*found, rtol=0, atol=1e-5)
