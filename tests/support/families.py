"""Small models of each family that the decoder serves, with what sets each one apart."""

import torch
import transformers

import nybble
from nybble.generation.obstacles import obstacle_to_decoder

from support import tiny_models

WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
SETTINGS = {
    "llama": {
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16, "rope_theta": 500.0},
        "attention_bias": True,
        "mlp_bias": True,
    },
    "mistral": {"sliding_window": 6},
    "qwen2": WINDOWS | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 24},
    "gemma3": WINDOWS | {"final_logit_softcapping": 5.0},  # which the class with vision ignores
    "phi3": {
        "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75, "rope_theta": 1e4},
        "original_max_position_embeddings": 32,
        "sliding_window": 9,
    },
    "granite": {
        **{"embedding_multiplier": 3.0, "residual_multiplier": 0.4},
        **{"attention_multiplier": 0.1, "logits_scaling": 2.0},
    },
}
_ROUTING = {"num_local_experts": 6, "num_experts_per_tok": 2}
MIXTURES = {
    "qwen3_moe": _ROUTING
    | {"moe_intermediate_size": 32, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "mixtral": _ROUTING | {"sliding_window": 6},
    "granitemoe": _ROUTING | SETTINGS["granite"] | {"tie_word_embeddings": True},
    # Its second stack is square, as in the real model.
    "gpt_oss": _ROUTING | WINDOWS | {"intermediate_size": 64, "swiglu_limit": 2.0},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 32},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
        **{"moe_intermediate_size": 32, "first_k_dense_replace": 1, "num_key_value_heads": 4},
        **{"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16},
        **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
    },
}
SERVED_MIXTURES = ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss"]


def model_of(family="llama", device="cpu", **changes):
    """With large weights, so that each token depends on all that came before."""
    config = transformers.AutoConfig.for_model(
        "gemma3_text" if family == "gemma3" else family,
        **{"vocab_size": len(tiny_models.WORDS), "hidden_size": 64, "intermediate_size": 192}
        | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
        | {"num_hidden_layers": 2, "max_position_embeddings": 128, "initializer_range": 0.2}
        | {"eos_token_id": None, "pad_token_id": None, "bos_token_id": None}
        | (SETTINGS | MIXTURES).get(family, {})
        | changes,
    )
    if family == "gemma3":
        sizes = dict.fromkeys(["hidden_size", "intermediate_size", "image_size"], 32)
        vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 16}
        tokens = {"image_token_index": 3, "boi_token_index": 1, "eoi_token_index": 2}
        config = transformers.Gemma3Config(
            text_config=config,
            vision_config=vision,
            mm_tokens_per_image=4,
            initializer_range=0.2,
            **tokens,
        )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or name.endswith("_bias"):
                parameter.add_(torch.randn_like(parameter) / 4)
    return model.eval().to(device)


@torch.no_grad()
def assert_same_logits(
    model, kind, lengths=(20, 1, 9), limit=1e-3, cache=None, rows=None, steps=4, oracle=None
):
    """Read a prompt of each length and take some steps. `limit` is relative to the logits."""
    assert obstacle_to_decoder(model) is None
    rows = rows or [torch.randint(96, (length + steps,)).tolist() for length in lengths]
    ours = kind(model, cache or nybble.Cache())
    ours.start([row[:-steps] for row in rows], steps + 1)
    found = [ours.read_prompts()]
    for step in range(-steps, 0):
        ours.tokens.copy_(torch.tensor([[row[step]] for row in rows]))
        found.append(ours.step())
        ours.lengths += 1
    for row, logits in zip(rows, torch.stack(found, dim=1), strict=True):
        ids = torch.tensor([row], device=model.device)
        expected = (oracle or model)(ids).logits[0, -steps - 1 :].float()
        torch.testing.assert_close(logits, expected, rtol=0, atol=limit * expected.std().item())
