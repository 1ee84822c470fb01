"""What `accelerate` reports, what it leaves alone, and how it is undone."""

import contextlib
import copy
import functools
import inspect
import pickle
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers

import nybble
from nybble.generation import obstacles
from nybble.training.logits import DeferredLogits

from support import tiny_models
from support.numerics import relative_error
from support.tuning import (
    assert_same_step,
    base_of,
    batch,
    compare,
    counting_ops,
    lora,
    step,
    tuned,
)

pytestmark = pytest.mark.usefixtures("one_thread")


def test_the_report_counts_what_is_fused_and_undo_leaves_no_trace():
    model = tuned()
    before = [(type(module), set(vars(module))) for module in model.modules()]
    signature = inspect.signature(model.get_base_model().forward)
    nybble.accelerate(model, compute="int8")
    report = nybble.accelerate(model)
    fused = "training fuses: blocks (2), LoRA layers (14), MLPs (2), norms (5), losses (1)"
    assert str(report.training) == fused
    assert inspect.signature(model.get_base_model().forward) == signature
    report.undo()
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    assert str(report.training) == "training fuses: nothing"


@pytest.mark.parametrize("family", ["llama", "smollm3"])
def test_adapters_may_be_added_afterwards(family):
    report = nybble.accelerate(base := base_of(family, tie_word_embeddings=False))
    model = peft.get_peft_model(base, lora(modules_to_save=["lm_head"])).train()
    with counting_ops() as counts:
        found = step(model, batch())
    assert (counts["gated_backward"], counts["cross_entropy"]) == (2, 1)
    assert "forward" in vars(base.model.layers[0].self_attn.q_proj)
    report.undo()
    assert_same_step(found, step(model, batch()))


@pytest.mark.parametrize(
    ("adapter", "reason"),
    [
        (lora(use_dora=True, target_modules=["v_proj"]), "its adapter is a DoraLinearVariant"),
        (
            peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
            "nybble does not know peft.tuners.ia3.layer.Linear",
        ),
    ],
    ids=["dora", "ia3"],
)
def test_what_runs_as_before_is_named(adapter, reason):
    report = nybble.accelerate(base := base_of(format=None))
    model = peft.get_peft_model(base, adapter).train()
    assert f"layers.0.self_attn.v_proj and 1 more run as before: {reason}" in str(report)
    with pytest.warns(RuntimeWarning, match=reason):
        step(model, batch())
    step(model, batch())  # it is said once


def test_hooks_still_run():
    model = tuned()
    layers = model.get_decoder().layers
    layers[0].mlp.up_proj.lora_B.default.register_forward_hook(lambda *call: call[2] * 2)
    layers[0].input_layernorm.register_forward_pre_hook(lambda _, args: args[0] + 1)
    layers[1].mlp.register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,))
    layers[1].self_attn.register_forward_hook(lambda *call: (call[2][0] / 2, None))
    with pytest.warns(RuntimeWarning, match="a LlamaAttention has a hook"):
        assert compare(model)["rotate"] == 1


def test_hidden_states_and_the_cache_are_still_returned():
    model, options = tuned(), {"output_hidden_states": True, "use_cache": True}

    def loss_of(out):
        keys = out["cache" if "cache" in out else "past_key_values"].layers[1].keys
        return out.loss + out.hidden_states[1].square().mean() + keys.square().mean()

    assert compare(model, batch() | options, loss_of)["rotate"] == 2


def test_a_batch_of_mixed_adapters_is_left_to_peft():
    model = tuned(format=None).eval()
    inputs = batch() | {"adapter_names": ["default", "__base__"]}
    expected = model(**inputs).loss
    nybble.accelerate(model)
    assert relative_error(model(**inputs).loss, expected) < 1e-6


def test_a_dispatched_model_keeps_the_hooks_of_accelerate():
    base = accelerate.dispatch_model(base_of(format=None), {"": "cpu"}, force_hooks=True)
    model = peft.get_peft_model(base, lora()).train()
    expected, report = step(model, batch()), nybble.accelerate(model)
    with counting_ops() as counts:
        assert_same_step(step(model, batch()), expected)
    assert (counts["rotate"], counts["cross_entropy"]) == (2, 1)
    report.undo()
    assert type(model(**batch()).logits) is torch.Tensor


def test_undo_keeps_what_another_library_has_wrapped_around_the_model():
    report = nybble.accelerate(model := base_of().train())
    model.forward = wrapper = torch.autocast("cpu")(model.forward)
    report.undo()
    assert model.forward is wrapper
    assert type(model(**batch()).logits) is torch.Tensor
    nybble.accelerate(model)
    assert type(model(**batch()).logits) is DeferredLogits


def test_copies_have_their_own_weights_and_pickles_are_plain():
    nybble.accelerate(model := tuned())
    expected, twin = step(model, batch()), copy.deepcopy(model)
    loaded = pickle.loads(pickle.dumps(model))
    for parameter in model.parameters():
        parameter.data.zero_()
    for each, kind in (twin, DeferredLogits), (loaded, torch.Tensor):
        assert_same_step(step(each, batch()), expected)
        assert type(each(**batch()).logits) is kind
    assert obstacles.obstacle_to_decoder(loaded.eval().get_base_model()) is None


def test_a_model_trains_and_generates_with_the_decoder_in_turn(layer_device, monkeypatch):
    monkeypatch.setattr(obstacles, "reason_for_no_gain", lambda _: None)
    monkeypatch.setattr(nybble.acceleration, "reason_for_no_gain", lambda _: None)
    model, inputs = tuned("llama", layer_device), batch(layer_device)
    nybble.accelerate(twin := copy.deepcopy(model))
    prompt = {"input_ids": inputs["input_ids"][:1], "max_new_tokens": 5}
    for _ in range(2):
        for each in (model, twin):
            step(each.train(), inputs)
            torch.optim.SGD(each.parameters(), lr=0.1).step()
        expected = model.eval().generate(**prompt)
        with mock.patch.object(type(twin.get_decoder()), "forward", None):
            assert torch.equal(twin.eval().generate(**prompt), expected)


def test_the_compiler_sees_the_plain_model():
    model = tuned(format=None, num_hidden_layers=1)
    expected, _ = step(model, batch()), nybble.accelerate(model)
    model.get_decoder().layers[0].mlp.compile(backend="eager", fullgraph=True)
    mlp, x = model.get_decoder().layers[0].mlp, torch.randn(3, 64)
    assert relative_error(mlp(x), type(mlp).forward(mlp, x)) < 1e-6
    assert_same_step(step(model, batch()), expected)


def test_a_gradient_scaler_keeps_float16_gradients_from_vanishing(layer_device):
    model, inputs = tuned("llama", layer_device), batch(layer_device)
    inputs["num_items_in_batch"] = 10**7
    expected = step(model, inputs)
    nybble.accelerate(model)
    scaler = torch.amp.GradScaler(layer_device.type, init_scale=2.0**28)
    found = step(model, inputs, lambda out: scaler.scale(out.loss), torch.float16)
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert_same_step(found | {"loss": found["loss"] / 2**28}, expected, 5e-3)


def trained_by_trainer(folder, device, accelerates, resume=None):
    torch.manual_seed(0)
    model = tuned("llama", device, adapter=lora(lora_dropout=0.1 * (device.type == "cpu")))
    rows = [{"input_ids": torch.randint(4, 12, (5 + row % 7,)).tolist()} for row in range(12)]
    tokenizer = tiny_models.tokenizer()
    tokenizer.pad_token = "<eos>"
    arguments = transformers.TrainingArguments(
        folder,
        **{"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        **{"use_cpu": device.type == "cpu", "dataloader_pin_memory": False, "disable_tqdm": True},
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        rows,
        compute_metrics=lambda found: {"mean": found.predictions.clip(-9).mean()},
    )
    if accelerates:
        nybble.accelerate(model)
    trainer.train(resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    metrics = trainer.evaluate(rows)
    return torch.tensor([*losses, metrics["eval_loss"], metrics["eval_mean"]])


def test_trainer_accumulates_evaluates_saves_and_resumes(layer_device, tmp_path):
    expected = trained_by_trainer(tmp_path / "plain", layer_device, False)
    assert expected[3] < expected[0] - 0.1
    for resume in (None, str(tmp_path / "fast/checkpoint-2")):
        with counting_ops() as counts:
            found = trained_by_trainer(tmp_path / "fast", layer_device, True, resume)
        assert counts["gated_backward"] == (8 if resume else 16)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    plain, fast = (
        peft.load_peft_weights(tmp_path / name / "checkpoint-4") for name in ("plain", "fast")
    )
    assert_same_step(fast, plain, 1e-3)


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_block_that_checkpoints_around_its_forward_is_checkpointed_once(is_fused, monkeypatch):
    """Older versions of transformers do that."""
    model, calls = tiny_models.checkpointed(tuned()), []
    blocks = model.base_model.model.model.layers

    def around(block, *args, **kwargs):
        call = functools.partial(torch.nn.Module.__call__.__get__(block), **kwargs)
        return block._gradient_checkpointing_func(call, *args)

    def counted(function, *args):
        calls.append(function)
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)

    monkeypatch.setattr(type(blocks[0]), "forward", inspect.unwrap(type(blocks[0]).forward))
    monkeypatch.setattr(type(blocks[0]), "__call__", around)
    for block in blocks:
        block._gradient_checkpointing_func = counted
        if not is_fused:
            block.self_attn.register_forward_hook(lambda *_: None)
    report, inputs = nybble.accelerate(model), batch() | {"use_cache": False}
    with contextlib.nullcontext() if is_fused else pytest.warns(RuntimeWarning, match="a hook"):
        found = step(model, inputs)
    assert len(calls) == len(blocks)
    report.undo()
    assert_same_step(found, step(model, inputs))
    assert len(calls) == 2 * len(blocks)
