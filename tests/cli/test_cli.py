import contextlib
import json
import os
import re

import pytest
import torch

from nybble.backends.cpu import builds as cpu_builds
from nybble.backends.native import bindings
from nybble.backends.sycl import builds as sycl_builds
from nybble.cli import main
from nybble.ops import selection
from nybble.ops.plans import forget_plans
from nybble.ops.selection import load_backend

from support import tiny_models
from support.processes import run_python
from support.public_api import commands


@pytest.mark.parametrize("quant", ["nf4", "fp4", "int8", "none"])
def test_generate(tmp_path, capsys, layer_device, quant):
    folder = tiny_models.save(tiny_models.llama(), tmp_path)
    options = ["--max-new-tokens", "5", "--quant", quant, "--device", str(layer_device)]
    assert main(["generate", folder, "w1 w2", *options]) == 0
    text, figures = capsys.readouterr()
    assert 0 < len(text.split()) <= 5
    assert re.search(rf"memory: [\d.]+ kB on {layer_device}", figures)
    assert re.search(r"speed: [\d.]+ tokens/s; 5 tokens", figures)
    assert (f"14 layers in {quant}" in figures) == (quant != "none")
    assert (f"to {quant} by absmax while loading" in figures) == (quant != "none")


@pytest.mark.hub
def test_a_real_model_answers_from_nf4_on_the_cpu_kernels(capsys):
    model, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    assert main(["generate", model, question, "--max-new-tokens", "12", "--device", "cpu"]) == 0
    text, figures = capsys.readouterr()
    assert "Paris" in text
    assert "210 layers in nf4 on the cpu backend" in figures


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./nowhere", "hi"], "no model folder ./nowhere"),
        (["not a name", "hi"], "cannot load model 'not a name'"),
        (["{empty}", "hi"], "no config.json"),
        (["{empty}", "hi", "--device", "gpu"], "unknown device 'gpu'"),
        (["{empty}", "hi", "--device", "cuda:99"], "'cuda:99' is not available"),
    ],
)
def test_a_mistake_ends_in_one_line(tmp_path, capsys, arguments, cause):
    assert main(["generate", *(item.format(empty=tmp_path) for item in arguments)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: COMMAND"),
        ("quantise", "invalid choice"),
        ("doctor --verbose", "unrecognized arguments: --verbose"),
        ("generate model", "required: PROMPT; see `nybble generate --help`"),
        ("generate model hi --max-new-tokens 0", "positive integer"),
        ("quantize model out --quant nf3", "invalid choice"),
        ("eval", "required: MODEL"),
        ("merge adapter", "required: OUT"),
        ("run", "name a script"),
    ],
)
def test_wrong_arguments_end_in_one_line(capsys, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("command", commands())
def test_help_explains_the_command_and_each_argument(capsys, command):
    parser = commands()[command]
    assert [action.dest for action in parser._actions if not action.help] == []
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert parser.description in " ".join(capsys.readouterr().out.split())


def test_a_closed_pipe_ends_the_command_quietly(capsys, only_the_cpu):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, contextlib.redirect_stdout(pipe):  # closing it flushes it
        assert main(["doctor"]) == 141
    assert capsys.readouterr().err == ""


def test_doctor_checks_every_backend(capsys, triton_device):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    sycl = "ok" if sycl_builds.built_targets() else "unavailable"
    statuses = {"reference": "ok", "cpu": "ok", "triton": "ok", "sycl": sycl}
    assert report["ops"] == dict.fromkeys(load_backend("reference").kernels, statuses)
    assert str(triton_device) in report["devices"]


@pytest.fixture
def only_the_cpu(monkeypatch):
    """The doctor then leaves out Triton's slow interpreter, and loads the CPU's library anew."""
    monkeypatch.setattr("nybble.diagnostics.report.BACKEND_NAMES", ("reference", "cpu"))
    forget = selection.try_backend.cache_clear, cpu_builds.library.cache_clear, forget_plans
    for call in forget:
        call()
    yield
    for call in forget:
        call()


def test_doctor_times_the_kernels_and_checks_their_results(capsys, monkeypatch, only_the_cpu):
    monkeypatch.setattr("nybble.diagnostics.speeds._SECONDS_A_TURN", 0)
    monkeypatch.setattr("nybble.diagnostics.report.BACKEND_NAMES", ())
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    arguments = ["doctor", "--speeds", "--shape", "1", "64", "256"]
    assert main([*arguments, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["speeds"]
    assert len(rows) == 10
    assert all(row["nybble"] > 0 and row["pytorch"] > 0 for row in rows)

    right = bindings.table_argument
    monkeypatch.setattr(bindings, "table_argument", lambda quant_type: right("fp4"))
    forget_plans()
    assert main(arguments) == 1
    table, errors = capsys.readouterr()
    assert re.search(r"batch 64 +failed\n(.*\n)*AdamW8bit step +[\d.]+", table)
    assert re.search(r"NF4 product, batch 64 on \S+ differs from PyTorch", errors)


def test_doctor_finds_a_wrong_kernel(capsys, monkeypatch, only_the_cpu):
    right = bindings.table_argument
    monkeypatch.setattr(bindings, "table_argument", lambda quant_type: right("nf4"))
    assert main(["doctor"]) == 1
    table, errors = capsys.readouterr()
    assert re.search(r"matmul_4bit +ok +wrong", table)
    assert "cpu matmul_4bit on cpu: differs from the reference" in errors


@pytest.mark.parametrize(
    ("isa", "status", "expected"),
    [("portable", 0, "C++, portable"), ("sse9", 1, "NYBBLE_CPU_ISA must be one of")],
)
@pytest.mark.filterwarnings("ignore:nybble is using its slow reference backend")
def test_doctor_follows_the_choice_of_a_build(
    capsys, monkeypatch, only_the_cpu, isa, status, expected
):
    monkeypatch.setenv("NYBBLE_CPU_ISA", isa)
    assert main(["doctor"]) == status
    assert expected in "".join(capsys.readouterr())


def test_the_module_is_the_doctor_and_reads_the_environment():
    result = run_python("-m", "nybble", TRITON_INTERPRET=None, NYBBLE_BACKEND="fast")
    assert result.returncode == 1
    assert "unknown backend 'fast'" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_command_prefers_the_cpu_to_apples_gpu_and_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("nybble.cli.arguments.parse_device", lambda _: torch.device("mps"))
    folder = tiny_models.save(tiny_models.llama(), tmp_path)
    assert main(["generate", folder, "w1 w2", "--max-new-tokens", "2"]) == 0
    assert "using cpu, since nybble has no fast kernels for mps" in capsys.readouterr().err
    with pytest.warns(RuntimeWarning, match="cannot run on mps; move the model to the CPU"):
        assert selection.backend_for("matmul_4bit", "mps") == "reference"
