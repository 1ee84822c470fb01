"""A transformers that has changed costs speed and a warning; our own mistakes are never hidden."""

import pytest
import torch
import transformers

import nybble
from nybble.generation import lean_steps
from nybble.generation.loop import generate
from nybble.internals import transformers as internals
from nybble.models.calibrate import calibration
from nybble.models.quantize import methods

from support import tiny_models
from support.numerics import assert_same_bits


@pytest.fixture(autouse=True)
def _checks_run_again():
    caches = internals._has, internals.knows_weights_on_disk
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def answer(model, **options):
    pieces = []
    generate(model, tiny_models.tokenizer(), "w1", 4, pieces.append, **options)
    return pieces


def test_without_the_static_step_transformers_decodes(monkeypatch):
    model, notices = tiny_models.llama(), []
    monkeypatch.delattr(transformers.PreTrainedModel, "_no_split_modules")
    with pytest.warns(RuntimeWarning, match="_no_split_modules") as warned:
        answers = [answer(model, static=True, on_notice=notices.append) for _ in range(2)]
    assert answers == [answer(model)] * 2
    assert (len(warned), len(notices)) == (1, 2)


def test_without_offloading_a_model_is_loaded_whole(tmp_path, monkeypatch):
    folder, tokens = tiny_models.save(tiny_models.llama(), tmp_path), tiny_models.tokens()
    with monkeypatch.context() as patch:
        patch.setattr(internals, "weights_on_disk", lambda module: None)
        with pytest.warns(RuntimeWarning, match="offloaded weights"):
            whole = nybble.load_model(folder, device="cpu").model
    internals.knows_weights_on_disk.cache_clear()
    streamed = nybble.load_model(folder, device="cpu").model
    assert_same_bits(whole(tokens).logits, streamed(tokens).logits)


def test_without_its_list_the_layers_in_float32_are_found_by_their_dtype(monkeypatch):
    model = tiny_models.llama().half()
    model.model.layers[0].mlp.up_proj.float()
    monkeypatch.delattr(transformers.PreTrainedModel, "_keep_in_fp32_modules")
    with pytest.warns(RuntimeWarning, match="_keep_in_fp32_modules"):
        report = nybble.quantize_model(model, method="absmax")
    assert "full precision" in report.skipped["model.layers.0.mlp.up_proj"]
    assert len(report.quantized) == 13


@pytest.mark.parametrize(
    ("module", "name", "call"),
    [
        (methods, "by_absmax", lambda folder: nybble.load_model(folder)),
        (
            calibration,
            "InputStatistics",
            lambda folder: nybble.quantize_model(nybble.load_model(folder, None, "cpu").model),
        ),
        (lean_steps, "repeated_blocks", lambda _: answer(tiny_models.llama(), compile=True)),
    ],
)
def test_no_fallback_hides_a_mistake_of_ours(tmp_path, monkeypatch, module, name, call):
    monkeypatch.setattr(module, name, lambda: None)
    monkeypatch.setattr(torch, "compile", lambda function: function)
    with pytest.raises(TypeError, match="takes 0 positional arguments"):
        call(tiny_models.save(tiny_models.llama(), tmp_path))
