"""`nybble merge` holds few weights at a time, and writes what a merge in memory gives."""

import json
import weakref

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nybble
from nybble.models.hub import shards
from nybble.models.hub.deferred import Deferred
from nybble.models.merge.folder import merge_to_folder

from support import tiny_models

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.usefixtures("one_thread"),
]


class LiveWeights(TorchDispatchMode):
    """Counts the floats in tensors of these shapes that an operator has met, while they live."""

    def __init__(self, shapes):
        super().__init__()
        self.shapes, self.live, self.peak = shapes, weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if Deferred in types:
            return NotImplemented
        out = func(*args, **kwargs or {})
        for x in () if func.is_view else tree_leaves((args, out)):  # a mapped file is not yet read
            is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta
            if is_plain and x.shape in self.shapes and x.is_floating_point():
                self.live.setdefault(x.untyped_storage(), {})[x.storage_offset()] = x.numel()
                self.peak = max(self.peak, sum(sum(y.values()) for y in self.live.values()))
        return out


def saved(model, folder, **settings):
    tiny_models.save(model, folder / "model")
    model.float()
    config = peft.LoraConfig(**{"r": 2, "init_lora_weights": False} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder / "adapter")
    (folder / "text").write_text(tiny_models.text(12))
    return adapted


def merged(folder, **options):
    paths = [str(folder / name) for name in ("model", "adapter", "out")]
    return merge_to_folder(*paths, device="cpu", text=folder / "text", **options)


@pytest.mark.parametrize("options", [{}, {"base_quant": "nf4", "quant": "nf4", "method": "absmax"}])
def test_the_weights_are_never_held_at_once(tmp_path, options):
    model = tiny_models.llama(num_hidden_layers=6).bfloat16()
    saved(model, tmp_path, target_modules=["up_proj"])
    with LiveWeights({(192, 64), (64, 192)}) as weights:
        merged(tmp_path, **options)
    assert 0 < weights.peak / (192 * 64) <= 7  # of 18


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (lambda: tiny_models.llama(tie_word_embeddings=True), {"use_dora": True}),
        (tiny_models.experts, {"target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_shards_and_report_are_those_of_a_merge_in_memory(tmp_path, monkeypatch, build, settings):
    monkeypatch.setattr(shards, "SHARD_BYTES", 150_000)
    model = build()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    adapted = saved(model, tmp_path, target_modules=["q_proj"], **settings)
    report = merged(tmp_path)
    tokenizer = tiny_models.tokenizer()
    model, expected = nybble.merge_lora(adapted, text=tmp_path / "text", tokenizer=tokenizer)
    for name in ("layers", "survived", "kl_base", "kl_merged"):
        assert getattr(report, name) == pytest.approx(getattr(expected, name), rel=1e-3)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    assert index["metadata"]["total_size"] == 2 * model.num_parameters()
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=0)


def test_a_deferred_weight_keeps_what_is_written_to_it():
    stored = torch.ones(2, 2)
    weight = torch.nn.Parameter(Deferred(stored.detach, stored), requires_grad=False)
    weight.div_(2)
    assert (weight.sum(), stored.sum()) == (2, 4)
    with pytest.raises(RuntimeError, match="frozen"):  # it would not reach the weight
        weight.data.div_(2)


def test_an_adapter_that_rewrites_its_base(tmp_path):
    adapted = saved(tiny_models.llama(), tmp_path, init_lora_weights="pissa")
    merged(tmp_path, dtype=torch.float32)
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(found, adapted.merge_and_unload().state_dict())
