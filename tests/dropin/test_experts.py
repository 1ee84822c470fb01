"""An unchanged program with a `BitsAndBytesConfig`, on a mixture of experts."""

import pickle

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import nybble
from nybble.models.quantize.selection import float_expert_bytes

from support import tiny_models
from support.families import model_of

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture
def with_experts(monkeypatch):
    monkeypatch.setenv("NYBBLE_EXPERTS", "")  # so that it is restored
    return lambda: nybble.compat.install(experts=True)


def load(folder, **settings):
    options = {"quantization_config": BitsAndBytesConfig(**settings)} if settings else {}
    return AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def assert_same_logits(model, expected):
    tokens = tiny_models.tokens()
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "quant", "settings"),
    [
        ("qwen3_moe", "nf4", NF4),
        ("gpt_oss", "nf4", NF4),
        ("mixtral", "int8", {"load_in_8bit": True}),
    ],
)
def test_the_option_packs_them(with_experts, family, quant, settings, tmp_path):
    folder = tiny_models.save(expected := model_of(family), tmp_path / "floats")
    nybble.quantize_model(expected, quant, method="absmax", experts=True)
    with_experts()
    model = load(folder, **settings)
    assert float_expert_bytes(model) == 0
    assert model.config.quantization_config.load_in_4bit == (quant == "nf4")
    assert_same_logits(model, expected)
    assert_same_logits(pickle.loads(pickle.dumps(model)), expected)

    saved = tiny_models.save(model, tmp_path / "packed")
    assert_same_logits(nybble.load_model(saved, device="cpu").model, expected)
    with pytest.raises(ValueError, match="quant_method"):
        load(saved)


def test_without_it_they_stay_and_a_saved_model_is_packed_later(with_experts, tmp_path):
    folder = tiny_models.save(expected := model_of("granitemoe"), tmp_path / "floats")
    size = float_expert_bytes(expected)
    with pytest.warns(UserWarning, match="1.8 MB of experts stay in floats.*run --experts"):
        model = load(folder, **NF4)
    assert float_expert_bytes(model) == size
    with_experts()
    nybble.quantize_model(expected, method="absmax", experts=True)
    assert_same_logits(load(tiny_models.save(model, tmp_path / "mixed")), expected)


def test_skipped_experts_stay_and_the_others_learn(with_experts, tmp_path):
    folder = tiny_models.save(model_of("mixtral"), tmp_path)
    with_experts()
    model = load(folder, **NF4, llm_int8_skip_modules=["model.layers.0", "lm_head"])
    assert [float_expert_bytes(block) > 0 for block in model.model.layers] == [True, False]
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    model, tokens, losses = peft.get_peft_model(model, config), tiny_models.tokens(), []
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 1e-2)
    for _ in range(8):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0]


def test_dequantizing_unpacks_them_too(with_experts, tmp_path):
    with_experts()
    model = load(tiny_models.save(model_of("mixtral"), tmp_path / "floats"), **NF4)
    expected = pickle.loads(pickle.dumps(model))
    model.dequantize().save_pretrained(tmp_path / "out")
    assert float_expert_bytes(model)
    assert_same_logits(load(tmp_path / "out"), expected)
