"""Faults that are common in this field, on every backend.

Those of the tensor functions are beside their ops' tests, and those of size in `test_huge.py`.
"""

import contextlib
from unittest import mock

import pytest
import torch
from torch import distributed as dist

import nybble.functional as F
from nybble import optim
from nybble.nn import Linear8bitLt, LinearNF4
from nybble.ops import op

from support.layers import assert_same_state, snapshot
from support.numerics import assert_same_bits, decode_4bit, on_reference, relative_error
from support.products import assert_int8_product, assert_product
from support.training import flat, make_params, set_gradients, train

LAYERS = {
    "nf4": lambda: LinearNF4(128, 48),
    "int8": lambda: Linear8bitLt(128, 48, has_fp16_weights=False, threshold=6.0),
}


@pytest.fixture(params=LAYERS)
def kind(request):
    return request.param


def check_layer(layer, x):
    weight = layer.weight
    if isinstance(layer, LinearNF4):
        assert_product(layer(x), x, decode_4bit(weight, weight.quant_state), layer.bias)
    else:
        assert_int8_product(layer(x), x, weight.data, weight.SCB, layer.bias, layer.state.threshold)


@pytest.mark.parametrize("shape", [(4096,), (3, 70), (7, 9), (0, 768)])
def test_int8_keeps_any_shape_and_exact_zeros(device, shape):
    values = torch.randn(shape)
    values.view(-1)[5:6] = 0
    codes, scales, _ = F.int8_vectorwise_quant(values.to(device))
    result = F.int8_vectorwise_dequant(codes, scales).cpu()
    assert (codes.shape, result.numel()) == (shape, values.numel())
    assert relative_error(result.view(shape), values) < 0.012
    assert not result.view(-1)[5:6].any()


def test_a_layer_takes_any_rank_and_any_strides(device, kind):
    layer = LAYERS[kind]().to(device)
    base = torch.randn(128, 128).to(device)
    views = [base[0], base[:12].view(2, 3, 2, 128), base[:8:2], base.t()[:4]]
    for x in (*views, base.view(-1)[1:513].view(4, 128)):
        check_layer(layer, x)
        assert_same_bits(layer(x), layer(x.clone(memory_format=torch.contiguous_format)))


def test_running_changes_no_stored_byte_and_a_new_layer_loads_them(device, kind):
    layer, x = LAYERS[kind]().to(device).eval(), torch.randn(3, 128).to(device)
    before = snapshot(layer)
    with torch.no_grad():
        expected = layer(x)
    assert_same_state(layer.state_dict(), before)
    for strict in (True, False):
        other = LAYERS[kind]().to(device)
        other(x)
        assert not any(other.load_state_dict(layer.state_dict(), strict=strict))
        assert_same_bits(other(x), expected)


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_an_int8_layer_keeps_the_range_of_bfloat16(device, threshold):
    layer = LAYERS["int8"]().to(device)
    layer.state.threshold = threshold
    x = (torch.randn(4, 128) * 1e5).to(device, torch.bfloat16)
    check_layer(layer, x)


def test_a_gradient_or_an_input_on_another_device_is_named(device, kind):
    with pytest.raises(ValueError, match=f"is on {device}, but x is on meta"):
        LAYERS[kind]().to(device)(torch.ones(2, 128, device="meta"))
    param, state = torch.ones(2, 300, device=device)
    with pytest.raises(ValueError, match="meta"):
        F.optimizer_update_32bit("momentum", param.to("meta"), param, state, 0.9, 0.0, 1, 0.5)


def test_a_kernel_runs_with_its_tensors_device_current():
    current, seen = [0], []

    @contextlib.contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    accelerator = {"current_device_index": lambda: current[-1], "device_index": device_index}
    with mock.patch.multiple(torch.accelerator, **accelerator):
        for index in (1, 0):
            with op.on_device(torch.device("cuda", index)):
                seen.append(current[-1])
    assert (seen, current) == ([1, 0], [0])


@pytest.mark.gpu
@pytest.mark.needs(torch.cuda.device_count() > 1)
def test_a_second_gpu_works_while_the_first_is_current(kind):
    layer, x = LAYERS[kind](), torch.randn(3, 128)
    with torch.no_grad(), torch.cuda.device(0):
        expected = layer.to("cuda:0")(x.to("cuda:0"))
        for _ in range(3):  # later calls take shorter paths
            assert_same_bits(layer.to("cuda:1")(x.to("cuda:1")), expected)
        with pytest.raises(ValueError, match="is on cuda:1, but x is on cuda:0"):
            layer(x.to("cuda:0"))
        results = [train(optim.AdamW8bit(make_params(f"cuda:{index}")), 3) for index in (0, 1)]
    assert torch.equal(*results)


def movement(name, device, **settings):
    params = make_params(device, shapes=[(70, 65)])
    return train(getattr(optim, name)(params, lr=0.01, **settings), 5) - flat(make_params()[:1])


@pytest.mark.parametrize(
    ("name", "settings", "option"),
    [
        ("Adam8bit", {"betas": (0.9, 0.3)}, {"amsgrad": True}),
        ("SGD8bit", {"momentum": 0.9}, {"nesterov": True}),
        ("SGD8bit", {"momentum": 0.9}, {"dampening": 0.5}),
        ("LAMB8bit", {"max_unorm": 100.0}, {"bias_correction": False}),
        ("LAMB8bit", {}, {"max_unorm": 0.1}),
    ],
)
def test_8bit_state_honours_each_option(device, name, settings, option):
    expected = on_reference(movement, name, "cpu", **settings | option)
    assert relative_error(movement(name, device, **settings | option), expected) < 1e-3
    assert relative_error(on_reference(movement, name, "cpu", **settings), expected) > 0.1


@pytest.mark.parametrize("flag", ["fused", "foreach"])
def test_pytorchs_flags_and_sgd_without_momentum_work(device, flag):
    for name, limit in (("SGD", 1e-4), ("AdamW", 0.03)):
        params = make_params(shapes=[(70, 65)])
        expected = train(getattr(torch.optim, name)(params, lr=0.01), 5) - flat(make_params()[:1])
        assert relative_error(movement(f"{name}8bit", device, **{flag: True}), expected) < limit


@pytest.fixture
def first_of_two_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("first_of_two_ranks")
def test_a_dtensor_parameter_has_its_local_shard_updated(device):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    def sharded(local):
        return DTensor.from_local(local.detach().clone(), mesh, [Shard(0)])

    mesh, (plain,) = DeviceMesh(device.type, [0, 1]), make_params(device, shapes=[(70, 65)])
    param, start = torch.nn.Parameter(sharded(plain)), flat([plain])
    set_gradients([plain], 0)
    param.grad = sharded(plain.grad)
    for optimizer in (optim.AdamW8bit([item], lr=0.1) for item in (plain, param)):
        optimizer.step()
    assert optimizer.state[param]["state1"].dtype == torch.uint8
    assert_same_bits(param.to_local(), plain)
    assert (flat([plain]) - start).abs().mean() == pytest.approx(0.1, abs=0.005)
