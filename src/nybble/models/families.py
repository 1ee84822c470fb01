"""How the architectures that nybble can run itself differ from Llama, as transformers has them.

What a config or a module states, such as sizes, biases and scaling, is read from there.
"""

from typing import Any, Literal, NamedTuple


class Family(NamedTuple):
    # The linear layers of `self_attn` and `mlp` that read a block's input. One may hold all.
    attention_inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    mlp_inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    # A block's norms, before and after the attention and before and after the MLP.
    norms: tuple[str | None, ...] = ("input_layernorm", None, "post_attention_layernorm", None)
    norm_offset: float = 0.0  # what a norm adds to its weight
    norms_heads: bool = False  # with `q_norm` and `k_norm`
    activation_key: str = "hidden_act"
    window_in: Literal["config", "layer"] | None = None  # who has `sliding_window`
    caps_scores: bool = False  # at `attn_logit_softcapping`
    caps_logits: bool = False  # at `final_logit_softcapping`
    has_multipliers: bool = False  # of embeddings and residuals, and a divisor of the logits
    rotates_by_layer_type: bool = False
    repeats_angles: bool = True  # the rotary embedding gives each pair's angle twice
    mlp: str = "mlp"
    router: str | None = None  # the router's name in an MLP that has `experts`
    is_clamped: bool = False  # an expert's gate, which alternates with `up`, as in gpt-oss
    has_sinks: bool = False  # the attention has a score for no place at all
    sees_images: bool = False  # its language model is a part of it, and serves prompts of text

    def body_of(self, model: Any) -> Any:
        """Return the module that has the embeddings, the blocks and the last norm."""
        return model.model.language_model if self.sees_images else model.model

    def router_of(self, block: object) -> Any:
        """Return None for a block without experts. Some mixtures have such blocks too."""
        mlp = getattr(block, self.mlp)
        return getattr(mlp, self.router) if self.router and hasattr(mlp, "experts") else None


_GEMMA = Family(
    norms=(
        *("input_layernorm", "post_attention_layernorm"),
        *("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    ),
    norm_offset=1.0,
    activation_key="hidden_activation",
    window_in="layer",
    caps_logits=True,
)
_GEMMA_3 = _GEMMA._replace(norms_heads=True, rotates_by_layer_type=True)

# By the name of transformers' class.
FAMILIES = {
    "LlamaForCausalLM": Family(),
    "MistralForCausalLM": Family(window_in="config"),
    "Qwen2ForCausalLM": Family(window_in="layer"),
    "Qwen3ForCausalLM": Family(window_in="layer", norms_heads=True),
    "Gemma2ForCausalLM": _GEMMA._replace(caps_scores=True),
    "Gemma3ForCausalLM": _GEMMA_3,
    "Gemma3ForConditionalGeneration": _GEMMA_3._replace(caps_logits=False, sees_images=True),
    "Phi3ForCausalLM": Family(("qkv_proj",), ("gate_up_proj",), window_in="config"),
    "GraniteForCausalLM": Family(has_multipliers=True),
    "Qwen3MoeForCausalLM": Family(window_in="config", norms_heads=True, router="gate"),
    "MixtralForCausalLM": Family(window_in="config", router="gate"),
    "GraniteMoeForCausalLM": Family(has_multipliers=True, mlp="block_sparse_moe", router="router"),
    "GptOssForCausalLM": Family(
        window_in="layer", repeats_angles=False, router="router", is_clamped=True, has_sinks=True
    ),
}


def family_of(model: object) -> Family | None:
    """A subclass, or code that came with a model, may compute anything: it has no family."""
    kind = type(model)
    return FAMILIES.get(kind.__name__) if kind.__module__.startswith("transformers.") else None
