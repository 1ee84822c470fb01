"""The tuples and lists that came before `QuantState`."""

from collections.abc import Sequence
from typing import Any

from nybble.formats.quant_state import QuantState

AnyState = QuantState | Sequence[Any]


def _unknown(state: object) -> TypeError:
    return TypeError(f"quant_state must be a QuantState, got {type(state).__name__}")


def blockwise_state(state: AnyState, blocksize: int) -> QuantState:
    """Accept `(absmax, code)` and `[absmax, code, blocksize, nested, dtype, offset, state2]`."""
    match state:
        case QuantState():
            return state
        case [absmax, code]:
            return QuantState(absmax, code=code, blocksize=blocksize)
        case [absmax, code, size, nested, dtype, offset, inner]:
            inner = blockwise_state(inner, size) if nested else None
            return QuantState(absmax, None, code, size, None, dtype, offset, inner)
    raise _unknown(state)


def four_bit_state(state: AnyState | None) -> QuantState:
    """Accept `[absmax, shape, dtype, blocksize, [offset, state2] or None, quant_type, code]`."""
    match state:
        case QuantState():
            return state
        case [absmax, shape, dtype, blocksize, None, quant_type, *_]:
            return QuantState(absmax, shape, None, blocksize, quant_type, dtype)
        case [absmax, shape, dtype, blocksize, [offset, inner], quant_type, *_]:
            inner = blockwise_state(inner, 256)
            return QuantState(absmax, shape, None, blocksize, quant_type, dtype, offset, inner)
    raise _unknown(state)
