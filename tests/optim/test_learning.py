"""Networks really learn with 8-bit and 4-bit state."""

import runpy
from pathlib import Path

import pytest

import nybble
from nybble.diagnostics.learning import check_learning
from nybble.optim.engine.stepping import Stepper

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("one_thread")


def test_the_digits_example_ends_within_a_point_of_float32(layer_device):
    train = runpy.run_path(ROOT / "examples/train_digits.py")["train"]
    full, quantized = (train(flag, device=str(layer_device)) for flag in (False, True))
    assert full > 96
    assert quantized >= full - 1


def test_a_transformer_ends_within_a_percent_of_adamw():
    script = runpy.run_path(ROOT / "benchmarks/convergence.py")
    (_, full), *others = (
        script["train"](script["OPTIMIZERS"][name], script["reference_text"](), 120, 64, 1)
        for name in ("AdamW", "AdamW8bit", "AdamW4bit")
    )
    for losses, quantized in others:
        assert quantized < 0.55 * losses[0]
        assert quantized == pytest.approx(full, rel=0.01)


def test_the_doctor_fails_when_steps_change_nothing(monkeypatch):
    assert check_learning("cpu", "cpu")[1] is None
    monkeypatch.setattr(Stepper, "take_step", lambda *_: None)
    monkeypatch.setattr("nybble.diagnostics.report.BACKEND_NAMES", ("cpu",))
    report = nybble.diagnostics.diagnose()
    assert not report["ok"]
    assert any(
        "cpu on cpu: 12 optimizer steps took the loss" in item for item in report["problems"]
    )
