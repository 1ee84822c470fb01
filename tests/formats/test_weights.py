"""The cases that every registered weight format must pass. A new format needs no edit here."""

import copy
import dataclasses

import pytest
import safetensors.torch
import torch
from torch import nn

import nybble
from nybble import ops
from nybble.formats.weight import restore_format
from nybble.models.evaluate.evaluation import log_probabilities
from nybble.models.quantize.dequantize import dequantize_model
from nybble.models.quantize.recipe import Recipe
from nybble.nn import QuantizedEmbedding, QuantizedLinear

from support import tiny_models
from support.formats import DISTINCT
from support.layers import assert_same_state, through_torch_save
from support.numerics import FLOATS, assert_same_bits, on_reference, relative_error
from support.products import assert_product


@pytest.fixture(params=DISTINCT)
def format(request):
    return Recipe(request.param).format()


def quantized(format, *shape, device="cpu"):
    values = torch.randn(shape) * (torch.rand(shape[-1]) + 0.3)
    return values.to(device), on_reference(format.quantize, values.to(device))


def decoded(weight):
    return on_reference(ops.dequantize, weight, torch.float32)


def error_of_its_size(weight):
    """Return the most error that the weight's bits allow. Each bit must halve it."""
    bits = 8 * weight.codes.nbytes / torch.Size(weight.shape).numel()
    bits = weight.format.bits if weight.format.is_rotated else bits  # which fills whole blocks
    return 3 * 2.0**-bits * (2.5 if weight.format.name == "fp8" else 1)  # whose exponent is wide


@pytest.mark.parametrize("shape", [(40, 256), (7, 67)])
def test_it_quantizes_and_decodes_on_every_backend(device, format, shape):
    values, expected = quantized(format, *shape, device=device)
    weight = format.quantize(values)
    assert_same_bits(weight.codes, expected.codes)
    assert 0 < relative_error(decoded(weight), values) < error_of_its_size(weight)
    for dtype in (torch.float32, torch.bfloat16):
        assert_same_bits(ops.dequantize(expected, dtype), decoded(expected).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transpose", [True, False])
def test_the_product_on_every_backend(device, format, dtype, transpose):
    _, weight = quantized(format.exact(), 40, 96, device=device)
    matrix = decoded(weight) if transpose else decoded(weight).T
    x, bias = torch.randn(2, 3, matrix.shape[1]).to(device, dtype), torch.randn(len(matrix))
    for offsets in (None, bias.to(device, dtype)):
        assert_product(ops.linear(x, weight, offsets, transpose), x, matrix, offsets)


@pytest.mark.parametrize("spread", [0.004, 0.1])
def test_rescaling_comes_no_further_from_its_aim_than_it_was(format, spread):
    _, weight = quantized(format, 48, 768)
    if (ones := format.gains_for(weight)) is None:
        with pytest.raises(NotImplementedError, match="has no scales to tune"):
            format.rescaled(weight, torch.ones(1))
        return
    gains, values = ones + spread * torch.randn_like(ones), decoded(weight)
    wanted = (values.view(gains.numel(), -1) * gains.view(-1, 1)).view_as(values)
    error = relative_error(decoded(format.rescaled(weight, gains)), wanted)
    assert error <= min(relative_error(values, wanted), 0.03)


def test_zeros_stay_zeros_and_what_is_not_finite_is_refused(format):
    values = torch.randn(4, 128)
    values[0], values[1, slice(64) if format.is_rotated else 5] = 0, 0
    assert not decoded(format.quantize(values))[values == 0].any()
    for bad in (torch.nan, torch.inf):
        values[3, 100] = bad
        with pytest.raises(ValueError, match="cannot quantize W: it holds NaN or infinite"):
            format.quantize(values, "W")


@pytest.mark.parametrize("shape", [(0, 64), (3, 0)])
def test_an_empty_weight(format, shape):
    weight, bias = format.quantize(torch.ones(shape)), torch.ones(shape[0])
    assert decoded(weight).shape == shape
    assert torch.equal(ops.linear(torch.ones(2, shape[1]), weight, bias, True), bias.expand(2, -1))


def test_tensors_that_do_not_fit_reach_no_kernel(format):
    _, weight = quantized(format, 40, 128)
    ops.linear(x := torch.ones(1, 128), weight, None, True)
    for index, tensor in enumerate(weight.tensors):
        for unfit in (tensor.flatten()[1:], tensor.double()):
            tensors = *weight.tensors[:index], unfit, *weight.tensors[index + 1 :]
            with pytest.raises(ValueError, match=r"elements|must be|shape"):
                ops.linear(x, weight._replace(tensors=tensors), None, True)


def test_it_passes_through_the_dispatcher(format):
    assert restore_format(format.name, list(map(float, format.settings))) == format
    assert dataclasses.replace(format).key == format.key
    arguments = torch.randn(3, 64), quantized(format, 8, 64)[1], None, True
    assert_same_bits(ops.linear.torch_op(*ops.linear.flatten(arguments)), ops.linear(*arguments))


def test_its_grid_lowers_the_error_and_packs_what_it_rounded(layer_device, format):
    values, plain = quantized(format, 24, 192 if format.is_rotated else 200, device=layer_device)
    grid = format.grid(values)
    grid.fit(values)
    weight = grid.pack(ranks := grid.round(values))
    format.check(weight)
    error, plain_error = (relative_error(decoded(item), values) for item in (weight, plain))
    assert error == plain_error if format.is_rotated else error < plain_error  # it always searches
    rows = slice(0, len(values))
    on_grid = grid.levels[ranks.long()] * grid.scales_of(rows)
    torch.testing.assert_close(grid.shifted(decoded(weight), rows), on_grid, rtol=1e-5, atol=1e-5)


def test_the_linear_layer_and_its_gradients(layer_device, format):
    layer = QuantizedLinear(96, 40, format.exact()).to(layer_device)
    matrix, x = decoded(layer.packed_weight()), torch.randn(5, 96).to(layer_device)
    out = layer(x.requires_grad_())
    assert_product(out, x, matrix, layer.bias)
    out.backward(upstream := torch.randn_like(out))
    assert_product(x.grad, upstream, matrix.T)
    torch.testing.assert_close(layer.bias.grad, upstream.sum(0))
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), out)


def test_the_embedding(layer_device, format):
    layer = QuantizedEmbedding(50, 67, format).to(layer_device)
    table = decoded(layer.packed_weight())
    for indices in (torch.tensor(49), torch.randint(50, (2, 3)).int(), torch.zeros(0, 2).long()):
        assert_same_bits(layer(indices.to(layer_device)), table[indices.long()])
    with pytest.raises(IndexError):
        layer.cpu()(torch.tensor([50]))


def test_a_layer_saves_loads_copies_and_is_never_cast(layer_device, format):
    layer, x = QuantizedLinear(67, 40, format).to(layer_device), torch.randn(2, 67).to(layer_device)
    saved = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    fresh = QuantizedLinear(67, 40, format)
    fresh.load_state_dict(saved)
    for twin in (fresh.to(layer_device), copy.deepcopy(layer), through_torch_save(layer)):
        assert_same_bits(twin(x), layer(x))
        twin.bias = layer.bias
        assert_same_state(twin.state_dict(), layer.state_dict())
    layer.bias = None
    assert_same_state(copy.deepcopy(layer).half().state_dict(), layer.state_dict())
    for key in saved.keys() - {"weight", "bias", "weight_format"}:
        with pytest.raises(RuntimeError, match='cannot load "weight"'):
            fresh.load_state_dict({name: saved[name] for name in saved.keys() - {key}})


def test_a_model_is_exported(format):
    model, x = nn.Sequential(nn.Linear(64, 40)), torch.randn(2, 64)
    nybble.quantize_model(model, format.name, method="absmax")
    assert_same_bits(torch.export.export(model, (x,)).module()(x), model(x))


def test_each_method_is_nearer_to_the_float_model_than_the_last(layer_device, format):
    dense = nn.Sequential(nn.Linear(128, 96), nn.Tanh(), nn.Linear(96, 64)).to(layer_device)
    x = (torch.randn(600, 24) @ torch.randn(24, 128) / 5).to(layer_device)
    errors = []
    for method in ("absmax", "search", "gptq"):
        model, calibration = copy.deepcopy(dense), x if method == "gptq" else None
        nybble.quantize_model(model, format.name, method=method, calibration=calibration)
        dequantize_model(model, torch.float32)
        errors.append(relative_error(model(x), dense(x)))
    assert errors[2] < 0.8 * errors[1] < 0.82 * errors[0]


def test_a_language_model_is_saved_evaluated_tuned_and_merged(format, tmp_path):
    import peft

    dense, tokens = tiny_models.llama(tie_word_embeddings=True), tiny_models.tokens()
    model = copy.deepcopy(dense)
    nybble.quantize_model(model, format.name, method="search", embeddings=True)
    loaded = nybble.load_model(tiny_models.save(model, tmp_path), device="cpu").model
    assert_same_bits(loaded(tokens).logits, model(tokens).logits)
    limit = error_of_its_size(model.lm_head.packed_weight())
    assert 0 < relative_error(loaded(tokens).logits, dense(tokens).logits) < 2 * limit
    exact, ours = (log_probabilities(item, tokens[:1], "it") for item in (dense, loaded))
    assert 0 < (exact.exp() * (exact - ours)).sum(1).mean() < limit**2

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"])
    tuned = peft.get_peft_model(loaded, config)
    optimizer = torch.optim.Adam([p for p in tuned.parameters() if p.requires_grad], lr=0.02)
    losses = []
    for _ in range(12):
        losses.append(tuned(tokens, labels=tokens).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.1
    expected = tuned(tokens).logits
    merged, report = nybble.merge_lora(tuned, dtype=torch.float32, text=tokens)
    assert relative_error(merged(tokens).logits, expected) < 0.03
    assert report.survived == pytest.approx(1, abs=0.02)
