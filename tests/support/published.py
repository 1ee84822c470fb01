"""Checkpoints of other tools, for tests to open and to damage."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from nybble.models.quantize.dequantize import float_weight

from support import tiny_models

FIXTURES = Path(__file__).parents[1] / "fixtures"
PUBLISHED = sorted(folder.name for folder in (FIXTURES / "published").iterdir())


def copy_of(name, folder, change=None, **settings):
    """`change` edits the tensors in place, and `settings` go into the `quantization_config`."""
    shutil.copytree(FIXTURES / "published" / name, folder, dirs_exist_ok=True)
    tiny_models.tokenizer().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    if change is not None:
        change(tensors := load_file(folder / "model.safetensors", backend="pread"))
        save_file({k: x.contiguous() for k, x in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def values_of(model, name, dtype=torch.float32):
    """Return the weight of a layer, or the stack of experts, that is called `name`."""
    owner, _, last = name.rpartition(".")
    found = getattr(model.get_submodule(owner), last)
    return found.materialize().to(dtype) if torch.is_tensor(found) else float_weight(found, dtype)


def random_blocks(kind, *shape):
    """Return the bytes of a tensor of a ggml type. Its float16 scales are small."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = torch.randint(256, (np.prod(shape) // size, block_bytes)).numpy()
    halves = {"Q6_K": [209], "Q4_0": [1], "Q5_0": [1], "Q8_0": [1], "Q2_K": [81, 83]}
    blocks[:, (halves | {"Q3_K": [109]}).get(kind, [1, 3])] &= 0x8F if "K" in kind else 0x9F
    return blocks.astype(np.uint8).reshape(*shape[:-1], -1)


def write_gguf(path, kinds, experts=0, architecture="llama", **options):
    """Write a Llama of one block, whose matrices take `kinds` in turn. Returns their values."""
    writer, size, values = gguf.GGUFWriter(path, architecture, **options), 256, {}
    for key, number in {
        **{"block_count": 1, "embedding_length": size, "feed_forward_length": size},
        **{"attention.head_count": 4, "attention.head_count_kv": 2, "context_length": 64},
        **({"expert_count": experts, "expert_used_count": 2} if experts else {}),
    }.items():
        writer.add_uint32(f"{architecture}.{key}", number)
    writer.add_layer_norm_rms_eps(1e-5)
    source = gguf.GGUFReader(FIXTURES / "gguf/llama.gguf")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(source.fields["tokenizer.ggml.tokens"].contents())
    writer.add_token_scores(source.fields["tokenizer.ggml.scores"].contents())
    stack, end = ((experts,), "_exps") if experts else ((), "")
    rows = {"attn_q": (size,), "attn_k": (128,), "attn_v": (128,), "attn_output": (size,)}
    rows |= {f"ffn_{name}{end}": (*stack, size) for name in ("gate", "up", "down")}
    rows = {"token_embd": (96,)} | {f"blk.0.{name}": shape for name, shape in rows.items()}
    for index, (name, shape) in enumerate(rows.items()):
        kind = gguf.GGMLQuantizationType[kinds[index % len(kinds)]]
        blocks = random_blocks(kind.name, *shape, size)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
        values[name] = torch.from_numpy(gguf.dequantize(blocks, kind))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
    if experts:
        writer.add_tensor("blk.0.ffn_gate_inp.weight", torch.randn(experts, size).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
