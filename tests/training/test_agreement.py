"""An accelerated step has the loss and the gradients of a plain one."""

import copy

import peft
import pytest
import torch
import transformers

import nybble
from nybble.training import functions, loss, packing
from nybble.training.offload import _Parked

from support import families, tiny_models
from support.numerics import relative_error
from support.tuning import assert_same_step, base_of, batch, compare, lora, step, tuned

pytestmark = pytest.mark.usefixtures("one_thread", "float_products")
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "granite"]
ALL_FUSED = {"rotate": 2, "rotate_backward": 2, "gated": 2, "gated_backward": 2, "cross_entropy": 1}


def is_fused(counts, **changes):
    return all(counts[name] == count for name, count in (ALL_FUSED | changes).items())


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(functions, "MLP_CHUNK", 192 * 10)
    monkeypatch.setattr(loss, "CHUNK", dict.fromkeys(["cpu", "cuda", "xpu"], 96 * 7))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(layer_device, family, small_chunks):
    model, inputs = tuned(family, layer_device), batch(layer_device)
    inputs["attention_mask"] = torch.ones_like(inputs["labels"]).triu().flip(1)
    counts = compare(model, inputs)
    assert is_fused(counts, cross_entropy=3 if layer_device.type == "cpu" else 4)

    # Gate and up are computed again, but the last product only where a norm needs its result.
    counts = compare(tiny_models.checkpointed(model), inputs | {"use_cache": False})
    assert counts["gated_backward"] == 6
    assert counts["gated"] == (12 if "gemma" in family else 6)


@pytest.mark.parametrize("format", [None, "fp4", "int8", "int4"])
def test_each_format(layer_device, format):
    # A last bit of an int8 layer's input may change a code.
    limit = 2e-2 if format == "int8" else 2e-5
    assert is_fused(compare(tuned("llama", layer_device, format), limit=limit))


@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, None), (torch.float32, torch.float16)],
)
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_16_bits_are_as_close_to_float32_as_before(layer_device, family, dtype, autocast):
    inputs, errors = batch(layer_device), []
    scaled = lambda out: out.loss * 1024  # noqa: E731
    for _ in range(5):  # by chance, one model's ratio is anywhere from 0.7 to 1.4
        model = tuned(family, layer_device, dtype=dtype)
        exact = step(copy.deepcopy(model).float(), inputs, scaled)
        before = step(model, inputs, scaled, autocast)
        nybble.accelerate(model)
        after = step(model, inputs, scaled, autocast)
        errors += [[relative_error(x[key], exact[key]) for x in (before, after)] for key in exact]
    before, after = torch.tensor(errors).T
    assert after.mean() < 1.3 * before.mean()
    assert after.max() < 2 * before.max()


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 1}},
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["down_proj", "lm_head"], "bias": "all"},
        {"modules_to_save": ["lm_head", "embed_tokens", "post_attention_layernorm"]},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_settings_of_lora(layer_device, options, small_chunks):
    counts = compare(tuned("llama", layer_device, adapter=lora(**options)))
    assert counts["gated_backward"] == 2
    assert counts["cross_entropy"] >= 3


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_dropout_draws_the_masks_that_peft_would_on_the_cpu(family, reentrant, small_chunks):
    changes = {"resid_pdrop": 0.1, "attention_dropout": 0.1} if family == "phi3" else {}
    model = tuned(family, adapter=lora(lora_dropout=0.3), **changes)
    if reentrant is not None:
        tiny_models.checkpointed(model, use_reentrant=reentrant)
    assert compare(model, batch() | {"use_cache": False})["gated_backward"]


def test_a_checkpoint_draws_its_masks_again_alike(layer_device, small_chunks):
    model = tuned("llama", layer_device, adapter=lora(lora_dropout=0.3))
    nybble.accelerate(model)
    expected = step(model, batch(layer_device))
    assert_same_step(step(tiny_models.checkpointed(model), batch(layer_device)), expected)


def test_adapters_may_be_switched_combined_disabled_and_merged(layer_device):
    model, inputs = tuned("llama", layer_device, None), batch(layer_device)
    nybble.accelerate(twin := copy.deepcopy(model))
    for each in (model, twin):
        torch.manual_seed(0)
        each.add_adapter("second", lora(r=2, target_modules=["k_proj", "up_proj", "down_proj"]))
    for names in (["second"], ["default", "second"]):
        for each in (model, twin):
            each.base_model.set_adapter(names)
        assert_same_step(step(twin, inputs), step(model, inputs))
    with model.disable_adapter(), twin.disable_adapter():
        assert relative_error(twin(**inputs).loss, model(**inputs).loss) < 1e-6
    for each in (model, twin):
        each.merge_adapter()
    assert relative_error(twin(**inputs).loss, model(**inputs).loss) < 1e-6


def test_every_weight_may_be_trained(layer_device, small_chunks):
    counts = compare(base_of("qwen2", layer_device, None).train())  # its head is tied
    assert counts["gated_backward"] == 2


def test_dora_runs_as_before_among_fused_pieces(layer_device):
    adapter = lora(use_dora=True, target_modules=["q_proj", "down_proj"])
    counts = compare(tuned("llama", layer_device, None, adapter=adapter))
    assert is_fused(counts, gated=0, gated_backward=0)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("smollm3", {"gated_backward": 2, "rms_norm_backward": 4}),
        ("cohere", {"gated_backward": 2}),  # it scales its logits
        ("gpt2", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")
def test_other_architectures_gain_piece_by_piece(layer_device, family, expected):
    base = tiny_models.gpt2() if family == "gpt2" else families.model_of(family)
    nybble.quantize_model(base.to(layer_device), "nf4", method="absmax")
    model = peft.get_peft_model(base, lora()).eval()
    counts = compare(model)
    assert {name: counts[name] for name in expected} == expected
    assert (counts["cross_entropy"], counts["rotate"]) == (1, 0)


def test_a_classifier_on_a_known_body_has_fused_blocks(layer_device):
    config = families.model_of(pad_token_id=0).config
    base = transformers.LlamaForSequenceClassification(config).to(layer_device)
    model = peft.get_peft_model(base, lora(task_type="SEQ_CLS")).train()
    inputs = batch(layer_device) | {"labels": torch.tensor([0, 1], device=layer_device)}
    assert is_fused(compare(model, inputs), cross_entropy=0)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.filterwarnings("ignore:nybble leaves a block")
def test_packed_documents_stay_apart(layer_device, family, is_hooked, monkeypatch):
    monkeypatch.setattr(packing, "SHARED_TOKENS", {"cpu": 8, "cuda": 8})
    model, inputs = tuned(family, layer_device), batch(layer_device, length=14)
    lengths = [3, 2, 9, 5, 1, 8]
    positions = torch.cat([torch.arange(length, device=layer_device) for length in lengths])
    inputs["labels"] = inputs["input_ids"].masked_fill(positions.view(2, 14) == 0, -100)
    for tokens in inputs["input_ids"].flatten().split(lengths):
        if len(tokens) > 1:
            model(tokens[None], labels=tokens[None], num_items_in_batch=22).loss.backward()
    expected = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}

    nybble.accelerate(model)
    if is_hooked:  # this block is left to transformers, and needs the whole mask
        model.get_decoder().layers[1].self_attn.register_forward_hook(lambda *_: None)
    found = step(model, inputs | {"position_ids": positions.view(2, 14)})
    del found["loss"]
    assert_same_step(found, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_offloaded_inputs_come_back_in_time(layer_device, reentrant, monkeypatch):
    copies, copy_ = [], _Parked._copy

    def noted(parked, target, source):
        copies.append(id(parked))
        copy_(parked, target, source)

    monkeypatch.setattr(_Parked, "_copy", noted)
    model = tiny_models.checkpointed(
        tuned("llama", layer_device, num_hidden_layers=3), use_reentrant=reentrant
    )
    compare(model, batch(layer_device) | {"use_cache": False}, options={"offload": True})
    # The last input has not left the device when the backward pass begins.
    assert copies[3:] == [copies[1], copies[0]]
