import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from nybble.cli import main

from support import tiny_models

EXAMPLE = str(Path(__file__).parents[2] / "examples/qlora.py")


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, arguments)])
    runpy.run_path(EXAMPLE, run_name="__main__")


def test_the_held_out_loss_falls(layer_device, llama_folder, tmp_path, monkeypatch, capsys):
    record = json.dumps({"id": 7, "text": " ".join(tiny_models.WORDS[4:15])})
    (text := tmp_path / "notes.jsonl").write_text(f"{record}\n" * 60)
    options = "--context", 24, "--steps", 20, "--lr", 5e-3, "--device", layer_device
    run_example(monkeypatch, text, "--model", llama_folder, "--output", tmp_path / "out", *options)
    output = capsys.readouterr().out
    assert "read 60 records" in output
    assert "training fuses: blocks" in output
    first, middle, last = map(float, re.findall(r"held-out loss at step \d+: (\S+)", output))
    assert last < middle < first - 0.3
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    assert re.search(r">>> ?w\d+ w\d+", output)
    assert main(["merge", str(tmp_path / "out"), str(tmp_path / "merged"), "--device", "cpu"]) == 0
    assert "quantized to nf4, as the adapter's" in capsys.readouterr().out


def test_a_short_text_is_named(llama_folder, tmp_path, monkeypatch):
    (text := tmp_path / "text.txt").write_text("w1 w2")
    with pytest.raises(SystemExit, match="the text has 2 tokens"):
        run_example(monkeypatch, text, "--model", llama_folder)
