"""The loss holds no logits, and whoever reads them gets the usual ones."""

import copy
import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch.nn import functional

import nybble
from nybble.training import loss

from support.numerics import relative_error
from support.tuning import base_of, batch, compare, lora, step, tuned

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(7)},
        {"ignore_index": 9, "labels": torch.tensor([[9, 5, 9, 7] * 3] * 2)},
        {"shift_labels": torch.arange(24).view(2, 12)},
        {"logits_to_keep": 3, "labels": torch.arange(6).view(2, 3)},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_options_of_the_loss(layer_device, options):
    assert compare(tuned("gemma2", layer_device), batch(layer_device) | options)["cross_entropy"]


def test_a_quantized_head(layer_device):
    model = base_of("granite", layer_device, None)
    layer = nybble.nn.LinearNF4(64, 96, bias=True)
    model.lm_head = layer.to(layer_device)
    assert compare(model.train())["cross_entropy"] == 1


def test_a_batch_without_labels_that_count_gives_nan_and_zero_gradients():
    nybble.accelerate(model := tuned())
    found = step(model, batch() | {"labels": torch.full((2, 12), -100)})
    assert found.pop("loss").isnan()
    assert not any(grad.any() for grad in found.values())


def test_a_label_outside_the_vocabulary_is_named():
    nybble.accelerate(model := tuned())
    with pytest.raises(IndexError, match="labels holds 96"):
        model(**batch() | {"labels": torch.full((2, 12), 96)})


class Doubled(torch.autograd.Function):
    """As another library's loss would, this takes the logits behind PyTorch's back."""

    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, grad: grad * 2)


def changed_in_place(out):
    logits = out.logits
    with torch.no_grad():
        logits.argmax()
    logits[..., 0] = 0
    logits /= 2
    return logits.square().mean()


def smoothed(out):
    targets = torch.arange(24, device=out.logits.device)
    return functional.cross_entropy(out.logits.view(-1, 96), targets, label_smoothing=0.1)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda out: out.loss + out.logits[:, :-1].log_softmax(-1)[..., 3].mean(),
        lambda out: Doubled.apply(out["logits"]).square().mean(),
        lambda out: torch.cat([out[1], out[1] * 3]).sin().mean(),
        changed_in_place,
        smoothed,
    ],
)
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_logits_that_are_read_have_gradients(layer_device, loss_of):
    adapter = lora(target_modules=["up_proj", "lm_head"])
    compare(tuned("gemma2", layer_device, adapter=adapter), None, loss_of)


def test_logits_are_those_from_before_the_optimizers_step():
    model = base_of(format=None).train()
    expected = model(**batch()).logits
    nybble.accelerate(model)
    out = model(**batch())
    out.loss.backward()
    torch.optim.SGD(model.parameters(), lr=10).step()
    assert (out.logits.shape, out.logits.dtype) == (expected.shape, expected.dtype)
    for found in (out.logits, torch.tensor(out.logits.tolist()), out.logits.detach().numpy()):
        assert relative_error(torch.as_tensor(found), expected) < 1e-5


def test_logits_of_an_evaluation_can_be_copied_and_saved():
    model = tuned().eval()
    with torch.inference_mode():
        expected = model(**batch())
        nybble.accelerate(model)
        outs = [model(**batch()) for _ in range(3)]
    assert relative_error(outs[0].loss, expected.loss) < 1e-6
    assert repr(outs[0].logits).startswith("tensor(")
    for found in (copy.deepcopy(outs[1].logits), pickle.loads(pickle.dumps(outs[2].logits))):
        assert type(found) is torch.Tensor
        assert torch.equal(found, expected.logits)


def test_a_step_under_autocast_holds_little(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK", {"cpu": 8 * 2000})
    model, inputs = tuned(vocab_size=2000), batch(length=40)
    nybble.accelerate(model)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        torch.autocast("cpu", torch.bfloat16),
        torch.profiler.profile(profile_memory=True, acc_events=True) as profile,
    ):
        out = convert_to_fp32(model(**inputs))  # as Trainer does
    out.loss.backward()
    assert out.logits.dtype == torch.float32
    # The largest allocation is the head's weight in 16 bits; the logits would be larger.
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 2000 * 64 * 2
    wide = [x for x in saved.values() if x.numel() >= 80 * 192]
    assert [(*x.shape, x.dtype) for x in wide] == [(80, 384, torch.bfloat16)] * 2  # gates and ups
    # The residual stream is float32 here, and each norm keeps that and nothing else.
    assert sum(x.dtype == torch.float32 and x.numel() == 80 * 64 for x in saved.values()) == 5
