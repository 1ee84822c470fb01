"""Swapping a model's linear layers for another class."""

from collections.abc import Callable, Collection

import torch


def replace_linear(
    model: torch.nn.Module,
    linear_replacement: Callable[[int, int, bool], torch.nn.Module],
    skip_modules: Collection[str] = ("lm_head",),
    copy_weights: bool = False,
    post_processing_function: str | None = None,
) -> torch.nn.Module:
    """Replace each `nn.Linear` by `linear_replacement(in_features, out_features, has_bias)`.

    `nybble.quantize_model` is the more careful way to quantize a model.

    Args:
        skip_modules: the last parts of the names of layers to leave alone.
        copy_weights: load the old layer's values into the new one.
        post_processing_function: the name of a method to call on each new layer that has it, with
            that layer as its argument.
    """
    for name, child in model.named_children():
        if not isinstance(child, torch.nn.Linear):
            replace_linear(
                child, linear_replacement, skip_modules, copy_weights, post_processing_function
            )
        elif name not in skip_modules:
            new = linear_replacement(child.in_features, child.out_features, child.bias is not None)
            if copy_weights:
                # Assigning the parameters themselves would drop a quantized layer's own class.
                new.load_state_dict(child.state_dict(), strict=False, assign=True)
            if post_processing_function is not None and hasattr(new, post_processing_function):
                getattr(new, post_processing_function)(new)
            setattr(model, name, new.train(child.training))
    return model
