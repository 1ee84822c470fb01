"""Whole jobs on the SYCL backend, held against the reference. optim/ has the int8 example."""

import copy

import pytest
import torch

import nybble
from nybble.diagnostics.speeds import measure_speeds

from support.numerics import on_reference, relative_error

pytestmark = [
    pytest.mark.sycl,
    pytest.mark.not_on("sycl-nvidia"),
    pytest.mark.usefixtures("one_thread"),
]


@pytest.fixture
def tiny_models():
    # Not at the top: the workers that get none of these tests need not import transformers.
    from support import tiny_models

    return tiny_models


@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_generation(device, tiny_models, quant):
    model = tiny_models.trained_looking(tiny_models.llama(initializer_range=0.2)).to(device)
    nybble.quantize_model(model, quant, method="absmax")
    prompt = tiny_models.tokens(device)[:1]
    expected = on_reference(model.generate, prompt, max_new_tokens=12, do_sample=False)
    assert len(expected[0, -12:].unique()) > 4
    nybble.accelerate(model)
    assert torch.equal(model.generate(prompt, max_new_tokens=12, do_sample=False), expected)


@pytest.mark.parametrize("architecture", ["llama", "experts"])
def test_qlora_in_bfloat16(device, tiny_models, architecture):
    import peft

    model = getattr(tiny_models, architecture)().to(device, torch.bfloat16)
    nybble.quantize_model(model, "nf4", method="absmax", experts=True)
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj", "o_proj"])
    model, tokens = peft.get_peft_model(model, config).train(), tiny_models.tokens(device)

    def losses(model):
        nybble.accelerate(model)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer, found = nybble.optim.AdamW8bit(trained, 0.01, min_8bit_size=0), []
        for _ in range(5):
            found.append(model(tokens, labels=tokens).loss)
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(found)

    expected, ours = on_reference(losses, copy.deepcopy(model)), losses(model)
    assert ours[-1] < ours[0] - 0.1
    assert relative_error(ours - ours[0], expected - expected[0]) < 0.1


def test_the_report_of_speeds_finds_every_result_right(device):
    rows = list(measure_speeds(device, 64, 256))
    assert [row.get("fault") for row in rows] == [None] * 10
