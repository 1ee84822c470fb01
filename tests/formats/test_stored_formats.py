"""Checkpoints that version 0.1.0 wrote load, give what they gave, and are saved as they were."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import nybble

from support import stored_pickles
from support.layers import run
from support.numerics import assert_same_bits, relative_error
from support.stored_formats import FIXTURES, LAYERS, OPTIMIZERS, SHAPES, STEPS, TOKENS
from support.training import flat, make_params, train


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(layer_device, name):
    saved = safetensors.torch.load_file(FIXTURES / f"{name}.safetensors")
    expected, model = saved.pop("output"), nn.Sequential(LAYERS[name]()).to(layer_device)
    model.load_state_dict(saved)
    assert relative_error(run(model), expected) < 2e-4
    assert model.state_dict().keys() == saved.keys()
    for key, tensor in model.state_dict().items():
        assert_same_bits(tensor, saved[key])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer(layer_device, name):
    saved = torch.load(FIXTURES / f"{name}.pt", weights_only=True)
    optimizer = OPTIMIZERS[name](params := make_params(layer_device, shapes=SHAPES))
    optimizer.load_state_dict(saved["optimizer"])
    states = optimizer.state_dict()["state"], saved["optimizer"]["state"]
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)
    start = flat(params)
    assert relative_error(train(optimizer, STEPS, STEPS) - start, saved["resumed"] - start) < 1e-3


def test_a_folder_that_only_nybble_reads():
    model = nybble.load_model(FIXTURES / "llama", device="cpu").model
    expected = safetensors.torch.load_file(FIXTURES / "llama-logits.safetensors")["logits"]
    assert relative_error(model(TOKENS).logits, expected) < 2e-4


@pytest.mark.parametrize("name", ["nf4", "int8", "unmoved"])
def test_a_pickled_model(layer_device, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, expected, saved = torch.load(FIXTURES / "pickled-models.pt", weights_only=False)[name]
    assert model.state_dict().keys() == saved.keys()
    for key, tensor in model.state_dict().items():
        assert_same_bits(tensor, saved[key])
    for found in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        output = found.to(layer_device)(stored_pickles.TOKENS.to(layer_device))
        torch.testing.assert_close(output.cpu(), expected, rtol=2e-3, atol=2e-3)
    model.load_state_dict(saved)
