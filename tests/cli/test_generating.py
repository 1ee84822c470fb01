"""`nybble generate` with its sampling flags, `nybble chat`, and `nybble run --accelerate`."""

import io
import os

import peft
import pytest
import torch

import nybble
from nybble.cli import chat, main

from support import tiny_models
from support.families import model_of
from support.processes import run_python

OPTIONS = ["--quant", "none", "--device", "cpu", "--max-new-tokens", "6"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"


@pytest.fixture
def stored(tmp_path):
    model, tokenizer = model_of("qwen3"), tiny_models.tokenizer()
    tokenizer.chat_template = TEMPLATE
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model"), model, tokenizer


def test_sampling_flags_and_an_adapter(stored, tmp_path, capsys):
    folder, model, tokenizer = stored
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    flags = ["--temperature", "1.5", "--top-p", "0.9", "--seed", "7"]
    assert (
        main(["generate", folder, "w1", *OPTIONS, *flags, "--adapter", f"{tmp_path}/adapter"]) == 0
    )
    options = {"max_new_tokens": 6, "temperature": 1.5, "top_p": 0.9, "seed": 7}
    expected = nybble.generate(adapted, tokenizer, "w1", **options)
    assert capsys.readouterr().out == f"{expected}\n"
    with adapted.disable_adapter():
        assert nybble.generate(adapted, tokenizer, "w1", **options) != expected
    assert main(["generate", folder, "w1", *OPTIONS, "--int8-cache"]) == 0
    with adapted.disable_adapter():
        cache = nybble.Cache(int8=True)
        expected = nybble.generate(adapted, tokenizer, "w1", max_new_tokens=6, cache=cache)
    assert capsys.readouterr().out == f"{expected}\n"
    assert main(["generate", folder, "w1", "--top-p", "90"]) == 1
    assert "top_p must be from 0 to 1" in capsys.readouterr().err


def test_a_chat_remembers_its_turns_and_ctrl_c_ends_only_an_answer(stored, monkeypatch, capsys):
    folder, model, tokenizer = stored

    def interrupted_once(*args, **options):
        monkeypatch.setattr(chat, "stream", nybble.stream)
        pieces = nybble.stream(*args, **options)
        yield next(pieces)
        pieces.throw(KeyboardInterrupt)

    monkeypatch.setattr(chat, "stream", interrupted_once)
    monkeypatch.setattr("sys.stdin", io.StringIO("w1 w2\n\nw3\nw4"))
    assert main(["chat", folder, *OPTIONS, "--system", "w9"]) == 0
    messages, expected = [{"role": "system", "content": "w9"}], []
    for turn, tokens in (("w1 w2", 1), ("w3", 6), ("w4", 6)):
        messages.append({"role": "user", "content": turn})
        expected.append(nybble.generate(model, tokenizer, messages, max_new_tokens=tokens))
        messages.append({"role": "assistant", "content": expected[-1]})
    assert capsys.readouterr().out.splitlines() == expected


def test_a_long_chat_forgets_its_oldest_turns(stored, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(("w1 " * 50 + "\n") * 4))
    assert main(["chat", stored[0], *OPTIONS, "--system", "w9"]) == 0
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 4
    assert err.count("its oldest turn is forgotten") == 2


UNCHANGED_PROGRAM = """
import os, sys
assert "torch" not in sys.modules and os.environ["CUSTOMIZED"]
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
assert "nybble" not in sys.modules
tokens = torch.tensor([[4, 5, 6]])
assert type(model(tokens, labels=tokens).logits).__name__ == "DeferredLogits"
type(model.model).forward = None  # the decoder alone does not need it
import torch
print(model.generate(torch.tensor([[4, 5]]), max_new_tokens=5).tolist())
"""


def test_run_accelerates_an_unchanged_program(stored, tmp_path):
    folder, model, _ = stored
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['CUSTOMIZED'] = '1'")
    (program := tmp_path / "program.py").write_text(UNCHANGED_PROGRAM)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    # So that only the program's own start can set it.
    command = "import os; del os.environ['CUSTOMIZED']; import nybble.cli; nybble.cli.main()"
    result = run_python("-c", command, "run", "--accelerate", program, folder, PYTHONPATH=path)
    expected = model.generate(torch.tensor([[4, 5]]), max_new_tokens=5).tolist()
    assert result.stdout == f"{expected}\n", result.stderr
    assert "nybble: Qwen3ForCausalLM: training fuses: blocks (2)" in result.stderr
