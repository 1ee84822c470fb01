"""Steps in the backward pass."""

import copy
import gc

import pytest
import torch
import transformers

from nybble import optim
from nybble.optim.engine import backward

from support import tiny_models
from support.training import flat

pytestmark = pytest.mark.usefixtures("one_thread")


def loss_of(model):
    tokens = tiny_models.tokens(model.device)
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize("factory", [optim.AdamW4bit, optim.AdamW8bit, optim.Muon8bit])
@pytest.mark.parametrize("reentrant", [None, True])
def test_it_gives_the_same_bits_and_frees_gradients(layer_device, factory, reentrant, monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", 30_000)
    first, results, held = tiny_models.llama().to(layer_device, torch.bfloat16).train(), [], []
    for early, model in enumerate((copy.deepcopy(first), first)):
        if reentrant:
            tiny_models.checkpointed(model, use_reentrant=True)
        options = {"stochastic_rounding": True, "step_in_backward": bool(early)}
        optimizer = factory(model.named_parameters(), lr=1e-2, **options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def count(_, model=model):
            held.append(sum(x.nbytes for x in model.parameters() if type(x.grad) is torch.Tensor))

        model.model.embed_tokens.weight.register_hook(count)  # the last one to arrive
        for _ in range(3):
            loss_of(model).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        results.append(flat(model.parameters()))
    assert torch.equal(*results)
    assert held[-1] < 30_000 < held[0] / 4


def started():
    model = tiny_models.llama()
    optimizer = optim.AdamW8bit(model.parameters(), step_in_backward=True)
    loss_of(model).backward()
    return model, optimizer


def test_what_needs_the_gradients_is_refused():
    model, optimizer = started()
    with pytest.raises(RuntimeError, match="cannot be clipped"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    with pytest.raises(RuntimeError, match="cannot be accumulated"):
        loss_of(model).backward()
    optimizer.zero_grad()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model)).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)


def test_the_hooks_end_with_the_optimizer():
    model, optimizer = started()
    optimizer.step()
    del optimizer
    gc.collect()
    before = flat(model.parameters())
    loss_of(model).backward()
    assert torch.equal(flat(model.parameters()), before)
    assert type(model.lm_head.weight.grad) is torch.Tensor


def test_trainer_takes_the_same_steps_and_logs_the_same_norms(tmp_path):
    def run(early, **options):
        torch.manual_seed(0)
        model, rows = tiny_models.llama(), torch.randint(96, (8, 10))
        settings = {"max_steps": 4, "logging_steps": 1, "use_cpu": True, "save_strategy": "no"}
        settings |= {"per_device_train_batch_size": 2, "max_grad_norm": 0} | options
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, report_to=[], **settings),
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            optimizers=(optim.AdamW4bit(model.parameters(), step_in_backward=early), None),
        )
        trainer.train()
        return flat(model.parameters()), [x["grad_norm"] for x in trainer.state.log_history[:4]]

    (found, norms), (expected, usual_norms) = run(True), run(False)
    assert torch.equal(found, expected)
    assert norms == pytest.approx(usual_norms, rel=1e-5)
    with pytest.raises(RuntimeError, match="max_grad_norm=0"):
        run(True, max_grad_norm=0.01)
    with pytest.raises(RuntimeError, match="cannot be accumulated"):
        run(True, gradient_accumulation_steps=2)
