"""Models of Llama-3-8B's shape with random weights, built where they run."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import harness
from report import HALF

BLOCKS = 32
SIZES = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
TINY_SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512}


def dense(device: str, blocks: int = BLOCKS) -> LlamaForCausalLM:
    """Return the bf16 model. A rehearsal needs only two blocks, and the CPU gets a tiny one."""
    config = LlamaConfig(
        **TINY_SIZES if device == "cpu" else SIZES,
        num_hidden_layers=2 if device == "cpu" or harness.is_rehearsal else blocks,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        eos_token_id=None,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, HALF)).eval()


def quantized(source: LlamaForCausalLM, library: Any) -> LlamaForCausalLM:
    """Return a copy with the library's NF4 layers, with nested scales, in its blocks."""
    layers = {}
    for linear in source.model.modules():
        if isinstance(linear, torch.nn.Linear):
            sizes = linear.in_features, linear.out_features
            layer = library.nn.LinearNF4(*sizes, False, source.dtype, device="meta")
            weight = library.nn.Params4bit(linear.weight.data, quant_type="nf4", module=layer)
            layer.weight = weight.to(source.device)
            layers[id(linear)] = layer.eval()
    model = copy.deepcopy(source, memo=layers)
    model.is_loaded_in_4bit = True
    return model
