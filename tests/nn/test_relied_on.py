"""What programs that were written for bitsandbytes do to its layers, parameters and states."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import nybble
import nybble.functional as F
from nybble.nn import EmbeddingNF4, Linear4bit, Linear8bitLt, LinearNF4, Params4bit
from nybble.nn.modules import fix_4bit_weight_quant_state_from_module

from support.layers import run, through_torch_save
from support.numerics import assert_same_bits, relative_error

COPIES = [copy.copy, copy.deepcopy, through_torch_save, lambda x: pickle.loads(pickle.dumps(x))]
FOUR_BIT = [lambda: LinearNF4(96, 40), lambda: EmbeddingNF4(40, 96, quant_storage=torch.float32)]


@pytest.mark.parametrize("rows", [32, 64])
def test_a_frozen_int8_weight_may_be_passed_transposed(layer_device, rows):
    weight = torch.randn(rows, 64, device=layer_device)
    x = torch.randn(3, 64, device=layer_device, requires_grad=True)
    state = nybble.MatmulLtState(has_fp16_weights=False)
    state.CB, state.SCB, _ = F.int8_vectorwise_quant(weight)
    out = nybble.matmul(x, state.CB.t(), state=state)
    out.sum().backward()
    assert relative_error(out, x @ weight.T) < 0.015
    assert relative_error(x.grad[0], weight.sum(0)) < 0.015


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(
    "cut",
    [
        lambda p: torch.split(p, len(p) // 2),
        lambda p: p.split(len(p) // 2),
        lambda p: torch.chunk(p, 2),
        lambda p: p.chunk(2),
    ],
)
def test_pieces_of_a_4bit_parameter_keep_its_class_and_settings(cut, is_quantized):
    layer = LinearNF4(128, 8, compress_statistics=False, blocksize=128)
    weight = (layer.to("cpu") if is_quantized else layer).weight
    pieces = cut(weight)
    assert [type(piece) for piece in pieces] == [Params4bit] * 2
    assert vars(pieces[1]) == vars(weight) | {"module": None}
    assert torch.equal(torch.cat(pieces), weight.data)
    pieces[0].to("cpu")
    assert layer.quant_state is weight.quant_state


@pytest.mark.parametrize("cut", [torch.chunk, torch.split])
def test_pieces_are_those_of_bitsandbytes(bnb, cut):
    values = torch.randn(8, 64)
    ours, theirs = (
        cut(cls(values, False, quant_type="nf4", blocksize=128).to("cpu"), 100)
        for cls in (Params4bit, bnb.nn.Params4bit)
    )
    for piece, expected in zip(ours, theirs, strict=True):
        assert type(piece).__name__ == type(expected).__name__ == "Params4bit"
        assert torch.equal(piece.data, expected.data)
        for name in ("blocksize", "quant_type", "compress_statistics", "bnb_quantized"):
            assert getattr(piece, name) == getattr(expected, name)
        assert piece.quant_state.shape == expected.quant_state.shape


def test_a_call_of_a_layer_runs_no_python_code_of_its_parameter():
    layer, x = LinearNF4(128, 8).to("cpu"), torch.randn(1, 128)
    expected = layer(x)
    with mock.patch.object(Params4bit, "__torch_function__", classmethod(pytest.fail)):
        assert_same_bits(layer(x), expected)


@pytest.mark.parametrize("make", [*FOUR_BIT, lambda: Linear8bitLt(64, 8, has_fp16_weights=False)])
def test_compiled_code_can_read_the_data_of_a_weight(make):
    layer = make().to("cpu")
    compiled = torch.compile(lambda: layer.weight.data + 1, backend="eager", fullgraph=True)
    assert torch.equal(compiled(), layer.weight.data + 1)


@pytest.mark.parametrize("make", FOUR_BIT)
@pytest.mark.parametrize("moves", [False, True])
def test_a_cleared_state_comes_back(layer_device, make, moves):
    model = nn.Sequential(make()).to("cpu" if moves else layer_device)
    expected = run(copy.deepcopy(model).to(layer_device))
    state, model[0].weight.quant_state = model[0].weight.quant_state, None
    assert_same_bits(run(model.to(layer_device) if moves else model), expected)
    assert model[0].weight.quant_state == state


@pytest.mark.parametrize("make", FOUR_BIT)
@pytest.mark.parametrize("loses_class", [False, True])
def test_a_weight_is_repaired_from_its_layer(make, loses_class):
    layer = make().to("cpu")
    expected = F.dequantize_4bit(layer.weight, layer.weight.quant_state)
    if loses_class:
        layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)
    else:
        layer.weight.quant_state = None
    fix_4bit_weight_quant_state_from_module(layer)
    assert (type(layer.weight), layer.weight.quant_type) == (Params4bit, "nf4")
    assert_same_bits(F.dequantize_4bit(layer.weight, layer.weight.quant_state), expected)


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_copied_int8_state_equals_the_original(layer_device, duplicate, is_trained):
    layer, other = (Linear8bitLt(96, 40, True, is_trained, 6.0).to(layer_device) for _ in "ab")
    for item in (layer, other):
        item(torch.randn(2, 96, device=layer_device))
    assert layer.state.SCB is not None
    assert duplicate(layer).state == layer.state == duplicate(layer.state)
    assert layer.state != other.state
    assert layer.state != nybble.MatmulLtState(threshold=6.0, has_fp16_weights=is_trained)


def test_a_parameter_quantizes_by_the_originals_private_name():
    layer = LinearNF4(96, 40)
    assert layer.weight._quantize("cpu") is layer.weight
    assert layer.quant_state.shape == (40, 96)


def test_a_subclass_can_multiply_by_itself():
    layer, x = Linear8bitLt(96, 40, has_fp16_weights=False), torch.randn(2, 96)
    layer.init_8bit_state()
    assert layer.state.CB.dtype == torch.int8
    assert_same_bits(nybble.matmul(x, layer.weight, state=layer.state, bias=layer.bias), layer(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "make", [Linear4bit, lambda *sizes: Linear8bitLt(*sizes, has_fp16_weights=False)]
)
def test_pytorchs_encoder_calls_its_quantized_layers(layer_device, make):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    for layer in encoder.layers:
        layer.linear1, layer.linear2 = make(64, 128), make(128, 64)
    encoder = through_torch_save(encoder.to(layer_device).eval())
    x = torch.randn(2, 5, 64, device=layer_device)
    padding = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]], device=layer_device).bool()
    for mask in (None, padding):
        expected = encoder(x, src_key_padding_mask=mask)  # gradients rule the fused path out
        with torch.no_grad():
            found = encoder(x, src_key_padding_mask=mask)
        assert relative_error(found[~padding], expected[~padding]) < 1e-3
