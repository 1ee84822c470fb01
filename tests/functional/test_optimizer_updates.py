"""The `optimizer_update_*` functions and their helpers."""

import pytest
import torch

import nybble.functional as F
from nybble import optim

from support.numerics import relative_error
from support.training import flat, make_params, set_gradients, train

COUNT = 5000
NAMES = {
    "adam": (optim.Adam, {"betas": (0.9, 0.99)}),
    "ademamix": (optim.AdEMAMix, {"betas": (0.9, 0.99, 0.95), "alpha": 2.0}),
    "momentum": (optim.SGD, {"momentum": 0.9}),
    "rmsprop": (optim.RMSprop, {"alpha": 0.9}),
    "adagrad": (optim.Adagrad, {"eps": 1e-8}),
    "lion": (optim.Lion, {"betas": (0.9, 0.99)}),
}


class Kept:
    """State as a caller keeps it, and each function's call."""

    def __init__(self, name, device, dtype, scales=20, maps=F.create_dynamic_map):
        self.name, stack = name, (2,) if name == "ademamix" else ()
        (self.param,) = make_params(device, shapes=[(COUNT,)])
        self.states = [
            torch.zeros(*lead, COUNT, dtype=dtype, device=device) for lead in (stack, ())
        ]
        self.scales = [torch.zeros(*lead, scales, device=device) for lead in (stack, ())]
        self.spare = [torch.zeros_like(item) for item in self.scales]
        self.maps = [maps(signed).to(device) for signed in (True, False)]

    def floats(self, step, **more):
        first, second = self.states
        common = self.name, self.param.grad, self.param, first, 0.9, 1e-8, step, 0.01, second
        F.optimizer_update_32bit(*common, 0.99, 0.95, 2.0, 0.1, **more)

    def blockwise(self, step, newer=(0.95, 2.0)):
        common = self.name, self.param.grad, self.param, *self.states, 0.9, 0.99, *newer
        F.optimizer_update_8bit_blockwise(*common, 1e-8, step, 0.01, *self.maps, *self.scales, 0.1)

    def per_tensor(self, step):
        common = self.name, self.param.grad, self.param, *self.states, 0.9, 0.99, 1e-8, step, 0.01
        F.optimizer_update_8bit(*common, *self.maps, *self.scales, *self.spare, 0.1)
        self.scales, self.spare = self.spare, self.scales

    def run(self, call, **more):
        for step in range(5):
            set_gradients([self.param], step)
            getattr(self, call)(step + 1, **more)
        return flat([self.param])


def by_class(name, device, **options):
    factory, settings = NAMES[name]
    params = make_params(device, shapes=[(COUNT,)])
    return train(factory(params, lr=0.01, weight_decay=0.1, **settings, **options), 5)


@pytest.mark.parametrize("name", NAMES)
def test_the_functions_step_as_the_classes_do(layer_device, name):
    floats = Kept(name, layer_device, torch.float32).run("floats")
    assert torch.equal(floats, by_class(name, layer_device))
    blockwise = Kept(name, layer_device, torch.uint8).run("blockwise")
    assert torch.equal(blockwise, by_class(name, layer_device, optim_bits=8))


@pytest.mark.parametrize("name", ["adam", "momentum", "rmsprop", "lion"])
def test_the_caller_swaps_the_maxima(name):
    moved = Kept(name, "cpu", torch.uint8, scales=1).run("per_tensor")
    assert torch.equal(moved, by_class(name, "cpu", optim_bits=8, block_wise=False))


def test_the_form_without_beta3_and_alpha_is_understood():
    moved = Kept("adam", "cpu", torch.uint8).run("blockwise", newer=())
    assert torch.equal(moved, by_class("adam", "cpu", optim_bits=8))


def test_the_older_float_form_keeps_its_decay_and_scale():
    kept = Kept("momentum", "cpu", torch.float32)
    start, grad = kept.param.detach().clone(), torch.ones(COUNT)
    common = "momentum", grad, kept.param, kept.states[0], 0.9, 0.0, 1, 0.01, None, 0.0
    F.optimizer_update_32bit(*common, 0.5, 0.25, None, max_unorm=0.0)
    torch.testing.assert_close(kept.states[0], 0.25 + 0.5 * start)


def test_blocks_of_2048_have_the_guards_of_the_fused_step():
    kept = Kept("adam", "cpu", torch.uint8, scales=3)
    start, kept.param.grad = flat([kept.param]), torch.full((COUNT,), 1e-4)
    kept.param.grad[:2] = torch.tensor([1, torch.nan])
    kept.blockwise(1)
    assert (flat([kept.param]) == start).nonzero().tolist() == [[1]]
    kept.param.grad.zero_()
    kept.blockwise(2)
    assert (flat([kept.param]) - start).abs().max() < 0.03


@pytest.mark.parametrize(
    ("call", "scales", "maps"),
    [
        ("blockwise", 3, F.create_dynamic_map),
        ("blockwise", 20, F.create_linear_map),
        ("per_tensor", 1, F.create_linear_map),
    ],
)
def test_other_maps_and_blocks_of_2048(layer_device, call, scales, maps):
    kept, exact = (
        Kept("momentum", layer_device, torch.uint8, scales, maps),
        Kept("momentum", "cpu", torch.float32),
    )
    start = flat([kept.param])
    assert 1e-4 < relative_error(kept.run(call) - start, exact.run("floats") - start) < 0.02
    factors = kept.scales[0].repeat_interleave({1: COUNT, 3: 2048, 20: 256}[scales])[:COUNT]
    assert relative_error(kept.maps[0][kept.states[0].long()] * factors, exact.states[0]) < 0.03


@pytest.mark.parametrize("as_tensor", [False, True])
def test_gnorm_scale_multiplies_the_gradient(layer_device, as_tensor):
    kept = Kept("momentum", layer_device, torch.float32)
    start, kept.param.grad = kept.param.detach().clone(), torch.ones_like(kept.param)
    kept.floats(1, gnorm_scale=torch.tensor(0.25, device=layer_device) if as_tensor else 0.25)
    torch.testing.assert_close(kept.states[0], 0.25 + 0.1 * start)


def test_max_unorm_bounds_the_step_and_reports_its_norm():
    kept, squares = Kept("lars", "cpu", torch.float32), torch.zeros(1)
    start, kept.param.grad = flat([kept.param]), torch.ones(COUNT)
    kept.floats(1, max_unorm=0.5, unorm_vec=squares)
    direction = 1 + 0.1 * start
    expected = -0.01 * 0.5 * start.norm() * direction / direction.norm()
    assert relative_error(flat([kept.param]) - start, expected) < 1e-4
    assert squares.item() == pytest.approx(kept.states[0].square().sum().item(), rel=1e-5)


def test_percentile_clipping(layer_device):
    history, norms = torch.zeros(100, device=layer_device), []
    for step in range(1, 130):
        grad = torch.randn(50, device=layer_device).half()
        norms = [*(norms[1:] or [grad.float().norm().item()] * 99), grad.float().norm().item()]
        level = sorted(norms)[20]
        found = [item.item() for item in F.percentile_clipping(grad, history, step, 20)]
        assert found == pytest.approx([norms[-1], level, min(1, level / norms[-1])], rel=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"name": "adamw"}, ValueError, "name must be one of adam"),
        ({"states": [torch.zeros(COUNT)] * 2}, TypeError, "state1 must be torch.uint8"),
        ({"states": [torch.zeros(COUNT).byte(), None]}, TypeError, "state2 must be a tensor"),
        ({"states": [torch.zeros(9).byte()] * 2}, ValueError, "state1 has 9 elements"),
        ({"scales": [torch.zeros(19)] * 2}, ValueError, "absmax1 has 19 elements, but needs 20"),
        ({"scales": [torch.zeros(20, device="meta")] * 2}, ValueError, "absmax1.* is on meta"),
        ({"maps": [torch.zeros(16)] * 2}, ValueError, "qmap1 has 16 elements"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(change, error, message):
    kept = Kept("adam", "cpu", torch.uint8)
    vars(kept).update(change)
    with pytest.raises(error, match=message):
        kept.run("blockwise")
    assert torch.equal(flat([kept.param]), flat(make_params(shapes=[(COUNT,)])))


def test_paged_tensors_and_their_helpers(layer_device):
    first, second = (F.get_paged(3, 4, device=layer_device) for _ in range(2))
    assert first.is_paged
    assert first.is_pinned() == (layer_device.type == "cuda")
    F.arange(first)
    F.fill(second, 2)
    F._mul(first, second)
    F.prefetch_tensor(first, to_cpu=True)
    assert first.flatten().tolist() == list(range(0, 24, 2))
    assert F.get_ptr(first).value == first.data_ptr()
    with pytest.raises(ValueError, match="func_name must be"):
        F.elementwise_func("add", first, second, 0)
