"""A 4-bit weight's entries in a `state_dict`: `key` for the codes, and `key.*` for the state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.formats.quant_state import QuantState
from nybble.nn.params4bit import read_weight
from nybble.nn.quantized_layer import check_shape


def save_state(state: QuantState, key: str, destination: dict[str, Any]) -> None:
    destination.update({f"{key}.{name}": item for name, item in state.as_dict(packed=True).items()})


def pop_entries(state_dict: dict[str, Any], key: str) -> dict[str, Any]:
    """Take the entries of the state of `key` out of `state_dict`. Unknown ones stay."""
    known = {*QuantState.valid_qs_keys, *QuantState.valid_qs_type_keys}
    names = [name for name in state_dict if name.startswith(f"{key}.")]
    return {name: state_dict.pop(name) for name in names if name.rpartition(".")[2] in known}


def load_state(
    packed: Tensor, entries: dict[str, Any], shape: Sequence[int], device: torch.device
) -> QuantState:
    """Return a state of its own for `packed`, which must be a weight of `shape`."""
    state = read_weight(packed, entries, device)
    check_shape(state.shape or (), shape)
    return state.map_tensors(Tensor.clone)


def check_unquantized(values: Tensor, shape: Sequence[int]) -> None:
    """Raise unless `values`, which came without a state, are the floats of a weight of `shape`."""
    if not values.is_floating_point() or values.shape[1:] == (1,) != tuple(shape[1:]):
        raise ValueError("it holds packed codes, but the checkpoint lacks their scales")
    check_shape(values.shape, shape)
