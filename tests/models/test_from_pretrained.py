"""`NybbleConfig` gives what `quantize_model` gives, without holding the model in floats."""

import pickle
import weakref

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import nybble
from nybble.errors import ModelError
from nybble.models.quantize import methods

from support import tiny_models
from support.families import model_of
from support.formats import DISTINCT
from support.numerics import assert_same_bits

pytestmark = pytest.mark.usefixtures("one_thread")


def loaded(folder, *args, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder, quantization_config=nybble.NybbleConfig(*args, **options))


def assert_same_weights(model, expected):
    found, wanted = model.state_dict(), expected.state_dict()
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert_same_bits(found[name], wanted[name])
    tokens = tiny_models.tokens()
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "quant", "options"),
    [
        *(("mixtral", quant, {"experts": True}) for quant in DISTINCT),
        ("gpt_oss", "nf4", {"experts": "fp4", "compute_dtype": torch.float32}),
        ("granitemoe", "nf4", {"experts": True, "embeddings": "int8", "skip": ["q_proj"]}),
        ("llama", "nf4", {"blocksize": 128}),
        ("gpt2", "nf4", {}),
    ],
)
def test_it_loads_saves_and_pickles(family, quant, options, tmp_path):
    folder = tiny_models.save(expected := model_of(family), tmp_path / "floats")
    nybble.quantize_model(expected, quant, method="absmax", **options)
    assert_same_weights(model := loaded(folder, quant, **options), expected)
    assert model.config.quantization_config == expected.config.quantization_config
    assert_same_weights(pickle.loads(pickle.dumps(model)), expected)
    saved = tiny_models.save(model, tmp_path / "packed")
    assert_same_weights(nybble.load_model(saved, device="cpu").model, expected)


@pytest.mark.parametrize(
    "load",
    [
        lambda folder: loaded(folder, experts=True),
        lambda folder: nybble.load_model(folder, device="cpu", experts=True),
    ],
)
def test_one_stack_at_a_time_is_in_floats(load, monkeypatch, tmp_path):
    folder = tiny_models.save(model_of("mixtral", num_hidden_layers=4), tmp_path)
    stacks, counts, as_matrix = [], [], methods.as_matrix

    def counting(values, is_stack):
        if is_stack:
            stacks.append(weakref.ref(values.untyped_storage()))
            counts.append(sum(stack() is not None for stack in stacks))
        return as_matrix(values, is_stack)

    monkeypatch.setattr(methods, "as_matrix", counting)
    load(folder)
    assert len(counts) == 8
    assert max(counts) <= 2


def test_a_new_head_stays_in_floats(tmp_path):
    folder = tiny_models.save(model_of(), tmp_path)
    model = loaded(folder, kind=transformers.AutoModelForSequenceClassification)
    assert model.score.weight.dtype == torch.float32
    assert model(tiny_models.tokens()[:1]).logits.isfinite().all()


def test_a_tied_head_with_values_of_its_own_is_not_lost(tmp_path):
    model = model_of()
    model.config.tie_word_embeddings = True
    with pytest.raises((ModelError, RuntimeError)):
        loaded(tiny_models.save(model, tmp_path), embeddings=True)
    assert_same_bits(loaded(tmp_path).lm_head.weight, model.lm_head.weight)


def test_experts_that_stay_in_floats_are_named(tmp_path, caplog):
    nybble.load_model(tiny_models.save(model_of("mixtral"), tmp_path), device="cpu")
    assert "1.8 MB of experts stay in floats; to quantize them too, pass --experts" in caplog.text


def test_bad_settings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="quant must be one of"):
        nybble.NybbleConfig("nf5")
    with pytest.raises(TypeError, match="blocksise"):
        nybble.NybbleConfig(blocksise=32)
    with pytest.raises(ModelError, match="cannot offload"):
        AutoModelForCausalLM.from_pretrained(
            tiny_models.save(model_of(), tmp_path),
            quantization_config=nybble.NybbleConfig(),
            device_map={"model": "cpu", "lm_head": "disk"},
        )


@pytest.mark.parametrize(("dtype", "wanted"), [("auto", torch.bfloat16), (None, torch.float32)])
def test_load_model_keeps_or_widens_the_stored_dtype(dtype, wanted, tmp_path):
    folder = tiny_models.save(model_of().bfloat16(), tmp_path)
    model = nybble.load_model(folder, device="cpu", dtype=dtype).model
    assert model.lm_head.weight.dtype == model.model.norm.weight.dtype == wanted
