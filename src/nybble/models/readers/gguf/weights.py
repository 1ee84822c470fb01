"""A GGUF file's tensors under transformers' names, with llama.cpp's changes to them undone."""

import re
from typing import Any

import torch
from torch import Tensor

from nybble.formats.weight import PackedWeight
from nybble.models.annotations import Config
from nybble.models.readers.experts import stacked
from nybble.models.readers.gguf.blocks import TYPES, packed_matrix
from nybble.models.readers.gguf.config import architecture_of
from nybble.models.readers.gguf.file import Contents, Entry
from nybble.models.readers.stored import Tensors

_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_BLOCK = {
    "attn_norm": "input_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_DIFFERENCES = {
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router",
        "ffn_up_exps": "block_sparse_moe.experts.gate_up_proj",
        "ffn_down_exps": "block_sparse_moe.experts.down_proj",
    },
}
_INTERLEAVE_HEADS = "llama", "granite", "granitemoe"


def read(contents: Contents, config: Config) -> tuple[dict[str, PackedWeight], Tensors]:
    """Return the quantized weights and the floats."""
    architecture, entries, weights, floats = architecture_of(contents), contents.entries, {}, {}
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    for name, entry in entries.items():
        if name.startswith("rope_") or ".ffn_gate_exps." in name:
            continue
        layer = name.rpartition(".")[0].rpartition(".")[2]
        value = _value(name, entry, heads.get(layer) if architecture in _INTERLEAVE_HEADS else None)
        if layer == "ffn_up_exps":
            if (gate := name.replace("_up_", "_gate_")) not in entries:
                raise ValueError(f"the checkpoint lacks {gate}")
            value = _side_by_side(name, _value(gate, entries[gate]), value)
        if isinstance(value, Tensor):
            is_offset = architecture.startswith("gemma") and layer.endswith("norm")
            floats[_key(name, architecture)] = value - 1 if is_offset else value
        else:
            weights[_key(name, architecture)] = value
    return weights, floats


def _key(name: str, architecture: str) -> str:
    """An unknown name stays, and is then reported as a tensor that the model has no place for."""
    layer, _, kind = name.rpartition(".")
    if layer in _OUTSIDE:
        return f"{_OUTSIDE[layer]}.{kind}"
    names = _IN_BLOCK | _DIFFERENCES.get(architecture, {})
    if not (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", layer)) or match[2] not in names:
        return name
    key = f"model.layers.{match[1]}.{names[match[2]]}"
    return key if layer.endswith("_exps") and kind == "weight" else f"{key}.{kind}"


def _value(name: str, entry: Entry, heads: int | None = None) -> Tensor | PackedWeight:
    """With `heads`, the file has the two halves of each head's rows in turns."""
    rows = entry.rows() if entry.kind in TYPES else entry.floats()
    if heads is not None:
        if len(rows) % (2 * heads):
            raise ValueError(f"{name} has {len(rows)} rows, which are not those of {heads} heads")
        rows = rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
    if entry.kind not in TYPES:
        return rows
    return packed_matrix(name, entry.kind, rows)._replace(shape=torch.Size(entry.shape))


def _side_by_side(name: str, gate: Any, up: Any) -> Tensor | PackedWeight:
    if type(gate) is not type(up) or gate.shape != up.shape or len(up.shape) != 3:
        raise ValueError(f"{name} and its gate are not stacks of one size and format")
    if isinstance(up, Tensor):
        return torch.cat([gate, up], dim=1)
    parts = [[x.format.select(x, expert) for x in (gate, up)] for expert in range(up.shape[0])]
    return stacked(name, parts)
