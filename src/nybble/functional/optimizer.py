"""Single optimizer steps on state that the caller keeps."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends.batch import GRADIENT_LIMIT, MAX_SLOTS, Batch
from nybble.errors import DtypeError
from nybble.formats.scales import check_sized
from nybble.formats.state.codecs import BLOCKWISE, FLOAT, Codec
from nybble.formats.state.rules import rule_named
from nybble.formats.state.slots import Slot
from nybble.functional.state_codes import blocksize_of, decode_state, encode_state, is_dynamic_map
from nybble.functional.update_passes import apply_update
from nybble.ops.checks import check_dense_gradient


def optimizer_update_32bit(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    beta1: float,
    eps: float,
    step: int,
    lr: float,
    state2: Tensor | None = None,
    beta2: float = 0.0,
    beta3: float = 0.0,
    alpha: float = 0.0,
    weight_decay: float = 0.0,
    gnorm_scale: float | Tensor = 1.0,
    unorm_vec: Tensor | None = None,
    max_unorm: float = 0.0,
    skip_zeros: bool = False,
) -> None:
    """Update `p` and its float32 state in place. `step` counts from 1.

    `optimizer_name` is adam, lamb, ademamix, momentum, lars, rmsprop, adagrad or lion. With
    `max_unorm`, the update is shrunk to that fraction of the norm of `p`, and `unorm_vec` gets its
    squared norm from before.

    `g`, `p` and the state have one shape, but for the `state1` of ademamix, which stacks two. `g`
    and `p` are float32, float16 or bfloat16, and `unorm_vec` is float32 [1].
    """
    config = {"lr": lr, "betas": (beta1, beta2, beta3), "eps": eps, "weight_decay": weight_decay}
    config |= {"alpha": alpha, "max_unorm": max_unorm, "skip_zeros": skip_zeros}
    state = {"state1": state1, "state2": state2}
    update_one(optimizer_name, config, FLOAT, g, p, state, step, gnorm_scale, unorm_vec)


def optimizer_update_8bit_blockwise(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    step: int,
    lr: float,
    qmap1: Tensor,
    qmap2: Tensor | None,
    absmax1: Tensor,
    absmax2: Tensor | None,
    weight_decay: float = 0.0,
    gnorm_scale: float | Tensor = 1.0,
    skip_zeros: bool = False,
) -> None:
    """Like `optimizer_update_32bit`, for uint8 state with a scale for each 256 or 2048 values.

    The dynamic maps in blocks of 256 take one fused pass; other state is decoded to float32 first.
    """
    config = {"lr": lr, "betas": (beta1, beta2, beta3), "eps": eps, "weight_decay": weight_decay}
    config |= {"alpha": alpha, "skip_zeros": skip_zeros}
    state: dict[str, Any] = {"state1": state1, "qmap1": qmap1, "absmax1": absmax1}
    state |= {"state2": state2, "qmap2": qmap2, "absmax2": absmax2}
    update_one(optimizer_name, config, BLOCKWISE, g, p, state, step, gnorm_scale, None)


class _Stored(NamedTuple):
    slot: Slot
    values: Tensor
    scales: Tensor
    new_scales: Tensor
    qmap: Tensor
    blocksize: int | None


def _tensor(state: dict[str, Any], key: str, row: int | None = None) -> Tensor:
    tensor = state[key]
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{key} must be a tensor, got {type(tensor).__name__}")
    if row is not None and (tensor.dim() == 0 or len(tensor) != 2):
        raise ValueError(f"{key} must stack two averages, but has shape {tuple(tensor.shape)}")
    return tensor if row is None else tensor[row]


def _stored(state: dict[str, Any], slot: Slot, codec: Codec, count: int) -> _Stored:
    values, key = _tensor(state, slot.values_key, slot.row), codec.scales_key(slot)
    check_sized(slot.values_key, values, codec.dtype, count, "one for each of p")
    scales, qmap = _tensor(state, key, slot.row), _tensor(state, slot.map_key)
    if codec.blocksize:
        return _Stored(slot, values, scales, scales, qmap, blocksize_of(key, scales, count))
    new_scales = _tensor(state, f"new_{key}", slot.row)
    for name, tensor in ((key, scales), (f"new_{key}", new_scales)):
        check_sized(name, tensor, torch.float32, 1, "one for the tensor")
    return _Stored(slot, values, scales, new_scales, qmap, None)


def _by_slot(tensors: list[Tensor]) -> list[list[Tensor]]:
    return [tensors[slot : slot + 1] for slot in range(MAX_SLOTS)]


@torch.no_grad()
def update_one(
    name: str,
    config: dict[str, Any],
    codec: Codec,
    grad: Tensor,
    param: Tensor,
    state: dict[str, Any],
    step: int,
    gnorm_scale: float | Tensor,
    unorm_vec: Tensor | None,
) -> None:
    """Update one parameter, whose `state` has the keys that an optimizer's has."""
    rule, betas = rule_named(name), config["betas"]
    if rule.orthogonalizes:
        raise ValueError(f"{name} has no single step; use its class in nybble.optim")
    # These functions know neither dampening nor RMSprop's momentum: there `beta2` is unused.
    betas = (betas[0], 0.0) if rule.beta_names else betas[: rule.beta_count]
    settings = rule.settings(config | {"betas": betas})
    grad, param = _tensor({"g": grad}, "g"), _tensor({"p": param}, "p")
    check_dense_gradient(grad)
    if grad.numel() != param.numel():
        raise ValueError(f"g has shape {tuple(grad.shape)}, but p has {tuple(param.shape)}")
    if not isinstance(step, numbers.Integral) or step < 1:
        raise ValueError(f"step must be an integer of at least 1, got {step!r}")
    if isinstance(gnorm_scale, Tensor):
        if gnorm_scale.numel() != 1 or not gnorm_scale.is_floating_point():
            raise DtypeError(f"gnorm_scale must be one float, got {gnorm_scale!r}")
        gnorm_scale = gnorm_scale.reshape(())
    update_norms = []
    if settings.max_unorm > 0 and unorm_vec is not None:
        check_sized("unorm_vec", unorm_vec, torch.float32, 1, "one for the tensor")
        update_norms.append(unorm_vec.view(1))

    def run(codec: Codec, values: list[Tensor], scales: list[Tensor], new: list[Tensor]) -> None:
        batch = Batch(
            rule, codec, [param], [grad], _by_slot(values), _by_slot(scales), settings.skip_zeros
        )
        apply_update(
            *(batch, settings, step),
            gradient_factor=gnorm_scale,
            update_norms=update_norms,
            new_maxima=_by_slot(new),
        )

    slots = rule.basic_slots
    if not codec.is_quantized:
        run(FLOAT, [_tensor(state, slot.values_key, slot.row) for slot in slots], [], [])
        return
    stored = [_stored(state, slot, codec, param.numel()) for slot in slots]
    if all(
        is_dynamic_map(item.slot.map_key, item.qmap, item.slot.signed)
        and item.blocksize == codec.blocksize
        for item in stored
    ):
        new = [item.new_scales.view(1) for item in stored if codec.has_one_scale]
        run(codec, [item.values for item in stored], [item.scales for item in stored], new)
        return
    floats = [decode_state(item.values, item.scales, item.qmap, item.blocksize) for item in stored]
    is_wild = ~((grad * gnorm_scale).abs() < GRADIENT_LIMIT).reshape(param.shape)
    before, grad = param.clone(), grad.masked_fill(is_wild.reshape(grad.shape), 0)
    run(FLOAT, floats, [], [])
    param.copy_(torch.where(is_wild, before, param))
    for item, values in zip(stored, floats, strict=True):
        values.masked_fill_(is_wild.reshape(values.shape), 0)
        scaling = item.blocksize or values.abs().amax()
        codes, scales = encode_state(values, item.qmap, scaling, is_square=item.slot.is_square)
        item.values.copy_(codes)
        item.new_scales.copy_(scales.view(item.new_scales.shape))
