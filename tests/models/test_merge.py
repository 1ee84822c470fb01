import copy
import os
import re

import peft
import pytest
import torch
import transformers
from torch import nn

import nybble
from nybble.cli import main

from support import tiny_models
from support.numerics import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def tuned(model, strength=0.02, **settings):
    config = peft.LoraConfig(**{"target_modules": "all-linear", "r": 4} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad and "lora_A" not in name:
            parameter.data += (torch.randn(parameter.shape) * strength).to(parameter)
    return adapted


def base_in(quant, build=tiny_models.llama, **options):
    model = build()
    if quant is not None:
        nybble.quantize_model(model, quant, method="absmax", **options)
    return model


@pytest.mark.parametrize(
    ("build", "quant"),
    [
        (tiny_models.llama, "nf4"),
        (tiny_models.llama, None),
        (tiny_models.gpt2, "int8"),
        (tiny_models.gpt2, None),
    ],
)
def test_by_default_the_fine_tune_is_kept_in_16_bits(layer_device, build, quant, tmp_path):
    adapted = tuned(base_in(quant, build), target_modules=["q_proj", "down_proj", "c_proj"])
    adapted, tokens = adapted.to(layer_device), tiny_models.tokens(layer_device)
    expected = adapted(tokens).logits
    with adapted.disable_adapter():
        effect = relative_error(adapted(tokens).logits, expected)
    model, report = nybble.merge_lora(adapted, text=tokens)
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16}
    assert report.survived == pytest.approx(1, abs=0.03)
    assert report.kl_merged < report.kl_base / 20
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_models.save(model, tmp_path), dtype=torch.float32
    )
    assert relative_error(reloaded(tokens.cpu()).logits, expected) < effect / 4


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
    ],
)
def test_kinds_of_lora_on_a_tied_model(settings, tmp_path):
    adapted = tuned(tiny_models.llama(tie_word_embeddings=True), **settings)
    tokens = tiny_models.tokens()
    expected = adapted(tokens).logits
    model, _ = nybble.merge_lora(adapted, dtype=torch.float32)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tiny_models.save(model, tmp_path))
    assert relative_error(reloaded(tokens).logits, expected) < 1e-5


def test_a_base_with_quantized_embeddings_and_experts():
    base = base_in("nf4", tiny_models.experts, embeddings="int8", experts=True)
    adapted, tokens = tuned(base, target_modules=["q_proj"]), tiny_models.tokens()
    expected = adapted(tokens).logits
    model, _ = nybble.merge_lora(adapted, dtype=torch.float32)
    assert all(x.dtype == torch.float32 for x in model.state_dict().values())
    assert relative_error(model(tokens).logits, expected) < 5e-4


@pytest.mark.parametrize("settings", [{"load_in_4bit": True}, {"load_in_8bit": True}])
def test_a_base_that_bitsandbytes_holds(bnb, settings, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_models.save(tiny_models.gpt2(), tmp_path / "base"),
        device_map="cpu",
        quantization_config=transformers.BitsAndBytesConfig(**settings),
    )
    adapted, tokens = tuned(base, target_modules=["c_attn"]), tiny_models.tokens()
    expected = adapted(tokens).logits
    model, _ = nybble.merge_lora(adapted, dtype=torch.float32, text=tokens)
    folder = tiny_models.save(model, tmp_path / "merged")
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    assert relative_error(logits, expected) < 0.01


def test_a_small_adapter_vanishes_by_absmax_and_the_report_says_so(layer_device):
    base = tiny_models.trained_looking(tiny_models.llama())
    nybble.quantize_model(base, method="absmax")
    adapted = tuned(base, strength=0.001).to(layer_device)
    seen, unseen = torch.randint(4, 96, (48, 64)).to(layer_device).split([40, 8])
    after = adapted(unseen).logits
    with adapted.disable_adapter():
        before = adapted(unseen).logits
    shares = []
    for options in {"method": "absmax"}, {"calibration": seen}:
        model, report = nybble.merge_lora(copy.deepcopy(adapted), "nf4", text=unseen, **options)
        assert isinstance(model.model.layers[0].mlp.up_proj, nybble.nn.Linear4bit)
        kept, effect = model(unseen).logits - before, after - before
        share = ((kept * effect).sum() / effect.square().sum()).item()
        assert report.survived == pytest.approx(share, abs=0.1)
        shares.append(report.survived)
    assert shares[0] < 0.3
    assert shares[1] > shares[0] + 0.3


def test_any_module_is_measured_by_its_layers_or_its_outputs():
    def adapted(strength):
        base = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
        nybble.quantize_model(base, method="absmax")
        return tuned(base, strength, target_modules=["0", "2"])

    kept = nybble.merge_lora(adapted(0.002)).report
    assert (kept.layers, kept.measured_on) == (2, "random inputs to each layer")
    assert kept.survived == pytest.approx(1, abs=0.03)
    assert nybble.merge_lora(adapted(0.002), "nf4", method="absmax").report.survived < 0.3
    by_outputs = nybble.merge_lora(adapted(0.1), "nf4", calibration=torch.randn(500, 64)).report
    assert by_outputs.survived == pytest.approx(1, abs=0.1)
    assert "has no effect" in str(nybble.merge_lora(adapted(0)).report)


def test_bad_arguments_change_nothing():
    adapted, tokens = tuned(tiny_models.llama()), tiny_models.tokens()
    expected = adapted(tokens).logits
    for options, error, cause in [
        ({"quant": "nf3"}, ValueError, "nf3"),
        ({"quant": "nf4", "skip": ["nothing"]}, ValueError, "matches no module"),
        ({"quant": "nf4", "colour": 1}, TypeError, "colour"),
        ({"method": "gptq"}, ValueError, "without `quant`"),
        ({"dtype": torch.int8}, TypeError, "dtype"),
    ]:
        with pytest.raises(error, match=cause):
            nybble.merge_lora(adapted, **options)
    assert torch.equal(adapted(tokens).logits, expected)
    with pytest.raises(TypeError, match="PeftModel"):
        nybble.merge_lora(tiny_models.llama())
    with pytest.raises(ValueError, match="not IA3"):
        nybble.merge_lora(peft.get_peft_model(tiny_models.llama(), peft.IA3Config()))
    with pytest.raises(ValueError, match=r"lora_B.*NaN"):
        nybble.merge_lora(tuned(tiny_models.llama(), torch.nan))


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(tiny_models.text(300))
    return tiny_models.save(tiny_models.llama(), tmp_path / "model")


@pytest.mark.parametrize(
    ("base_quant", "arguments", "limit"),
    [
        (None, "adapter out", 0.01),
        ("nf4", "model adapter out --base-quant nf4 --dtype float32", 5e-4),
        (None, "model adapter out --quant nf4 --calibration text", 0.25),
    ],
)
def test_the_command(here, capsys, bnb, base_quant, arguments, limit):
    adapted = tuned(nybble.load_model(here, base_quant, "cpu").model, 0.1)
    adapted.save_pretrained("adapter")
    assert main(["merge", *arguments.split(), "--text", "text", "--device", "cpu"]) == 0
    share = re.search(r"(\d+)% of the adapter's effect survived", capsys.readouterr().out)
    assert 95 <= int(share[1]) <= 105
    merged = transformers.AutoModelForCausalLM.from_pretrained(
        "out", dtype=torch.float32, device_map="cpu"
    )
    assert getattr(merged, "is_loaded_in_4bit", False) == ("--quant" in arguments)
    tokens = tiny_models.tokens()
    assert relative_error(merged(tokens).logits, adapted(tokens).logits) < limit


def test_an_adapter_with_added_tokens(here):
    base = nybble.load_model(here, None, "cpu").model
    base.resize_token_embeddings(100, mean_resizing=False)
    adapted, tokens = tuned(base), torch.tensor([[4, 99, 98, 5]])
    adapted.save_pretrained("adapter")
    assert main(["merge", "adapter", "out", "--device", "cpu"]) == 0
    merged = nybble.load_model("out", None, "cpu").model
    assert relative_error(merged(tokens).logits, adapted(tokens).logits) < 0.01


@pytest.mark.parametrize(
    ("sizes", "arguments", "cause"),
    [
        ({}, "model ./nowhere out", "not an adapter folder"),
        ({}, "adapter out", "does not name its base model"),
        ({}, "model adapter out --method gptq", "--method has no effect without --quant"),
        ({}, "model adapter adapter --force", "is in use"),
        ({"num_hidden_layers": 3}, "model adapter out", "does not fit the model"),
        ({"num_hidden_layers": 1}, "model adapter out", "does not fit the model"),
        ({"hidden_size": 32}, "model adapter out", "size mismatch"),
    ],
)
def test_a_mistake_ends_in_one_line(here, capsys, sizes, arguments, cause):
    tuned(tiny_models.llama(**sizes), target_modules=["q_proj"]).save_pretrained("adapter")
    capsys.readouterr()
    assert main(["merge", *arguments.split(), "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert sorted(os.listdir()) == ["adapter", "model", "text"]
