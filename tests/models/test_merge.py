import copy
import functools
import json
import os
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import nybble
from nybble.cli import main
from nybble.models.merge import addition, requantization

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
        assert ("give the text that it was trained on" in str(report)) == (share < 0.5)
    assert shares[0] < 0.3
    assert 0.9 < shares[1] < 1.1
    assert report.kl_merged < report.kl_base / 2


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


@pytest.mark.parametrize(
    ("build", "targets"),
    [
        (lambda: tiny_models.llama(tie_word_embeddings=True), ["q_proj", "lm_head"]),
        (lambda: base_in("nf4", tiny_models.experts, experts=True, embeddings=True), ["q_proj"]),
    ],
)
def test_an_interruption_at_any_stage_leaves_the_model_as_it_was(monkeypatch, build, targets):
    adapted = tuned(base := build(), target_modules=targets, modules_to_save=["input_layernorm"])
    tokens, config = tiny_models.tokens(), base.config.to_dict()
    expected = adapted(tokens).logits

    def interrupted(step, *args):
        step(*args)
        raise KeyboardInterrupt

    stages = [(addition, name) for name in ("_merge_layer", "dequantize_model", "cast_floats")]
    for module, stage in (*stages, (requantization, "quantize_deferred")):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(module, stage, functools.partial(interrupted, getattr(module, stage)))
            nybble.merge_lora(adapted, "int8", dtype=torch.bfloat16)
        assert torch.equal(adapted(tokens).logits, expected)
        assert base.config.to_dict() == config
    merged = nybble.merge_lora(adapted, dtype=torch.float32).model
    assert relative_error(merged(tokens).logits, expected) < 5e-4


@pytest.mark.parametrize("name", ["self_attn.q_proj", "input_layernorm"])
def test_a_weight_too_large_for_float16_is_refused(name):
    base, tokens = tiny_models.llama(), tiny_models.tokens()
    base.model.layers[0].get_submodule(name).weight.data.view(-1)[0] = 1e5
    adapted = tuned(base)
    expected = adapted(tokens).logits
    with pytest.raises(ValueError, match=rf"{name}.weight would hold .* torch.float16; bfloat16"):
        nybble.merge_lora(adapted, dtype=torch.float16, text=tokens)
    assert torch.equal(adapted(tokens).logits, expected)


def test_an_effect_as_small_as_rounding_gives_no_share():
    adapted = tuned(tiny_models.llama(), target_modules=["q_proj"])
    same_tokens = torch.full((1, 32), 5)  # all values are equal, so queries do not matter
    assert nybble.merge_lora(adapted, text=same_tokens).report.survived is None


def test_outputs_that_are_nan_give_no_figure():
    base = tiny_models.llama()
    base.lm_head.register_forward_hook(lambda module, args, out: out * torch.nan)
    with pytest.raises(ValueError, match="NaN or infinite outputs"):
        nybble.merge_lora(tuned(base), tokenizer=tiny_models.tokenizer())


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


def answer(capsys, *arguments):
    capsys.readouterr()
    assert main(["generate", *arguments, "w1 w2", "--max-new-tokens", "8", "--device", "cpu"]) == 0
    return capsys.readouterr()


def test_an_adapter_and_its_merged_folder_run_as_they_were_tuned(here, capsys, caplog):
    adapted, tokenizer = (
        tuned(nybble.load_model(here, "nf4", "cpu").model, 0.3),
        tiny_models.tokenizer(),
    )
    assert "to nf4 by absmax while loading" in caplog.text
    adapted.save_pretrained("adapter")
    tokens = adapted.generate(input_ids=torch.tensor([[2, 5, 6, 3]]), max_new_tokens=8)
    expected = tokenizer.decode(tokens[0, 4:], skip_special_tokens=True).split()
    assert answer(capsys, "model").out.split() != expected
    text, notices = answer(capsys, "adapter")
    assert text.split() == expected
    assert "quantized to nf4, as the adapter's README.md says" in notices
    assert main(["merge", "adapter", "out", "--dtype", "float32", "--device", "cpu"]) == 0
    text, notices = answer(capsys, "out")
    assert text.split() == expected
    assert "nf4" not in notices
    assert "may undo its fine-tune" in answer(capsys, "out", "--quant", "nf4").err
    assert main(["quantize", "out", "small", "--method", "absmax"]) == 0
    assert "may have undone the merged fine-tune" in capsys.readouterr().out


def test_generating_with_a_learned_prompt(here, capsys):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    adapted = peft.get_peft_model(nybble.load_model(here, None, "cpu").model, config)
    adapted.save_pretrained("adapter")
    tokens = adapted.generate(input_ids=torch.tensor([[2, 5, 6, 3]]), max_new_tokens=8)
    expected = tiny_models.tokenizer().decode(tokens[0, 4:], skip_special_tokens=True)
    assert answer(capsys, "adapter").out.split() == expected.split()


FP4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("README.md", "".join(f"- {key}: {value}\n" for key, value in FP4.items())),
        ("config.json", json.dumps({"quantization_config": FP4})),
        ("quantization_config.json", json.dumps(FP4)),
        ("README.md", ""),
    ],
)
def test_the_base_is_the_one_that_the_adapters_folder_names(here, capsys, name, content):
    base, tokens = nybble.load_model(here, None, "cpu").model, tiny_models.tokens()
    if content:
        nybble.quantize_model(base, "fp4", method="absmax", compress_statistics=False)
    adapted = tuned(base)
    adapted.save_pretrained("adapter")
    Path("adapter", name).write_text(content)
    assert main(["merge", "adapter", "out", "--dtype", "float32", "--device", "cpu"]) == 0
    says = (
        f"quantized to fp4, as the adapter's {name} says" if content else "as stored, by assumption"
    )
    assert f"base model: {here} (LlamaForCausalLM) {says}" in capsys.readouterr().out
    merged = nybble.load_model("out", device="cpu").model
    assert relative_error(merged(tokens).logits, adapted(tokens).logits) < 5e-4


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
        ({"layer_replication": [[0, 2], [1, 2]]}, "./unread adapter out", "it repeats layers"),
        ({"lora_bias": True}, "model adapter out", "the adapter has a bias"),
        ({}, "model adapter adapter --force", "is in use"),
        ({"num_hidden_layers": 3}, "model adapter out", "does not fit the model"),
        ({"num_hidden_layers": 1}, "model adapter out", "does not fit the model"),
        ({"hidden_size": 32}, "model adapter out", "size mismatch"),
    ],
)
def test_a_mistake_ends_in_one_line(here, capsys, sizes, arguments, cause):
    settings = {key: value for key, value in sizes.items() if key.startswith("l")}
    tuned(tiny_models.llama(**sizes), target_modules=["q_proj"], **settings).save_pretrained(
        "adapter"
    )
    capsys.readouterr()
    assert main(["merge", *arguments.split(), "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert sorted(os.listdir()) == ["adapter", "model", "text"]
