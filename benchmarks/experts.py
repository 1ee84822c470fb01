"""A mixture of experts of Qwen3-30B-A3B's shape, with random weights, in NF4 and in bf16."""

import argparse
import copy
import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import nybble
from nybble.models.quantize.report import model_bytes

import decoder
import harness
from dropin import Contender
from report import Row, speedups
from training import capped

BLOCKS, ALL_BLOCKS, CAP = 8, 48, 24e9
ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ON_ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}


def dense(device: str, blocks: int) -> Any:
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}
    config = Qwen3MoeConfig(
        **{name: size // 8 for name, size in sizes.items()} if device == "cpu" else sizes,
        num_hidden_layers=2 if device == "cpu" or harness.is_rehearsal else blocks,
        head_dim=128,
        norm_topk_prob=True,
        eos_token_id=None,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def packed(model: Any) -> Any:
    nybble.quantize_model(model, "nf4", method="absmax", experts=True)
    model.is_loaded_in_4bit = True
    return model


def step_bytes(model: Any) -> float:
    config = model.config
    experts = sum(model_bytes(block.mlp.experts) for block in model.model.layers)
    unread = experts * (1 - config.num_experts_per_tok / config.num_experts)
    return decoder.step_bytes(model, 1, 16) - unread


def rows(options: argparse.Namespace) -> Iterator[Row]:
    nybble.compat.install()
    floats = Contender(functools.partial(dense, options.device, BLOCKS), None)
    ours = Contender(lambda: packed(copy.deepcopy(floats.model)), nybble)
    contenders, tokenizer = {"bf16": floats, "nybble": ours}, decoder.tokenizer_for(floats.model)

    def row(work: str, costs: dict[str, float], **ratios: float) -> Row:
        return Row({"work": work}, costs, speedups(costs, "bf16") | ratios)

    yield row("the model, GB", {name: model_bytes(x.model) / 1e9 for name, x in contenders.items()})
    times = {}
    for name, contender in contenders.items():
        samples = [decoder.timed(contender.model, tokenizer, ["w1 " * 16]) for _ in range(3)]
        times[name] = 1e3 * statistics.median(later for _, later, _ in samples)
    floor = 1e3 * step_bytes(ours.model) / decoder.copy_bandwidth(options.device)
    yield row("a token in nybble's decoder, ms", times, **{"x floor": floor / times["nybble"]})
    timers = {x: functools.partial(contenders[x].decoding_milliseconds, 1) for x in contenders}
    yield row("a token in transformers' loop, ms", harness.take_turns(timers, 7))

    for place, targets in {"attention": ON_ATTENTION, "experts": ON_EXPERTS}.items():
        for contender in contenders.values():
            contender.add_adapters(**targets)
            contender.start_training(torch.bfloat16, False)
        timers = {name: harness.wall_timer([item.train], 0) for name, item in contenders.items()}
        times = {name: value / 1e3 for name, value in harness.take_turns(timers, 7).items()}
        yield row(f"a step of LoRA on the {place}, ms", times)
        for contender in contenders.values():
            contender.model = contender.model.unload()


def whole_rows(options: argparse.Namespace) -> Iterator[Row]:
    """All blocks. The bf16 model must fit the GPU while it is packed."""
    nybble.compat.install()
    ours = Contender(lambda: packed(dense(options.device, ALL_BLOCKS)), nybble)
    ours.add_adapters(**ON_ATTENTION)
    ours.start_training(torch.float32, True)
    ours.model.gradient_checkpointing_enable()
    nybble.accelerate(ours.model)
    with capped(CAP):
        times = harness.take_turns({"ms": harness.wall_timer([ours.train], 0)}, 3)
    yield Row({"cap, GB": CAP / 1e9}, {"ms": times["ms"] / 1e3, "peak GB": ours.peak / 1e9}, {})
