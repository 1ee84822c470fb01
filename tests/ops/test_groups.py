"""The kernels for weights in groups, against values that share no code with them."""

import pickle

import pytest
import safetensors.torch
import torch

from nybble import ops
from nybble.formats.json_blob import pack_dict_to_tensor, unpack_tensor_to_dict
from nybble.formats.weights import Grouped
from nybble.formats.weights.grouped import grouped
from nybble.nn import QuantizedEmbedding, QuantizedLinear
from nybble.nn.quantized_parameter import PackedParameter

from support.grouped import VARIANTS, random_weight
from support.numerics import FLOATS, assert_same_bits, on_reference
from support.products import assert_product


@pytest.mark.parametrize("variant", VARIANTS)
def test_decoding_gives_the_same_bits_on_every_backend(device, variant):
    weight, values = random_weight(variant, 7, 512, device)
    for dtype in (torch.float32, torch.float16):
        assert_same_bits(ops.dequantize(weight, dtype), values.to(dtype))


@pytest.mark.parametrize("variant", VARIANTS)
def test_both_products(device, variant):
    weight, values = random_weight(variant, 11, 256, device)
    for transpose, matrix in ((True, values), (False, values.T)):
        x, bias = (torch.randn(size).to(device) for size in ((3, matrix.shape[1]), len(matrix)))
        assert_product(ops.linear(x, weight, bias, transpose), x, matrix, bias)


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        *zip(["q6_k", "gptq-reordered", "fp8-blocks"], FLOATS, strict=True),
        ("trellis3", torch.float16),
    ],
)
def test_every_kind_of_batch(fast_device, variant, dtype):
    weight, values = random_weight(variant, 110, 1280, fast_device)
    for batch in ((), (2,), (2, 3), (7,), (40,), (270,)):
        for transpose, matrix in ((True, values), (False, values.T)):
            x = (torch.randn(*batch, matrix.shape[1]) / 8).to(fast_device, dtype)
            for bias in (None, torch.randn(len(matrix)).to(fast_device, dtype)):
                assert_product(ops.linear(x, weight, bias, transpose), x, matrix, bias)


@pytest.mark.parametrize("variant", ["gptq-reordered", "fp8-blocks", "nvfp4", "trellis5"])
@pytest.mark.parametrize("columns", [135, 80])
def test_rows_of_any_length(device, variant, columns):
    weight, values = random_weight(variant, 5, columns, device)
    assert_same_bits(ops.dequantize(weight, torch.float32), values)
    x = torch.randn(2, columns).to(device)
    assert_product(ops.linear(x, weight, None, True), x, values)


@pytest.mark.every_build
@pytest.mark.parametrize(
    "variant",
    ["int4-rows", "int8-short-group", "nvfp4", "q5_0", "trellis3", "trellis4", "trellis6"],
)
def test_rows_that_end_within_a_step(fast_device, variant):
    for columns in (64, 576) if "trellis" in variant else (32, 416):
        weight, values = random_weight(variant, 21, columns, fast_device)
        for batch in (1, 2, 7):
            x = torch.randn(batch, columns).to(fast_device)
            assert_product(ops.linear(x, weight, None, True), x, values)


@pytest.mark.parametrize("variant", ["nvfp4", "q5_0", "int8-short-group", "trellis4"])
def test_a_scale_that_is_nan_stays_in_its_row(fast_device, variant):
    weight, _ = random_weight(variant, 6, 64 if "trellis" in variant else 96, fast_device)
    weight.tensors[1][3, 0] = 127 if "trellis" in variant else torch.nan
    x = torch.randn(1, weight.shape[1]).to(fast_device)
    assert ops.linear(x, weight, None, True).isnan()[0].nonzero().tolist() == [[3]]


@pytest.mark.every_build
@pytest.mark.parametrize("variant", ["gptq-8", "mxfp4", "trellis6"])
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e20])
def test_the_largest_sums_in_fixed_point(fast_device, variant, size):
    weight, _ = random_weight(variant, 4, 512)
    weight.codes.fill_(255)
    weight = weight.map(lambda tensor: tensor.to(fast_device))
    values = on_reference(ops.dequantize, weight, torch.float32)
    x = values[:1] * size
    assert_product(ops.linear(x, weight, None, True), x, values)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float8_e4m3fn])
def test_every_byte_as_a_scale(device, dtype):
    scales = torch.arange(256, dtype=torch.uint8, device=device).view(dtype).view(8, 32)
    ones = torch.full((8, 512), 0x22, dtype=torch.uint8, device=device)
    found = ops.dequantize(grouped((8, 1024), 4, 32, True, codes=ones, scales=scales), torch.float)
    expected = scales.view(torch.float8_e8m0fnu if dtype == torch.uint8 else dtype).float()
    torch.testing.assert_close(found[:, ::32], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("variant", ["gptq", "trellis2"])
def test_a_nan_stays_in_its_row(device, variant):
    weight, _ = random_weight(variant, 6, 256, device)
    x = torch.randn(3, 256).to(device)
    x[1, 0] = torch.nan
    assert ops.linear(x, weight, None, True).isnan().sum(1).tolist() == [0, 6, 0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_tensors_that_do_not_fit_reach_no_kernel(variant):
    weight, x = random_weight(variant, 8, 512)[0], torch.ones(1, 512)
    for index, tensor in enumerate(weight.tensors):
        for unfit in (tensor[:, 1:], tensor[1:], tensor.double()):
            tensors = *weight.tensors[:index], unfit, *weight.tensors[index + 1 :]
            with pytest.raises(ValueError, match=r"elements|must be|shape"):
                ops.linear(x, weight._replace(tensors=tensors), None, True)


@pytest.mark.parametrize("variant", ["gptq-reordered", "nvfp4", "q5_k"])
def test_layers_save_load_look_up_and_pass_the_dispatcher(layer_device, variant):
    weight, values = random_weight(variant, 9, 256, layer_device)
    table = QuantizedEmbedding.on_meta(weight, torch.float32)
    table.weight = PackedParameter.from_packed(weight, torch.uint8)
    assert_same_bits(table(rows := torch.tensor([[8, 0, 3]], device=layer_device)), values[rows])

    assert_same_bits(pickle.loads(pickle.dumps(table))(rows), values[rows])

    layer = QuantizedLinear(256, 9, Grouped(), bias=False)
    layer.load_state_dict(safetensors.torch.load(safetensors.torch.save(table.state_dict())))
    x = torch.randn(2, 256).to(layer_device).requires_grad_()
    out = layer.half().to(layer_device)(x)
    assert_product(out, x, values)
    out.backward(upstream := torch.randn_like(out))
    assert_product(x.grad, upstream, values.T)
    assert_same_bits(ops.linear.torch_op(*ops.linear.flatten((x, weight, None, True))), out)
    with pytest.raises(RuntimeError, match="nybble cannot round to its format"):
        layer.load_state_dict({"weight": values})


def test_stored_settings_and_orders_are_checked():
    weight = random_weight("gptq-reordered", 4, 64)[0]
    entries = weight.format.entries(weight)
    settings = unpack_tensor_to_dict(entries["grouped"])
    for change in ({"bits": 5}, {"is_float": True}, {"optional": 128}, {"group_size": None}):
        changed = entries | {"grouped": pack_dict_to_tensor(settings | change)}
        with pytest.raises(ValueError, match="there is no grouped format with the settings"):
            Grouped().read(weight.codes, changed, None, "cpu")
    entries["grouped_order"] = entries["grouped_order"] + 1
    with pytest.raises(ValueError, match="order must name each column once"):
        Grouped().read(weight.codes, entries, None, "cpu")
