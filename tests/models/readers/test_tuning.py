"""What users do with another tool's checkpoint: run it, tune it, and merge what they tuned."""

import json
import subprocess
import sys

import peft
import pytest
import torch

import nybble
from nybble.cli import main
from nybble.errors import ModelError

from support import tiny_models
from support.published import copy_of, write_gguf

pytestmark = pytest.mark.usefixtures("one_thread")


def checkpoint(name, folder):
    if name != "gguf":
        return copy_of(name, folder / name)
    write_gguf(folder / "model.gguf", ["Q6_K", "Q4_K", "Q5_0"])
    return str(folder / "model.gguf")


@pytest.mark.filterwarnings("ignore:Could not find a config file")  # peft's, beside a GGUF file
@pytest.mark.parametrize("name", ["gptq-4-reordered", "mxfp4", "gguf"])
def test_a_lora_gets_the_gradients_of_the_floats_and_is_merged(name, tmp_path):
    source, tokens, gradients = checkpoint(name, tmp_path), tiny_models.tokens(), []
    for is_packed in (False, True):
        model = nybble.load_model(source, device="cpu").model
        if not is_packed:
            nybble.models.dequantize_model(model, torch.float32)
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        tuned = peft.get_peft_model(model, config)
        if is_packed:
            assert nybble.accelerate(tuned).changed == ("generate",)
        tuned.train()(tokens, labels=tokens).loss.backward()
        gradients.append(
            torch.cat([x.grad.flatten() for x in tuned.parameters() if x.requires_grad])
        )
    assert (gradients[1] - gradients[0]).norm() < 1e-3 * gradients[0].norm()

    tuned.save_pretrained(adapter := str(tmp_path / "adapter"))
    assert main(["merge", adapter, str(tmp_path / "out"), "--dtype", "float32"]) == 0
    merged = nybble.load_model(tmp_path / "out", device="cpu").model
    expected = tuned.eval()(tokens).logits
    assert (merged(tokens).logits - expected).norm() < 1e-3 * expected.norm()


def test_peft_does_not_take_codes_for_floats(tmp_path):
    """Codes of 8 bits have the weight's shape, so nothing else would stop it."""
    models = [nybble.load_model(checkpoint("fp8-rows", tmp_path), device="cpu").model for _ in "ab"]
    nybble.models.dequantize_model(models[0], torch.float32)
    config, norms = peft.LoraConfig(target_modules=["q_proj"], use_dora=True), []
    for model in models:
        tuned = peft.get_peft_model(model, config)
        norms.append(model.model.layers[0].self_attn.q_proj.lora_magnitude_vector.default.weight)
    assert torch.equal(*norms)
    with pytest.raises(ModelError, match=r"use nybble\.merge_lora"):
        tuned.merge_and_unload(safe_merge=True)


@pytest.mark.parametrize("name", ["awq", "gguf"])
def test_the_commands_need_no_flag(name, tmp_path, capsys):
    source, answers = checkpoint(name, tmp_path), []
    for flags in ([], ["--no-graph"]):
        assert main(["generate", source, "w1 w2", "--max-new-tokens", "4", *flags]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != "\n"
    (text := tmp_path / "text.txt").write_text(tiny_models.text(100))
    assert main(["eval", source, "--text", str(text), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["perplexity"] > 1


_PROGRAM = """
import sys, warnings, torch, transformers
assert "nybble" not in sys.modules
load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(4, 16)[None]
awq, mxfp4, folder, other = sys.argv[1:]
models = {
    awq: load(awq, dtype=torch.float32, device_map="auto"),
    mxfp4: load(mxfp4, dtype=torch.float32, device_map="cpu"),
    f"{folder}/model.gguf": load(folder, gguf_file="model.gguf"),
}
from nybble import load_model
from nybble.models.quantize.report import model_bytes
for name, model in models.items():
    expected = load_model(name, device="cpu").model
    assert model.name_or_path == name and model_bytes(model) == model_bytes(expected)
    assert torch.equal(model(tokens).logits, expected(tokens).logits)

floats = load(mxfp4, quantization_config=transformers.Mxfp4Config(dequantize=True))
assert floats.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16
with warnings.catch_warnings(record=True) as caught:
    assert type(load(folder, gguf_file=other).lm_head) is torch.nn.Linear
assert "leaves this model to transformers: token_embd.weight is Q2_K" in str(caught[0].message)

import pytest
from nybble.errors import ModelError
with pytest.raises(ModelError, match="holds a mixtral model.*nybble.load_model"):
    load(folder, gguf_file="experts.gguf")
with pytest.raises(ModelError, match="short.gguf.: blk.0.ffn_norm.weight: the file is cut short"):
    load(folder, gguf_file="short.gguf")
"""


def test_from_pretrained_reads_them_under_nybble_run(tmp_path):
    """In a process of its own, since there is no way to opt out again."""
    folders = [checkpoint(name, tmp_path) for name in ("awq", "mxfp4", "gguf")][:2]
    write_gguf(tmp_path / "other.gguf", ["Q2_K"])
    write_gguf(tmp_path / "experts.gguf", ["Q4_0"], experts=2)
    (tmp_path / "short.gguf").write_bytes((tmp_path / "other.gguf").read_bytes()[:-100])
    environment = nybble.acceleration.accelerating(nybble.compat.environment())
    command = [sys.executable, "-c", _PROGRAM, *folders, tmp_path, "other.gguf"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
