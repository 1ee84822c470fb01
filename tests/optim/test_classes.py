"""The optimizer classes as a training loop meets them."""

import copy
import gc
import inspect
import types

import pytest
import torch
from torch.optim import lr_scheduler

import nybble
from nybble import optim

from support.numerics import relative_error
from support.training import flat, make_params, parameters_of, set_gradients, train

CLASSES = [name for name in optim.__all__ if name[0].isupper() and name != "GlobalOptimManager"]


@pytest.fixture
def manager():
    found = optim.GlobalOptimManager.get_instance()
    yield found
    found.initialize()


def state_dtypes(optimizer):
    return [optimizer.state[param]["state1"].dtype for param in parameters_of(optimizer)]


@pytest.mark.filterwarnings("ignore:paging has no effect", "ignore:Muon cannot tell")
@pytest.mark.parametrize("name", CLASSES)
def test_each_class_has_the_state_of_its_name_and_descends(name):
    factory, bits = getattr(optim, name), {"4bit": 4, "8bit": 8}.get(name[-4:], 32)
    takes_momentum = "momentum" in inspect.signature(factory).parameters
    params = make_params()
    optimizer = factory(params, lr=0.01, **({"momentum": 0.5} if takes_momentum else {}))
    start = flat(params)
    for _ in range(3):
        for param in params:
            param.grad = param.detach().clone()
        optimizer.step()
    assert flat(params).norm() < start.norm() - 0.01
    assert state_dtypes(optimizer)[:2] == [
        torch.uint8 if bits < 32 else torch.float32,
        torch.float32,
    ]
    assert optimizer.is_paged == name.startswith("Paged")
    assert optimizer.args.optim_bits == bits


def test_min_8bit_size_and_args_choose_the_storage():
    small = optim.Adam8bit(make_params(), min_8bit_size=300)
    by_args = optim.Adam(make_params(), args=types.SimpleNamespace(optim_bits=8))
    for optimizer, quantized in ((small, 2), (by_args, 1)):
        train(optimizer, 1)
        assert state_dtypes(optimizer).count(torch.uint8) == quantized


def test_fused_and_foreach_are_accepted_and_sgd_needs_no_state():
    optimizer = optim.SGD8bit(make_params(), lr=0.1, fused=True, foreach=True)
    expected = train(torch.optim.SGD(make_params(), lr=0.1), 3)
    assert relative_error(train(optimizer, 3), expected) < 1e-6
    assert all(state == {"step": 3} for state in optimizer.state.values())


def test_paging_on_the_cpu_warns():
    with pytest.warns(UserWarning, match="paging has no effect"):
        train(optim.PagedAdamW8bit(make_params()), 1)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
def test_groups_and_schedulers_act_as_in_pytorch(name):
    results = []
    for module in (optim, torch.optim):
        first, *rest = make_params()
        own = {"betas": (0.5, 0.6)} if name == "AdamW" else {"momentum": 0.3}
        other = {"betas": (0.8, 0.7)} if name == "AdamW" else {"momentum": 0.6}
        groups = [{"params": [first], "weight_decay": 0.4}]
        optimizer = getattr(module, name)(groups, lr=0.1, **own)
        optimizer.add_param_group({"params": rest, "lr": torch.tensor(0.02), **other})
        train(optimizer, 3)
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.05], total_steps=20)
        for step in range(3, 20):
            train(optimizer, 1, step)
            scheduler.step()
        results.append(flat([first, *rest]))
    assert relative_error(*results) < 1e-5


def test_momentum_can_be_written_under_either_name():
    optimizer = optim.SGD(make_params(), 0.1, 0.9)
    (group,) = optimizer.param_groups
    assert group["betas"] == (0.9, 0)
    group["betas"] = (0.5, 0.1)
    train(optimizer, 1)
    assert (group["momentum"], group["dampening"]) == (0.5, 0.1)
    group["momentum"] = 0.7
    assert optimizer.state_dict()["param_groups"][0]["betas"] == (0.7, 0.1)


def test_a_group_may_use_the_constructors_names_or_is_refused():
    first, second, third = make_params()
    optimizer = optim.SGD([first], 0.1, 0.9)
    optimizer.add_param_group(optimizer.param_groups[0] | {"params": [second], "momentum": 0.5})
    assert optimizer.param_groups[1]["betas"] == (0.5, 0)
    with pytest.raises(ValueError, match="group cannot set is_paged"):
        optimizer.add_param_group({"params": [third], "is_paged": True})
    by_group = optim.LAMB([{"params": make_params(), "adam_w_mode": False}], weight_decay=0.5)
    by_argument = optim.LAMB(make_params(), adam_w_mode=False, weight_decay=0.5)
    assert torch.equal(train(by_group, 2), train(by_argument, 2))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_steps_twice():
    betas = torch.tensor(0.5), torch.tensor(0.75)
    ours, theirs = (
        optim.AdamW(make_params() * 2, 0.1, betas),
        optim.AdamW(make_params(), 0.1, (0.5, 0.75)),
    )
    train(ours, 1)
    for param, twin in zip(parameters_of(theirs), parameters_of(ours), strict=False):
        param.grad = twin.grad
    theirs.step()
    theirs.step()
    assert torch.equal(flat(parameters_of(ours)[:3]), flat(parameters_of(theirs)))


def test_a_parameter_without_a_gradient_keeps_its_own_count():
    results = []
    for module in (optim, torch.optim):
        optimizer = module.AdamW(params := make_params(), lr=0.1)
        for step in range(6):
            set_gradients(params, step)
            params[step % 2].grad = None if step < 5 else params[1].grad
            optimizer.step()
        results.append(flat(params))
    assert relative_error(*results) < 1e-6


def test_closures_hooks_and_version_counters():
    (param,), calls = make_params(shapes=[(5000,)]), []
    optimizer = optim.AdamW8bit([param])
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        optimizer.zero_grad()
        (loss := param.square().sum()).backward()
        return loss

    stale = param.square().sum()
    losses = [optimizer.step(closure).item() for _ in range(2)]
    assert losses[1] < losses[0]
    assert calls == ["before", "after"] * 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_grad_scaler_unscales_and_skips_overflows(layer_device):
    params, plain = make_params(layer_device), make_params(layer_device)
    optimizers = [optim.SGD8bit(group, 0.1, 0.9) for group in (params, plain)]
    scaler = torch.amp.GradScaler(layer_device.type, init_scale=1024.0)
    for factor in (1.0, torch.inf, 1.0):
        for optimizer in optimizers:
            optimizer.zero_grad()
        scaler.scale(sum(param.square().sum() for param in params) * factor).backward()
        scaler.step(optimizers[0])
        scaler.update()
        if factor == 1:
            sum(param.square().sum() for param in plain).backward()
            optimizers[1].step()
    assert scaler.get_scale() == 512
    assert torch.equal(flat(params), flat(plain))


def test_a_step_inside_a_compiled_function():
    optimizers = [optim.AdamW8bit(make_params()) for _ in range(2)]
    optimizers[0].step = torch.compile(optimizers[0].step, backend="eager")
    assert torch.equal(*(train(optimizer, 3) for optimizer in optimizers))


def test_the_seed_alone_decides_the_draws():
    def run(seed, global_seed):
        torch.manual_seed(global_seed)
        params = make_params(dtype=torch.bfloat16)
        return train(optim.AdamW8bit(params, stochastic_rounding=True, seed=seed), 3)

    assert torch.equal(run(1, 1), run(1, 2))
    assert not torch.equal(run(1, 1), run(2, 1))


def test_a_subclass_sees_each_parameter():
    class Doubling(optim.SGD):
        def update_step(self, group, p, gindex, pindex):
            p.grad *= 2
            super().update_step(group, p, gindex, pindex)

    doubled = train(Doubling(make_params(), 0.25, 0.9), 3)
    assert torch.equal(doubled, train(optim.SGD(make_params(), 0.5, 0.9), 3))


def test_overrides_hold_for_their_parameters_only(manager):
    params = make_params(shapes=[(5000,)] * 3)
    manager.register_parameters(params)
    manager.override_config(params[0], "optim_bits", 32)
    manager.override_config(params[1:2], key_value_dict={"lr": 0.0, "betas": (0.5, 0.0)})
    start, optimizer = flat(params), optim.SGD8bit(params, 0.1, 0.9)
    moved = (train(optimizer, 1) != start).view(3, -1).any(dim=1)
    assert state_dtypes(optimizer) == [torch.float32, torch.uint8, torch.uint8]
    assert moved.tolist() == [True, False, True]
    assert optimizer.get_config(0, 1, optimizer.param_groups[0])["momentum"] == 0.5

    other = optim.Adam8bit(make_params(shapes=[(5000,)] * 3))
    train(other, 1)
    assert state_dtypes(other) == [torch.uint8] * 3
    with pytest.raises(ValueError, match="'optim_bit' is no setting"):
        manager.override_config(params[0], "optim_bit", 8)


def test_registered_overrides_outlast_replaced_parameters(manager):
    model = torch.nn.Sequential(*(torch.nn.Linear(70, 70, False, "meta") for _ in range(2)))
    manager.register_parameters(model.parameters())
    manager.override_config(model[1].weight, "optim_bits", 32)
    optimizer = optim.Adam8bit(model.to_empty(device="cpu").parameters())
    gc.collect()
    train(optimizer, 1)
    assert state_dtypes(optimizer) == [torch.uint8, torch.float32]

    del model, optimizer
    gc.collect()
    later = optim.Adam8bit(make_params(shapes=[(70, 70)] * 2))
    train(later, 1)
    assert not manager.pid2config
    assert state_dtypes(later) == [torch.uint8] * 2


@pytest.mark.parametrize("kind", [nybble.nn.Embedding, nybble.nn.StableEmbedding])
def test_embeddings_and_their_copies_get_32bit_state(kind):
    first = kind(100, 64, padding_idx=3)
    assert not first.weight[3].any()
    assert 0.18 < first.weight.abs().max() <= (6 / 164) ** 0.5
    weights = [
        first.weight,
        (twin := copy.deepcopy(first)).weight,
        torch.nn.Embedding(100, 64).weight,
    ]
    optimizer = optim.Adam8bit(weights)
    train(optimizer, 1)
    assert state_dtypes(optimizer) == [torch.float32, torch.float32, torch.uint8]
    assert twin.weight is weights[1]


def test_stable_embedding_matches_bitsandbytes(bnb):
    theirs, ours, indices = (
        bnb.nn.StableEmbedding(30, 16),
        nybble.nn.StableEmbedding(30, 16),
        torch.arange(30),
    )
    torch.nn.init.normal_(theirs.norm.weight)
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours(indices), theirs(indices))
    halved = ours.bfloat16()(indices)
    assert halved.dtype == torch.bfloat16
    assert relative_error(halved, theirs(indices)) < 6e-3


def test_analysis_adam_steps_as_adam_and_counts_errors(tmp_path):
    errors = {}
    for method in ("dynamic-blockwise", "dynamic", "linear", "quantile"):
        steps = 100 if method == "dynamic-blockwise" else 3
        optimizer = optim.AnalysisAdam(make_params(), bnb_analysis=method, savedir=tmp_path)
        assert torch.equal(train(optimizer, steps), train(optim.Adam(make_params()), steps))
        state = optimizer.state[parameters_of(optimizer)[0]]
        assert state["counts"].sum() == steps * 4550
        errors[method] = state["abserrors"].sum() / state["counts"].sum()
    assert 0 < errors["dynamic-blockwise"] < 0.1 < errors["linear"]
    assert torch.load(tmp_path / "group0_parameter0.pt")["counts"].sum() == 100 * 4550


def test_state_takes_two_bytes_a_weight_and_a_step_allocates_little():
    params = make_params(shapes=[(1 << 20,)])
    optimizer = optim.AdamW8bit(params)
    train(optimizer, 1)
    tensors = [item for item in optimizer.state[params[0]].values() if torch.is_tensor(item)]
    assert sum(item.nbytes for item in tensors) <= 2.04 * (1 << 20)

    halves = make_params(dtype=torch.bfloat16, shapes=[(1 << 20,)])
    busiest = optim.LAMB8bit(
        halves, block_wise=False, percentile_clipping=5, stochastic_rounding=True
    )
    train(busiest, 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
        busiest.step()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 1 << 14


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Adam", {"lr": -1}, "lr must be a finite number of at least 0, got -1"),
        ("Adam", {"lr": float("nan")}, "lr must be"),
        ("Adam", {"eps": "1e-8"}, "eps must be"),
        ("Adam", {"betas": (0.9, 1.0)}, r"betas\[1\] must lie in \[0, 1\)"),
        ("Adam", {"betas": 0.9}, "betas must be 2 numbers"),
        ("Adam", {"optim_bits": 16}, "optim_bits must be 4, 8 or 32"),
        ("Adam", {"is_paged": 100}, "is_paged must be True or False"),
        ("Adam", {"percentile_clipping": 101}, "percentile_clipping must be an integer"),
        ("PagedAdam", {"capturable": True}, "cannot go with paging"),
        ("Adam", {"differentiable": True}, "does not support differentiable"),
        ("Adam", {"nesterov": True}, "unexpected keyword argument 'nesterov'"),
        ("Adam", {"seed": 0.5}, "seed must be an integer"),
        ("Adam32bit", {"optim_bits": 8}, "Adam32bit has optim_bits=32"),
        ("PagedLion", {"is_paged": False}, "PagedLion has is_paged=True"),
        ("AdEMAMix", {"betas": (0.9, 0.99)}, "betas must be 3 numbers"),
        ("AdEMAMix", {"t_alpha": -1}, "t_alpha must be"),
        ("SGD", {"lr": 0.1, "momentum": -0.1}, "momentum must lie in"),
        ("SGD", {"lr": 0.1, "nesterov": True}, "nesterov needs a momentum"),
        ("LAMB", {"max_unorm": -1}, "max_unorm must be"),
        ("Lion", {"weight_decay": -1}, "weight_decay must be"),
    ],
)
def test_bad_hyperparameters_are_named(name, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(optim, name)(make_params(), **settings)
