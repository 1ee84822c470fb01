"""Each library reads what the other wrote."""

import pytest
import safetensors.torch
import torch

import nybble
import nybble.functional as F

from support.numerics import FLOATS, relative_error

FORMATS = pytest.mark.parametrize(
    ("quant_type", "nested"), [("nf4", False), ("nf4", True), ("fp4", False), ("fp4", True)]
)


@pytest.fixture(autouse=True)
def _no_compiling():
    # For odd shapes bitsandbytes calls torch.compile, which would take most of this file's time.
    with torch.compiler.set_stance("force_eager"):
        yield


def assert_same_values(first, second):
    # The libraries may round a nested scale, or an entry of the FP4 table, differently.
    torch.testing.assert_close(first, second, rtol=4 * torch.finfo(first.dtype).eps, atol=0)


@FORMATS
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((300, 128), {}),
        ((7, 9), {}),
        ((33, 70), {"blocksize": 128}),
        ((64, 96), {"blocksize": 32, "quant_storage": torch.bfloat16}),
    ],
)
def test_4bit_bytes_decode_alike(bnb, layer_device, quant_type, nested, dtype, shape, options):
    values = torch.randn(shape).to(layer_device, dtype)
    options = {"compress_statistics": nested, "quant_type": quant_type} | options
    for writer, reader in ((F, bnb.functional), (bnb.functional, F)):
        packed, state = writer.quantize_4bit(values, **options)
        foreign = reader.QuantState.from_dict(state.as_dict(packed=True), layer_device)
        decoded = reader.dequantize_4bit(packed, foreign)
        assert_same_values(decoded, writer.dequantize_4bit(packed, state))
        assert relative_error(decoded, values) < 0.16


def test_nf4_bytes_are_the_same(bnb):
    values = torch.randn(256, 256)
    (ours, our_state), (theirs, their_state) = (
        F.quantize_nf4(values),
        bnb.functional.quantize_nf4(values),
    )
    assert torch.equal(ours, theirs)
    their_entries = their_state.as_dict(packed=True)
    assert list(our_state.as_dict(packed=True)) == list(their_entries)
    for key, tensor in our_state.as_dict(packed=True).items():
        assert torch.equal(tensor, their_entries[key])


def test_8bit_bytes_decode_alike(bnb, layer_device):
    values = torch.randn(100, 100).to(layer_device)
    for writer, reader in ((F, bnb.functional), (bnb.functional, F)):
        codes, state = writer.quantize_blockwise(values, blocksize=256)
        decoded = reader.dequantize_blockwise(codes, absmax=state.absmax, blocksize=256)
        assert_same_values(decoded, writer.dequantize_blockwise(codes, state))


@FORMATS
def test_layer_checkpoints_load_both_ways(bnb, layer_device, quant_type, nested):
    def layer(library):
        return library.nn.Linear4bit(192, 48, True, torch.float32, nested, quant_type).to(
            layer_device
        )

    def through_a_file(source):
        return safetensors.torch.load(safetensors.torch.save(source.state_dict()))

    x = torch.randn(5, 192).to(layer_device)
    theirs, ours = layer(bnb), layer(nybble)
    ours.load_state_dict(through_a_file(theirs))
    assert relative_error(ours(x), theirs(x)) < 2e-4

    ours = layer(nybble)
    entries = through_a_file(ours)
    assert entries.keys() == theirs.state_dict().keys()
    theirs.bias.data = entries.pop("bias").to(layer_device)
    theirs.weight = bnb.nn.Params4bit.from_prequantized(
        entries.pop("weight"), entries, device=layer_device, module=theirs
    )
    assert relative_error(theirs(x), ours(x)) < 2e-4


def int8_layer(library, device, dense=None):
    layer = library.nn.Linear8bitLt(192, 48, has_fp16_weights=False, threshold=6.0)
    if dense is not None:
        layer.weight.data, layer.bias.data = dense.weight.data.clone(), dense.bias.data.clone()
    return layer.to(device).eval()


def test_int8_checkpoints_are_the_same_and_load_both_ways(bnb, layer_device):
    x = torch.randn(5, 192).to(layer_device, torch.float16)
    x[2, 7] = 40
    for writer, reader in ((nybble, bnb), (bnb, nybble)):
        dense = torch.nn.Linear(192, 48)
        source, twin = (int8_layer(library, layer_device, dense) for library in (writer, reader))
        saved = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
        assert list(source.state_dict()) == list(twin.state_dict())
        assert torch.equal(saved["SCB"], twin.state_dict()["SCB"].cpu())
        # bitsandbytes scales in another precision, which moves a few codes by one step.
        assert (saved["weight"].int() - twin.weight.data.cpu()).abs().max() <= 1
        target = int8_layer(reader, layer_device)
        target.load_state_dict(saved)
        assert torch.equal(target.weight.data, source.weight.data)
        assert relative_error(target(x), source(x)) < 2e-3


@pytest.mark.parametrize("threshold", [0.0, 2.5])
def test_int8_functions_agree(bnb, threshold):
    values = torch.randn(20, 192).half()
    ours, theirs = (
        api.int8_vectorwise_quant(values.clone(), threshold) for api in (F, bnb.functional)
    )
    assert (ours[0].int() - theirs[0]).abs().max() <= 1
    assert torch.equal(ours[1], theirs[1].float())
    assert ours[2] is theirs[2] is None or torch.equal(ours[2], theirs[2])
    product = F.int8_linear_matmul(ours[0], ours[0])
    results = [api.int8_mm_dequant(product, ours[1], ours[1]) for api in (F, bnb.functional)]
    assert relative_error(*results) < 1e-4
