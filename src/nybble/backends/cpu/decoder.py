"""The work between a transformer's products: the arguments of each op's C function."""

import math
from typing import Any

from nybble.backends.native.bindings import Calls, typed
from nybble.backends.plan import Operand


def add_and_norm(call: Calls, x: Operand, *rest: Any) -> None:
    call("add_and_norm", *typed(x), x.shape[:-1].numel(), x.shape[-1], *rest)


def gated(call: Calls, gate: Operand, up: Operand | None, activation: str, out: Operand) -> None:
    *rows, size = out.shape
    up = up or gate.part((gate.numel() - size,), size)
    call(
        "gated", *typed(gate), math.prod(rows), size, gate.shape[-1], up, activation != "silu", out
    )


def _heads(queries: Operand, keys: Operand) -> tuple[Any, ...]:
    return *typed(queries), *queries.shape, *keys.shape[1:3], keys


def rotate_and_store(call: Calls, queries: Operand, *args: Any) -> None:
    new, (keys, *cache), (rotations, *rest) = args[:2], args[2:6], args[6:]
    turning = rotations, rotations.shape[-1]
    call("rotate_and_store", *_heads(queries, keys), *cache, *new, *turning, *rest)


def attend(call: Calls, queries: Operand, keys: Operand, *rest: Any) -> None:
    call("attend", *_heads(queries, keys), *rest)


BINDINGS = (add_and_norm, gated, rotate_and_store, attend)
