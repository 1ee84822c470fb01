"""What the readers share: taking checked tensors out of a checkpoint, and repacking them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nybble.formats.groups import pack_bits, unpack_bits
from nybble.formats.scales import block_count
from nybble.formats.untrusted import brief, stored_tensor
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.grouped import grouped

Settings = dict[str, Any]  # a `quantization_config`
Tensors = dict[str, Tensor]
Weights = Iterator[tuple[str, PackedWeight]]  # under the keys that their floats would have


def setting(settings: Settings, name: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
    value = default if settings.get(name) is None else settings[name]
    value = value.lower() if isinstance(value, str) else value
    if value is None:
        raise ValueError(f"its quantization_config lacks {name}")
    if value not in allowed:
        known = " or ".join(map(str, allowed))
        raise ValueError(f"its {name} is {brief(value)}, and nybble reads only {known}")
    return value


def group_size_of(size: object) -> int:
    """Return 0 for whole rows."""
    if size is not None and (type(size) is not int or not -1 <= size < 2**31):
        raise ValueError(f"its group size must be a positive number or -1, got {brief(size)}")
    return max(size or 0, 0)


def groups_in(size: int, group_size: int) -> int:
    return block_count(size, group_size) if group_size else 1


def stems(tensors: Tensors, suffix: str) -> list[str]:
    return [key.removesuffix(suffix) for key in tensors if key.endswith(suffix)]


def take(tensors: Tensors, key: str, dtypes: Any, *shape: int | None) -> Tensor:
    """Remove a tensor, which must have one of `dtypes` and, if given, `shape`. None is any size."""
    if key not in tensors:
        raise ValueError(f"the checkpoint lacks {key}")
    tensor, dtypes = tensors.pop(key), dtypes if isinstance(dtypes, tuple) else (dtypes,)
    if tensor.dtype not in dtypes:
        raise ValueError(f"{key} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if tensor.dtype == torch.float8_e8m0fnu:
        tensor = tensor.view(torch.uint8)
    sizes = zip(shape, tensor.shape, strict=False)
    if shape and (len(shape) != tensor.dim() or any(x not in (None, y) for x, y in sizes)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{key} has shape {tuple(tensor.shape)}, but its weight needs ({wanted})")
    if not tensor.numel():
        raise ValueError(f"{key} is empty")
    return stored_tensor(key, tensor).contiguous()


def finite(key: str, tensor: Tensor) -> Tensor:
    """Bytes are powers of two here. A NaN in a weight would spoil every result."""
    if tensor.dtype == torch.float8_e4m3fn:
        is_finite = (tensor.view(torch.uint8) & 127).max() < 127
    else:
        is_finite = tensor.max() < 255 if tensor.dtype == torch.uint8 else tensor.isfinite().all()
    if not is_finite:
        raise ValueError(f"{key} holds NaN or infinite values")
    return tensor


def fields_of(words: Tensor, bits: int) -> Tensor:
    """Spread the words of the last dimension into a byte for each field, the lowest first."""
    return unpack_bits(words.contiguous().view(-1).view(torch.uint8).view(len(words), -1), bits)


def integer_weight(
    fields: Tensor,
    bits: int,
    group_size: int,
    scales: Tensor,
    zero_points: Tensor,
    order: Tensor | None = None,
) -> PackedWeight:
    """`fields` has an unsigned byte for each weight. With `order`, its columns are rearranged."""
    codes = pack_bits(fields if order is None else fields[:, order[0]], bits)
    is_shared = zero_points.min() == zero_points.max()
    return grouped(
        fields.shape,
        bits,
        group_size,
        zero_point=int(zero_points.max()) if is_shared else 0,
        codes=codes,
        scales=scales,
        zero_points=None if is_shared else zero_points,
        order=order,
    )


def take_order(
    tensors: Tensors, key: str, columns: int, group_size: int, is_mixed: bool
) -> Tensor | None:
    """Turn each column's group, which activation order mixes, into an order that sorts them."""
    if key not in tensors and not (is_mixed and group_size):
        return None
    groups = take(tensors, key, (torch.int32, torch.int64), columns)
    plain = torch.arange(columns) // (group_size or columns)
    if (groups == plain).all():
        return None
    ascending, order = groups.sort(stable=True)
    if (ascending != plain).any():
        raise ValueError(f"{key} does not give each group {group_size or columns} columns")
    return order.int()[None]


def for_each_row(key: str, scales: Tensor, shape: torch.Size, block: tuple[int, int]) -> Tensor:
    """Repeat the scales of a matrix or a stack, each for a `block` in which 0 is the whole side."""
    *stack, rows, columns = shape
    wanted = *stack, groups_in(rows, block[0]), groups_in(columns, block[1])
    if [x for x in scales.shape if x != 1] != [x for x in wanted if x != 1]:
        raise ValueError(f"{key} has shape {tuple(scales.shape)}, but its weight needs {wanted}")
    each = finite(key, scales).reshape(wanted)[..., torch.arange(rows) // (block[0] or rows), :]
    return each.flatten(0, -2)
