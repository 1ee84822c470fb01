"""A transformers configuration from a GGUF file's metadata.

transformers' own reading leaves out scaled rotations, which Llama 3 has, and several settings.
"""

import math
from typing import Any

import torch

from nybble.formats.untrusted import brief
from nybble.models.readers.gguf.file import Contents

MODEL_TYPES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3")},
    **{name: name for name in ("granite", "granitemoe")},
    **{"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"},
}
_REQUIRED = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_OPTIONAL = {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
# A file names one last token, and llama.cpp knows the others by their text.
_ENDS_OF_TURN = "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # which scale their queries differently


def architecture_of(contents: Contents) -> str:
    name = contents.metadata.get("general.architecture")
    if contents.metadata.get("general.type", "model") != "model":
        raise ValueError(f"it is no model, but of type {brief(contents.metadata['general.type'])}")
    if not isinstance(name, str) or name not in MODEL_TYPES:
        known = ", ".join(sorted(MODEL_TYPES))
        raise ValueError(f"its architecture is {brief(name)}, and nybble reads only {known}")
    return name


def settings_of(contents: Contents) -> dict[str, Any]:
    """Return the arguments of `AutoConfig.for_model`."""
    architecture, (metadata, entries) = architecture_of(contents), contents
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    for key in (*_REQUIRED.values(), "tokenizer.ggml.tokens"):
        if key not in own:
            raise ValueError(f"its metadata lack {key}")
    if "token_embd.weight" not in entries:
        raise ValueError("it lacks token_embd.weight")
    settings = {name: own[key] for name, key in (_REQUIRED | _OPTIONAL).items() if own.get(key)}
    head_size = settings["hidden_size"] // settings["num_attention_heads"]
    settings.setdefault("head_dim", head_size)
    settings |= {
        "model_type": MODEL_TYPES[architecture],
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "rope_parameters": _rotation(contents, own, settings["head_dim"]),
        **_special_tokens(metadata),
    }
    if architecture == "llama" and "num_local_experts" in settings:
        settings["model_type"] = "mixtral"
    elif architecture == "qwen3moe":
        layers = range(settings["num_hidden_layers"])
        dense = [index for index in layers if f"blk.{index}.ffn_gate.weight" in entries]
        settings |= {"norm_topk_prob": True, "mlp_only_layers": dense}
    elif architecture == "phi3":
        settings["original_max_position_embeddings"] = own.get(
            "rope.scaling.original_context_length", own["context_length"]
        )
    elif architecture in _GEMMA_27B_LAYERS:
        is_large = settings["num_hidden_layers"] == _GEMMA_27B_LAYERS[architecture]
        settings["query_pre_attn_scalar"] = head_size if is_large else settings["head_dim"]
    if architecture == "gemma3":
        local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 1e4)}
        whole = settings["rope_parameters"]
        settings["rope_parameters"] = {"full_attention": whole, "sliding_attention": local}
    for name, layer in ("attention_bias", "attn_output"), ("mlp_bias", "ffn_down"):
        if f"blk.0.{layer}.bias" in entries:
            settings[name] = True
    return settings


def _special_tokens(metadata: dict[str, Any]) -> dict[str, Any]:
    def number(kind: str) -> int | None:
        return metadata.get(f"tokenizer.ggml.{kind}_token_id")

    tokens = metadata["tokenizer.ggml.tokens"]
    ends = [number(kind) for kind in ("eos", "eot", "eom")]
    ends += [tokens.index(text) for text in _ENDS_OF_TURN if text in tokens]
    return {
        "bos_token_id": number("bos"),
        "pad_token_id": number("padding"),
        "eos_token_id": [end for end in dict.fromkeys(ends) if end is not None] or None,
    }


def _rotation(contents: Contents, own: dict[str, Any], head_size: int) -> dict[str, Any]:
    theta, entries = own.get("rope.freq_base", 1e4), contents.entries
    rotation = {"rope_type": "default", "rope_theta": theta}
    if (size := own.get("rope.dimension_count", head_size)) != head_size:
        rotation["partial_rotary_factor"] = size / head_size
    original = {"original_max_position_embeddings": own.get("rope.scaling.original_context_length")}
    if "rope_freqs.weight" in entries:
        return rotation | _llama3(entries["rope_freqs.weight"].floats().double(), theta)
    if "rope_factors_long.weight" in entries:
        for kind in ("long", "short"):
            rotation[f"{kind}_factor"] = entries[f"rope_factors_{kind}.weight"].floats().tolist()
        factor = {"attention_factor": own.get("rope.scaling.attn_factor")}
        return rotation | original | factor | {"rope_type": "longrope"}
    if (kind := own.get("rope.scaling.type", "none")) == "none":
        return rotation
    if kind not in ("linear", "yarn"):
        raise ValueError(f"its rotations are scaled by {brief(kind)}, which nybble does not read")
    rotation |= {"rope_type": kind, "factor": own["rope.scaling.factor"]}
    return rotation | original if kind == "yarn" else rotation


def _llama3(divisors: torch.Tensor, theta: float) -> dict[str, Any]:
    """The file holds what Llama 3's settings do to each frequency, but not the settings."""
    factor, low, high, length = float(divisors.max()), 1.0, 4.0, 8192
    turns = length / (2 * math.pi) * theta ** -(torch.arange(len(divisors)) / len(divisors))
    kept = ((turns.double() - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(1 / ((1 - kept) / factor + kept), divisors, rtol=1e-4):
        raise ValueError("rope_freqs.weight scales the rotations in another way than Llama 3 does")
    return {
        **{"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": length},
        **{"low_freq_factor": low, "high_freq_factor": high},
    }
