import copy
import pickle

import pytest
import torch
from torch import nn

import nybble.functional as F
from nybble.nn import (
    Embedding4bit,
    EmbeddingNF4,
    Linear4bit,
    LinearFP4,
    LinearNF4,
    Params4bit,
)
from nybble.nn.parametrize import replace_parameter_4bit, replace_parameter_4bit_prequantized

from support.layers import (
    FOUR_BIT,
    assert_same_state,
    parametrized,
    snapshot,
    through_torch_save,
)
from support.numerics import FLOATS, assert_same_bits, decode_4bit, relative_error
from support.products import assert_product


@pytest.fixture(params=FOUR_BIT)
def make(request):
    return lambda: nn.Sequential(FOUR_BIT[request.param]())


def test_the_checkpoint_decides_the_format():
    source, target = (
        LinearNF4(96, 40, blocksize=32).cpu(),
        LinearFP4(96, 40, compress_statistics=False),
    )
    parameter = target.weight
    target.load_state_dict(source.state_dict())
    assert target.weight is parameter
    assert (parameter.quant_type, parameter.blocksize, parameter.compress_statistics) == (
        "nf4",
        32,
        True,
    )
    assert target.quant_state == source.weight.quant_state


@pytest.mark.parametrize("quantized_first", [False, True])
def test_float_weights_load(quantized_first):
    dense, layer = nn.Linear(96, 40), LinearNF4(96, 40)
    if quantized_first:
        layer.cpu()
    layer.load_state_dict(dense.state_dict())
    assert torch.equal(layer.cpu().weight, F.quantize_nf4(dense.weight)[0])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda saved: saved.pop("0.weight.absmax"), "lacks 'absmax'"),
        (lambda saved: saved.update({"0.weight": saved["0.weight"][:-2]}), "packed data has"),
        (
            lambda saved: saved.update({"0.weight.absmax": saved["0.weight.absmax"][1:]}),
            "absmax has",
        ),
        (
            lambda saved: [saved.pop(key) for key in list(saved) if "weight." in key],
            "lacks their scales",
        ),
        (
            lambda saved: saved.update(nn.Sequential(LinearNF4(40, 96).cpu()).state_dict()),
            "0.weight",
        ),
    ],
)
def test_a_bad_checkpoint_leaves_the_weight_alone(make, damage, cause):
    target, saved = make().cpu(), make().cpu().state_dict()
    before = {key: tensor for key, tensor in snapshot(target).items() if "weight" in key}
    damage(saved)
    with pytest.raises(RuntimeError, match=cause):
        target.load_state_dict(saved, strict=False)
    assert_same_state({key: target.state_dict()[key] for key in before}, before)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(70,), (3, 70), (2, 3, 2, 70), (0, 70)])
def test_linear_output_and_gradients(layer_device, dtype, shape):
    layer = LinearNF4(70, 33).to(layer_device)
    weight = decode_4bit(layer.weight, layer.weight.quant_state)
    x = torch.randn(shape).to(layer_device, dtype).requires_grad_()
    out = layer(x)
    assert out.dtype == dtype
    assert_product(out, x, weight, layer.bias)
    out.sum().backward()
    assert_product(x.grad, torch.ones_like(out), weight.T)
    assert (layer.bias.grad == x.numel() // 70).all()
    assert layer.weight.grad is None


def test_compute_dtype():
    layer, x = LinearNF4(64, 32, compute_dtype=torch.bfloat16).cpu(), torch.randn(3, 64)
    assert_same_bits(layer(x), layer(x.bfloat16()).float())
    with pytest.raises(TypeError, match="int64"):
        layer(torch.ones(3, 64, dtype=torch.int64))


def test_the_first_call_quantizes_and_training_can_follow():
    layer, x = LinearNF4(64, 32), torch.randn(3, 64, requires_grad=True)
    with torch.inference_mode():
        layer(x)
    assert layer.weight.dtype == torch.uint8
    layer(x).sum().backward()
    assert x.grad.abs().sum() > 0


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("nested", [False, True])
def test_a_non_finite_weight_is_refused_and_kept(layer_device, bad, nested):
    layer = LinearNF4(64, 32, compress_statistics=nested)
    layer.weight.data[3, 5] = bad
    with pytest.raises(ValueError, match=r"\(32, 64\) weight of LinearNF4.*NaN or infinite"):
        layer.to(layer_device)
    assert (layer.weight.shape, layer.weight.bnb_quantized) == ((32, 64), False)


def test_a_plain_view_of_the_weight_works_as_under_fsdp():
    layer, x = LinearNF4(64, 32, quant_storage=torch.bfloat16).cpu(), torch.randn(3, 64)
    expected, saved = layer(x), snapshot(layer)
    layer.weight = nn.Parameter(layer.weight.data.clone(), requires_grad=False)
    assert_same_bits(layer(x), expected)
    assert_same_state(layer.state_dict(), saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [128, 96, 33])
def test_embedding_rows(device, width, dtype):
    layer = Embedding4bit(50, width, dtype, "nf4").to(device)
    table = F.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    for indices in (torch.tensor(49), torch.randint(50, (2, 3, 4)).int(), torch.zeros(0, 2).long()):
        assert_same_bits(layer(indices.to(device)), table[indices.long().to(device)])


@pytest.mark.parametrize("width", [128, 33])
@pytest.mark.parametrize("index", [50, -1])
def test_embedding_indices_out_of_range(width, index):
    with pytest.raises(IndexError):
        EmbeddingNF4(50, width)(torch.tensor([index]))


class TestParams4bit:
    """What transformers, peft and accelerate rely on."""

    def test_any_real_device_quantizes_once(self):
        values = torch.randn(32, 64)
        parameter = Params4bit(values, quant_type="nf4")
        assert parameter.to("meta").dtype == parameter.to(torch.float32).dtype == torch.float32
        assert parameter.to("cpu") is parameter
        assert parameter.bnb_quantized
        assert torch.equal(parameter.cpu().to("cpu", torch.float16), F.quantize_nf4(values)[0])

    def test_it_is_rebuilt_from_its_dict(self, layer_device):
        with torch.device("meta"):
            layer = Linear4bit(64, 32, True, None, compress_statistics=True, quant_type="nf4")
        old, values = layer.weight, torch.randn(32, 64)
        old._is_hf_initialized = True
        layer.weight = Params4bit(values, requires_grad=False, **old.__dict__).to(layer_device)
        assert layer.quant_state is layer.weight.quant_state
        again = Params4bit(layer.weight.data, requires_grad=False, **layer.weight.__dict__)
        assert torch.equal(again.to(layer_device), layer.weight)

    @pytest.mark.parametrize("storage", [torch.uint8, torch.float32])
    def test_floats_with_a_stale_state_are_quantized_afresh(self, storage):
        old, merged = LinearNF4(64, 32, quant_storage=storage).cpu().weight, torch.randn(32, 64)
        new = Params4bit(merged, **old.__dict__ | {"bnb_quantized": False}).to("cpu")
        assert relative_error(F.dequantize_4bit(new.data, new.quant_state), merged) < 0.1

    def test_from_prequantized(self):
        packed, state = F.quantize_nf4(torch.randn(32, 64), blocksize=128)
        stats = {f"a.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
        layer = Linear4bit(64, 32, device="meta")
        weight = Params4bit.from_prequantized(packed, stats, device="cpu", module=layer)
        assert (weight.quant_type, weight.blocksize, weight.compress_statistics) == (
            "nf4",
            128,
            False,
        )
        assert layer.quant_state == state
        with pytest.raises(ValueError, match="packed data has"):
            Params4bit.from_prequantized(packed[1:], stats, device="cpu")

    def test_a_move_leaves_the_original_usable(self):
        parameter = Params4bit(torch.randn(32, 64)).cpu()
        assert parameter.to("meta").quant_state.absmax.is_meta
        assert not parameter.quant_state.absmax.is_meta

    def test_it_moves_inside_any_module(self, layer_device):
        holder = nn.ParameterList([Params4bit(torch.randn(32, 64), quant_storage=torch.float32)])
        expected = F.dequantize_4bit(holder.cpu()[0], holder[0].quant_state)
        moved = holder.to(layer_device).half()[0]
        assert torch.equal(F.dequantize_4bit(moved, moved.quant_state).cpu(), expected)

    @pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, through_torch_save])
    def test_copies(self, clone):
        weight = LinearNF4(64, 32).cpu().weight
        twin = clone(weight)
        assert type(twin) is Params4bit
        assert torch.equal(twin, weight)
        assert twin.quant_state == weight.quant_state
        assert (twin.data_ptr() == weight.data_ptr()) == (clone is copy.copy)

    @pytest.mark.parametrize(
        "options", [{"blocksize": 48}, {"quant_type": "nf3"}, {"quant_storage": torch.int64}]
    )
    def test_bad_settings_fail_at_once(self, options):
        with pytest.raises(ValueError, match=next(iter(options))):
            Linear4bit(8, 8, **options)


class TestParametrize:
    def test_several_parameters_of_any_shape(self, layer_device):
        module = nn.Module()
        module.up, module.down = (nn.Parameter(torch.randn(4, 30, 16)) for _ in range(2))
        expected = [F.dequantize_4bit(*F.quantize_nf4(item)) for item in (module.up, module.down)]
        for name in ("up", "down"):
            replace_parameter_4bit(module, name)
        module = pickle.loads(pickle.dumps(module)).to(layer_device)
        assert_same_bits(module.up, expected[0])
        assert_same_bits(module.down, expected[1])

    def test_prequantized(self):
        packed, state = F.quantize_nf4(torch.randn(40, 96), quant_storage=torch.bfloat16)
        layer = nn.Linear(96, 40)
        layer.weight = nn.Parameter(packed, requires_grad=False)
        replace_parameter_4bit_prequantized(layer, "weight", state.as_dict(packed=True), "cpu")
        assert_same_bits(layer.float().weight, F.dequantize_4bit(packed, state))

    def test_bad_names(self):
        with pytest.raises(AttributeError, match="colour"):
            replace_parameter_4bit(nn.Linear(4, 4), "colour")
        with pytest.raises(TypeError, match="not a parameter"):
            replace_parameter_4bit(nn.BatchNorm1d(4), "running_mean")
        with pytest.raises(ValueError, match="already"):
            replace_parameter_4bit(parametrized(), "weight")
