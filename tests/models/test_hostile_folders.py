"""A damaged or crafted model folder ends a command in one line, and none of it is run."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch

import nybble
from nybble.cli import main

from support import tiny_models
from support.hostile import VAST

COMMANDS = {
    "generate float": ("float", "generate bad w1 --max-new-tokens 2"),
    "generate nf4": ("nf4", "generate bad w1 --max-new-tokens 2"),
    "eval": ("int8", "eval bad --text text"),
    "quantize": ("float", "quantize bad out --method absmax"),
    "merge": ("adapter", "merge float bad out --text text"),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    (folder / "text").write_text(tiny_models.text(100))
    for name in ("float", "nf4", "int8"):
        model = tiny_models.llama(num_hidden_layers=1)
        if name != "float":
            nybble.quantize_model(model, name, method="absmax")
        tiny_models.save(model, folder / name)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_models.llama(num_hidden_layers=1), config)
    adapted.save_pretrained(folder / "adapter")
    return folder


class Trial:
    """Runs one command on the folder `bad`, which is made afresh after each run."""

    def __init__(self, name, capsys):
        (self._source, self._arguments), self._capsys = COMMANDS[name], capsys
        self._restore()

    def _restore(self):
        for folder in ("bad", "out"):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self._source, "bad")

    def error(self):
        """Return the one line that the command ends in, or None if it succeeds."""
        self._capsys.readouterr()
        status = main([*self._arguments.split(), "--device", "cpu"])
        assert status == 0 or not os.path.exists("out")
        self._restore()
        if status == 0:
            return None
        lines = self._capsys.readouterr().err.splitlines()
        (line,) = (line for line in lines if not line.startswith("nybble: quantized"))
        assert line.startswith("nybble: error: ")
        assert len(line) < 600
        return line

    def as_pickle(self, change):
        """Put the weights, as `change` returns them, in the format of `torch.save`."""
        (file,) = Path("bad").glob("*.safetensors")
        weights = safetensors.torch.load(file.read_bytes())
        file.unlink()
        name = "adapter_model.bin" if self._source == "adapter" else "pytorch_model.bin"
        torch.save(change(weights), file.with_name(name))


@pytest.fixture
def trial(request, originals, tmp_path, monkeypatch, capsys):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return Trial(request.param, capsys)


def for_commands(*names):
    return pytest.mark.parametrize("trial", names, indirect=True)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@for_commands(*COMMANDS)
def test_a_pickle_gives_tensors_and_runs_nothing(trial):
    trial.as_pickle(dict)
    assert trial.error() is None
    trial.as_pickle(lambda weights: weights | {"extra": MakesAFolder()})
    assert "objects other than tensors" in trial.error()
    assert not os.path.exists("unpickled")


@for_commands(*COMMANDS)
def test_each_file_cut_short_or_left_with_git_lfs(trial):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
    for file in sorted(Path("bad").iterdir()):
        is_needed = file.name.endswith(
            ("model.safetensors", "adapter_config.json", "tokenizer.json")
        )
        if not (is_needed or file.name.endswith("config.json")):
            continue
        for content, cause in (
            (file.read_bytes()[:-9], "is cut short"),
            (pointer, "is a Git LFS pointer"),
        ):
            file.write_bytes(content)
            line = trial.error()
            assert line or file.name == "generation_config.json"  # transformers does without it
            assert not line or f"{file.name} {cause}" in line


@for_commands("generate float", "merge")
def test_a_pickle_that_is_cut_short(trial):
    trial.as_pickle(dict)
    (file,) = Path("bad").glob("*.bin")
    os.truncate(file, 999)
    assert f"{file.name} is cut short" in trial.error()


@for_commands(*COMMANDS)
def test_the_weights_are_missing(trial):
    (file,) = Path("bad").glob("*.safetensors")
    file.unlink()
    assert trial.error().endswith(f"it has no {file.name}")


@for_commands("generate nf4", "eval")
@pytest.mark.parametrize("suffix", ["up_proj.weight", ("absmax", "SCB")])
def test_a_small_file_that_claims_a_vast_tensor(trial, suffix):
    def inflate(weights):
        key = next(key for key in weights if key.endswith(suffix))
        return weights | {key: weights[key].flatten()[0].expand(VAST)}

    trial.as_pickle(inflate)
    assert f"claims {VAST} elements" in trial.error()


@for_commands("generate nf4")
@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("config.json", {"quantization_config": [1]}, "cannot load model"),
        ("config.json", {"hidden_size": "x" * 10_000}, "hidden_size"),
        ("config.json", {"hidden_act": "SILU"}, "'SILU' is missing or unknown"),
        ("config.json", {"intermediate_size": 128}, "the configuration asks for"),
        ("generation_config.json", {"repetition_penalty": -1}, "cannot generate"),
    ],
)
def test_settings_that_lie(trial, name, change, cause):
    file = Path("bad", name)
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert cause in trial.error()
