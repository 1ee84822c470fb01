"""Temporary changes to a transformers model that leave its one-token step fewer kernels.

In a CUDA graph each small kernel takes nearly 2 us, and a Llama block has over 40 of them: as long
as its 4-bit products take.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from nybble.generation.prompt_attention import PRECOMPILED
from nybble.internals.forwards import forward_slot, has_own_forward
from nybble.internals.transformers import attention_of, repeated_blocks
from nybble.models.annotations import Model

_ATTENTION = "nybble_one_token"
_Forward = Callable[..., Any]


def precompiled_attention() -> contextlib.AbstractContextManager[None]:
    """Leave out cuDNN's attention, which compiles a kernel for each new length."""
    return sdpa_kernel(PRECOMPILED)


@contextlib.contextmanager
def grouped_attention(model: Model) -> Iterator[None]:
    """Attend without repeating keys and values, and convert the mask once for all blocks."""
    if attention_of(model) != "sdpa":
        yield
        return
    AttentionInterface.register(_ATTENTION, _attend)
    AttentionMaskInterface.register(_ATTENTION, _additive_mask)
    model.set_attn_implementation(_ATTENTION)
    try:
        yield
    finally:
        model.set_attn_implementation("sdpa")


def _additive_mask(dtype: torch.dtype, **arguments: Any) -> Tensor | None:
    arguments["allow_is_causal_skip"] = False
    mask = AttentionMaskInterface()["sdpa"](**arguments)
    if mask is None:
        return None
    return mask.new_full(mask.shape, -torch.inf, dtype=dtype).masked_fill_(mask, 0)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any
) -> tuple[Tensor, None]:
    _, heads, _, size = query.shape
    if more.get("position_bias") is not None or (
        attention_mask is not None and attention_mask.shape[1] > 1
    ):
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **more)
    # The heads that share a key become the queries of one sequence.
    groups = query.reshape(key.shape[1], 1, -1, size), key.transpose(0, 1), value.transpose(0, 1)
    attended = nn.functional.scaled_dot_product_attention(
        *groups, attention_mask, scale=more.get("scaling")
    )
    return attended.reshape(1, 1, heads, -1), None


@contextlib.contextmanager
def _replaced(forwards: dict[nn.Module, _Forward]) -> Iterator[None]:
    # A `forward` of the module's own is somebody's hook.
    free = {
        module: vars(module).get("forward")
        for module in forwards
        if not has_own_forward(module) and forward_slot(module) == "forward"
    }
    for module in free:
        vars(module)["forward"] = forwards[module]
    try:
        yield
    finally:
        for module, patch in free.items():
            del vars(module)["forward"]
            vars(module).update({"forward": patch} if patch else {})


def fused_norms(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Run each RMS norm as one kernel instead of eight, if a trial shows it to be the usual one."""
    return _replaced(
        {
            module: functools.partial(_norm, module, eps)
            for module in model.modules()
            if type(module).__name__.endswith("RMSNorm") and (eps := _eps_if_usual(module))
        }
    )


def _eps_if_usual(module: nn.Module) -> float | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    weight = getattr(module, "weight", None)
    if not isinstance(eps, float) or not isinstance(weight, Tensor) or weight.dim() != 1:
        return None
    trial = torch.linspace(0.5, 2, len(weight), device="cpu")
    x = trial.flip(0)[None] * eps**0.5
    try:
        found = torch.func.functional_call(module, {"weight": trial}, x)
        is_usual = torch.allclose(found, nn.functional.rms_norm(x, trial.shape, trial, eps))
    except (TypeError, RuntimeError):  # it takes other arguments, or holds other tensors
        return None
    return eps if is_usual else None


def _norm(module: Any, eps: float, *args: Any, **kwargs: Any) -> Tensor:
    weight = module.weight
    if kwargs or len(args) != 1 or args[0].dtype != weight.dtype:
        return type(module).forward(module, *args, **kwargs)
    return nn.functional.rms_norm(args[0], weight.shape, weight, eps)


class _BlockCache:
    """One block's part of the cache. It ignores the block's number, so all compile as one."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.layer.update(keys, values)


def _call_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def compiled_blocks(model: Model, cache: Cache) -> contextlib.AbstractContextManager[None]:
    """Run the repeated block, one for each layer of `cache`, through `torch.compile`."""
    compiled = torch.compile(_call_block)

    def forward(block: nn.Module, own: _BlockCache, *args: Any, **kwargs: Any) -> Any:
        args = tuple(own if item is cache else item for item in args)
        kwargs = {key: own if item is cache else item for key, item in kwargs.items()}
        return compiled(block, *args, **kwargs)

    blocks = repeated_blocks(model)
    if len(blocks) != len(cache.layers):
        raise ValueError(f"the model has {len(blocks)} blocks for {len(cache.layers)} cache layers")
    return _replaced(
        {
            block: functools.partial(forward, block, _BlockCache(layer))
            for block, layer in zip(blocks, cache.layers, strict=True)
        }
    )
