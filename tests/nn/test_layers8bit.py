import copy

import pytest
import torch
from torch import nn

import nybble
import nybble.functional as F
from nybble.nn import Embedding8bit, Int8Params, Linear8bitLt

from support.layers import assert_same_state, snapshot
from support.numerics import assert_same_bits, relative_error


def frozen(device="cpu", inputs=70, outputs=33):
    return Linear8bitLt(inputs, outputs, has_fp16_weights=False, threshold=6.0).to(device)


def test_the_stored_form(layer_device):
    layer = Linear8bitLt(70, 33, has_fp16_weights=False)
    rounded = layer.weight.data.half().float()
    saved = {key: item.cpu() for key, item in layer.to(layer_device).state_dict().items()}
    assert list(saved) == ["weight", "bias", "SCB", "weight_format"]
    assert_same_bits(saved["weight_format"], torch.tensor(0, dtype=torch.uint8))
    assert_same_bits(saved["SCB"], rounded.abs().amax(dim=1))
    assert (saved["weight"] - rounded * 127 / saved["SCB"][:, None]).abs().max() < 0.5001
    assert list(Linear8bitLt(70, 33).to(layer_device).state_dict()) == ["weight", "bias"]


def test_weights_outside_the_range_of_float16(layer_device):
    values = torch.randn(4, 64) * torch.tensor([[1e-9], [1.0], [1e7], [0.0]])
    weight = Int8Params(values.clone()).to(layer_device)
    decoded = F.int8_vectorwise_dequant(weight.data, weight.SCB)
    assert all(relative_error(*rows) < 0.01 for rows in zip(decoded, values, strict=True))
    values[1, 1] = torch.inf
    with pytest.raises(ValueError, match="NaN or infinite"):
        Int8Params(values).to(layer_device)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("order", ["row", "col32", "col_turing", "col_ampere"])
def test_old_tiled_checkpoints_load(order, as_text):
    source, target = frozen(), Linear8bitLt(70, 33, has_fp16_weights=False)
    number = nybble.utils.LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING[order]
    old = {
        "weight": F.transform(source.weight.data, order)[0],
        "weight_format": order if as_text else torch.tensor(number, dtype=torch.uint8),
    }
    target.load_state_dict(source.state_dict() | old)
    assert_same_state(target.state_dict(), source.state_dict())


def test_floats_and_codes_load_into_either_kind_of_layer():
    dense, layer, trainable = nn.Linear(70, 33), frozen(), Linear8bitLt(70, 33)
    layer.load_state_dict(dense.state_dict())
    saved = layer.state_dict()
    del saved["weight_format"]
    trainable.load_state_dict(saved)
    assert (layer.weight.dtype, trainable.weight.requires_grad) == (torch.int8, True)
    assert relative_error(trainable.weight, dense.weight) < 0.006


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weight": torch.ones(33, 70)}, "must be int8"),
        ({"SCB": None}, "lacks their scales"),
        ({"SCB": torch.ones(32)}, "SCB has 32"),
        ({"weight": torch.ones(70, 33, dtype=torch.int8)}, r"\(70, 33\)"),
        ({"weight_format": torch.tensor(9)}, "weight_format"),
        (
            {"weight_format": torch.tensor(3)},
            r"col_ampere order takes a buffer of shape \(64, 96\)",
        ),
    ],
)
def test_a_bad_checkpoint_leaves_the_layer_alone(change, cause):
    layer = frozen()
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match=cause):
        layer.load_state_dict(frozen().state_dict() | change)
    assert_same_state(layer.state_dict(), before)


@pytest.mark.parametrize("trainable", [False, True])
def test_an_empty_batch(layer_device, trainable):
    layer = Linear8bitLt(768, 16, has_fp16_weights=trainable, threshold=6.0).to(layer_device)
    x = torch.ones(0, 768, device=layer_device, dtype=torch.float16, requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert (out.shape, x.grad.shape) == ((0, 16), (0, 768))
    assert (layer.bias.grad == 0).all()
    assert (layer.weight.grad == 0).all() if trainable else layer.weight.grad is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: Linear8bitLt(64, 16, threshold=6.0),
        lambda: nybble.nn.SwitchBackLinearBnb(64, 16, True, True, False, 6.0),
        lambda: nybble.nn.SwitchBackLinearGlobal(64, 16),
        lambda: nybble.nn.SwitchBackLinearVectorwise(64, 16, mem_efficient=True),
    ],
)
def test_a_trainable_layer_learns(layer_device, make):
    layer, teacher = make().to(layer_device), nn.Linear(64, 16).to(layer_device)
    for _ in range(100):
        x = torch.randn(128, 64, device=layer_device)
        (layer(x) - teacher(x).detach()).square().mean().backward()
        for parameter in layer.parameters():  # as old optimizers do, unseen by the version counter
            parameter.data -= 2 * parameter.grad
            parameter.grad.zero_()
    assert relative_error(layer.weight, teacher.weight) < 0.02


def test_evaluation_sees_every_change_of_a_trainable_weight():
    layer, x = Linear8bitLt(64, 16, bias=False).eval(), torch.randn(3, 64)
    first = layer(x)
    layer.weight.data.neg_()
    assert torch.equal(layer(x), -first)


def test_a_cast_within_a_computation_is_an_ordinary_one():
    layer, codes = Linear8bitLt(64, 16), frozen().weight
    layer.weight.to("cpu", torch.float16).sum().backward()
    assert (layer.weight.grad == 1).all()
    assert_same_bits(codes.to(torch.float32), codes.data.float())


def test_a_shallow_copy_leaves_the_state_with_its_layer():
    layer = frozen()
    copy.copy(layer)
    assert layer.state.SCB is layer.weight.SCB


def test_a_trainable_weight_keeps_its_class_and_gradient_through_casts(layer_device):
    layer = Linear8bitLt(64, 16)
    weight = layer.weight
    layer(torch.randn(3, 64)).sum().backward()
    layer.to(layer_device).half()
    assert layer.weight is weight
    assert (weight.grad.dtype, weight.grad.device, weight.requires_grad) == (
        torch.float16,
        layer_device,
        True,
    )


def test_the_state_and_the_weight_never_disagree():
    layer, x = frozen(), torch.randn(3, 70)
    expected = layer(x) - layer.bias
    assert layer.state.SCB is layer.weight.SCB
    assert layer.state.CB.data_ptr() == layer.weight.CB.data_ptr() == layer.weight.data_ptr()
    layer.state.CB = layer.state.SCB = layer.state.CxB = None
    layer.state.reset_grads()
    layer.state.SCB = layer.weight.SCB * 2
    twin = copy.deepcopy(layer)
    twin.weight.SCB *= 2
    assert twin.state.SCB is twin.weight.SCB
    assert relative_error(layer(x) - layer.bias, 2 * expected) < 1e-6
    assert relative_error(twin(x) - layer.bias, 4 * expected) < 1e-6


def test_parameters_are_rebuilt_as_other_libraries_do(layer_device):
    with torch.device("meta"):
        layer = Linear8bitLt(70, 33, True, has_fp16_weights=False, threshold=6.0)
    values = torch.randn(33, 70)
    layer.weight._is_hf_initialized = True
    fresh = Int8Params(values, requires_grad=False, **layer.weight.__dict__).to(layer_device)
    again = Int8Params(fresh.data, requires_grad=False, **fresh.__dict__).to(layer_device)
    assert torch.equal(again.CB, fresh.data)
    assert relative_error(F.int8_vectorwise_dequant(again.data, again.SCB), values) < 0.01
    layer.weight, layer.bias = Int8Params(fresh.data), None
    with pytest.raises(RuntimeError, match="no row scales"):
        layer(values.to(layer_device))
    layer.weight.SCB = fresh.SCB.half()
    assert relative_error(layer(values.to(layer_device)), values @ values.T) < 0.01


def test_the_old_argument_order_is_refused():
    with pytest.raises(TypeError, match="memory_efficient_backward"):
        Linear8bitLt(8, 8, True, False, False, 6.0)


def test_embedding_rows(layer_device):
    layer = Embedding8bit(50, 33, dtype=torch.bfloat16)
    table, indices = layer.weight.data.clone(), torch.randint(50, (2, 3, 4))
    result = layer.to(layer_device)(indices.to(layer_device))
    assert result.dtype == torch.bfloat16
    assert 0 < relative_error(result, table[indices]) < 0.008
    with pytest.raises(IndexError):
        layer.cpu()(torch.tensor([50]))
