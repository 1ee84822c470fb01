"""The work between a transformer's products and at its loss, with the gradients.

All compute in float32 and round once. `ops/decoder.py` defines the norm and the gate.
"""

import torch
from torch import Tensor

from nybble.ops.checks import check_dtype, check_float, check_matrix
from nybble.ops.decoder import check_like, gated_shape
from nybble.ops.op import Output, define_op


def _check_norm(x: Tensor, weight: Tensor, other: torch.dtype) -> None:
    for name, dtype in ("the input", x.dtype), ("weight", weight.dtype), ("the norm", other):
        check_float(name, dtype)
    if x.dim() == 0:
        raise ValueError("the input needs at least one dimension")
    check_like("weight", weight, x.shape[-1:], weight.dtype)


@define_op("(Tensor x, Tensor weight, float eps, float offset, ScalarType dtype) -> Tensor")
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype
) -> tuple[Output, ...]:
    """Return the norm of `x` in `dtype`. The weight may have a third dtype."""
    _check_norm(x, weight, dtype)
    return ((x.shape, dtype),)


@define_op("(Tensor x, Tensor weight, float eps, float offset, Tensor grad) -> (Tensor, Tensor)")
def rms_norm_backward(
    x: Tensor, weight: Tensor, eps: float, offset: float, grad: Tensor
) -> tuple[Output, ...]:
    """Return the gradient of `x`, and the norm again, in the dtype of its gradient `grad`."""
    _check_norm(x, weight, grad.dtype)
    check_like("grad", grad, x.shape, grad.dtype)
    return (x.shape, x.dtype), (x.shape, grad.dtype)


@define_op("(Tensor both, str activation, Tensor grad) -> (Tensor, Tensor)")
def gated_backward(both: Tensor, activation: str, grad: Tensor) -> tuple[Output, ...]:
    """Return the gradient of `both`, the gate and up side by side, and the result of `gated`."""
    check_like("grad", grad, gated_shape(both, None, activation), both.dtype)
    return (both.shape, both.dtype), (grad.shape, grad.dtype)


def _check_angles(heads: Tensor, cosines: Tensor, sines: Tensor) -> None:
    check_float("the heads", heads.dtype)
    check_float("cosines", cosines.dtype)
    if heads.dim() != 4 or cosines.dim() != 3:
        raise ValueError("heads need four dimensions, and cosines three")
    (batch, tokens, _, size), (rows, places, turning) = heads.shape, cosines.shape
    check_like("sines", sines, cosines.shape, cosines.dtype)
    if rows not in (1, batch) or places != tokens or turning % 2 or not 0 < turning <= size:
        raise ValueError(f"cosines of shape {tuple(cosines.shape)} do not fit the heads")


@define_op(
    "(Tensor heads, int key_heads, Tensor cosines, Tensor sines) -> (Tensor, Tensor, Tensor)"
)
def rotate(heads: Tensor, key_heads: int, cosines: Tensor, sines: Tensor) -> tuple[Output, ...]:
    """Split [batch, tokens, heads, size] into queries, keys and values, and rotate the first two.

    Cosines and sines are [batch or 1, tokens, 2 * pairs], as transformers makes them. Only their
    first halves are read. Entry `i` of a head pairs with `i + pairs`; later ones stay as they are.
    """
    _check_angles(heads, cosines, sines)
    batch, tokens, count, size = heads.shape
    if not 0 < 2 * key_heads < count:
        raise ValueError(f"{count} heads cannot hold queries and {key_heads} keys and values")
    counts = count - 2 * key_heads, key_heads, key_heads
    return tuple(((batch, tokens, own, size), heads.dtype) for own in counts)


@define_op("(Tensor queries, Tensor keys, Tensor values, Tensor cosines, Tensor sines) -> Tensor")
def rotate_backward(
    queries: Tensor, keys: Tensor, values: Tensor, cosines: Tensor, sines: Tensor
) -> tuple[Output, ...]:
    """Return the gradient of the heads of `rotate`, for those of its results."""
    _check_angles(queries, cosines, sines)
    (batch, tokens, count, size), key_heads = queries.shape, keys.shape[2:3].numel()
    for name, tensor in ("keys", keys), ("values", values):
        check_like(name, tensor, (batch, tokens, key_heads, size), queries.dtype)
    return (((batch, tokens, count + 2 * key_heads, size), queries.dtype),)


@define_op(
    "(Tensor(a!) scores, Tensor targets, int ignored, float scale, float cap, Tensor gain) "
    "-> Tensor"
)
def cross_entropy(
    scores: Tensor, targets: Tensor, ignored: int, scale: float, cap: float, gain: Tensor
) -> tuple[Output, ...]:
    """Return each row's loss, and replace `scores` by its gradient times the one number `gain`.

    The logits are `scale * scores`, or with a `cap` they are `cap * tanh(scale * scores)`. A row
    whose target is `ignored` gets zeros. Any other target outside the row gives NaN.
    """
    check_float("scores", scores.dtype)
    check_matrix("scores", scores)
    check_like("targets", targets, scores.shape[:1], torch.int64)
    check_dtype("gain", gain, torch.float32)
    if gain.numel() != 1 or scores.shape[1] == 0:
        raise ValueError("cross_entropy needs one gain, and at least one class")
    return ((targets.shape, torch.float32),)
