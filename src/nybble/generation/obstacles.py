"""Why a model must be left to transformers: what the decoder would compute differently, or miss."""

from typing import Any

import torch

from nybble.models.annotations import Model
from nybble.models.families import family_of
from nybble.ops.decoder import ACTIVATIONS
from nybble.ops.selection import backend_for
from nybble.training.patches import is_altered

# On the others the work between the products runs on PyTorch's operators, more slowly than in
# transformers.
FAST_BACKENDS = ("triton", "cpu")


def reason_for_no_gain(model: Model) -> str | None:
    """Say why the decoder would be no faster than transformers, if it would not."""
    if (backend := backend_for("attend", model.device.type)) in FAST_BACKENDS:
        return None
    return f"the decoder is no faster on the {backend} backend"


def _is_in_place(adapted: object) -> bool:
    """Whether it is a peft model whose adapter works without it. A learned prompt does not."""
    if (adapter := getattr(adapted, "active_peft_config", None)) is None:
        return False
    return not (adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None))


def unwrapped(model: Any) -> Model:
    """Return the model without peft's wrapper, unless its adapter needs that."""
    return model.get_base_model() if _is_in_place(model) else model


def obstacle_to_decoder(model: Model) -> str | None:
    if (family := family_of(model)) is None:
        return f"the decoder does not know {type(model).__name__}"
    body = family.body_of(model)
    activation = getattr(body.config, family.activation_key)
    if activation not in ACTIVATIONS:
        return f"the decoder does not have the activation {activation}"
    if getattr(body.config, "use_bidirectional_attention", False):
        return "the model attends in both directions"
    if family.sees_images and model.config.image_token_id >= body.config.vocab_size:
        return "the model's token for images has no embedding"
    # peft's wrapper puts its own there.
    preparer = getattr(model.prepare_inputs_for_generation, "__self__", None)
    if preparer is not model and not _is_in_place(preparer):
        return "an adapter, or the program, changes the inputs of each step"
    if model.training:
        return "the model is in training mode; call eval() first"
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or model.device.type == "meta":
        return "the model is spread over several devices, or offloaded"
    if any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        return "the model is sharded"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    for module in (model, model.model, body, body.norm, body.rotary_emb, *body.layers.modules()):
        if is_altered(module):
            return f"a {type(module).__name__} has a hook, or a `forward` of its own"
    norms = [body.norm]
    for block in body.layers:
        norms += [getattr(block, name) for name in family.norms if name]
        norms += [block.self_attn.q_norm, block.self_attn.k_norm] if family.norms_heads else []
    parts = [
        x for block in body.layers for x in (block, block.self_attn, getattr(block, family.mlp))
    ]
    for module in (*norms, *parts):
        if type(module).__module__ != type(model).__module__:
            return f"a part of the model has been replaced by {type(module).__name__}"
    if {norm.weight.dtype for norm in norms} != {model.dtype} or model.dtype == torch.float64:
        return "the model's norms are not all in its dtype, of 32 or 16 bits"
    return None
