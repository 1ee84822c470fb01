"""Refusing those of transformers' edits of a model that would take codes for floats."""

import functools
from typing import Any, NoReturn

from torch import nn

from nybble.errors import ModelError
from nybble.models.hub.stored_config import is_transformers_model
from nybble.nn.quantized_layer import QuantizedLayer

_CURE = "`nybble.models.dequantize_model(model, dtype)`"


def refuse_edits(model: Any) -> None:
    causes = {"dequantize": f"nybble quantized this model; call {_CURE}"}
    try:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        ends = None, None
    if any(isinstance(layer, QuantizedLayer) for layer in ends):
        cause = f"its embeddings or its head are quantized; edit it before that, or after {_CURE}"
        causes["resize_token_embeddings"] = cause
        if None not in ends and ends[0].weight is ends[1].weight:
            causes["set_input_embeddings"] = cause
    for part in filter(is_transformers_model, model.modules()):
        for name, cause in causes.items():
            vars(part)[name] = functools.partial(_refuse, f"cannot call {name}: {cause}")


def allow_edits(model: nn.Module) -> None:
    for part in model.modules():
        for name, value in list(vars(part).items()):
            if isinstance(value, functools.partial) and value.func is _refuse:
                del vars(part)[name]


def _refuse(message: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ModelError(message)
