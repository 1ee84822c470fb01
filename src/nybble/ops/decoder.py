"""The work between a transformer's products, in as few passes as it takes.

All compute in float32 and round once. An RMS norm with `weight` is
`x / sqrt(mean(x**2) + eps) * (weight + offset)`, along the last dimension.

A cache is `keys` and `values`, both contiguous [batch, key heads, capacity, head size], with
`lengths`, int32 [batch], which counts the places that each row had filled before this step.
With `scales`, float32 [batch, key heads, capacity, 2], keys and values are int8: each is its codes
times its scale, which is its largest magnitude over 127.
"""

from typing import Any

import torch
from torch import Tensor

from nybble.ops.checks import check_dtype, check_float
from nybble.ops.op import Output, define_op

ACTIVATIONS = ("silu", "gelu_pytorch_tanh")


def check_like(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    if tensor is not None:
        check_dtype(name, tensor, dtype)
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {activation!r}")


def gated_shape(gate: Tensor, up: Tensor | None, activation: str) -> tuple[int, ...]:
    check_float("gate", gate.dtype)
    check_like("up", up, gate.shape, gate.dtype)
    check_activation(activation)
    if gate.dim() == 0 or (up is None and gate.shape[-1] % 2):
        raise ValueError(f"a tensor of shape {tuple(gate.shape)} holds no gate")
    return gate.shape if up is not None else (*gate.shape[:-1], gate.shape[-1] // 2)


def _check_cache(
    queries: Tensor, keys: Tensor, values: Tensor, scales: Tensor | None, lengths: Tensor
) -> None:
    check_float("the queries", queries.dtype)
    if queries.dim() != 4 or keys.dim() != 4 or 0 in keys.shape[1:]:
        raise ValueError("queries and keys need four dimensions, and the cache some room")
    (batch, _, heads, size), (_, key_heads, capacity, _) = queries.shape, keys.shape
    if heads % key_heads:
        raise ValueError(f"{heads} heads cannot share {key_heads} key heads equally")
    dtype = queries.dtype if scales is None else torch.int8
    check_like("keys", keys, (batch, key_heads, capacity, size), dtype)
    check_like("values", values, keys.shape, dtype)
    check_like("scales", scales, (batch, key_heads, capacity, 2), torch.float32)
    check_dtype("lengths", lengths, torch.int32)
    if lengths.shape != (batch,):
        raise ValueError(f"lengths must have shape ({batch},), got {tuple(lengths.shape)}")


@define_op(
    "(Tensor x, Tensor? own_weight, float factor, Tensor? residual, Tensor weight, float eps, "
    "float offset) -> (Tensor, Tensor)"
)
def add_and_norm(
    x: Tensor,
    own_weight: Tensor | None,
    factor: float,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: float,
) -> tuple[Output, ...]:
    """Return `residual + factor * x`, and its norm. With `own_weight`, `x` is normed first."""
    check_float("the input", x.dtype)
    if x.dim() == 0:
        raise ValueError("the input needs at least one dimension")
    check_like("residual", residual, x.shape, x.dtype)
    check_like("own_weight", own_weight, x.shape[-1:], x.dtype)
    check_like("weight", weight, x.shape[-1:], x.dtype)
    return (x.shape, x.dtype), (x.shape, x.dtype)


@define_op("(Tensor gate, Tensor? up, str activation) -> Tensor")
def gated(gate: Tensor, up: Tensor | None, activation: str) -> tuple[Output, ...]:
    """Return `activation(gate) * up`. Without `up`, each row of `gate` holds both."""
    return ((gated_shape(gate, up, activation), gate.dtype),)


def _check_turning(queries: Tensor, capacity: int, rotations: Tensor, *weights: Any) -> None:
    size = queries.shape[-1]
    for name, weight in zip(("query_weight", "key_weight"), weights, strict=True):
        check_like(name, weight, (size,), queries.dtype)
    check_dtype("rotations", rotations, torch.float32)
    if rotations.shape[:-1] != (capacity, 2) or not 0 < 2 * rotations.shape[-1] <= size:
        raise ValueError(f"rotations of shape {tuple(rotations.shape)} do not fit the cache")


@define_op(
    "(Tensor queries, Tensor new_keys, Tensor new_values, Tensor(a!) keys, Tensor(b!) values, "
    "Tensor(c!)? scales, Tensor lengths, Tensor rotations, Tensor? query_weight, "
    "Tensor? key_weight, float eps, float offset) -> Tensor"
)
def rotate_and_store(
    queries: Tensor,
    new_keys: Tensor,
    new_values: Tensor,
    keys: Tensor,
    values: Tensor,
    scales: Tensor | None,
    lengths: Tensor,
    rotations: Tensor,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    offset: float,
) -> tuple[Output, ...]:
    """Cache the new keys and values, and return the queries, all [batch, tokens, heads, size].

    Queries and keys are normed, if they have weights, and then rotated by their places. `rotations`
    is float32 [capacity, 2, pairs], with cosines and sines. Entry `i` of a head pairs with
    `i + pairs`, and entries past the pairs stay as they are. The new tokens must fit the cache.
    """
    _check_cache(queries, keys, values, scales, lengths)
    (batch, tokens, _, size), (_, key_heads, capacity, _) = queries.shape, keys.shape
    check_like("new_keys", new_keys, (batch, tokens, key_heads, size), queries.dtype)
    check_like("new_values", new_values, new_keys.shape, queries.dtype)
    _check_turning(queries, capacity, rotations, query_weight, key_weight)
    return ((queries.shape, queries.dtype),)


@define_op(
    "(Tensor queries, Tensor keys, Tensor values, Tensor? scales, Tensor lengths, float scale, "
    "int window, float softcap, Tensor? sinks) -> Tensor"
)
def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scales: Tensor | None,
    lengths: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> tuple[Output, ...]:
    """Let each row's one new token, [batch, 1, heads, size], attend to the cache up to itself.

    With a `window` it sees only so many places. With a `softcap`, a score `s` becomes
    `softcap * tanh(s / softcap)`. `sinks`, float32 [heads], are scores of one more place, whose
    value is zero. The rest of the cache is never read.
    """
    _check_cache(queries, keys, values, scales, lengths)
    _check_step(queries, queries.shape[2], window, sinks)
    return ((queries.shape, queries.dtype),)


def _check_step(x: Tensor, heads: int, window: int, sinks: Tensor | None) -> None:
    check_like("sinks", sinks, (heads,), torch.float32)
    if x.shape[1] != 1 or window < 0:
        raise ValueError("attend takes one token for each row, and a window of 0 or more")


@define_op(
    "(Tensor heads, Tensor(a!) keys, Tensor(b!) values, Tensor(c!)? scales, Tensor lengths, "
    "Tensor rotations, Tensor? query_weight, Tensor? key_weight, float eps, float offset, "
    "float scale, int window, float softcap, Tensor? sinks) -> Tensor"
)
def store_and_attend(
    heads: Tensor,
    keys: Tensor,
    values: Tensor,
    scales: Tensor | None,
    lengths: Tensor,
    rotations: Tensor,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    offset: float,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> tuple[Output, ...]:
    """`rotate_and_store` and then `attend`. `heads` are the queries, new keys and new values."""
    _check_cache(heads, keys, values, scales, lengths)
    batch, tokens, count, size = heads.shape
    if (count := count - 2 * keys.shape[1]) <= 0:
        raise ValueError(f"heads of shape {tuple(heads.shape)} hold no queries")
    _check_turning(heads, keys.shape[2], rotations, query_weight, key_weight)
    _check_step(heads, count, window, sinks)
    return (((batch, tokens, count, size), heads.dtype),)
