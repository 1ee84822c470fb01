"""Every quantized layer saves, loads, copies, pickles and moves."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

from support.layers import (
    FOUR_BIT,
    INT8,
    assert_same_state,
    run,
    snapshot,
    through_torch_save,
)
from support.numerics import assert_same_bits, relative_error


@pytest.fixture(params=FOUR_BIT | INT8)
def make(request):
    return lambda: nn.Sequential((FOUR_BIT | INT8)[request.param]())


@pytest.mark.parametrize("moved_first", [False, True])
def test_a_strict_load_gives_identical_output(make, layer_device, moved_first):
    source, target = make().to(layer_device), make()
    saved = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
    assert {"0.weight.absmax", "0.SCB"} & saved.keys()
    if moved_first:
        target.to(layer_device)
    target.load_state_dict(saved)
    for tensor in saved.values():
        tensor.zero_()  # the layer must hold copies
    assert_same_bits(run(target.to(layer_device)), run(source))
    assert_same_state(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_loading_into_a_layer_on_meta(make, layer_device, assign):
    source, target = make().to(layer_device), make().to(layer_device).to("meta")
    assert run(target).is_meta
    if not assign:
        target.to_empty(device=layer_device)
    target.load_state_dict(source.state_dict(), assign=assign)
    assert_same_bits(run(target), run(source))


def test_strict_loading_reports_stray_and_missing_keys(make):
    model = make().cpu()
    with pytest.raises(RuntimeError, match=r"Unexpected.*0\.weight\.colour"):
        model.load_state_dict(model.state_dict() | {"0.weight.colour": torch.ones(1)})
    with pytest.raises(RuntimeError, match=r"Missing.*weight"):
        model.load_state_dict({})


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save]
)
def test_copies_are_equal_and_independent(make, layer_device, clone):
    model = make().to(layer_device)
    expected, twin = run(model), clone(clone(model))
    assert_same_bits(run(twin), expected)
    assert_same_state(twin.state_dict(), model.state_dict())
    twin.load_state_dict(make().to(layer_device).state_dict())
    assert not torch.equal(run(twin), expected)
    assert_same_bits(run(model), expected)


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda model: model.half(), torch.float16),
        (lambda model: model.to(torch.bfloat16), torch.bfloat16),
        (lambda model: model.double().to("cpu", torch.float16), torch.float16),
    ],
)
def test_casting_never_changes_the_stored_bytes(make, cast, dtype):
    model = make().cpu()
    before, expected = snapshot(model), run(model)
    result = run(cast(model), dtype)
    assert result.dtype == dtype
    assert relative_error(result, expected) < 1e-2
    for key in before.keys() - {"0.bias"}:
        assert_same_bits(model.state_dict()[key], before[key])


@pytest.mark.gpu
def test_moving_between_devices(make):
    model = make().cpu()
    before, expected = snapshot(model), run(model)
    for device in ("cuda", "cpu", "cuda"):
        result = run(model.to(device))
        assert result.device.type == device
        assert relative_error(result, expected) < 2e-4
        assert_same_state(model.state_dict(), before)


def test_loading_under_inference_mode_allows_training_later():
    for build in (FOUR_BIT["linear"], INT8["int8"]):
        layer, x = build(), torch.randn(2, 96, requires_grad=True)
        saved = build().cpu().state_dict()
        with torch.inference_mode():
            layer.load_state_dict(saved)
        layer(x).sum().backward()
        assert x.grad.abs().sum() > 0


def test_load_hooks_see_the_whole_checkpoint(make):
    def rename(module, state_dict, prefix, *rest):
        for key in list(state_dict):
            state_dict[key.replace("old_", "")] = state_dict.pop(key)

    source, target = make().cpu()[0], make()[0]
    target.register_load_state_dict_pre_hook(rename)
    target._load_state_dict_pre_hooks.move_to_end(
        max(target._load_state_dict_pre_hooks), last=False
    )
    target.load_state_dict({f"old_{key}": value for key, value in source.state_dict().items()})
    assert_same_state(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("build", [FOUR_BIT["float storage"], INT8["int8"]])
def test_the_first_call_may_be_compiled_and_no_reset_follows(build):
    layer, x = build(), torch.randn(2, 96)
    assert_same_bits(torch.compile(layer, backend="eager")(x), layer(x))
    with pytest.raises(RuntimeError, match="quantized already"):
        layer.reset_parameters()
